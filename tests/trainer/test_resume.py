import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import ckpt
import ckpt_trainer
from ckpt.store import retention
from ckpt_trainer.step import rng
from ckpt_trainer.step.micro_batches import MicroBatchRunner
from fixtures import crashes, tiny, training
from fixtures.training import everything_in, losses
from tests.helpers import codes, contents, refused

FULL = {"lora": None, "model_kwargs": {"attention_dropout": 0.1}}
SET_UPS = {
    "lora": {},
    "dora-saved-head": {
        "lora": {"r": 2, "use_dora": True, "lora_dropout": 0.2, "modules_to_save": ["lm_head"]}
    },
    "full": FULL,
    "full-bf16": {**FULL, "bf16": True},
    "lora-fp16": {"fp16": True},
    "checkpointing": {"gradient_checkpointing": True, "attn_implementation": "eager"},
    "epochs": {"max_steps": None, "num_train_epochs": 1.7},
}


def resume(run, *overrides, **options):
    notes = []
    result = ckpt_trainer.resume(
        run, *overrides, on_event=lambda e: notes.append(e.message), **options
    )
    return result, " ".join(notes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_resumed_run_equals_the_uninterrupted_run(set_up, device, train):
    changes = {**SET_UPS[set_up], "use_cpu": device == "cpu", "full_determinism": device == "cuda"}
    whole, stopped = train("whole", **changes), train("split", stop=4, **changes)
    assert (stopped.finished, stopped.step) == (False, 4)
    resumed, _ = resume(stopped.output_dir)
    assert (resumed.finished, resumed.resumed_from) == (True, stopped.checkpoint)
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert losses(resumed.output_dir) == losses(whole.output_dir)
    assert codes(ckpt.validate(resumed.output_dir)) == set()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM], ids=lambda s: s.name)
def test_a_signal_saves_and_stops(stop_signal, train):
    before = signal.getsignal(stop_signal)
    assert Path(train(stop=5, stop_signal=stop_signal).checkpoint).name == "checkpoint-5"
    assert signal.getsignal(stop_signal) == before


def test_killed_at_random_moments(tmp_path):
    tally = crashes.kill_and_resume(tmp_path, kills=8, seed=1, max_steps=40)
    assert tally.identical == tally.runs
    assert tally.inside_a_save


def test_every_generator_comes_back():
    def draw():
        return random.gauss(0, 1), np.random.randn(), torch.rand(1).item()

    draw()  # which leaves half of a Gaussian pair behind
    saved, expected = rng.capture(torch.device("cpu")), [draw(), draw()]
    rng.restore(saved, torch.device("cpu"))
    assert [draw(), draw()] == expected


@pytest.fixture
def seen(monkeypatch):
    numbers, real = [], MicroBatchRunner.train

    def train(passes, data, of_step, weight, *following):
        numbers.extend(of_step if weight else ())  # the trial of the longest batch has none
        return real(passes, data, of_step, weight, *following)

    monkeypatch.setattr(MicroBatchRunner, "train", train)
    return numbers


@pytest.mark.parametrize("weights_only", [False, True])
def test_another_batch_size_repeats_and_skips_nothing(weights_only, train, seen):
    train("whole")
    expected = list(seen)
    seen.clear()
    stopped = train("split", stop=2)
    _, said = resume(
        stopped.output_dir,
        "per_device_train_batch_size=5",
        "gradient_accumulation_steps=1",
        weights_only=weights_only,
    )
    assert seen == expected
    assert sorted(expected[:21]) == list(range(21)) != expected[:21]
    assert "per_device_train_batch_size is now 5" in said


def test_weights_only_keeps_the_weights_and_drops_the_moments(train):
    no_dropout = {"lora": {"r": 4}}
    whole, stopped = train("whole", **no_dropout), train("split", stop=3, **no_dropout)
    shutil.rmtree(Path(stopped.checkpoint, "state"))
    with refused("file-corrupt", "--weights-only"):
        resume(stopped.output_dir)
    resume(stopped.output_dir, weights_only=True)
    assert losses(stopped.output_dir)[:4] == losses(whole.output_dir)[:4]
    assert losses(stopped.output_dir)[4] != losses(whole.output_dir)[4]


