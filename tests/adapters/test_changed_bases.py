"""LoRAs that change the base before training: PiSSA, OLoRA and layer replication."""

import pytest

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, codes, needs, refused


@pytest.mark.parametrize("init", ["pissa", "olora"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}}),
        ("llama", {"use_dora": True, "use_rslora": True}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_the_start_is_worked_out_from_the_base(init, kind, settings, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    if kind == "gpt2":
        needs("peft>=0.22")  # 0.14 starts it on a Conv1D with the sides swapped
    live = tiny.save_adapter(tmp_path / "adapter", base, init_lora_weights=init, **settings)
    result = ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert_computes(out, live)
    assert not codes(result)


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_a_residual_does_not_lose_its_start_twice(init, base, tmp_path, out):
    live = tiny.save_adapter(tmp_path / "adapter", base, init_lora_weights=init)
    live.unload().save_pretrained(tmp_path / "residual")
    assert codes(ckpt.validate(tmp_path / "adapter")) == {"adapter-alters-base"}
    with refused("adapter-alters-base", "not from .*residual"):
        ckpt.merge(tmp_path / "adapter", base=tmp_path / "residual", output=out)


def test_a_model_with_pissa_inside_holds_the_residual_already(base, tmp_path, out):
    live = tiny.save_adapter(tmp_path / "adapter", base, init_lora_weights="pissa")
    tiny.edit_tensors(base, lambda _: live.base_model.model.state_dict())
    (tmp_path / "adapter/adapter_config.json").rename(base / "adapter_config.json")
    ckpt.recover(base, output=out, allow=["adapter-beside-model"])
    assert_computes(out, live)


@pytest.mark.parametrize(("kind", "targets"), [("llama", ["q_proj"]), ("bert", ["query"])])
def test_repeated_layers_get_their_own_weights(kind, targets, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind, num_hidden_layers=3)
    spans = [[0, 2], [1, 3]]
    live = tiny.save_adapter(tmp_path / "a", base, layer_replication=spans, target_modules=targets)
    assert not codes(ckpt.validate(tmp_path / "a"))
    ckpt.merge(tmp_path / "a", output=out, verify=True)
    assert assert_computes(out, live).config.num_hidden_layers == 4
    with refused("stack-inexact", "replication"):
        ckpt.stack(tmp_path / "a", output=tmp_path / "stacked")
    with refused("base-mismatch", "repeats layer 2"):
        ckpt.merge(tmp_path / "a", base=tiny.save_base(tmp_path / "short", kind), dry_run=True)


def test_settings_by_layer_follow_their_layers(tmp_path, out):
    kinds = ["sliding_attention", "full_attention"]
    base = tiny.save_base(tmp_path / "base", "gemma3", layer_types=kinds)
    tiny.save_adapter(tmp_path / "a", base)
    tiny.edit_json(tmp_path / "a/adapter_config.json", layer_replication=[[1, 2], [0, 1]])
    ckpt.merge(tmp_path / "a", output=out)
    assert tiny.read_json(out / "config.json")["layer_types"] == kinds[::-1]
