import shutil

import pytest

import ckpt
from fixtures import tiny
from tests.helpers import assert_same_tensors, refused


def test_merge_typed_in_a_run_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(run)
    result = ckpt.merge()
    assert result.adapters == ("checkpoint-6",)
    assert "newest whole" in result.notes[0]
    # A name that Trainer's rotation of checkpoint-* does not take for its own.
    assert result.output == "merged-checkpoint-6"
    assert ckpt.merge(dry_run=True, force=True).adapters == result.adapters


def test_steps_are_numbers_and_a_cut_off_save_is_skipped(run):
    shutil.copytree(run / "checkpoint-4", run / "checkpoint-10")
    shutil.copytree(run / "checkpoint-6", run / "checkpoint-12")
    (run / "checkpoint-12/trainer_state.json").unlink()
    tiny.edit_json(
        run / "checkpoint-10/trainer_state.json",
        global_step=10,
        best_model_checkpoint="C:\\x\\checkpoint-2",
    )
    result = ckpt.merge(run, dry_run=True)
    assert result.adapters == (str(run / "checkpoint-10"),)
    assert "checkpoint-12" in result.notes[1]
    assert "best checkpoint is" in result.notes[2]


def test_final_weights_come_before_checkpoints(run):
    for file in (run / "checkpoint-6").glob("adapter_*"):
        shutil.copy(file, run)
    assert ckpt.merge(run, dry_run=True).adapters == (str(run),)


def test_the_only_adapter_below_is_taken_and_several_are_listed(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert ckpt.merge(dry_run=True).adapters == ("adapter",)
    shutil.copytree(adapter, tmp_path / "my runs/second")
    with refused("ambiguous", "ckpt merge 'my runs/second'"):
        ckpt.merge()


def test_a_named_adapter(adapter, base, tmp_path, out):
    both = tmp_path / "both"
    shutil.copytree(adapter, both / "chat")
    tiny.save_adapter(both / "math", base, seed=9)
    ckpt.merge(both, adapter_name="math", output=out)
    ckpt.merge(both / "math")
    assert_same_tensors(out, both / "math-merged")
    with refused("not-found", "typo"):
        ckpt.merge(adapter, adapter_name="typo")


@pytest.mark.parametrize("recorded", ["base", "./base", ".\\base"])
def test_a_relative_base_is_found_from_where_training_started(recorded, adapter, base, monkeypatch):
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=recorded)
    monkeypatch.chdir(adapter)
    result = ckpt.merge()
    assert (result.base, result.output) == (str(base), str(adapter) + "-merged")


def test_inputs_of_the_wrong_kind(adapter, base, tmp_path):
    with refused("wrong-kind", "whole model"):
        ckpt.merge(base)
    with refused("wrong-kind", "is an adapter"):
        ckpt.merge(adapter, base=adapter)
    with refused("not-found"):
        ckpt.merge(tmp_path / "typo")
