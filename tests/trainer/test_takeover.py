"""Checkpoints of transformers' real Trainer: taking them over, and our callback inside it."""

import gc
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from ckpt.formats.ranks import shard_folders
from ckpt_trainer import CheckpointCallback, newest_checkpoint
from ckpt_trainer.distributed.ranks import Ranks
from fixtures import elastic, sharded, tiny, training
from fixtures.processes import on_ranks
from tests.helpers import codes, contents, has, refused

SCHEDULE = {"lr_scheduler_type": "cosine", "warmup_steps": 1, "weight_decay": 0.1}


class StopAt(transformers.TrainerCallback):
    """Keeps what the live Trainer held then."""

    def __init__(self, step):
        self.step, self.state = step, {}

    def on_save(self, args, state, control, model, **_):
        control.should_training_stop = state.global_step == self.step
        # transformers 4 does not hand it to callbacks.
        optimizers = [each for each in gc.get_objects() if type(each) is torch.optim.AdamW]
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                (optimizer,) = (each for each in optimizers if parameter in each.state)
                held = {"master": parameter, **optimizer.state[parameter]}
                del held["step"]
                self.state |= {(k, name): t.detach().numpy().tobytes() for k, t in held.items()}


def lora_plus(model):
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {"params": [p for name, p in named.items() if f"lora_{side}" in name], "lr": rate}
        for side, rate in (("B", 0.04), ("A", 0.01))
    ]
    return torch.optim.AdamW(groups)


@pytest.fixture
def config(settings):
    keys = ("model_name_or_path", "train_file", "use_cpu")
    return {key: settings[key] for key in keys} | {"output_dir": settings["output_dir"] + "-ours"}


@pytest.mark.parametrize("lora", [True, False])
def test_a_stopped_run_goes_on_with_the_same_adam_state(lora, base, config, tmp_path):
    stop = StopAt(4)
    theirs = tiny.train_run(tmp_path / "theirs", base, 8, lora, [stop], **SCHEDULE)
    before = contents(theirs)

    seen = elastic.watched("resume", theirs, config=config)

    assert (seen["loaded"], seen["adam_step"]) == (stop.state, 4)
    assert (seen["result"].step, seen["samples"][0][0]) == (8, 4)
    carried, lost = (note for note in seen["notes"] if "arried over" in note)
    assert ("Adam's state" in carried, "schedule" in carried, "data" in lost) == (True,) * 3
    assert contents(theirs) == before
    assert ckpt.validate(config["output_dir"]).findings == ()
    # The new run stands on its own.
    shutil.rmtree(theirs)
    again = ckpt_trainer.resume(Path(config["output_dir"], "checkpoint-4"))
    assert elastic.saved_state(again.checkpoint) == elastic.saved_state(
        Path(config["output_dir"], "set-aside-1-step-8")
    )


@pytest.mark.parametrize("lora", [True, False])
def test_a_run_ends_where_trainer_would_have_ended_it(lora, base, config, tmp_path):
    """Every sample is the same, so their order does not matter. No setting has its default."""
    text, tokenizer = "one sample, again and again", tiny.tokenizer()
    ids = torch.tensor([*tokenizer(text).input_ids, tokenizer.eos_token_id])
    model = tiny.load(base)
    if lora:
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
    arguments = transformers.TrainingArguments(
        str(tmp_path / "theirs"),
        max_steps=8,
        save_steps=2,
        learning_rate=0.02,
        lr_scheduler_type="cosine_with_min_lr",
        lr_scheduler_kwargs={"min_lr_rate": 0.3},
        **{"warmup_steps" if has("transformers>=5") else "warmup_ratio": 0.5},
        weight_decay=0.3,
        adam_beta1=0.7,
        adam_beta2=0.8,
        adam_epsilon=1e-3,
        max_grad_norm=0.05,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids}] * 48
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    data = training.write_jsonl(tmp_path / "same.jsonl", [{"text": text}] * 48)

    result = ckpt_trainer.resume(
        tmp_path / "theirs/checkpoint-2", config=config | {"train_file": str(data)}
    )

    ours = Path(result.checkpoint)
    expected = tiny.read_tensors(tmp_path / "theirs/checkpoint-8")
    torch.testing.assert_close(tiny.read_tensors(ours), expected, atol=1e-5, rtol=0)
    assert tiny.read_json(ours / "ckpt.json")["training"]["samples"] == 8 * 2 * 3


