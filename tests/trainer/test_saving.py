import errno
import itertools
import os
import shutil
import threading
from pathlib import Path

import pytest

import ckpt
import ckpt_trainer
from ckpt.checks import integrity
from ckpt.store import disk
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.saving.saver import Saver
from fixtures import tiny, training
from fixtures.training import everything_in
from tests.helpers import codes, load_adapter, refused

OPERATIONS = ("make_folder", "create", "write", "sync_file", "sync_folder", "rename", "remove")
SHORT = {
    "max_steps": 2,
    "save_steps": 1,
    "save_total_limit": 1,
    "lora": {"r": 1, "target_modules": ["q_proj"], "layers_to_transform": [0]},
}


def steps_in(run):
    return sorted(int(path.name.partition("-")[2]) for path in Path(run).glob("checkpoint-*"))


def assert_nothing_committed_is_lost(run):
    assert steps_in(run)
    for folder in run.glob("checkpoint-*"):
        assert integrity.check(Checkpoint.at(folder)) == []


@pytest.fixture
def second_save(train, monkeypatch, tmp_path):
    """Repeats the run's second save, with `before` called ahead of each of its file operations."""
    saves, real_write = [], Saver._write
    monkeypatch.setattr(
        Saver, "_write", lambda *arguments: saves.append(arguments) or real_write(*arguments)
    )
    run = Path(train(**{**SHORT, "save_total_limit": None}).output_dir)
    expected = everything_in(run / "checkpoint-2")
    shutil.rmtree(run / "checkpoint-2")
    start = shutil.copytree(run, tmp_path / "start")
    saver, snapshot = saves[-1]
    object.__setattr__(saver._config, "save_total_limit", 1)

    def repeat(before):
        shutil.rmtree(run)
        shutil.copytree(start, run)
        lock = threading.RLock()

        def watched(name, real):
            def call(*arguments):
                with lock:
                    before(name, *arguments)
                    return real(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in OPERATIONS:
                patch.setattr(disk, name, watched(name, getattr(disk, name)))
            real_write(saver, snapshot)

    return run, repeat, expected


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO], ids=["disk-full", "io-error"])
def test_each_file_operation_of_a_save_fails_in_turn(number, second_save):
    run, repeat, expected = second_save
    for failing in itertools.count():
        calls, failed = itertools.count(), []

        def fail(name, target, *_, calls=calls, failing=failing, failed=failed):
            if next(calls) == failing:
                failed.append((name, str(target)))
                raise OSError(number, os.strerror(number))

        try:
            repeat(fail)
        except ckpt.CkptError:
            assert_nothing_committed_is_lost(run)
            if failing % 12 == 0:
                assert everything_in(ckpt_trainer.resume(run).checkpoint) == expected
        else:
            if not failed:
                break
            # Only tidying up after the commit may fail without a word. The next save does it.
            assert failed[0][0] == "remove" and ".ckpt-writing-" in failed[0][1]
            assert everything_in(run / "checkpoint-2") == expected
    assert failing > 40
    assert steps_in(run) == [2]


def test_the_power_fails_before_each_file_operation_of_a_save(second_save, tmp_path):
    """Unsynced data is lost. A name that was not synced may be lost, or may survive."""
    run, repeat, _ = second_save
    unsynced_data, unsynced_names, outages = set(), set(), []

    def lose_power():
        for names_survive in (True, False):
            after = tmp_path / "after"
            shutil.rmtree(after, ignore_errors=True)
            shutil.copytree(run, after)
            for path in sorted(run.rglob("*"), reverse=True):
                copy, inode = after / path.relative_to(run), path.stat().st_ino
                if inode in unsynced_data:
                    copy.write_bytes(b"")
                if inode in unsynced_names and not names_survive:
                    shutil.rmtree(copy) if copy.is_dir() else copy.unlink()
            assert_nothing_committed_is_lost(after)
            outages.append(steps_in(after))

    def track(name, target, *rest):
        lose_power()
        if name == "write":
            unsynced_data.add(os.fstat(target).st_ino)
            unsynced_names.add(os.fstat(target).st_ino)
        elif name == "sync_file":
            unsynced_data.discard(os.fstat(target).st_ino)
        elif name == "rename":
            unsynced_names.add(target.stat().st_ino)
        elif name == "sync_folder":
            unsynced_names.difference_update(child.stat().st_ino for child in target.iterdir())

    repeat(track)
    lose_power()
    assert [1] in outages
    assert outages[-1] == [2]


