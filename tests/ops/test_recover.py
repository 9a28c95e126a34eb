import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import (
    assert_computes,
    assert_same_outputs,
    assert_same_tensors,
    load_adapter,
    refused,
)

PREFIX = "base_model.model."
OUTER = ["module.", "_orig_mod.", "_fsdp_wrapped_module."]
INNER = ["_checkpoint_wrapped_module.", "_fsdp_wrapped_module.", "_orig_mod."]


@pytest.fixture(scope="module")
def rich_adapter(originals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich")
    lora = {
        "target_modules": ["q_proj", "embed_tokens"],
        "modules_to_save": ["norm"],
        "use_dora": True,
    }
    tiny.save_adapter(folder, originals / "base", **lora)
    return folder


@given(
    outer=st.lists(st.sampled_from(OUTER), max_size=3),
    between=st.lists(st.sampled_from(OUTER), max_size=1),
    inner=st.lists(st.sampled_from(INNER), max_size=2),
    prefixes=st.integers(0, 3),
    holder=st.sampled_from(["", "", "model.", "pretrained_model."]),
    name=st.sampled_from([None, "default", "my-adapter"]),
)
def test_any_mix_of_wrappers_round_trips(
    outer, between, inner, prefixes, holder, name, rich_adapter, tmp_path_factory
):
    def mangled(key):
        key = key.removeprefix(PREFIX).replace(".self_attn", f".{''.join(inner)}self_attn")
        if name:
            key = key.replace("model.norm.", f"model.norm.modules_to_save.{name}.")
            key = key.replace("lora_A.", f"lora_A.{name}.").replace("lora_B.", f"lora_B.{name}.")
            key += f".{name}" * ("lora_embedding" in key) + f".{name}.weight" * ("magnitude" in key)
        return (
            "".join(outer) + holder * (prefixes > 0) + (PREFIX + "".join(between)) * prefixes + key
        )

    folder = tmp_path_factory.mktemp("mangled")
    tiny.rename_tensors(shutil.copytree(rich_adapter, folder / "broken"), mangled)
    is_broken = (
        tiny.read_tensors(folder / "broken").keys() != tiny.read_tensors(rich_adapter).keys()
    )
    assert bool(ckpt.inspect(folder / "broken").findings) == is_broken
    tiny.edit_json(folder / "broken/adapter_config.json", base_model_name_or_path=None)
    ckpt.recover(folder / "broken")
    assert_same_tensors(folder / "broken-recovered", rich_adapter)


def test_a_real_submodule_named_module_is_left_alone(adapter):
    tiny.rename_tensors(adapter, lambda key: key.replace("self_attn", "module"))
    assert not ckpt.inspect(adapter).findings


@pytest.mark.parametrize(
    "lora",
    [
        {"rank_pattern": {"v_proj": 2}, "layers_to_transform": [1]},
        {"modules_to_save": ["lm_head", "norm"], "use_dora": True},
        {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"},
    ],
)
def test_a_lost_config_is_rebuilt_once_alpha_is_given(lora, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "qwen2")
    live = tiny.save_adapter(tmp_path / "adapter", base, **lora)
    (tmp_path / "adapter/adapter_config.json").unlink()
    with refused("adapter-config-missing", "--alpha"):
        ckpt.recover(tmp_path / "adapter", output=out)
    assert ckpt.recover(tmp_path / "adapter", alpha=12, output=out).assumed
    assert_same_outputs(load_adapter(base, out), live)
    assert_same_tensors(out, tmp_path / "adapter")


@pytest.mark.parametrize("wrong", [{"r": 16}, {"lora_alpha": 0}])
def test_a_wrong_config_is_replaced(wrong, adapter, base, originals, out):
    tiny.edit_json(adapter / "adapter_config.json", **wrong)
    with refused("adapter-config-mismatch", "--alpha"):
        ckpt.recover(adapter, output=out)
    ckpt.recover(adapter, alpha=12, output=out)
    assert_same_outputs(load_adapter(base, out), load_adapter(base, originals / "adapter"))


@pytest.mark.parametrize("file", ["adapter_model.bin", "pytorch_model.bin"])
@pytest.mark.parametrize("has_base", [True, False])
def test_a_whole_state_dict(file, has_base, base, tmp_path, out):
    folder = tmp_path / "whole"
    live = tiny.save_adapter(folder, base, modules_to_save=["lm_head"])
    clean = tiny.read_tensors(folder)
    (folder / "adapter_model.safetensors").unlink()
    torch.save({}, folder / "adapter_model.bin")
    torch.save(live.state_dict(), folder / file)
    if not has_base:
        tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/gone/base")
    assert bool(ckpt.recover(folder, output=out).assumed) != has_base
    torch.testing.assert_close(tiny.read_tensors(out), clean, atol=0, rtol=0)
    ckpt.merge(folder, base=base, output=tmp_path / "merged")
    assert_computes(tmp_path / "merged", live)


def test_what_a_whole_state_dict_trained_besides_the_lora_is_kept(base, tmp_path, out):
    live = tiny.save_adapter(tmp_path / "whole", base)
    live.base_model.model.model.norm.weight.data += 0.3
    save_file(live.state_dict(), tmp_path / "whole/adapter_model.safetensors")
    ckpt.recover(tmp_path / "whole", output=out)
    assert_same_outputs(load_adapter(base, out), live)
    with refused("base-mismatch"):
        ckpt.recover(tmp_path / "whole", base=tiny.save_base(tmp_path / "other", seed=3))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("source", ["flag", "config", "adapter_config"])
def test_a_plain_model_saved_with_lora_inside(source, tied, tmp_path, out):
    folder = tiny.save_base(tmp_path / "inside", tie_word_embeddings=tied)
    live = tiny.adapt(tiny.load(folder), modules_to_save=["lm_head"])
    state = {k: t for k, t in live.state_dict().items() if not (tied and "original_module" in k)}
    tiny.edit_tensors(folder, lambda _: state)
    with refused("alpha-unknown", "--alpha"):
        ckpt.merge(folder)
    if source == "config":
        tiny.edit_json(folder / "config.json", lora_config={"r": 4, "lora_alpha": 12})
    elif source == "adapter_config":
        live.peft_config["default"].save_pretrained(folder)
    ckpt.recover(folder, alpha=12 if source == "flag" else None, output=out)
    assert not assert_computes(out, live).config.tie_word_embeddings


def test_the_receipt_has_three_parts(adapter, command):
    tiny.rename_tensors(adapter, lambda key: f"module.{key}")
    text = command("recover", adapter).stdout
    assert [word in text for word in ("found", "`module.`", "changed", "assumed")] == [True] * 4
    assert "Repaired" in command("merge", adapter).stdout
