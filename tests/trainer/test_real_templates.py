"""Every chat template that TRL ships. The oracle is the prompt that inference renders."""

import datetime
import json
import re

import pytest

from ckpt_trainer import TrainConfig
from ckpt_trainer.data import preview
from ckpt_trainer.data.cells import BadSample
from ckpt_trainer.data.concerns import Concern
from ckpt_trainer.data.encoding import Encoder
from ckpt_trainer.data.pieces import TARGET
from fixtures import chat_templates

SOURCES = chat_templates.sources()
pytestmark = pytest.mark.skipif("qwen3" not in SOURCES, reason="needs TRL's templates")


def user(text):
    return {"role": "user", "content": text}


def says(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, value):
    function = {"name": name, "arguments": json.dumps({"city": value})}
    return {"id": "abcdefghi", "type": "function", "function": function}


RESULT = {"role": "tool", "content": "RESULT1", "name": "weather", "tool_call_id": "abcdefghi"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A name"}}}
TOOLS = [{"name": "weather", "description": "Look it up", "parameters": SCHEMA}]
CALLING = [user("ASK1"), says(None, tool_calls=[call("weather", "VALUE1")]), RESULT, says("SAY1")]
# Each row, and the words that the model must produce.
ROWS = {
    "plain": ([{"role": "system", "content": "RULE1"}, user("ASK1"), says("SAY1")], "SAY1"),
    "turns": ([user("ASK1"), says("SAY1"), user("ASK2"), says("SAY2")], "SAY1 SAY2"),
    "tags": (
        [
            user("ASK1"),
            says("<think>\nWHY1\n</think>\n\nSAY1"),
            user("ASK2"),
            says("<think>WHY2</think>SAY2"),
        ],
        "WHY1 SAY1 WHY2 SAY2",
    ),
    "field": ([user("ASK1"), says("SAY1", reasoning_content="WHY1")], "WHY1 SAY1"),
    "tool": (CALLING, "VALUE1 SAY1"),
    "tools": (
        [user("ASK1"), says("", tool_calls=[call("weather", "VALUE1"), call("weather", "VALUE2")])],
        "VALUE1 VALUE2",
    ),
    "excluded": ([user("ASK1"), says("SAY1", weight=0), user("ASK2"), says("SAY2")], "SAY2"),
}
EXCUSES = {
    "WHY": {Concern.REASONING_DROPPED},
    "VALUE": {Concern.CALLS_DROPPED, Concern.TOOLS_REJECTED},
    "SAY": {Concern.TOOLS_REJECTED},
}


class Reader:
    def __init__(self, name, **kwargs):
        self.tokenizer = chat_templates.tokenizer(SOURCES[name])
        config = TrainConfig(
            model_name_or_path="m", train_file=("f",), output_dir="o", chat_template_kwargs=kwargs
        )
        self.encoder = Encoder(self.tokenizer, config, ["<E>"], datetime.date.today())

    def __call__(self, messages):
        """Return the tokens of each sample, the targets as text, and the concerns."""
        concerns, parts = set(), {"messages": "messages", "tools": "tools"}
        row = {"messages": messages, "tools": TOOLS * ("tool_calls" in messages[1])}
        made = self.encoder.render(row, parts, lambda concern, detail="": concerns.add(concern))
        samples = self.encoder.encode(made)
        spans = [span for each in samples for span in preview.spans(each, self.tokenizer)]
        return samples, [span.text for span in spans if span.is_target], concerns


@pytest.mark.parametrize("name", [name for name in SOURCES if not name.endswith("_training")])
def test_the_targets_are_what_the_model_must_produce_or_a_warning_says_why_not(name):
    read = Reader(name)
    for kind, (messages, wanted) in ROWS.items():
        if kind == "plain" and name in ("gemma", "mistral_v3"):  # which refuse a system message
            with pytest.raises(BadSample, match="rejects it"):
                read(messages)
            continue
        _, targets, concerns = read(messages)
        found = re.findall(r"(?:RULE|ASK|WHY|SAY|VALUE|RESULT)\d", "".join(targets))
        kept = [
            word for word in wanted.split() if not concerns & EXCUSES[word[:-1]] or word in found
        ]
        assert found == kept, kind
        assert all(text.endswith(tuple(read.encoder.stop_tokens)) for text in targets), kind
        assert '\\"' not in "".join(targets), kind
        assert not concerns & {Concern.STOPS_EARLY, Concern.PROMPT_DISAGREES}, kind

    messages = ROWS["turns"][0]
    if "ASK1" not in read.tokenizer.apply_chat_template(messages[:1], tokenize=False):
        messages = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
    samples = read(messages)[0]
    for tokens, end in ((samples[0], 1), (samples[-1], 3)):
        prompt = read.tokenizer.apply_chat_template(
            messages[:end], add_generation_prompt=True, tokenize=False
        )
        starts = [n for n in range(1, len(tokens)) if tokens[n] >= TARGET > tokens[n - 1]]
        before = (tokens[: starts[0 if end == 1 else -1]] & (TARGET - 1)).tolist()
        assert read.tokenizer.decode(before) == prompt
        assert end > 1 or before == read.tokenizer(prompt, add_special_tokens=False).input_ids


EOS = "<\uff5cend\u2581of\u2581sentence\uff5c>"
JSON_CALL = '{"name": "weather", "arguments": {"city": "VALUE1"}}'


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("qwen2_5", "tool", f"<tool_call>\n{JSON_CALL}\n</tool_call><|im_end|>"),
        ("qwen3", "tags", "<think>\nWHY1\n</think>\n\nSAY1<|im_end|>"),
        ("qwen3_5_think", "field", "WHY1\n</think>\n\nSAY1<|im_end|>"),
        ("qwen3_5_think", "plain", "\n</think>\n\nSAY1<|im_end|>"),
        ("llama3_1", "tool", '{"name": "weather", "parameters": {"city": "VALUE1"}}<|eot_id|>'),
        ("llama3_1_v2", "plain", "SAY1<|eot_id|>"),
        ("gemma3", "turns", "SAY1<end_of_turn>"),
        (
            "gemma4",
            "tool",
            '<|tool_call>call:weather{city:<|"|>VALUE1<|"|>}<tool_call|><|tool_response>',
        ),
        ("deepseek_r1_distill", "tags", f"WHY1\n</think>\n\nSAY1{EOS}"),
        ("glm4moe", "field", "\n<think>WHY1</think>\nSAY1<|user|>"),
        (
            "glm4_7",
            "tool",
            "</think><tool_call>weather<arg_key>city</arg_key><arg_value>VALUE1</arg_value>"
            "</tool_call><|observation|>",
        ),
        ("gptoss", "turns", "<|channel|>final<|message|>SAY1<|return|>"),
        (
            "gptoss",
            "tool",
            ' to=functions.weather<|channel|>commentary json<|message|>{"city": "VALUE1"}<|call|>',
        ),
        ("phi3", "plain", "SAY1<|end|>"),
        ("cohere2", "plain", "SAY1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
    ],
    ids=lambda value: value if value in SOURCES or value in ROWS else "",
)
def test_the_first_target_to_the_letter(name, kind, expected):
    assert Reader(name)(ROWS[kind][0])[1][0] == expected