def test_a_length_in_epochs_overrules_trainers_length_in_steps(run, config):
    result = ckpt_trainer.resume(run / "checkpoint-2", "num_train_epochs=4", config=config)
    assert result.step == 11  # 4 x 21 samples, 8 in a step


def test_uneven_step_counts_are_not_taken_for_one(run, config):
    state = torch.load(run / "checkpoint-2/optimizer.pt", weights_only=True)
    state["state"][0]["step"] = torch.tensor(1.0)
    torch.save(state, run / "checkpoint-2/optimizer.pt")
    with refused("resume-weights-only", "different numbers of steps"):
        ckpt_trainer.resume(run / "checkpoint-2", config=config)


def test_another_learning_rate_is_reported(run, config):
    notes = elastic.watched("resume", run / "checkpoint-2", "learning_rate=0.5", config=config)[
        "notes"
    ]
    assert any("Not carried over: the learning rate" in note for note in notes)


@pytest.mark.parametrize("optimizer", ["lora+", "8-bit", "none"])
def test_state_that_cannot_be_named_needs_weights_only(optimizer, base, config, tmp_path):
    if optimizer == "8-bit":
        eight_bit = pytest.importorskip("bitsandbytes").optim.AdamW8bit
    make = {
        "lora+": lora_plus,
        "8-bit": lambda m: eight_bit(
            [p for p in m.parameters() if p.requires_grad], min_8bit_size=1
        ),
        "none": None,
    }[optimizer]
    theirs = tiny.train_run(tmp_path / "theirs", base, 4, optimizer=make, save_only_model=not make)

    with refused("resume-weights-only", "--weights-only"):
        ckpt_trainer.resume(theirs / "checkpoint-2", config=config)
    assert not Path(config["output_dir"]).exists()

    seen = elastic.watched("resume", theirs / "checkpoint-2", config=config, weights_only=True)
    assert (seen["adam_step"], seen["result"].step) == (0, 4)
    saved = tiny.read_tensors(Path(config["output_dir"], "checkpoint-2"))
    torch.testing.assert_close(saved, tiny.read_tensors(theirs / "checkpoint-2"), atol=0, rtol=0)


def test_the_callbacks_names_prove_lora_plus(base, config, tmp_path):
    stop = StopAt(2)
    callbacks = [CheckpointCallback(), stop]
    theirs = tiny.train_run(tmp_path / "theirs", base, 4, True, callbacks, lora_plus)
    seen = elastic.watched("resume", theirs, config=config)
    assert seen["loaded"] == stop.state
    assert any("the learning rate, which was 0.005 and 0.02" in note for note in seen["notes"])


