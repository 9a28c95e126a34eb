"""What rows say about their targets, and the warnings where the tokens cannot follow."""

import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fixtures import tiny
from tests.helpers import refused

WITH_CALLS = tiny.CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}",
).replace("{% for m", "{{ tools | tojson if tools }}{% for m")
CALL = {"name": "f", "arguments": {"x": 1}}


def turns(*texts, **flags):
    """User and assistant in turn. The first answer gets the flags."""
    made = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    made[1] |= flags
    return made


def targets(text):
    return [part.partition("»")[0].removesuffix("<|end|>") for part in text.split("«")[1:]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns(*"abcd", weight=0)},
        {"messages": turns(*"abcd", loss=False)},
        {"messages": turns(*"abcd", train="false")},
        {"prompt": turns(*"abc"), "completion": [{"role": "assistant", "content": "d"}]},
    ],
)
def test_an_excluded_answer_is_context(row, read):
    warnings = []
    (text,) = read("a.jsonl", [row], warnings=warnings)
    assert (targets(text), warnings) == (["d"], [])
    assert "assistant\nb<|end|>" in text


def test_the_last_turn_only_or_the_prompts_too(read):
    rows = [{"messages": turns(*"abcd")}]
    assert targets(read("a.jsonl", rows, train_on="last_turn")[0]) == ["d"]
    (text,) = read("a.jsonl", [{"messages": turns(*"abcd", weight=0)}], train_on="all")
    assert targets(text) == [
        "user\na<|end|>\n<|start|>assistant\n",
        "\n<|start|>user\nc<|end|>\n<|start|>assistant\nd",
    ]


@pytest.mark.parametrize(
    "spelled",
    [
        [{"role": "assistant", "tool_calls": [{"function": {**CALL, "arguments": '{"x":1}'}}]}],
        [{"role": "assistant", "content": None, "function_call": CALL}],
        [{"from": "function_call", "value": json.dumps(CALL)}],
        [{"role": "assistant", "content": ""}, {"role": "tool_call", "content": json.dumps(CALL)}],
    ],
)
def test_every_spelling_of_a_tool_call_gives_the_same_targets(spelled, read):
    result = {"role": "tool_response", "content": {"y": 2}}
    messages = [turns(*"ab")[0], *spelled, result, turns(*"ab", tool_calls=[])[1]]
    tokenizer, warnings = tiny.tokenizer(chat_template=WITH_CALLS), []
    (text,) = read("a.jsonl", [{"messages": messages}], tokenizer=tokenizer, warnings=warnings)
    assert (targets(text), warnings) == ([json.dumps(CALL), "b"], [])
    assert 'tool\n{"y": 2}' in text


def test_parquet_adds_no_keys_from_other_rows(read, tmp_path):
    rows = [
        {
            "messages": turns("a", "", tool_calls=[{"name": "f", "arguments": {key: 1}}]),
            "tools": [{"name": "f", "parameters": {key: "number"}}],
        }
        for key in "xy"
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    tokenizer = tiny.tokenizer(chat_template=WITH_CALLS)
    expected = read("a.jsonl", rows, tokenizer=tokenizer)
    assert read("a.parquet", None, tokenizer=tokenizer) == expected
    assert "null" not in "".join(expected)


@pytest.mark.parametrize(
    ("row", "trained", "says"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, [], "bad examples"),
        ({"prompt": "a", "completion": "b", "label": 0}, ["b"], "like any other"),
        ({"prompt": " ", "completion": "b"}, ["b"], "prompt is empty"),
        ({"prompt": "a", "completion": ""}, [], "answer is empty"),
        ({"prompt": "[INST] a [/INST]", "completion": "b"}, ["b"], "markers of a chat format"),
        ({"prompt": "a", "completion": "b<|end|>c"}, ["b<|end|>c"], "will stop there"),
        ({"prompt": "a", "completion": "b", "images": ["x.png"]}, ["b"], "images is not read"),
        ({"prompt": "a", "completion": "b" * 99}, ["b" * 60], "cut at 80 tokens"),
        ({"messages": turns(*"abc")}, ["b"], "no answer follows"),
        ({"messages": turns(*"ab", weight=0.5)}, ["b"], "`weight` is not followed"),
        ({"messages": turns("a", "", tool_calls=[CALL])}, [], "leaves out tool calls"),
        ({"messages": turns(*"ab"), "tools": [CALL]}, ["b"], "leaves out the list of tools"),
        ({"messages": turns(*"ab", thinking="c")}, ["<think>\nc\n</think>\n\nb"], "no place for"),
    ],
)
def test_a_warning_has_a_count_and_a_first_example(row, trained, says, read):
    warnings = []
    _, *texts = read("a.jsonl", [{"text": "sound"}, row, row], warnings=warnings, max_length=80)
    assert [each for text in texts for each in targets(text)] == trained * 2
    (warning,) = warnings
    assert says in warning
    assert "In 2 rows, first at " in warning
    assert warning.endswith("a.jsonl, line 2.")


def test_a_run_with_nothing_left_is_told_why(read):
    with refused("nothing-to-train", "leaves out tool calls"):
        read("a.jsonl", [{"messages": turns("a", "", tool_calls=[CALL])}])


@pytest.mark.parametrize("end", ["\n", ""])
def test_a_formatted_prompt_is_not_formatted_again(end, read):
    prompt, warnings = "<|start|>user\na<|end|>\n<|start|>assistant", []
    rows = [{"prompt": prompt + end, "completion": "b<|end|>"}]
    assert read("a.jsonl", rows, warnings=warnings) == [f"{prompt}\n«b<|end|>»"]
    assert "used as it is" in warnings[0]


def test_sentencepiece_gets_no_second_space_and_no_second_start(read):
    words = ["<s>", "</s>", "▁", ":", "\n", "Q", "A", "a", "b", "▁a", "▁b", "▁Q", "<unk>"]
    merges = [("▁", letter) for letter in "abQ"]
    core = Tokenizer(
        models.BPE({word: n for n, word in enumerate(words)}, merges, unk_token="<unk>")
    )
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    template = (
        "<s>{% for m in messages %}{{ 'Q: ' + m.content + '\nA: ' if m.role == 'user' "
        "else m.content + '</s>' }}{% endfor %}"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    rows = [{"messages": turns(*"abab")}, {"text": "<s>ab"}]
    assert read("a.jsonl", rows, tokenizer=tokenizer) == [
        "<s>Q: a\nA: «b</s>»Q: a\nA: «b</s>»",
        "<s>«ab</s>»",
    ]
