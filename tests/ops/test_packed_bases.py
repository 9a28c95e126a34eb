"""The commands on bases in GPTQ, AWQ, compressed-tensors and MXFP4."""

import json
import shutil

import pytest
import torch

import ckpt
from ckpt.formats.quantized import awq, table
from fixtures import quantizers, tiny
from fixtures.quantizers import LINEAR, quantize
from tests.helpers import assert_computes, codes, load_adapter, needs, refused

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
LAYER = "model.layers.0"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    tiny.save_adapter(folder / "adapter", tiny.save_base(folder / "base", **SIZES))
    return folder


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals / "base", tmp_path / "base")


@pytest.fixture
def adapter(originals, base, tmp_path):
    folder = shutil.copytree(originals / "adapter", tmp_path / "adapter")
    return trained_on(folder, base)


def trained_on(adapter, name):
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(name))
    return adapter


def dense_copy(base, quantizer, leaves="proj.weight"):
    """Quantizes the base. Returns the model that it now stands for."""
    model = tiny.load(base)
    model.load_state_dict(quantize(base, quantizer, leaves), strict=False)
    return model


def add_tensors(folder, more):
    tiny.edit_tensors(folder, lambda stored: stored | more)


@pytest.mark.parametrize(
    "scheme",
    [
        "gptq-3",
        "gptq-4",
        "gptq-v2-act-order",
        "awq",
        "int5-zeros",
        "int4-act-order",
        "fp8-block",
        "nvfp4",
    ],
)
def test_the_merge_is_the_adapter_on_the_decoded_base(scheme, base, adapter, out):
    names = tiny.read_tensors(base).keys()
    live = load_adapter(dense_copy(base, LINEAR[scheme]), adapter)

    result = ckpt.merge(adapter, output=out, verify=True)

    assert_computes(out, live)
    assert tiny.read_tensors(out).keys() == names
    assert "quantization_config" not in tiny.read_json(out / "config.json")
    assert "kernels did not run" in " ".join(result.verification.remarks)
    assert (result.findings, ckpt.validate(out).findings, ckpt.validate(base).findings) == ((),) * 3
    assert codes(ckpt.validate(adapter)) == {"quantized-base"}
    assert ckpt.diff(base, out, with_adapters=[adapter]).audit.ok


def test_inspect_and_diff_see_the_decoded_weights(base, tmp_path):
    original = shutil.copytree(base, tmp_path / "original")
    meant = quantize(base, LINEAR["int4"])

    difference = ckpt.diff(original, base)

    assert (difference.added, difference.removed, difference.reshaped) == ((), (), ())
    assert {change.name for change in difference.changed} == meant.keys()
    assert all(0.05 < change.relative < 0.15 for change in difference.changed)
    assert f"{ckpt.inspect(original).parameters:,} parameters" in ckpt.inspect(base).notes[0]


def test_verifying_has_its_own_decoder(base, adapter, out, monkeypatch):
    quantize(base, LINEAR["awq"])
    monkeypatch.setattr(awq, "_FIELD_OF_OUTPUT", tuple(range(8)))
    with refused("verify-failed", "from PEFT's merge"):
        ckpt.merge(adapter, output=out, verify=True)


def test_the_experts_of_gpt_oss(tmp_path, out):
    needs("peft>=0.19.1")
    base = tiny.save_base(tmp_path / "base", "gpt_oss", num_hidden_layers=1)
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    tiny.save_adapter(tmp_path / "adapter", base, target_parameters=experts)
    live = load_adapter(dense_copy(base, quantizers.mxfp4(), "_proj"), tmp_path / "adapter")
    ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert_computes(out, live)


def test_gptq_turns_conv1d_layers(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "gpt2", n_layer=1)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["attn.c_proj"])

    def encode(weight):
        parts, meant = LINEAR["gptq-4"].encode(weight.T)
        return parts, meant.T

    model = dense_copy(base, quantizers.Quantizer(LINEAR["gptq-4"].settings, encode))
    ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert_computes(out, load_adapter(model, tmp_path / "adapter"))


def test_autogptqs_own_files_and_made_up_biases(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "qwen2", **SIZES)
    add_tensors(base, {f"{LAYER}.self_attn.k_proj.bias": torch.zeros(32)})  # which is the model's
    tiny.save_adapter(tmp_path / "adapter", base)
    config = tiny.read_json(base / "config.json")
    live = load_adapter(dense_copy(base, LINEAR["gptq-4"]), tmp_path / "adapter")
    add_tensors(base, {f"{LAYER}.self_attn.o_proj.bias": torch.zeros(64)})
    (base / "config.json").write_text(json.dumps(config))
    (base / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))

    ckpt.merge(tmp_path / "adapter", output=out, verify=True)

    assert_computes(out, live)
    assert not (out / "quantize_config.json").exists()
    assert ckpt.inspect(base).quantization == "gptq"
    (base / "model.safetensors").rename(base / "gptq_model-4bit-32g.safetensors")
    assert "model.safetensors" in ckpt.merge(tmp_path / "adapter", base=base, dry_run=True).files


