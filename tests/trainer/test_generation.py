"""What a run has learned comes out of the merged model, which then stops."""

import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from fixtures import chat_templates, tiny, training
from tests.helpers import assert_same_tensors, needs, refused

CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 7}'}}
REPLIES = {
    "why": {"role": "assistant", "content": "so", "reasoning_content": "hm"},
    "do": {"role": "assistant", "content": "", "tool_calls": [CALL]},
}
CHATML = tiny.CHAT_TEMPLATE.replace("<|end|>", "<|done|>")


def generated(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer(prompt, add_special_tokens=False, return_tensors="pt").input_ids
    output = tiny.load(folder).generate(ids, max_new_tokens=90, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :])


def overfit(settings, rows, tmp_path, **changes):
    file = training.write_jsonl(tmp_path / "rows.jsonl", rows)
    lora = {"r": 16, "modules_to_save": ["lm_head"]}
    quick = {"max_steps": 100, "gradient_accumulation_steps": 1, "save_steps": None, "lora": lora}
    return ckpt_trainer.train({**settings, **quick, "train_file": file, **changes})


@pytest.mark.parametrize(
    ("name", "reasoning", "call"),
    [
        (
            "qwen3",
            "<think>\nhm\n</think>\n\nso<|im_end|>",
            '<think>\n\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"x": 7}}\n</tool_call>'
            "<|im_end|>",
        ),
        (
            "glm4moe",
            "\n<think>hm</think>\nso<|user|>",
            "\n<think></think>\n<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>7</arg_value>\n"
            "</tool_call><|observation|>",
        ),
    ],
    ids=["qwen3", "glm4moe"],
)
def test_reasoning_and_a_call_come_back_on_a_base_model(name, reasoning, call, settings, tmp_path):
    source = chat_templates.sources().get(name) or pytest.skip("needs TRL's templates")
    tokenizer, base = chat_templates.tokenizer(source), tmp_path / "plain"
    tiny.model(vocab_size=len(tokenizer), hidden_size=64).save_pretrained(base)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(base)
    rows = [{"messages": [{"role": "user", "content": q}, reply]} for q, reply in REPLIES.items()]
    overfit(settings, rows, tmp_path, model_name_or_path=base, chat_template=source)
    ckpt.merge(tmp_path / "run", output=tmp_path / "merged")
    assert [generated(tmp_path / "merged", question) for question in REPLIES] == [reasoning, call]


@pytest.mark.parametrize(("kind", "tied"), [("lora", False), ("lora", True), ("full", False)])
def test_new_tokens_reach_the_merged_model(kind, tied, settings, tmp_path):
    needs("peft>=0.18")
    base = tiny.save_base(tmp_path / "exact", vocab_size=259, tie_word_embeddings=tied)
    changes = {"model_name_or_path": base, "chat_template": CHATML, "max_steps": 60}
    changes |= {"new_special_tokens": ["<|done|>", "<x>"], "eos_token": "<|done|>"}
    changes |= {"lora": {"r": 16} if kind == "lora" else None, "save_steps": 58}
    result = overfit(settings, [{"prompt": "a", "response": "b<x>"}], tmp_path, **changes)
    model = result.checkpoint
    if kind == "lora":
        ckpt.merge(tmp_path / "run", output=(model := tmp_path / "merged"))
    assert generated(tmp_path / model, "a") == "b<x><|done|>"
    assert transformers.AutoTokenizer.from_pretrained(model).eos_token_id == 259
    assert ckpt.validate(model).ok

    expected = training.everything_in(result.checkpoint)
    resumed = ckpt_trainer.resume(tmp_path / "run/checkpoint-58")
    assert training.everything_in(resumed.checkpoint) == expected
    if kind == "lora":
        before, after = (tiny.load(each).lm_head.weight for each in (base, model))
        assert torch.equal(before, after[:259])
        further = {**settings, "model_name_or_path": base, "lora": None, "max_steps": 1}
        further |= {"continue_from": result.checkpoint, "output_dir": tmp_path / "further"}
        assert ckpt_trainer.train(further).finished


def test_each_stage_may_add_tokens(train, tmp_path):
    needs("peft>=0.18")
    base = tiny.save_base(tmp_path / "exact", vocab_size=259)
    first = train("one", model_name_or_path=base, max_steps=3, new_special_tokens=["<x>"])
    train(model_name_or_path=base, max_steps=3, new_special_tokens=["<y>"], after=first.checkpoint)
    ckpt.merge(tmp_path / "run", output=tmp_path / "both")
    ckpt.merge(first.checkpoint, output=tmp_path / "half")
    ckpt.merge(tmp_path / "run", base=tmp_path / "half", output=tmp_path / "in-turn")
    assert_same_tensors(tmp_path / "both", tmp_path / "in-turn")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "both")("<x><y>").input_ids == [
        259,
        260,
    ]


def test_an_end_of_turn_that_is_no_token_is_named(settings):
    events = []
    ckpt_trainer.train(
        {**settings, "chat_template": CHATML, "max_steps": 1}, on_event=events.append
    )
    (warning,) = (event.message for event in events if event.kind == "warning")
    assert "'<|done|>', which is no token" in warning
    with refused("config-invalid", "new_special_tokens"):
        ckpt_trainer.train(settings, "eos_token=<|done|>", f"output_dir={settings['output_dir']}2")
