from pathlib import Path

import pytest
import torch

import ckpt
from ckpt.store import fingerprint
from ckpt.store.checkpoint import Checkpoint
from fixtures import tiny


def verdict(first, second):
    return fingerprint.compare(
        *(fingerprint.take(Checkpoint.at(f).tensors) for f in (first, second))
    )


def check_same_after_conversions_and_different_after_a_merge(base, folder):
    model = tiny.load(base)
    model.save_pretrained(folder / "fp32", max_shard_size=model.num_parameters())
    (folder / "bin").mkdir()
    torch.save(model.state_dict(), folder / "bin/pytorch_model.bin")
    tiny.load(base).half().save_pretrained(folder / "fp16")
    tiny.load(base).bfloat16().save_pretrained(
        folder / "bf16", max_shard_size=model.num_parameters()
    )
    copies = [base, *(folder / name for name in ("fp32", "bin", "fp16", "bf16"))]
    assert {verdict(first, second) for first in copies for second in copies} == {"same"}

    tiny.adapt(model, strength=0.002).save_pretrained(folder / "adapter")
    ckpt.merge(folder / "adapter", base=base, output=folder / "merged")
    assert {verdict(copy, folder / "merged") for copy in copies} == {"different"}


def test_a_tiny_model(base, tmp_path):
    check_same_after_conversions_and_different_after_a_merge(base, tmp_path)


@pytest.mark.hub
def test_smollm2(download, tmp_path):
    base = Path(download("HuggingFaceTB/SmolLM2-135M-Instruct"))
    check_same_after_conversions_and_different_after_a_merge(base, tmp_path)


def test_other_shapes_differ_and_other_names_say_nothing(base, tmp_path):
    assert verdict(base, tiny.save_base(tmp_path / "wide", hidden_size=64)) == "different"
    renamed = tiny.save_base(tmp_path / "renamed")
    tiny.rename_tensors(renamed, lambda name: f"language_model.{name}")
    assert verdict(base, renamed) == "not-comparable"


def test_the_sample_is_a_stored_format(tmp_path):
    torch.save({"w": torch.arange(1000.0).view(10, 100)}, tmp_path / "pytorch_model.bin")
    shape, sample = fingerprint.take(Checkpoint.at(tmp_path).tensors)["samples"]["w"].split()
    assert (shape, fingerprint._decode(sample)[::8].tolist()) == ("10x100", [365, 533, 785])
