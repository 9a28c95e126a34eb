import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from ckpt_trainer.data import order
from fixtures import self_wrapping, tiny, training
from fixtures.training import losses
from tests.helpers import assert_computes, assert_same_outputs, load_adapter, refused


def their_rows(base, numbers):
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(base), training.rows()
    for row in (rows[number] for number in numbers):
        prompt = tokenizer(f"<|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n").input_ids
        answer, rest = tokenizer(row["response"] + "<|end|>").input_ids, tokenizer("\n").input_ids
        yield {
            "input_ids": prompt + answer + rest,
            "labels": [-100] * len(prompt) + answer + [-100],
        }


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize("is_lora", [True, False])
def test_the_loss_curve_is_that_of_transformers_trainer(
    is_lora, train, settings, adapter, base, tmp_path
):
    start = {"continue_from": adapter} if is_lora else {}
    ours = train(lora=None, max_grad_norm=0.5, learning_rate=0.003, **start)
    model = tiny.load(base)
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if is_lora else model
    shared = {
        key: value
        for key, value in settings.items()
        if key not in ("model_name_or_path", "train_file", "lora")
    }
    shared |= {"output_dir": tmp_path / "theirs", "max_grad_norm": 0.5, "learning_rate": 0.003}
    theirs = InOrder(
        model,
        transformers.TrainingArguments(**shared, logging_steps=1, report_to=[], disable_tqdm=True),
        transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(base)),
        list(their_rows(base, (order.sample_at(position, 21, 42) for position in range(36)))),
    )
    theirs.train()
    expected = [entry["loss"] for entry in theirs.state.log_history if "loss" in entry]
    assert [loss for _, loss in losses(ours.output_dir)] == pytest.approx(expected, rel=2e-5)
    trained = (
        load_adapter(base, Path(ours.checkpoint)) if is_lora else tiny.load(Path(ours.checkpoint))
    )
    assert_same_outputs(trained, model.eval(), atol=2e-3)


def test_the_evaluation_loss_is_the_mean_over_target_tokens(train, settings, base):
    result = train(eval_file=settings["train_file"], report_to="tensorboard")
    collate = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(base))
    loss = load_adapter(base, Path(result.checkpoint))(
        **collate(list(their_rows(base, range(21))))
    ).loss
    assert result.eval_loss == pytest.approx(loss.item(), rel=1e-5)
    assert losses(result.output_dir) == losses(train("unevaluated").output_dir)
    assert next(Path(result.output_dir).glob("tensorboard/events*")).stat().st_size > 1000


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gemma3"])
@pytest.mark.parametrize("lora", [{"r": 2}, None], ids=["lora", "full"])
def test_other_architectures_train_and_load(kind, lora, train, tmp_path, out):
    base = tiny.save_base(tmp_path / kind, kind)
    tiny.tokenizer().save_pretrained(base)
    result = train(model_name_or_path=base, lora=lora, stop=3)
    checkpoint = Path(ckpt_trainer.resume(result.output_dir).checkpoint)
    assert losses(result.output_dir)[-1][1] < losses(result.output_dir)[0][1]
    assert ckpt.validate(checkpoint).ok
    if lora:
        ckpt.merge(checkpoint, output=out)
        assert_computes(out, peft.PeftModel.from_pretrained(tiny.load(base), checkpoint))
    else:
        assert not tiny.outputs(tiny.load(checkpoint)).equal(tiny.outputs(tiny.load(base)))


def test_a_chain_of_stages_is_rebuilt_from_the_last_alone(train, tmp_path, out):
    base = tiny.save_base(tmp_path / "bf16", dtype=torch.bfloat16)
    shared = {"model_name_or_path": base, "max_steps": 3}
    train("one", **shared)
    train("two", after=tmp_path / "one", lora={"r": 2}, **shared)
    ckpt.merge(tmp_path / "two", output=tmp_path / "first-two")
    on_the_merge = train("reference", **{**shared, "model_name_or_path": tmp_path / "first-two"})
    shutil.rmtree(tmp_path / "one")
    three = train("three", after=[tmp_path / "two"], stop=2, **shared)
    shutil.rmtree(tmp_path / "two")
    three = ckpt_trainer.resume(three.output_dir)
    assert losses(three.output_dir) == losses(on_the_merge.output_dir)
    assert (
        tiny.read_json(Path(three.checkpoint, "adapter_config.json"))["base_model_name_or_path"]
        is None
    )
    assert ckpt.validate(three.output_dir).findings == ()

    assert ckpt.merge(three.output_dir, output=out, verify=True).verification
    ckpt.merge(on_the_merge.output_dir)
    assert not ckpt.diff(out, tmp_path / "reference/merged-checkpoint-3").changed
    ckpt.merge(three.output_dir, base=tmp_path / "first-two", output=tmp_path / "partly")
    assert not ckpt.diff(out, tmp_path / "partly").changed
    assert max(ckpt.stack(three.output_dir).ranks.values()) == 4 + 2 + 4


