"""What a run fetches, sets and says, according to where it runs."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import ckpt
from ckpt.store import manifest
from fixtures import tiny
from tests.helpers import refused


@pytest.fixture
def two_revisions(base, tmp_path, monkeypatch):
    """A Hub cache with other weights on a branch than on main. Gives the branch's commit."""
    repo = tmp_path / "cache/models--example--tiny"
    (repo / "refs").mkdir(parents=True)
    for name, commit in (("main", "a" * 40), ("older", "b" * 40)):
        (repo / "refs" / name).write_text(commit)
    shutil.copytree(base, repo / "snapshots" / ("a" * 40))
    tiny.save_base(repo / "snapshots" / ("b" * 40), seed=5)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return "b" * 40


def test_model_kwargs_revision_is_the_one_that_trains(two_revisions, train):
    short = {"max_steps": 2, "warmup_steps": 0}
    asked = train(model_name_or_path="example/tiny", model_kwargs={"revision": "older"}, **short)
    named = train("named", model_name_or_path="example/tiny@older", **short)
    assert manifest.read(Path(asked.checkpoint)).training.start.revision == two_revisions
    assert (
        asked.loss == named.loss != train("main", model_name_or_path="example/tiny", **short).loss
    )
    with refused("config-invalid", "two revisions"):
        train("both", model_name_or_path="example/tiny@main", model_kwargs={"revision": "older"})


def test_a_subfolder_on_the_hub_gets_the_command_that_downloads_it(train):
    with refused("not-found", "subfolder") as caught:
        ckpt.inspect("example/tiny/stage2")
    assert "hf download example/tiny --include 'stage2/*'" in caught.value.fix
    with refused("config-invalid", "subfolder") as caught:
        train(model_name_or_path="example/tiny", model_kwargs={"subfolder": "stage2"})
    assert "hf download" in caught.value.fix


def test_full_determinism_reaches_flash_attention(train, monkeypatch):
    monkeypatch.setenv("FLASH_ATTENTION_DETERMINISTIC", "0")
    train(full_determinism=True, max_steps=2)
    assert os.environ["FLASH_ATTENTION_DETERMINISTIC"] == "1"


def test_a_run_does_not_silence_its_callers_warnings(train):
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        train(max_steps=2)
        warnings.warn_explicit("the caller's", FutureWarning, "c10d.py", 1, "torch.distributed")
    assert "the caller's" in [str(each.message) for each in shown]


def test_a_mac_is_told_that_its_gpu_is_not_used(train, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    notes = []
    train(use_cpu=False, max_steps=2, notes=notes)
    assert any("MPS" in note for note in notes)
