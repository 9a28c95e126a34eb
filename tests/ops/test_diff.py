import json
import shutil

import peft
import pytest
import torch

import ckpt
from fixtures import tiny
from tests.helpers import load_adapter, refused

Q = "model.layers.1.self_attn.q_proj.weight"


def test_the_same_model_in_another_format_has_no_difference(tmp_path):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=True)
    torch.save(tiny.load(base).state_dict(), tmp_path / "other.bin")
    result = ckpt.diff(base, tmp_path / "other.bin")
    assert (result.added, result.removed, result.changed, result.compared) == ((), (), (), 20)


def test_models(base, originals, command):
    before = tiny.read_tensors(base)
    after = before | {Q: before[Q] * 1.25, "new": torch.ones(1), "model.norm.weight": torch.ones(3)}
    del after["lm_head.weight"]
    tiny.edit_tensors(base, lambda _: after)
    tiny.edit_json(base / "config.json", rms_norm_eps=0.5, hub_token="secret")
    result = ckpt.diff(originals / "base", base)
    assert (result.added, result.removed, result.reshaped) == (
        ("new",),
        ("lm_head.weight",),
        ("model.norm.weight",),
    )
    assert [(c.name, round(c.relative, 5)) for c in result.changed] == [(Q, 0.25)]
    layer = torch.cat([t.flatten() for name, t in before.items() if ".layers.1." in name])
    by_layer = {change.name: change.relative for change in result.layers}
    assert by_layer["model.layers.1"] == pytest.approx(
        (0.25 * before[Q].norm() / layer.norm()).item()
    )
    assert by_layer["model.layers.0"] == 0
    assert [(c.key, c.second) for c in result.config] == [("rms_norm_eps", 0.5)]
    assert "rms_norm_eps: 1e-06 -> 0.5" in command("diff", originals / "base", base).stdout


def test_adapters_are_compared_by_their_update(adapter, base, originals, tmp_path):
    mixing = torch.linalg.qr(torch.randn(4, 4)).Q
    tiny.edit_tensors(
        adapter,
        lambda ts: {k: mixing @ t if "lora_A" in k else t @ mixing.T / 2 for k, t in ts.items()},
    )
    tiny.edit_json(adapter / "adapter_config.json", lora_alpha=24)
    assert ckpt.diff(originals / "adapter", adapter).changed == ()

    tiny.save_adapter(tmp_path / "other", base, seed=5, r=7)
    one, other = (
        load_adapter(base, folder)
        .base_model.model.get_submodule(Q[:-7])
        .get_delta_weight("default")
        for folder in (adapter, tmp_path / "other")
    )
    changes = {
        change.name: change.relative for change in ckpt.diff(adapter, tmp_path / "other").changed
    }
    assert changes[f"{Q} (update)"] == pytest.approx(
        ((other - one).norm() / one.norm()).item(), rel=1e-5
    )
    with refused("wrong-kind", "--with"):
        ckpt.diff(base, adapter)


def merge_with_peft(base, adapter, out, dtype=torch.float32, **options):
    model = peft.PeftModel.from_pretrained(tiny.load(base).to(dtype), adapter, **options)
    model.merge_and_unload().save_pretrained(out)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("merged_in", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "lora", [{}, {"use_dora": True, "modules_to_save": ["norm"]}], ids=["plain", "dora"]
)
def test_pefts_own_merge_passes_the_audit(stored, merged_in, lora, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=stored)
    tiny.save_adapter(tmp_path / "adapter", base, strength=0.01, **lora)
    merge_with_peft(base, tmp_path / "adapter", out, merged_in, autocast_adapter_dtype=False)
    assert ckpt.diff(base, out, with_adapters=[tmp_path / "adapter"]).audit.faults == ()


@pytest.mark.parametrize(
    ("mistake", "says"),
    [
        ("none", "not applied"),
        ("twice", "2.00 times"),
        ("other-tensor", "no LoRA applies"),
        ("one-value", "off by"),
        ("absent", "missing"),
    ],
)
def test_a_wrong_merge_fails_the_audit(mistake, says, tmp_path, out, command):
    # An update so small that no single element is off by a whole step of bf16 without it.
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16)
    tiny.save_adapter(tmp_path / "adapter", base, strength=0.0008 if mistake == "none" else 0.02)
    arguments = ("diff", base, out, "--with", tmp_path / "adapter")
    ckpt.merge(tmp_path / "adapter", output=out)
    command(*arguments)

    before, after = tiny.read_tensors(base), tiny.read_tensors(out)
    if mistake in ("none", "twice"):
        after[Q] = before[Q] + (mistake == "twice") * 2 * (after[Q] - before[Q])
    elif mistake == "absent":
        del after[Q]
    else:
        after[Q if mistake == "one-value" else "model.norm.weight"].view(-1)[5] += 0.0625
    tiny.edit_tensors(out, lambda _: after)
    (fault,) = json.loads(command(*arguments, "--json", status=1).stdout)["audit"]["faults"]
    assert says in fault["problem"]
    assert "is NOT" in command(*arguments, status=1).stdout


def test_the_audit_catches_pefts_merge_of_a_tied_head(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=True)
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["lm_head"])
    merge_with_peft(base, tmp_path / "adapter", out)
    faults = ckpt.diff(base, out, with_adapters=[tmp_path / "adapter"]).audit.faults
    assert "model.embed_tokens.weight" in {fault.name for fault in faults}


def test_the_audit_follows_a_prefix_that_the_other_tool_added(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "gpt2")
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["c_proj"])
    merge_with_peft(base, tmp_path / "adapter", out)
    bare = shutil.copytree(base, tmp_path / "bare")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    tiny.edit_tensors(
        bare, lambda ts: {k.removeprefix("transformer."): t for k, t in ts.items()} | mask
    )
    assert ckpt.diff(bare, out, with_adapters=[tmp_path / "adapter"]).audit.ok
