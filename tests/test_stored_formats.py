"""What each format version wrote still opens, merges and resumes. Those files are never edited."""

import shutil
from pathlib import Path

import pytest
import torch

import ckpt
import ckpt_trainer
from fixtures import elastic, tiny
from tests.helpers import refused

STORED = Path(__file__).parents[1] / "fixtures/stored"


@pytest.fixture(params=[1])
def stored(request, tmp_path):
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored")


def test_they_verify(stored):
    for name in ("run", "merged", "trainer/checkpoint-2"):
        assert ckpt.validate(stored / name, base=stored / "base").findings == ()
    assert ckpt_trainer.newest_checkpoint(stored / "trainer").endswith("checkpoint-2")


def test_a_merge_gives_the_stored_output_and_its_lineage_still_counts(stored, out):
    ckpt.merge(stored / "run", output=out)
    torch.testing.assert_close(tiny.read_tensors(out), tiny.read_tensors(stored / "merged"))
    with refused("already-merged"):
        ckpt.merge(stored / "run", base=stored / "merged", output=stored / "twice")


def test_the_run_resumes_to_the_stored_result(stored):
    """It was ZeRO-3 on two ranks. Another processor sums in another order, hence the tolerance."""
    expected = elastic.masters(stored / "run/checkpoint-4")
    overrides = ("zero_stage=0", "gradient_accumulation_steps=4")
    result = ckpt_trainer.resume(stored / "run/checkpoint-2", *overrides)
    torch.testing.assert_close(elastic.masters(result.checkpoint), expected, atol=1e-5, rtol=0)