def test_a_finished_run_says_so_and_can_be_extended(train, command):
    run = Path(train().output_dir)
    before = contents(run)
    assert "finished already" in command("resume-train", run).stderr
    assert contents(run) == before
    assert resume(run, "max_steps=11")[0].step == 11


def test_train_resume_starts_or_resumes_and_plain_train_overwrites_nothing(settings, train):
    whole = train("whole")
    train(stop=4)
    with refused("output-exists", "resume-train"):
        ckpt_trainer.train(settings)
    resumed = ckpt_trainer.train(settings, resume=True)
    fresh = ckpt_trainer.train(
        {**settings, "output_dir": settings["output_dir"] + "2"}, resume=True
    )
    assert (
        everything_in(resumed.checkpoint)
        == everything_in(fresh.checkpoint)
        == everything_in(whole.checkpoint)
    )


def test_a_run_that_moved_with_its_inputs_or_without_its_data(train, tmp_path, monkeypatch):
    expected = everything_in(train("whole").checkpoint)
    train(stop=2)
    for name in ("run", "base", "train.jsonl"):
        (tmp_path / "moved").mkdir(exist_ok=True)
        (tmp_path / name).rename(tmp_path / "moved" / name)
    (tmp_path / "moved/train.jsonl").unlink()
    monkeypatch.chdir(tmp_path / "moved")
    ckpt.merge("run", dry_run=True)
    result, said = resume(None)
    assert everything_in(result.checkpoint) == expected
    assert "tokenized copy" in said


def test_changed_data_or_a_changed_base_is_refused_unless_allowed(train, base, tmp_path):
    run, data = train(stop=2).output_dir, tmp_path / "train.jsonl"
    with refused("config-invalid", "seed"):
        resume(run, "seed=1")
    with refused("data-changed"):
        resume(run, "max_length=45")
    training.write_jsonl(data, training.rows()[::-1])
    with refused("data-changed"):
        resume(run)
    training.write_jsonl(data, training.rows())
    data.write_bytes(data.read_bytes().replace(b"\n", b"\r\n"))  # the same samples
    tiny.save_base(base, seed=3)
    with refused("base-mismatch"):
        resume(run)
    training.write_jsonl(data, training.rows(30))
    assert resume(run, allow=["base-mismatch", "data-changed"])[0].finished


def test_a_flipped_bit_anywhere_is_caught_before_it_is_used(train, tmp_path):
    expected = everything_in(train("whole", max_steps=4, save_steps=1).checkpoint)
    run, draw = Path(train(stop=3, max_steps=4, save_steps=1).output_dir), random.Random(0)
    newest = run / "checkpoint-3"
    files = [
        newest / "ckpt.json",
        newest / "adapter_model.safetensors",
        *sorted(newest.glob("state/*")),
    ]
    for file in files:
        whole = file.read_bytes()
        for _ in range(15):
            at = draw.randrange(len(whole))
            file.write_bytes(
                whole[:at] + bytes([whole[at] ^ 1 << draw.randrange(8)]) + whole[at + 1 :]
            )
            assert not ckpt.validate(newest).ok, (file, at)
        copy = shutil.copytree(run, tmp_path / f"copy-{file.name}")
        file.write_bytes(whole)
        result, said = resume(copy)
        assert f"Skipping {copy / 'checkpoint-3'}" in said
        assert (Path(result.resumed_from).name, everything_in(result.checkpoint)) == (
            "checkpoint-2",
            expected,
        )
        assert (copy / "set-aside-1-step-3").is_dir()


def test_two_trainers_cannot_write_to_one_run(train):
    run = Path(train(stop=2).output_dir)
    with retention.locked(run):
        for attempt in (ckpt_trainer.resume, lambda path: ckpt.prune(path, keep=1)):
            with refused("run-locked"):
                attempt(run)


def test_another_trainers_run_gets_its_own_command(run):
    with refused("wrong-kind", "resume_from_checkpoint"):
        ckpt_trainer.resume(run)
