"""Nothing is deleted or replaced without proof that it is ours, and as we left it."""

import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import ckpt
import ckpt_trainer
from fixtures import faults, tiny, training
from fixtures.training import everything_in
from tests.helpers import assert_same_tensors, contents, refused


@pytest.fixture(scope="module")
def finished(originals, tmp_path_factory):
    """The settings of a run of ours, which has checkpoints at steps 2, 4, 6 and 8."""
    settings = training.settings(tmp_path_factory.mktemp("ours"), originals / "base")
    settings |= {"max_steps": 8, "save_steps": 2}
    ckpt_trainer.train(settings)
    return settings


@pytest.fixture
def ours(finished, tmp_path):
    return shutil.copytree(finished["output_dir"], tmp_path / "ours")


def names_in(folder, pattern="checkpoint-*"):
    return sorted(path.name for path in folder.glob(pattern))


class TestPruning:
    def test_a_link_is_no_checkpoint(self, ours):
        (ours / "checkpoint-9999").symlink_to("checkpoint-8")
        assert [row.step for row in ckpt.inspect(ours).checkpoints] == [2, 4, 6, 8]
        assert "is a link" in " ".join(ckpt.prune(ours, keep=1).notes)
        assert names_in(ours) == ["checkpoint-8", "checkpoint-9999"]
        assert ckpt.validate(ours / "checkpoint-9999").ok

    def test_a_renamed_copy_has_the_step_of_its_manifest(self, ours, out):
        shutil.copytree(ours / "checkpoint-2", ours / "checkpoint-9999")
        assert ckpt.merge(ours, output=out).adapters == (str(ours / "checkpoint-8"),)
        assert ckpt_trainer.resume(ours).checkpoint == str(ours / "checkpoint-8")
        ckpt.prune(ours, keep=1)
        assert names_in(ours) == ["checkpoint-8", "checkpoint-9999"]

    def test_a_renamed_copy_in_a_trainers_run_has_the_step_of_its_log(self, run, out):
        shutil.copytree(run / "checkpoint-2", run / "checkpoint-9999")
        assert ckpt.merge(run, output=out).adapters == (str(run / "checkpoint-6"),)
        assert ckpt_trainer.newest_checkpoint(run) == str(run / "checkpoint-6")

    @pytest.mark.parametrize("to", ["checkpoint-4", "checkpoint-4/adapter_model.safetensors"])
    @pytest.mark.parametrize("name", ["best", "exports/best"])
    def test_what_a_link_leads_to_is_kept(self, name, to, ours):
        (ours / name).parent.mkdir(exist_ok=True)
        (ours / name).symlink_to(ours / to)
        assert f"{name} links to it" in " ".join(ckpt.prune(ours, keep=1).notes)
        assert names_in(ours) == ["checkpoint-4", "checkpoint-8"]

    def test_a_checkpoint_of_another_run_is_not_the_newest(self, ours, finished, tmp_path, out):
        other = {**finished, "output_dir": tmp_path / "other", "max_steps": 10, "save_steps": 10}
        shutil.copytree(ckpt_trainer.train(other).checkpoint, ours / "checkpoint-10")
        assert ckpt.merge(ours, output=out).adapters == (str(ours / "checkpoint-8"),)

    def test_checkpoints_that_were_moved_and_linked_back_still_resume(self, ours, tmp_path):
        for name in names_in(ours):
            (ours / name).symlink_to((ours / name).rename(tmp_path / name))
        result = ckpt_trainer.resume(ours, "max_steps=10", "save_total_limit=1")
        assert result.resumed_from == str(ours / "checkpoint-8")
        assert len(names_in(ours)) == 5
        assert all(ckpt.validate(ours / name).ok for name in names_in(ours))

    def test_a_run_with_only_dangling_links_does_not_start_again(self, ours, tmp_path):
        for name in names_in(ours):
            shutil.rmtree(ours / name)
            (ours / name).symlink_to(tmp_path / "unmounted" / name)
        with refused("file-corrupt", "never silently started again"):
            ckpt_trainer.resume(ours)


