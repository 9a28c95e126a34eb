"""Quantized bases, against bitsandbytes' and torch's own arithmetic."""

import peft
import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from ckpt.formats import quantized, values, weights
from ckpt_trainer.strategies import tensors
from fixtures import tiny, training
from tests.helpers import assert_computes, codes, load_adapter, refused

FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.float32}
BITSANDBYTES = {
    "nf4": FOUR_BITS | {"bnb_4bit_quant_type": "nf4"},
    "nf4-double": FOUR_BITS | {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4": FOUR_BITS | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.bfloat16},
    "int8": {"load_in_8bit": True, "llm_int8_threshold": 0.0},
}

# bitsandbytes' AVX-512 kernel misreads its own weights where a block of 64 spans two rows.
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture
def bnb():
    return pytest.importorskip("bitsandbytes")


def quantize(base, folder, scheme, dtype=torch.float32):
    settings = transformers.BitsAndBytesConfig(**BITSANDBYTES[scheme])
    live = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=settings, torch_dtype=dtype, device_map="cpu"
    )
    live.save_pretrained(folder)
    for module in live.modules():  # or some processors compute in bf16, whatever was asked for
        module.support_avx512bf16_for_cpu = False
    return live


def to_fp8(base, block, exponents=False):
    """Rewrites the base, and returns the weights that it now stands for."""
    meant = {}

    def change(stored):
        for name in [name for name in stored if name.endswith("proj.weight")]:
            weight, (height, width) = stored[name], block or stored[name].shape
            grid = (-(-weight.shape[0] // height), -(-weight.shape[1] // width))
            powers = torch.randint(-9, -5, grid)
            scales = 2.0**powers if exponents else 2.0**powers * (1 + torch.rand(grid))
            each = torch.kron(scales, torch.ones(height, width))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = (powers + 127).byte() if exponents else scales
            stored[name.replace("weight", "activation_scale")] = torch.ones(())
            meant[name] = stored[name].float() * each
        return stored

    tiny.edit_tensors(base, change)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    tiny.edit_json(base / "config.json", quantization_config=settings)
    return meant


@pytest.mark.parametrize("scheme", BITSANDBYTES)
def test_a_qlora_merges_into_the_model_that_was_trained(scheme, bnb, tmp_path, out):
    base, adapter = tiny.save_base(tmp_path / "base", **WHOLE_BLOCKS), tmp_path / "adapter"
    tiny.save_adapter(adapter, base)
    live = peft.PeftModel.from_pretrained(quantize(base, tmp_path / "q", scheme), adapter).eval()

    result = ckpt.merge(adapter, base=tmp_path / "q", output=out)

    # int8 also quantizes its activations.
    assert_computes(out, live, atol=0.1 if scheme == "int8" else 2e-4)
    assert "quantization_config" not in tiny.read_json(out / "config.json")
    assert tiny.read_tensors(out).keys() == tiny.read_tensors(base).keys()
    assert (result.findings, ckpt.validate(out).findings) == ((), ())
    assert codes(ckpt.validate(adapter, base=tmp_path / "q")) == {"quantized-base"}
    assert ckpt.diff(tmp_path / "q", out, with_adapters=[adapter]).audit.ok


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_conv1d_layers_are_turned_back(scheme, bnb, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "gpt2", n_embd=64)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["attn.c_proj"])
    live = quantize(base, tmp_path / "q", scheme)
    live = peft.PeftModel.from_pretrained(live, tmp_path / "adapter").eval()
    ckpt.merge(tmp_path / "adapter", base=tmp_path / "q", output=out)
    assert_computes(out, live, atol=0.1 if scheme == "int8" else 2e-4)


def test_code_of_its_own_that_may_use_conv1d_is_refused(bnb, tmp_path, out):
    quantize(tiny.save_base(tmp_path / "base", "gpt2"), tmp_path / "q", "nf4")
    tiny.edit_json(tmp_path / "q/config.json", auto_map={"AutoModel": "own.Model"})
    (tmp_path / "q/own.py").write_text("from transformers.pytorch_utils import Conv1D")
    with refused("quantized-base", "Conv1D"):
        ckpt.recover(tmp_path / "q", output=out)


@pytest.mark.parametrize("scheme", BITSANDBYTES)
def test_any_stretch_is_what_bitsandbytes_gives(scheme, bnb, tmp_path, monkeypatch):
    base = tiny.save_base(tmp_path / "base", intermediate_size=1031)
    live = quantize(base, tmp_path / "q", scheme, torch.bfloat16)
    name = "model.layers.1.mlp.down_proj.weight"
    weight = live.get_parameter(name)
    if scheme == "int8":
        expected = bnb.functional.int8_vectorwise_dequant(weight.data, weight.SCB).bfloat16()
    else:
        expected = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)

    dense = quantized.dequantize("q", weights.read(tmp_path / "q/model.safetensors"), {})

    torch.testing.assert_close(tensors.load(dense.tensors[name]), expected, atol=0, rtol=0)
    for start, length in [(1, 1), (63, 130), (16383, 3), (expected.numel() - 5, 5)]:
        got = torch.from_numpy(values.floats(dense.tensors[name], start, length))
        assert got.equal(expected.flatten()[start : start + length].float())


@pytest.mark.parametrize(
    ("block", "exponents"), [([16, 16], False), ([20, 7], False), ([16, 32], True), (None, False)]
)
def test_fp8(block, exponents, base, adapter, out):
    dense = tiny.load(base)
    dense.load_state_dict(to_fp8(base, block, exponents), strict=False)
    ckpt.merge(adapter, output=out)
    assert_computes(out, load_adapter(dense, adapter))
    assert ckpt.validate(out).findings == ()


def test_fp8_experts_and_reads_that_straddle_blocks():
    weight = torch.randn(3, 10, 9).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 3, 2)
    stored = {"up": tensors.lazy(weight), "up_scale_inv": tensors.lazy(scales)}
    (dense,) = quantized.dequantize("q", stored, {"weight_block_size": [4, 5]}).tensors.values()
    expected = (weight.float() * torch.kron(scales, torch.ones(1, 4, 5))[:, :10, :9]).flatten()
    for start in range(0, 230, 13):
        assert torch.from_numpy(values.floats(dense, start, 40)).equal(expected[start : start + 40])


def test_scales_that_do_not_fit_are_never_guessed_at(base, adapter, out):
    to_fp8(base, [16, 16])
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    tiny.edit_json(base / "config.json", quantization_config=settings)
    with refused("file-corrupt", "scales, and needs"):
        ckpt.merge(adapter, output=out)


def test_an_fp8_weight_without_its_scale_is_refused(base, adapter, out):
    to_fp8(base, [16, 16])
    lost = "model.layers.1.mlp.up_proj.weight_scale_inv"
    tiny.edit_tensors(base, lambda stored: {n: t for n, t in stored.items() if n != lost})
    with refused("quantized-base", "unquantized model"):
        ckpt.merge(adapter, output=out)


def test_an_adapter_from_the_plain_model_merges_into_its_quantized_copy(base, tmp_path, out):
    settings = training.settings(tmp_path, base) | {"max_steps": 3}
    run = ckpt_trainer.train(settings).output_dir
    to_fp8(base, [16, 16])
    assert ckpt.merge(run, output=out).findings == ()
    with refused("quantized-base", "ckpt recover"):
        ckpt_trainer.train(settings | {"output_dir": tmp_path / "again"})
    ckpt.recover(base, output=tmp_path / "plain")
    assert tiny.load(tmp_path / "plain").dtype == torch.float32
