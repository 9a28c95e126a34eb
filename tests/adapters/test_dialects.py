"""Adapters as other tools than PEFT save them."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_outputs, codes, load_adapter, refused

LEAVES = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}


def save_as_mlx(folder, base, *, use_dora=False, **settings):
    """A LoRA on the last layer, in mlx-lm's files. Returns the live PEFT model."""
    live = tiny.save_adapter(
        folder.with_name("peft"), base, layers_to_transform=1, use_dora=use_dora
    )
    tensors = {
        name.removeprefix("base_model.model.").replace(theirs, ours): tensor.t().contiguous()
        for name, tensor in tiny.read_tensors(folder.with_name("peft")).items()
        for theirs, ours in LEAVES.items()
        if name.endswith(theirs)
    }
    folder.mkdir()
    save_file(tensors, folder / "adapters.safetensors")
    save_file({n: 0.5 * t for n, t in tensors.items()}, folder / "0000100_adapters.safetensors")
    config = {"model": str(base), "num_layers": 1, "lora_parameters": {"rank": 4, "scale": 3.0}}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return live


@pytest.mark.parametrize("use_dora", [False, True])
def test_mlx_merges_and_becomes_pefts(use_dora, base, tmp_path, out):
    mlx = tmp_path / "adapters"
    live = save_as_mlx(mlx, base, use_dora=use_dora)
    described = ckpt.inspect(mlx)
    assert (described.kind, described.adapter.ranks, described.adapter.alphas) == (
        "adapter",
        (4,),
        (12,),
    )
    assert codes(described) == codes(ckpt.validate(mlx)) == {"adapter-dialect"}
    assert not ckpt.diff(mlx, tmp_path / "peft").changed
    assert ckpt.diff(mlx, mlx / "0000100_adapters.safetensors").changed
    ckpt.merge(mlx, output=out, verify=True)
    assert_computes(out, live)
    ckpt.recover(mlx, output=tmp_path / "recovered")
    assert_same_outputs(load_adapter(base, tmp_path / "recovered"), live)
    assert not list((tmp_path / "recovered").glob("*adapters.safetensors"))
    assert codes(ckpt.validate(mlx, target="vllm"), "error")


@pytest.mark.parametrize("lost", ["config", "meaning"])
def test_mlx_without_a_sure_scale_needs_alpha(lost, base, tmp_path, out):
    early = {"lora_layers": 1, "lora_parameters": {"rank": 4, "scale": 10.0, "alpha": 16}}
    live = save_as_mlx(tmp_path / "mlx", base, **early)
    if lost == "config":
        (tmp_path / "mlx/adapter_config.json").unlink()
    with pytest.raises(ckpt.CkptError, match="lora_alpha"):
        ckpt.merge(tmp_path / "mlx", base=base, output=out)
    ckpt.recover(tmp_path / "mlx", base=base, output=out, alpha=12, kind="model")
    assert_computes(out, live)


@pytest.mark.parametrize(
    ("name", "shape", "says"),
    [
        ("lora_unet_mid_block_to_q.lora_down.weight", (4, 8), "kohya"),
        ("unet.mid_block.to_q.lora_A.weight", (4, 8), "diffusers"),
        ("layers.0.attn.q_proj.lora_a.weight", (4, 8), "torchtune"),
        ("model.layers.0.mlp.switch_mlp.up_proj.lora_a", (2, 4, 8), "experts"),
        ("model.embed_tokens.lora_a", (8, 4), "embedding"),
    ],
)
def test_what_we_cannot_use_is_named(name, shape, says, base, tmp_path, out):
    file = tmp_path / "style.safetensors"
    save_file({name: torch.ones(shape)}, file)
    described = ckpt.inspect(file)
    assert (described.kind, codes(described)) == ("adapter", {"adapter-unsupported"})
    for command in (ckpt.merge, ckpt.recover):
        with refused("adapter-unsupported", says):
            command(file, base=base, output=out)
