"""Which weights a run stands for, when it has some at its top and went on afterwards."""

import os
import shutil

import pytest

import ckpt
from fixtures import tiny

WEIGHTS = "adapter_model.safetensors"


def save_at_top(run, step, *, with_state=False):
    names = ["adapter_config.json", WEIGHTS, "training_args.bin"]
    for name in names + (["trainer_state.json"] if with_state else []):
        shutil.copy(run / f"checkpoint-{step}" / name, run)


def picked(run):
    return ckpt.merge(run, dry_run=True).adapters[0]


@pytest.mark.parametrize("evidence", ["its log", "an older checkpoint", "a finished run"])
def test_top_weights_from_before_a_resume_are_passed_over(evidence, run):
    save_at_top(run, 4, with_state=evidence == "its log")
    if evidence != "an older checkpoint":
        shutil.rmtree(run / "checkpoint-4")
    if evidence == "a finished run":
        os.utime(run / "checkpoint-6" / WEIGHTS)
    result = ckpt.merge(run, dry_run=True)
    assert result.adapters == (str(run / "checkpoint-6"),)
    assert str(run / WEIGHTS) in " ".join(result.notes)
    assert ckpt.diff(run / WEIGHTS, run).changed


def test_the_last_or_the_best_weights_at_the_top_are_final(run):
    save_at_top(run, 6)
    assert picked(run) == str(run)
    save_at_top(run, 2)
    best = str(run / "checkpoint-2")
    tiny.edit_json(run / "checkpoint-6/trainer_state.json", best_model_checkpoint=best)
    assert picked(run) == str(run)


def test_in_a_run_that_stopped_between_checkpoints_the_times_decide(run):
    save_at_top(run, 6)
    shutil.rmtree(run / "checkpoint-6")
    newest = (run / "checkpoint-4" / WEIGHTS).stat().st_mtime
    os.utime(run / WEIGHTS, (newest - 1, newest - 1))  # as after a copy
    assert picked(run) == str(run)
    os.utime(run / WEIGHTS, (newest - 3600, newest - 3600))
    assert picked(run) == str(run / "checkpoint-4")


def test_an_adapter_that_is_picked_by_name_is_called_by_it(run):
    save_at_top(run, 6)
    shutil.copytree(run / "checkpoint-6", run / "ref", ignore=shutil.ignore_patterns("*.p*"))
    notes = ckpt.merge(run, adapter_name="ref", dry_run=True).notes
    assert notes[0].startswith("Using the adapter ref")