class TestTheRunFolder:
    @pytest.mark.parametrize(
        "name", [".last.ckpt-backup", ".checkpoint-8.ckpt-writing-0123abcd", ".x.ckpt-replaced-1"]
    )
    def test_a_name_like_a_leftover_proves_nothing(self, name, ours):
        (ours / name).mkdir()
        (ours / name / "notes.txt").write_text("mine")
        ckpt.prune(ours, keep=1)
        ckpt_trainer.resume(ours, "max_steps=9")
        assert (ours / name / "notes.txt").read_text() == "mine"

    @pytest.mark.parametrize("is_copied_from_a_run", [False, True])
    def test_a_comment_makes_no_run(self, is_copied_from_a_run, finished, tmp_path, monkeypatch):
        project = tmp_path / "project"
        (project / "tokenized/train").mkdir(parents=True)
        (project / "tokenized/train/mine.txt").write_text("mine")
        (project / "metrics.jsonl").write_text('{"step": 5, "bleu": 31}\n')
        (project / "config.yaml").write_text(f"# ckpt train config.yaml\n{yaml.dump(finished)}")
        if is_copied_from_a_run:
            shutil.copy(Path(finished["output_dir"], "config.yaml"), project)
        before = contents(project)
        monkeypatch.chdir(project)
        with refused("not-found"):
            ckpt_trainer.resume()
        with refused("output-exists"):
            ckpt_trainer.train("config.yaml", "output_dir=.", resume=True)
        assert contents(project) == before

    def test_a_resume_keeps_what_was_added_to_the_runs_own_files(self, ours):
        edited = (ours / "config.yaml").read_text() + "# the rate was too high\n"
        (ours / "config.yaml").write_text(edited)
        with (ours / "metrics.jsonl").open("a") as log:
            log.write('{"step": 8, "bleu": 31}\n')
        (ours / "tokenized/train/summary.json").write_text("mine")
        ckpt_trainer.resume(ours / "checkpoint-6", "max_steps=9")
        kept = [each for each in contents(ours).values() if each]
        assert {edited.encode(), b"mine"} <= set(kept)
        assert (ours / "metrics.jsonl").read_text().count('"step": 8,') == 2

    def test_a_link_with_the_next_checkpoints_name_costs_no_save(self, ours):
        (ours / "checkpoint-10").symlink_to("checkpoint-2")
        result = ckpt_trainer.resume(ours, "max_steps=10")
        assert ckpt.inspect(result.checkpoint).training.step == 10
        assert [link.readlink() for link in ours.glob("set-aside-*")] == [Path("checkpoint-2")]


class TestForce:
    @pytest.mark.parametrize("force", [False, True])
    @pytest.mark.parametrize("name", ["checkpoint-2", "checkpoint-12", "tokenized/train"])
    def test_a_runs_folders_are_never_an_output(self, name, force, ours):
        before = contents(ours)
        with refused("output-exists") as caught:
            ckpt.merge(ours, output=ours / name, force=force)
        assert "--force" not in caught.value.fix
        assert contents(ours) == before

    def test_an_input_that_is_read_through_links(self, adapter, tmp_path, out):
        ckpt.merge(adapter, output=out)
        tiny.save_adapter(tmp_path / "second", out, seed=2)
        shutil.copytree(out, tmp_path / "view", copy_function=os.symlink)
        before = contents(out)
        with refused("output-exists", "the input"):
            ckpt.merge(tmp_path / "second", base=tmp_path / "view", output=out, force=True)
        assert contents(out) == before

    @pytest.mark.parametrize(
        "change",
        [
            faults.setting("generation_config.json", temperature=0.5),
            lambda folder: faults.flip_a_bit(folder / "model.safetensors"),
            lambda folder: (folder / "results").mkdir(),
            lambda folder: (folder / "data").symlink_to(folder.parent),
        ],
        ids=["edited", "same-size", "folder", "link"],
    )
    def test_what_the_user_edited_or_added(self, change, adapter, out):
        ckpt.merge(adapter, output=out)
        change(out)
        before = contents(out)
        with refused("output-exists", "not as ckpt wrote it"):
            ckpt.merge(adapter, output=out, force=True, dtype="bf16")
        assert contents(out) == before

    def test_nothing_is_replaced_through_a_link(self, adapter, tmp_path, out):
        ckpt.merge(adapter, output=out)
        (tmp_path / "latest").symlink_to(out)
        with refused("output-exists", "link"):
            ckpt.merge(adapter, output=tmp_path / "latest", force=True)


class TestAnOutputFolderThatExists:
    def test_it_keeps_its_mode(self, adapter, out):
        out.mkdir(mode=0o700)
        for force in (False, True):
            ckpt.merge(adapter, output=out, force=force)
            assert stat.S_IMODE(out.stat().st_mode) == 0o700

    def test_a_shell_in_it_sees_the_result(self, adapter, tmp_path, out, monkeypatch):
        ckpt.merge(adapter, output=tmp_path / "expected")
        out.mkdir()
        monkeypatch.chdir(out)
        for force in (False, True):
            ckpt.merge(adapter, output=".", force=force)
            assert contents(Path()) == contents(tmp_path / "expected")

    def test_it_may_be_a_mount_point(self, adapter, tmp_path, out):
        ckpt.merge(adapter, output=tmp_path / "expected")
        out.mkdir()
        if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", out], capture_output=True).returncode:
            pytest.skip("cannot mount a file system")
        try:
            (out / "lost+found").mkdir()
            for force in (False, True):
                ckpt.merge(adapter, output=out, force=force)
                assert_same_tensors(out, tmp_path / "expected")
            assert (out / "lost+found").is_dir()
        finally:
            subprocess.run(["umount", out], check=True)