@pytest.mark.parametrize(
    ("name", "switch"), [("qwen3_5_nothink", "enable_thinking"), ("deepseekv3_v5", "thinking")]
)
def test_the_switch_that_a_warning_names_keeps_the_reasoning(name, switch, read):
    tokenizer, warnings = chat_templates.tokenizer(SOURCES[name]), []
    rows = [{"messages": ROWS["field"][0]}]
    assert "WHY1" not in read("a.jsonl", rows, tokenizer=tokenizer, warnings=warnings)[0]
    assert f"{{{switch}: true}}" in warnings[0]
    (text,) = read("a.jsonl", None, tokenizer=tokenizer, chat_template_kwargs={switch: True})
    assert re.search(r"<think>\n?«\n?WHY1\n</think>\n\nSAY1<", text)


def test_an_open_thought_is_closed_once_before_a_call():
    first, _ = Reader("deepseekv3_v5_training", thinking=True)(CALLING)[1]
    assert first.startswith("</think>\n\n<\uff5ctool")


def test_empty_reasoning_that_the_row_spells_out_is_trained():
    answer = "<think>\n\n</think>\n\nSAY1"
    assert Reader("deepseek_r1_distill_v2")([user("ASK1"), says(answer)])[1] == [answer + EOS]


def test_an_answer_about_tags_stays_whole():
    answer = "Use <think> and </think> around it."
    for name in ("qwen3", "deepseek_r1_distill_v2"):
        assert answer in Reader(name)([user("ASK1"), says(answer)])[1][0]


def test_training_on_prompts_trains_nothing_twice(read):
    tokenizer = chat_templates.tokenizer(SOURCES["qwen3"])
    texts = read("a.jsonl", [{"messages": ROWS["tags"][0]}], tokenizer=tokenizer, train_on="all")
    targets = "".join(re.findall("«(.*?)»", "".join(texts), re.S))
    assert re.findall(r"[A-Z]{3}\d", targets) == "ASK1 WHY1 SAY1 ASK2 WHY2 SAY2".split()
