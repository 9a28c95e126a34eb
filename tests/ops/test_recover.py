import shutil

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import (
    assert_computes,
    assert_same_outputs,
    assert_same_tensors,
    contents,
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
    tiny.edit_json(adapter / "adapter_config.json", task_type="CAUSAL_LM", **wrong)
    with refused("adapter-config-mismatch", "--alpha"):
        ckpt.recover(adapter, output=out)
    ckpt.recover(adapter, alpha=12, output=out)
    assert_same_outputs(load_adapter(base, out), load_adapter(base, originals / "adapter"))
    config = tiny.read_json(out / "adapter_config.json")
    assert (config["task_type"], config["base_model_name_or_path"]) == ("CAUSAL_LM", str(base))


def test_an_adapter_becomes_a_model_with_the_given_alpha(adapter, base, out):
    live = load_adapter(base, adapter)
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=1)
    assert ckpt.recover(adapter, kind="model", alpha=12, output=out).kind == "model"
    assert_computes(out, live)


def test_a_recovered_adapter_stands_in_for_the_broken_one(adapter, base, tmp_path, out):
    tiny.tokenizer(eos_token="<|start|>").save_pretrained(adapter)
    tiny.rename_tensors(adapter, lambda key: f"module.{key}")
    moved = base.rename(tmp_path / "moved")
    ckpt.recover(adapter, base=moved, output=out)
    assert tiny.read_json(out / "adapter_config.json")["base_model_name_or_path"] == str(moved)
    assert transformers.PreTrainedTokenizerFast.from_pretrained(out).eos_token == "<|start|>"


@pytest.mark.parametrize("subject", ["base", "adapter"])
def test_a_dry_run_lists_the_files_and_writes_none(subject, request, tmp_path, out):
    folder = request.getfixturevalue(subject)
    before = contents(tmp_path)
    planned = ckpt.recover(folder, output=out, dry_run=True)
    assert contents(tmp_path) == before
    ckpt.recover(folder, output=out)
    assert set(planned.files) == {file.name for file in out.iterdir()}


@pytest.mark.parametrize("subject", ["base", "adapter"])
def test_another_dtype_is_torchs_own_rounding(subject, request, out):
    folder = request.getfixturevalue(subject)
    ckpt.recover(folder, dtype="bfloat16", output=out)
    expected = {name: tensor.bfloat16() for name, tensor in tiny.read_tensors(folder).items()}
    torch.testing.assert_close(tiny.read_tensors(out), expected, atol=0, rtol=0)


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_module_trained_besides_the_lora_is_kept_whole_and_alone(dtype, tmp_path, out):
    """Its bias did not move, and the base may be stored in fewer bits than the run had."""
    base = tiny.save_base(tmp_path / "base", "qwen2", dtype=dtype)
    live = tiny.save_adapter(tmp_path / "whole", base)
    lora = tiny.read_tensors(tmp_path / "whole").keys()
    module = f"{PREFIX}model.layers.1.self_attn.k_proj"
    live.get_submodule(module).weight.data += 0.3 * torch.randn(16, 32)
    save_file(live.state_dict(), tmp_path / "whole/adapter_model.safetensors")
    ckpt.recover(tmp_path / "whole", output=out)
    assert tiny.read_tensors(out).keys() - lora == {f"{module}.weight", f"{module}.bias"}
    assert_same_outputs(load_adapter(base, out), live)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_trained_biases_are_kept_from_a_whole_state_dict_without_its_base(bias, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "qwen2")
    live = tiny.save_adapter(tmp_path / "whole", base, bias=bias)
    save_file(live.state_dict(), tmp_path / "whole/adapter_model.safetensors")
    tiny.edit_json(tmp_path / "whole/adapter_config.json", base_model_name_or_path="/gone/base")
    ckpt.recover(tmp_path / "whole", output=out)
    assert_same_outputs(peft.PeftModel.from_pretrained(tiny.load(base), out), live)


def put_lora_inside(folder, **lora):
    live = tiny.adapt(tiny.load(folder), **lora)
    tiny.edit_tensors(folder, lambda _: live.state_dict())
    return live


def test_the_strength_of_a_lora_inside_follows_a_recorded_rslora(base, out):
    live = put_lora_inside(base, use_rslora=True)
    tiny.edit_json(base / "config.json", lora_config={"lora_alpha": 12, "use_rslora": True})
    assert not ckpt.recover(base, output=out).assumed
    assert_computes(out, live)


def test_the_strength_that_is_given_overrules_a_config_beside_the_model(base, out):
    live = put_lora_inside(base)
    live.peft_config["default"].save_pretrained(base)
    tiny.edit_json(base / "adapter_config.json", lora_alpha=1)
    ckpt.recover(base, alpha=12, output=out)
    assert_computes(out, live)


def test_an_alpha_recorded_for_another_rank_is_not_taken(base, out):
    put_lora_inside(base)
    tiny.edit_json(base / "config.json", lora_config={"r": 64, "lora_alpha": 128})
    with refused("alpha-unknown"):
        ckpt.recover(base, output=out)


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