class TestPrinting:
    @pytest.mark.parametrize(
        ("stop", "nproc"),
        [(signal.SIGINT, 1), pytest.param(signal.SIGHUP, 2, marks=pytest.mark.slow)],
    )
    def test_a_signal_saves_although_the_pipe_is_dead(self, stop, nproc, finished, tmp_path):
        settings = {**finished, "output_dir": str(tmp_path / "run"), "logging_steps": 1}
        (tmp_path / "c.yaml").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "ckpt", "train", tmp_path / "c.yaml", f"--nproc={nproc}"]
        process = subprocess.Popen(
            [*command, "max_steps=100000", "save_steps=100000"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL),
        )
        try:
            assert any(line.startswith(b"step 2/") for line in process.stdout)
            process.stdout.close()  # as `tee` does, which gets the signal too
            process.send_signal(stop)
            assert process.wait(120) == 0
        finally:
            process.kill()
        assert ckpt.validate(tmp_path / "run").resume.verdict == "exactly"

    def test_a_listener_that_cannot_print_costs_no_save(self, finished, tmp_path):
        def on_event(event):
            if event.step == 2:
                signal.raise_signal(signal.SIGUSR1)
            if event.step > 2:
                raise BrokenPipeError

        settings = {**finished, "output_dir": tmp_path / "run", "save_steps": 100}
        with pytest.warns(UserWarning, match="BrokenPipeError"):
            result = ckpt_trainer.train(settings, on_event=on_event)
        assert Path(result.checkpoint).name == "checkpoint-3"


_FILE_NAMES = [
    "notes.txt",
    ".last.ckpt-backup",
    "results/scores.json",
    "state/mine.bin",
    "tokenized/mine/tokens.bin",
    "tokenized/train/mine.txt",
    "parents/mine.txt",
    ".checkpoint-2.ckpt-removing-0123abcd/mine",
    ".out.ckpt-writing-0123abcd/ckpt-scratch",
    ".out.ckpt-replaced-0123abcd/model.safetensors",
    ".ckpt-writing-0123abcd/new/mine",
    ".start.ckpt-merged/mine",
]
_FOLDER_NAMES = ["best", "checkpoint-9999", "checkpoint-1", "checkpoint-10", "checkpoint-04"]


def scatter(draw, run, output):
    """Returns what must survive: the bytes of files, and the bytes that each link leads to."""
    checkpoints, kept, links = sorted(run.glob("checkpoint-*")), [], {}
    for number in range(draw.randrange(2, 6)):
        file = draw.choice([run, run, output, output.parent, *checkpoints]) / draw.choice(
            _FILE_NAMES
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            file.write_bytes(f"added {number}".encode())
            kept.append(file.read_bytes())
    if draw.random() < 0.5:
        edited = draw.choice([output, *checkpoints[:-1]]) / "tokenizer.json"
        edited.write_bytes(edited.read_bytes().replace(b"\n", b" "))
        kept.append(edited.read_bytes())
    for name in draw.sample(_FOLDER_NAMES, 2):
        original = draw.choice(checkpoints)
        if draw.random() < 0.5:
            (run / name).symlink_to(draw.choice([original, Path(original.name)]))
        else:
            shutil.copytree(original, run / name)
        links[(run / name).lstat().st_ino] = (original / "adapter_model.safetensors").read_bytes()
    return kept, links


@pytest.mark.parametrize("seed", range(12))
def test_no_command_loses_what_users_scatter(seed, ours, tmp_path):
    draw, output = random.Random(seed), tmp_path / "outputs/out"
    ckpt.merge(ours, output=output)
    kept, links = scatter(draw, ours, output)

    def replace_output(write):
        try:
            write(ours, output=output, force=True)
        except ckpt.CkptError as error:
            assert error.code == "output-exists"

    commands = [
        lambda: ckpt.prune(ours, keep=draw.choice([1, 2])),
        lambda: ckpt_trainer.resume(ours, "max_steps=12", "save_total_limit=1", "max_length=99"),
        *(lambda w=w: replace_output(w) for w in (ckpt.merge, ckpt.recover, ckpt.stack)),
        lambda: replace_output(ckpt.consolidate),
    ]
    draw.shuffle(commands)
    for command in commands:
        command()
    newest = everything_in(ours / "checkpoint-12")
    assert ckpt.validate(ours / "checkpoint-12").resume.verdict == "exactly"
    ckpt.prune(ours, keep=1, strip_state=True)

    assert set(kept) <= set(contents(tmp_path).values())
    survivors = {entry.lstat().st_ino: entry for entry in ours.iterdir()}
    for inode, weights in links.items():
        assert (survivors[inode] / "adapter_model.safetensors").read_bytes() == weights
    assert ckpt.validate(ours / "checkpoint-12").ok
    assert everything_in(ours / "checkpoint-12").items() <= newest.items()