def test_a_save_that_fails_in_the_background_stops_the_run(train, monkeypatch, tmp_path):
    real = disk.create

    def create(path):
        if "checkpoint-6" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path)

    monkeypatch.setattr(disk, "create", create)
    with refused("disk-full", "checkpoint-6"):
        train(max_steps=500)
    assert steps_in(tmp_path / "run") == [3]
    assert len(training.losses(tmp_path / "run")) <= 9


def test_training_goes_on_during_a_save_and_does_not_leak_into_it(
    train, settings, monkeypatch, tmp_path
):
    expected = everything_in(Path(train("plain").output_dir, "checkpoint-3"))
    moved_on, real = threading.Event(), Saver._write

    def slow(*arguments):
        assert moved_on.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Saver, "_write", slow)
    ckpt_trainer.train(settings, on_event=lambda event: event.step == 5 and moved_on.set())
    assert everything_in(tmp_path / "run/checkpoint-3") == expected


def test_a_checkpoint_has_no_pickle_and_loads_in_peft(train, base):
    checkpoint = Path(train(save_steps=None, save_minutes=1e-6, max_steps=2).checkpoint)
    assert steps_in(checkpoint.parent) == [1, 2]
    assert {file.suffix for file in checkpoint.rglob("*.*")} <= {".json", ".safetensors", ".jinja"}
    assert not tiny.outputs(load_adapter(base, checkpoint)).equal(tiny.outputs(tiny.load(base)))
    described = ckpt.inspect(checkpoint.parent)
    assert (described.training.trainer, described.training.step, described.findings) == (
        "ckpt",
        2,
        (),
    )
    assert list(described.training.losses) == [
        loss for _, loss in training.losses(checkpoint.parent)
    ]
    assert ckpt.validate(checkpoint.parent).resume.command == f"ckpt resume-train {checkpoint}"
    (checkpoint / "ckpt.json").unlink()
    assert (
        codes(ckpt.validate(checkpoint.parent))
        == codes(ckpt.validate(checkpoint))
        == {"save-incomplete"}
    )


def test_the_last_and_the_best_are_kept(train, tmp_path):
    # The further it learns the training answers, the worse it does on these.
    held_out = training.write_jsonl(
        tmp_path / "eval.jsonl", [{"prompt": "x", "response": "ZYXWVUTS" * 4}]
    )
    changes = {"eval_file": held_out, "save_steps": 1, "lora": None, "warmup_steps": 0}
    kept, every = train("kept", save_total_limit=2, **changes), train("every", **changes)
    rows = ckpt.inspect(every.output_dir).checkpoints
    best = min(rows, key=lambda row: row.eval_loss)
    assert best.best
    assert best.step < 8
    assert steps_in(kept.output_dir) == [best.step, 8, 9]

    (tmp_path / "every/checkpoint-7/notes.txt").write_text("mine")
    assert ckpt.prune(every.output_dir, keep=2, dry_run=True).freed_bytes > 0
    assert len(steps_in(every.output_dir)) == 9
    ckpt.prune(every.output_dir, keep=2)
    assert steps_in(every.output_dir) == sorted({best.step, 7, 8, 9})


def test_stripping_leaves_what_a_resume_needs(train, run, command):
    ours = Path(train("ours", stop=7).output_dir)
    assert "checkpoint-3, checkpoint-6" in command("prune", ours, "--strip-state").stdout
    assert [path.parent.name for path in ours.glob("*/state")] == ["checkpoint-7"]
    assert ckpt.validate(ours).findings == ()
    assert ckpt.validate(ours / "checkpoint-6").resume.verdict == "weights-only"
    with refused("resume-weights-only"):
        ckpt_trainer.resume(ours / "checkpoint-6")
    with refused("wrong-kind"):
        ckpt.prune(run, keep=1)


def test_a_damaged_newest_checkpoint_does_not_stand_in_for_sound_ones(train):
    run = Path(train().output_dir)
    state = run / "checkpoint-9/state/rank-0.safetensors"
    state.write_bytes(state.read_bytes()[:-1] + b"?")
    ckpt.prune(run, keep=1)
    assert steps_in(run) == [6, 9]
