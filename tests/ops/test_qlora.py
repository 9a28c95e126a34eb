"""Merging an adapter that was trained on a base which bitsandbytes rounded as it loaded."""

import dataclasses

import peft
import pytest
import torch
import transformers

import ckpt
from ckpt.adapters import adapter as lora_adapter
from ckpt.engine import devices
from ckpt.formats import dtypes, values
from ckpt.formats.quantized import rounding
from ckpt.planning import base_model, qlora
from ckpt.planning.options import ReadOptions
from ckpt.store import manifest
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.strategies import tensors
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_tensors, codes, refused
from tests.ops.test_quantized import BITSANDBYTES, WHOLE_BLOCKS, quantize

bnb = pytest.importorskip("bitsandbytes")


@pytest.fixture
def base(tmp_path):
    return tiny.save_base(tmp_path / "base", **WHOLE_BLOCKS)


def train(folder, model, seed=1, *, in_4_bits=True, dtype=torch.float32, **lora):
    """Saves an adapter with the lineage that the trainer would give it. Returns the live model."""
    settings = BITSANDBYTES["nf4"] | {"bnb_4bit_compute_dtype": dtype}
    how = {"quantization_config": transformers.BitsAndBytesConfig(**settings)} if in_4_bits else {}
    live = transformers.AutoModelForCausalLM.from_pretrained(
        model, torch_dtype=dtype, device_map="cpu", **how
    )
    for module in live.modules():
        module.support_avx512bf16_for_cpu = False
    names = tuple(f"{n}.weight" for n, m in live.named_modules() if type(m) is bnb.nn.Linear4bit)
    record = manifest.Quantization(
        type="nf4",
        block_size=64,
        double_quantization=False,
        dtype=str(dtype).removeprefix("torch."),
        matrices=names,
        transposed=names if live.config.model_type == "gpt2" else (),
    )
    live = tiny.adapt(live, seed, **lora)
    live.save_pretrained(folder)
    identity = lora_adapter.read(Checkpoint.at(folder)).id
    stage = manifest.Stage(identity, str(folder), quantization=record if in_4_bits else None)
    lineage = opened(model).lineage.then(stage)
    (folder / "ckpt.json").write_bytes(manifest.Manifest("adapter", lineage).encode())
    return live


def opened(model):
    return base_model.open_base_model(Checkpoint.at(model), ReadOptions())


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("loaded", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_gives_the_values_of_bitsandbytes(stored, loaded, monkeypatch):
    monkeypatch.setattr(values, "CHUNK_ELEMENTS", 4096)
    torch.manual_seed(0)
    matrix = torch.randn(301, 202) * torch.logspace(-7, 2, 301)[:, None]
    matrix[5] = 0
    matrix.view(-1)[:64] = 0  # a block of ties, at a scale of 1
    matrix[0, :16] = torch.tensor([1, *(rounding.NF4[1:] + rounding.NF4[:-1]) / 2])
    matrix = matrix.to(stored)
    packed = bnb.functional.quantize_4bit(matrix.to(loaded), quant_type="nf4")
    expected = bnb.functional.dequantize_4bit(*packed).flatten().float()

    dtype = dtypes.BY_NAME[str(loaded).removeprefix("torch.")]
    rounded = rounding.rounded_to_nf4(tensors.lazy(matrix), 64, dtype)

    for start, length in [(0, len(expected)), (1, 1), (63, 9000), (len(expected) - 5, 5)]:
        got = torch.from_numpy(values.floats(rounded, start, length))
        assert got.equal(expected[start : start + length])


@pytest.mark.parametrize(("kind", "target"), [("llama", "q_proj"), ("gpt2", "c_attn")])
def test_the_merge_is_the_model_that_was_trained(kind, target, tmp_path, out):
    base, adapter = tiny.save_base(tmp_path / "base", kind, **WHOLE_BLOCKS), tmp_path / "adapter"
    live = train(adapter, base, target_modules=[target])

    result = ckpt.merge(adapter, output=out, verify=True)

    assert_computes(out, live)
    assert any("to NF4 first" in note for note in result.notes)
    assert result.findings == ()
    assert ckpt.diff(base, out, with_adapters=[adapter]).audit.ok


def test_the_flag_merges_into_the_original_weights(base, tmp_path, out):
    adapter = tmp_path / "adapter"
    train(adapter, base)

    result = ckpt.merge(adapter, output=out, unrounded_base=True, verify=True)

    assert_computes(out, peft.PeftModel.from_pretrained(tiny.load(base), adapter))
    assert any("unrounded" in note for note in result.notes)
    assert manifest.read(out).lineage.adapters[0].quantization is None
    assert ckpt.diff(base, out, with_adapters=[adapter]).audit.ok
    assert not ckpt.diff(base, base, with_adapters=[adapter]).audit.ok


def test_the_values_under_the_adapter_are_not_rounded_to_the_dtype_of_the_base(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16, **WHOLE_BLOCKS)
    live = train(tmp_path / "adapter", base)
    ckpt.merge(tmp_path / "adapter", output=out, dtype="float32")
    assert_computes(out, live)


def test_verifying_notices_a_base_that_was_not_rounded(base, tmp_path, out, monkeypatch):
    train(tmp_path / "adapter", base)
    monkeypatch.setattr(qlora, "rounded_to_nf4", lambda matrix, *_: matrix)
    with refused("verify-failed", "from PEFT's merge"):
        ckpt.merge(tmp_path / "adapter", output=out, verify=True)


@pytest.mark.parametrize(("first", "second"), [(True, False), (False, True), (True, True)])
def test_two_stages(first, second, tmp_path, out, monkeypatch):
    monkeypatch.setattr(devices.Cpu, "block_bytes", 600)  # which cuts through the blocks of 64
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16, **WHOLE_BLOCKS)
    one, two, between = tmp_path / "one", tmp_path / "two", tmp_path / "between"
    train(one, base, in_4_bits=first, dtype=torch.bfloat16)
    ckpt.merge(one, output=between, unrounded_base=second)  # as the trainer does for `after`
    train(two, between, 2, in_4_bits=second, dtype=torch.bfloat16)

    ckpt.merge(two, output=tmp_path / "in-turn")
    assert ckpt.merge(one, two, output=out, verify=True).findings == ()

    assert_same_tensors(out, tmp_path / "in-turn")
    stacked = ckpt.stack(one, two, output=tmp_path / "stack")
    assert codes(stacked) == ({"stack-inexact"} if second else set())
    assert bool(manifest.read(tmp_path / "stack").lineage.adapters[-1].quantization) != second