def test_the_scales_of_activations_are_left_out(base, adapter, out):
    live = load_adapter(dense_copy(base, LINEAR["int8"]), adapter)
    extras = ("self_attn.k_scale", "mlp.up_proj.input_scale", "mlp.up_proj.input_zero_point")
    add_tensors(base, {f"{LAYER}.{name}": torch.ones(1) for name in extras})
    ckpt.merge(adapter, output=out, verify=True)
    assert_computes(out, live)


REFUSALS = [
    ("gptq-4", {"checkpoint_format": "marlin"}, "Marlin"),
    ("gptq-4", {"pack_dtype": "int16"}, "other words than int32"),
    ("gptq-4", {"rotation": "hadamard"}, "a rotation"),
    ("awq", {"version": "GEMV"}, "GEMV"),
    ("awq", {}, "scaled activations"),
    ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
    ("int4", {"transform_config": {"config_groups": {"u": {}}}}, "transforms"),
    ("int4", {"quant_method": "hqq"}, "hqq"),
]


@pytest.mark.parametrize(("scheme", "changes", "name"), REFUSALS)
def test_other_layouts_are_refused_by_name(scheme, changes, name, base, adapter, out):
    assert len(REFUSALS) == len(table.REFUSED) + 1
    quantize(base, LINEAR[scheme])
    tiny.edit_json(base / "config.json", quantization_config=LINEAR[scheme].settings | changes)
    if not changes:
        add_tensors(base, {f"{LAYER}.mlp.act.scales": torch.rand(96)})
    with refused("quantized-base", name):
        ckpt.merge(adapter, output=out)
    assert codes(ckpt.validate(base), "warning") == {"quantized-base"}


@pytest.mark.parametrize("scheme", ["gptq-4", "awq", "int4", "nvfp4"])
@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("cut", "file-truncated"),
        ("scales", "file-corrupt"),
        ("layer", "tensor-missing"),
        ("nan", "tensor-nonfinite"),
    ],
)
def test_a_damaged_base_gives_a_finding(scheme, fault, code, base, adapter, out):
    quantize(base, LINEAR[scheme])
    stored, file = tiny.read_tensors(base), base / "model.safetensors"
    scales = next(
        name for name in stored if "up_proj" in name and name.endswith(("scales", "t_scale"))
    )
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    elif fault == "layer":
        tiny.edit_tensors(base, lambda all_: {n: t for n, t in all_.items() if ".mlp." not in n})
    else:
        nan = torch.full(stored[scales].shape, torch.nan).to(stored[scales].dtype)
        add_tensors(base, {scales: nan if fault == "nan" else stored[scales][1:]})
    assert code in codes(ckpt.validate(base), "error")
    assert code in codes(ckpt.inspect(base)) or fault in ("layer", "nan")
    with refused(code):
        ckpt.merge(adapter, output=out)
    assert not out.exists()


def test_codes_that_decode_to_another_shape_are_refused(base, adapter, out):
    quantize(base, LINEAR["int8"])
    name = f"{LAYER}.mlp.down_proj.weight"
    add_tensors(base, {name: tiny.read_tensors(base)[name][:, 1:]})
    (fault,) = ckpt.validate(base).findings
    with refused(fault.code, "64 ?. ?95"):
        ckpt.merge(adapter, output=out)


def test_settings_that_disagree_are_not_chosen_between(base, adapter, out):
    quantize(base, LINEAR["gptq-4"])
    (base / "quantize_config.json").write_text(json.dumps({"checkpoint_format": "gptq_v2"}))
    with refused("file-corrupt", "disagree on its checkpoint_format"):
        ckpt.merge(adapter, output=out)


def test_an_adapter_does_not_move_between_a_model_and_its_rescaled_copy(base, adapter, tmp_path):
    def rescale(stored):
        factors = 0.5 + torch.rand(64)
        stored[f"{LAYER}.input_layernorm.weight"] /= factors
        for name in "qkv":
            stored[f"{LAYER}.self_attn.{name}_proj.weight"] *= factors
        return stored

    same, rescaled = (shutil.copytree(base, tmp_path / name) for name in ("same", "rescaled"))
    tiny.edit_tensors(rescaled, rescale)
    for folder in (same, rescaled):
        quantize(folder, LINEAR["awq"])

    def findings(name, given):
        return ckpt.merge(trained_on(adapter, name), base=given, dry_run=True).findings

    assert findings(base, same) == findings(rescaled, rescaled) == ()
    for name, given in ((base, rescaled), (rescaled, base)):
        with refused("base-mismatch", "other norms"):
            findings(name, given)
    # Where the model that it names is not at hand, only the names are left to go by.
    assert findings("/gone/model-AWQ", rescaled) == findings("/gone/model", base) == ()
    assert "nothing shows" in findings("/gone/model", rescaled)[0].message
    assert "is not quantized" in findings("/gone/model-AWQ", base)[0].message
    quantize(base, LINEAR["int8"])
    (base / "recipe.yaml").write_text("default_stage:\n  modifiers:\n    SmoothQuantModifier: {}\n")
    assert "SmoothQuant rescaled" in findings("/gone/model", base)[0].message