@pytest.mark.parametrize(
    ("file", "change", "says"),
    [
        ("base/config.json", {"vision_config": {}}, "images"),
        ("base/config.json", {"pre_seq_len": 8}, "prefix"),
        ("base/config.json", {"architectures": ["LlamaForTokenClassification"]}, "Classification"),
        ("run/checkpoint-2/adapter_config.json", {"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ("run/checkpoint-2/adapter_config.json", {"peft_type": "IA3"}, "IA3"),
    ],
)
def test_another_kind_of_run_gets_its_own_trainers_command(
    file, change, says, run, config, tmp_path
):
    tiny.edit_json(tmp_path / file, **change)
    with refused("wrong-kind", rf"{says}.*trainer.train\(resume_from_checkpoint="):
        ckpt_trainer.resume(run / "checkpoint-2", config=config)


def test_a_full_model_keeps_its_config_and_its_tokenizer(base, config, tmp_path):
    theirs = tiny.train_run(tmp_path / "theirs", base, 4, lora=False) / "checkpoint-2"
    tiny.edit_json(theirs / "config.json", rms_norm_eps=0.5, eos_token_id=257)
    tiny.tokenizer(eos_token="<|start|>").save_pretrained(theirs)
    with refused("base-mismatch", "model_kwargs.rms_norm_eps=0.5"):
        ckpt_trainer.resume(theirs, config=config)

    saved = Path(
        ckpt_trainer.resume(theirs, "model_kwargs.rms_norm_eps=0.5", config=config).checkpoint
    )

    model_config = tiny.read_json(saved / "config.json")
    assert (model_config["rms_norm_eps"], model_config["eos_token_id"]) == (0.5, 257)
    assert tiny.read_json(saved / "tokenizer_config.json")["eos_token"] == "<|start|>"


def test_another_base_is_refused(run, config, tmp_path):
    other = tiny.save_base(tmp_path / "other", seed=5)
    with refused("base-mismatch", "--allow base-mismatch"):
        ckpt_trainer.resume(run / "checkpoint-2", f"model_name_or_path={other}", config=config)


def test_the_callback_needs_no_collective_on_cpu_tensors(base, tmp_path, monkeypatch):
    """A Trainer's group on GPUs is NCCL's alone."""
    monkeypatch.delattr(Ranks, "sum")
    theirs = tiny.train_run(tmp_path / "theirs", base, 2, callbacks=[CheckpointCallback()])
    assert (theirs / "checkpoint-2/ckpt.json").exists()


def test_a_config_that_contradicts_the_checkpoint(run, config):
    with refused("config-invalid", "lora.r=8.*has 4"):
        ckpt_trainer.resume(run / "checkpoint-2", "lora.r=8", config=config)
    with refused("config-invalid", "Raise max_steps"):
        ckpt_trainer.resume(run, config=config)


def test_the_callback_records_hashes_and_lineage(base, tmp_path, out):
    theirs = tiny.train_run(tmp_path / "theirs", base, callbacks=[CheckpointCallback()])
    assert ckpt.validate(theirs).findings == ()
    assert newest_checkpoint(tmp_path / "not-yet") is None
    assert newest_checkpoint(theirs) == str(theirs / "checkpoint-6")
    with refused("base-mismatch"):
        ckpt.merge(theirs, base=tiny.save_base(tmp_path / "other", seed=5), output=out)
    with refused("output-exists"):
        ckpt.merge(theirs, output=theirs / "checkpoint-2", force=True)

    (theirs / "checkpoint-2/optimizer.pt").unlink()
    assert ckpt.merge(theirs / "checkpoint-2", output=out).findings == ()
    tiny.edit_tensors(theirs / "checkpoint-6", lambda ts: {n: 2 * t for n, t in ts.items()})
    assert "file-corrupt" in codes(ckpt.validate(theirs / "checkpoint-6"))
    with pytest.warns(UserWarning, match="Skipping.*checkpoint-6"):
        newest = newest_checkpoint(theirs)
    assert newest == str(theirs / "checkpoint-4")

    tiny.train_run(theirs, base, callbacks=[CheckpointCallback()], resume=newest)
    assert newest_checkpoint(theirs) == str(theirs / "checkpoint-6")
    for step in (4, 6):
        (theirs / f"checkpoint-{step}/scheduler.pt").unlink()
    with refused("file-corrupt", "never silently"), pytest.warns(UserWarning, match="Skipping"):
        newest_checkpoint(theirs)


def test_the_callback_can_be_told_its_base(base, tmp_path, out):
    other = tiny.save_base(tmp_path / "other", seed=5)
    theirs = tiny.train_run(tmp_path / "theirs", base, 2, True, [CheckpointCallback(base=other)])
    with refused("base-mismatch"):
        ckpt.merge(theirs, base=base, output=out)


def test_a_lora_that_learns_nothing_stops_the_run_at_step_20(base, tmp_path):
    options = {"learning_rate": 0.0, "save_steps": 10, "per_device_train_batch_size": 1}
    with refused("adapter-untrained", "step 20"):
        tiny.train_run(tmp_path / "theirs", base, 30, True, [CheckpointCallback()], **options)


def test_an_empty_adapter_stops_the_run_at_its_first_save(base, tmp_path):
    class Empties(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            model.save_pretrained(
                f"{args.output_dir}/checkpoint-{state.global_step}", state_dict={}
            )

    with refused("adapter-empty", "step 2"):
        tiny.train_run(tmp_path / "theirs", base, callbacks=[Empties(), CheckpointCallback()])


@pytest.mark.xdist_group("zero")
class TestUnderZero3:
    @pytest.fixture(autouse=True)
    def needs_deepspeed(self):
        pytest.importorskip("deepspeed")

    def test_an_ungathered_adapter_stops_the_run_at_its_first_save(self, base, config, tmp_path):
        theirs = tmp_path / "theirs"
        callbacks = [sharded.SavesWithoutGathering(), CheckpointCallback()]
        with refused("tensor-zero-size", "(?s)step 2.*stage3_gather_16bit_weights_on_model_save"):
            on_ranks(2, sharded.trainer_run, theirs, base, 3, callbacks=callbacks)
        assert [each.name for each in theirs.glob("checkpoint-*")] == ["checkpoint-2"]
        self.assert_taken_over(theirs / "checkpoint-2", config, 0, 1)  # from its shards

    @pytest.mark.parametrize("lora", [True, False])
    def test_a_sound_save_is_sealed_and_taken_over(self, lora, base, config, tmp_path):
        theirs = tmp_path / "theirs"
        options = {"steps": 4, "lora": lora, "gather": lora, "callbacks": [CheckpointCallback()]}
        on_ranks(2, sharded.trainer_run, theirs, base, 3, **options)
        listed = tiny.read_json(theirs / "checkpoint-4/ckpt.json")["files"]
        assert sum(name.startswith("global_step4/") for name in listed) == 4
        assert newest_checkpoint(theirs) == str(theirs / "checkpoint-4")
        self.assert_taken_over(theirs / "checkpoint-2", config, 2 + lora, 3)

    def assert_taken_over(self, checkpoint, config, stage, ranks):
        shards = shard_folders.read([checkpoint / "global_step2"])
        kinds = {"master": {n: shards.tensors[n] for n in shards.trained}, **shards.adam().moments}
        expected = {(k, n): t.read() for k, named in kinds.items() for n, t in named.items()}
        overrides = (f"zero_stage={stage}",)
        first, *_ = on_ranks(
            ranks, elastic.watched, "resume", checkpoint, *overrides, config=config
        )
        assert (first["loaded"], first["adam_step"], first["result"].finished) == (
            expected,
            2,
            True,
        )
        # Their steps had two samples on each of two ranks, which three ranks cannot share.
        assert any("a step had 4 samples" in note for note in first["notes"]) == (ranks == 3)
        assert any("place in the schedule" in note for note in first["notes"])


def test_an_optimizer_without_its_empty_group_is_taken_over(run, settings):
    """As ms-swift builds it."""
    path, notes = run / "checkpoint-2/optimizer.pt", []
    saved = torch.load(path)
    assert not saved["param_groups"].pop()["params"]
    torch.save(saved, path)
    config = {key: settings[key] for key in ("model_name_or_path", "train_file", "use_cpu")}
    config["output_dir"] = run.parent / "ours"
    ckpt_trainer.resume(path.parent, config=config, on_event=notes.append)
    assert any("exactly" in each.message and "Adam's state (" in each.message for each in notes)


def test_the_checkpoint_that_was_named_is_the_one_in_the_advice(run):
    with refused("wrong-kind", "checkpoint-2 is a checkpoint of") as caught:
        ckpt_trainer.resume(run / "checkpoint-2")
    assert "checkpoint-6" not in caught.value.fix