def test_a_stack_on_a_rounded_base_merges_into_that(base, tmp_path, out):
    train(tmp_path / "one", base)
    ckpt.merge(tmp_path / "one", output=tmp_path / "between")
    live = train(tmp_path / "two", tmp_path / "between", 2, in_4_bits=False)
    ckpt.stack(tmp_path / "one", tmp_path / "two", output=tmp_path / "stack")
    ckpt.merge(tmp_path / "stack", output=out)
    assert_computes(out, live)

    ckpt.merge(tmp_path / "one", output=tmp_path / "other", unrounded_base=True)
    moved = ckpt.merge(tmp_path / "two", base=tmp_path / "other", dry_run=True)
    assert "on rounded weights" in moved.findings[0].message
    assert [f.code for f in qlora.erased_by_rounding(opened(out), [])] == ["rounding-loss"]
    assert not list(qlora.erased_by_rounding(opened(tmp_path / "other"), []))


def test_serving_and_auditing_know_of_the_rounding(base, tmp_path):
    train(tmp_path / "adapter", base)
    checked = ckpt.validate(tmp_path / "adapter", target="vllm")
    assert (checked.serving.verdict, codes(checked)) == ("loses", {"serving-loses"})
    audit = ckpt.diff(base, base, with_adapters=[tmp_path / "adapter"]).audit
    assert {fault.problem for fault in audit.faults} == {"the update was not applied"}


def test_a_later_stage_is_served_only_on_the_earlier_ones(base, tmp_path, out):
    train(tmp_path / "first", base, in_4_bits=False)
    ckpt.merge(tmp_path / "first", output=out)
    train(tmp_path / "second", out, seed=2, in_4_bits=False)
    assert ckpt.validate(tmp_path / "second", target="vllm").serving.verdict == "works"
    assert ckpt.validate(tmp_path / "second", base=base, target="vllm").serving.verdict == "loses"


def test_a_base_that_is_stored_in_4_bits(base, tmp_path, out):
    live = train(tmp_path / "adapter", base)
    quantize(base, tmp_path / "q", "nf4")
    result = ckpt.merge(tmp_path / "adapter", base=tmp_path / "q", output=out)
    assert codes(result) == {"quantized-base"}
    assert_computes(out, live)


def test_4_bit_bases_are_told_apart_by_their_decoded_weights(base, tmp_path):
    quantize(base, tmp_path / "q", "nf4")
    train(tmp_path / "adapter", tmp_path / "q", in_4_bits=False)
    tiny.edit_tensors(base, lambda all_: {n: -t if "proj" in n else t for n, t in all_.items()})
    quantize(base, tmp_path / "other", "nf4")
    assert ckpt.merge(tmp_path / "adapter", dry_run=True).findings == ()
    with refused("base-mismatch", "fingerprints differ"):
        ckpt.merge(tmp_path / "adapter", base=tmp_path / "other", dry_run=True)


def test_a_base_without_the_rounded_matrices_is_refused(base, tmp_path):
    train(tmp_path / "adapter", base)
    record = manifest.read(tmp_path / "adapter").lineage.adapters[0].quantization
    with refused("base-mismatch", "absent.weight"):
        other = dataclasses.replace(record, matrices=("absent.weight",))
        qlora.round_weights(opened(base).draft(), other, "adapter")