def test_one_adapter_at_two_points_of_its_training_is_not_merged_twice(train, tmp_path, out):
    train("one")
    ckpt.merge(tmp_path / "one/checkpoint-3", output=tmp_path / "early")
    train("further", lora=None, continue_from=tmp_path / "one")
    for stages, base in ((["one"], tmp_path / "early"), (["one", "further"], None)):
        with refused("adapter-continued"):
            ckpt.merge(*(tmp_path / name for name in stages), base=base, output=out)


def test_a_model_cannot_be_wrapped_twice(train, adapter, tmp_path):
    with refused("wrong-kind", "after"):
        train(model_name_or_path=adapter)
    self_wrapping.train_stage(self_wrapping.save_base(tmp_path / "origin"), tmp_path / "inside")
    with refused("lora-embedded", "ckpt merge"):
        train(model_name_or_path=tmp_path / "inside")


@pytest.mark.parametrize(
    ("changes", "code", "says"),
    [
        ({"lora": {"target_modules": ["query"]}}, "nothing-to-train", "q_proj"),
        ({"lora": {"target_modules": ["q_proj", "v_prj"]}}, "nothing-to-train", "v_prj"),
        ({"lora": {"inference_mode": True}}, "nothing-to-train", "no trainable"),
        ({"max_length": 8}, "nothing-to-train", "21 left with no target"),
        ({"lora": {"rank": 4}}, "config-invalid", "`r`"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "config-invalid", "min_lr"),
        ({"train_file": "absent.jsonl"}, "not-found", "absent.jsonl"),
    ],
)
def test_a_run_that_cannot_learn_does_not_start(changes, code, says, train, tmp_path):
    with refused(code, says):
        train(**changes)
    assert not (tmp_path / "run").exists()


def test_somebody_elses_folder_is_left_alone(train, run, base):
    for folder in (run, base):
        with refused("output-exists"):
            train(output_dir=folder)


def test_a_diverging_run_stops_without_saving_over_good_state(train):
    run = Path(train(stop=3, save_total_limit=1, lora=None).output_dir)
    with refused("loss-nonfinite", "checkpoint-3 is intact"):
        ckpt_trainer.resume(run, "learning_rate=1e30")
    assert [path.name for path in run.glob("checkpoint-*")] == ["checkpoint-3"]
    assert ckpt_trainer.resume(run, "learning_rate=0.01").finished


def test_the_command_line(settings, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sft.yaml").write_text(
        "model_name_or_path: base\ntrain_file: train.jsonl\noutput_dir: runs/a\nlora: {r: 2}\n"
    )
    done = command("train", "sft.yaml", "learning_rate=3e-4", "use_cpu=true")
    printed = done.stderr + done.stdout
    for expected in (
        "21 samples: 0 longer than 2,048 tokens (cut), 0 left with no target",
        "tokens/s",
        "ckpt merge runs/a",
    ):
        assert expected in printed
    assert '"step": 12' in command("resume-train", "num_train_epochs=2", "--json").stdout
    command("train", "sft.yaml", "oops", status=2)


def test_a_typo_is_caught_beside_the_names_of_experts(train, tmp_path):
    model = tiny.save_base(tmp_path / "moe", "qwen3_moe")
    tiny.tokenizer().save_pretrained(model)
    with refused("nothing-to-train", "matches q_porj under"):
        train(model_name_or_path=model, lora={"target_modules": ["q_porj", "gate_proj", "up_proj"]})


def test_saving_and_evaluating_by_epoch(settings):
    events, overrides = [], ("save_strategy=epoch", "eval_share=0.15", "max_steps=11")
    ckpt_trainer.train(settings, *overrides, on_event=events.append)  # 18 samples, 4 in a step
    assert [event.step for event in events if event.kind == "evaluated"] == [5, 9, 11]
    saved = [event.message.rpartition("-")[2] for event in events if event.kind == "saved"]
    assert saved == ["5", "9", "11"]


def test_extending_a_run(train, tmp_path):
    train(max_steps=6, lr_scheduler_type="linear", warmup_steps=0)
    events = []
    ckpt_trainer.resume(tmp_path / "run", "num_train_epochs=5", on_event=events.append)
    assert [event.kind for event in events] == ["warning", "note"]
    assert "max_steps=6 overrules it" in events[0].message
    ckpt_trainer.resume(tmp_path / "run", "max_steps=16")
    assert "history-jump" not in {each.code for each in ckpt.validate(tmp_path / "run").findings}


def test_wandb_goes_on_with_the_same_run(train, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    try:
        train(stop=3, report_to=["wandb", "tensorboard"])
        ckpt_trainer.resume(tmp_path / "run")
    finally:
        wandb.teardown()
    logs = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert b"grad_norm" in logs[-1].read_bytes()
    assert any(tmp_path.glob("run/tensorboard/events.*"))
