import json
import shutil

import pytest

import ckpt
from ckpt.checks import runs
from ckpt.store.history import History
from fixtures import faults, tiny
from tests.helpers import codes


def test_a_healthy_run_resumes_exactly_from_its_newest(run, command):
    result = ckpt.validate(run)
    assert (result.findings, result.resume.verdict) == ((), "exactly")
    assert (
        f"trainer.train(resume_from_checkpoint={str(run / 'checkpoint-6')!r})"
        in command("validate", run).stdout
    )


@pytest.mark.parametrize(
    ("gone", "code", "verdict"),
    [
        ("rng_state.pth", "resume-rng", "approximately"),
        ("scheduler.pt", "resume-scheduler", "approximately"),
        ("optimizer.pt", "resume-weights-only", "weights-only"),
        ("trainer_state.json", "save-incomplete", "not-at-all"),
    ],
)
def test_a_checkpoint_without_part_of_its_state(gone, code, verdict, run):
    (run / "checkpoint-6" / gone).unlink()
    alone = ckpt.validate(run / "checkpoint-6")
    assert (codes(alone), alone.resume.verdict) == ({code}, verdict)
    assert bool(alone.resume.lost) == (verdict != "not-at-all")
    whole_run = ckpt.validate(run)
    assert (codes(whole_run), whole_run.resume.checkpoint) == (
        {"save-incomplete"},
        str(run / "checkpoint-4"),
    )


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("file-corrupt", lambda folder: faults.flip_a_bit(folder / "optimizer.pt")),
        ("file-truncated", faults.rewritten("optimizer.pt", lambda data: data[:2000])),
        ("file-empty", faults.rewritten("trainer_state.json", lambda _: b"")),
        ("tensor-nonfinite", faults.tensors(lambda _, t: t / 0)),
    ],
)
def test_damage_is_grouped_and_points_to_the_newest_sound_checkpoint(code, fault, run):
    fault(run / "checkpoint-6")
    fault(run / "checkpoint-4")
    for path in (run, run / "checkpoint-6"):
        (found,) = (each for each in ckpt.validate(path).findings if each.severity == "error")
        assert found.code == code
        assert str(run / "checkpoint-2") in found.fix
    assert ckpt.validate(run).resume.checkpoint == str(run / "checkpoint-2")


def test_a_finished_run_whose_old_state_was_deleted_is_healthy(run):
    for file in ("adapter_model.safetensors", "adapter_config.json", "trainer_state.json"):
        shutil.copy(run / "checkpoint-6" / file, run)
    (run / "checkpoint-4/optimizer.pt").unlink()
    assert ckpt.validate(run).findings == ()
    for checkpoint in run.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    result = ckpt.validate(run)
    assert (result.findings, result.resume) == ((), None)


def test_a_run_with_a_learning_rate_of_zero(base, tmp_path):
    stuck = tiny.train_run(tmp_path / "stuck", base, learning_rate=0.0)
    assert codes(ckpt.validate(stuck)) == {"adapter-untrained", "adapter-unchanged", "loss-flat"}
    tiny.edit_json(stuck / "checkpoint-2/trainer_state.json", global_step=0, log_history=[])
    assert ckpt.validate(stuck / "checkpoint-2").findings == ()


FALLING = [2 - n / 40 + 0.05 * (n % 3) for n in range(40)]


@pytest.mark.parametrize(
    ("metric", "series", "jumps"),
    [
        ("loss", FALLING, False),
        ("loss", [*FALLING, 9, *FALLING[-5:]], False),
        ("loss", FALLING + FALLING, True),
        ("learning_rate", [0, 5, 10, 8, 6, 4, 2, 0.1, 10, 8, 6], False),
        ("learning_rate", [0, 5, 10, 9, 8, 7, 6, 10, 9, 8], True),
        ("learning_rate", [0, 5, 10, 8, 6, 4, 2, 6.7, 6, 5.3], False),  # the run was extended
        ("learning_rate", [10, 7.5, 5, 2.5, 10.5, 10.4, 10.3], False),
        ("learning_rate", [0, 5, 10, 9, 8, 7, 0, 5, 10], True),
    ],
)
def test_jumps_in_the_log(metric, series, jumps):
    history = History(
        len(series), None, tuple({"step": n, metric: v} for n, v in enumerate(series)), None
    )
    assert [each.code for each in runs.log_findings(history, "run")] == ["history-jump"] * jumps


@pytest.mark.parametrize(
    ("file", "content", "command_start"),
    [
        ("trainer_log.jsonl", {}, "llamafactory-cli train"),
        ("args.json", {"swift_version": "4.6", "hub_token": "hf_secret"}, "swift sft"),
        ("sft_args.json", {"model_id_or_path": "x", "hub_token": "hf_secret"}, "swift sft"),
    ],
)
def test_each_trainer_gets_its_own_resume_command(file, content, command_start, run, command):
    (run / file).write_text(json.dumps(content))
    assert ckpt.validate(run).resume.command.startswith(command_start)
    printed = command("validate", run, "--json").output + command("inspect", run, "--json").output
    assert "hf_secret" not in printed


def test_ms_swift_2s_own_adapter_format(adapter, base, originals, tmp_path, out):
    folder = tmp_path / "output/model/v0/checkpoint-8"
    shutil.copytree(adapter, folder / "default")
    tiny.rename_tensors(
        folder / "default",
        lambda k: k.removeprefix("base_model.model.").replace(".weight", ".default.weight"),
    )
    tiny.edit_json(
        folder / "default/adapter_config.json",
        swift_type="LORA",
        base_model_name_or_path=None,
        lorap_emb_lr=1e-6,
    )
    (folder / "sft_args.json").write_text(json.dumps({"model_id_or_path": str(base)}))
    result = ckpt.validate(folder)
    assert (result.findings, result.base) == ((), str(base))
    ckpt.merge(tmp_path / "output", output=out)
    assert ckpt.diff(base, out, with_adapters=[originals / "adapter"]).audit.ok
