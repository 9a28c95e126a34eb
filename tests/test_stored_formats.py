"""What each format version wrote still opens, merges and resumes. Those files are never edited."""

import shutil
from pathlib import Path

import pytest
import torch

import ckpt
import ckpt_trainer
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.store.manifest import FORMAT
from fixtures import elastic, tiny
from tests.helpers import needs, refused

STORED = Path(__file__).parents[1] / "fixtures/stored"


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    if request.param == 2:  # a QLoRA on images
        needs("transformers>=5")
        import_bitsandbytes()
        pytest.importorskip("bitsandbytes")
    return shutil.copytree(STORED / f"format-{request.param}", tmp_path / "stored")


def test_they_verify(stored):
    for name in ("run", "merged"):
        assert ckpt.validate(stored / name, base=stored / "base").findings == ()


@pytest.mark.parametrize("stored", [1], indirect=True)  # the callback still writes that format
def test_a_trainers_checkpoint_verifies(stored):
    assert ckpt.validate(stored / "trainer/checkpoint-2", base=stored / "base").findings == ()
    assert ckpt_trainer.newest_checkpoint(stored / "trainer").endswith("checkpoint-2")


def test_a_merge_gives_the_stored_output_and_its_lineage_still_counts(stored, out):
    ckpt.merge(stored / "run", output=out)
    torch.testing.assert_close(tiny.read_tensors(out), tiny.read_tensors(stored / "merged"))
    with refused("already-merged"):
        ckpt.merge(stored / "run", base=stored / "merged", output=stored / "twice")


def test_the_run_resumes_to_the_stored_result(stored):
    """It was ZeRO on two ranks. Another processor sums in another order, hence the tolerance."""
    expected = elastic.masters(stored / "run/checkpoint-4")
    overrides = ("zero_stage=0", "gradient_accumulation_steps=4")
    result = ckpt_trainer.resume(stored / "run/checkpoint-2", *overrides)
    torch.testing.assert_close(elastic.masters(result.checkpoint), expected, atol=1e-5, rtol=0)


def test_only_a_lineage_with_a_rounded_base_needs_format_2(adapter, out):
    ckpt.merge(adapter, output=out)
    written = [out, STORED / "format-2/run/checkpoint-4"]
    assert [tiny.read_json(each / "ckpt.json")["format"] for each in written] == [1, 2]
