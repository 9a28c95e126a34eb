"""PEFT's methods other than LoRA, against the forward pass of the live model."""

import dataclasses
import typing

import peft
import pytest
import torch

import ckpt
from ckpt.adapters import config as lora_config
from ckpt.adapters.config import LoraConfig
from ckpt.adapters.methods import table
from fixtures import methods, tiny
from tests.helpers import (
    assert_computes,
    assert_same_outputs,
    assert_same_tensors,
    codes,
    load_adapter,
    needs,
    refused,
)

ON_GPT2 = {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}
VARIANTS = [
    *((method, "biased", {}) for method in table.MERGED),
    ("IA3", "gpt2", {**ON_GPT2, "feedforward_modules": ["c_proj"]}),
    ("IA3", "llava", {"target_modules": ["q_proj", "v_proj"], "feedforward_modules": []}),
    ("VERA", "gpt2", ON_GPT2),
    ("VERA", "llama", {"save_projection": False}),
    ("LOKR", "resnet", {"target_modules": ["convolution"]}),
    ("LOHA", "llama", {"target_modules": ["lm_head", "q_proj"], "modules_to_save": ["norm"]}),
    ("MISS", "llama", {"init_weights": "bat"}),
    ("OFT", "llama", {"block_share": True, "bias": "all"}),
    ("OFT", "tied", {"target_modules": ["embed_tokens"]}),
    ("VBLORA", "llama", {"save_only_topk_weights": True}),
]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    of_llama = {
        "biased": {"attention_bias": True, "mlp_bias": True},
        "tied": {"tie_word_embeddings": True},
        "bf16": {"dtype": torch.bfloat16},
    }

    def get(kind):
        if not (folder / kind).exists():
            tiny.save_base(
                folder / kind, "llama" if kind in of_llama else kind, **of_llama.get(kind, {})
            )
        return folder / kind

    return get


def trained(folder, base, method, **settings):
    if method == "VERA":
        needs("peft>=0.22")  # 0.14 does not load the saved projections, so ckpt refuses there
    live = methods.adapt(tiny.load(base), method, **settings)
    live.save_pretrained(folder)
    return live


@pytest.mark.parametrize(("method", "kind", "settings"), VARIANTS)
def test_the_merge_computes_what_the_live_model_does(method, kind, settings, bases, tmp_path, out):
    if settings:
        needs("peft>=0.22")
    live = trained(tmp_path / "adapter", bases(kind), method, **settings)
    assert (tiny.outputs(live) - tiny.outputs(tiny.load(bases(kind)))).abs().max() > 0.02
    result = ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live, atol=5e-4)
    assert not codes(result)


@pytest.mark.parametrize("method", ["ADALORA", "IA3", "LN_TUNING", "SHIRA", "VERA"])
def test_every_command_takes_it(method, base, tmp_path, out):
    adapter = tmp_path / "adapter"
    live = trained(adapter, base, method)
    described = ckpt.inspect(adapter)
    assert described.adapter.method == method
    assert described.adapter.modules == (3 if method == "LN_TUNING" else 6)
    assert not codes(described) | codes(ckpt.validate(adapter))
    assert ckpt.merge(adapter, output=out, verify=True).verification.adapter_effect > 0.01
    assert ckpt.diff(base, out, with_adapters=[adapter]).audit.ok
    assert not ckpt.diff(base, base, with_adapters=[adapter]).audit.ok
    with refused("stack-inexact", "not LoRA"):
        ckpt.stack(adapter, output=tmp_path / "stacked")
    with refused("blend-inexact", "not LoRA"):
        ckpt.blend(adapter, weights=[0.5], output=tmp_path / "blended")

    tiny.rename_tensors(adapter, lambda name: f"module.{name}")
    ckpt.recover(adapter, output=tmp_path / "recovered")
    assert_same_outputs(load_adapter(base, tmp_path / "recovered"), live)
    assert not ckpt.diff(adapter, tmp_path / "recovered").changed


def test_stages_of_any_methods_equal_their_merges_in_turn(bases, tmp_path, out):
    base = model = bases("bf16")
    stages = [tmp_path / name for name in ("lora", "ia3", "oft", "later")]
    tiny.save_adapter(stages[0], base)
    trained(stages[1], base, "IA3")
    trained(stages[2], base, "OFT")
    tiny.save_adapter(stages[3], base, seed=2)
    for stage in stages:
        model = ckpt.merge(stage, base=model, output=f"{stage}-merged").output
    ckpt.merge(*stages, output=out, verify=True)
    assert_same_tensors(out, tmp_path / "later-merged")


def test_a_method_on_a_lora_leaves_the_callers_threads_as_they_were(base, tmp_path, out):
    stages = [tmp_path / "lora", tmp_path / "ia3"]
    tiny.save_adapter(stages[0], base)
    trained(stages[1], base, "IA3")
    torch.set_num_threads(2)
    try:
        ckpt.merge(*stages, output=out)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_pruned_adalora_keeps_the_scale_that_it_was_trained_with(base, tmp_path, out):
    live = methods.adapt(tiny.load(base), "ADALORA")
    pattern = {}
    for number, (name, e) in enumerate(p for p in live.named_parameters() if "lora_E" in p[0]):
        kept = [index < number % 4 for index in range(4)]  # some keep none
        e.data[~torch.tensor(kept)] = 0
        pattern[name.removeprefix("base_model.model.")] = kept
    live.peft_config["default"].rank_pattern = pattern
    live.save_pretrained(tmp_path / "adapter")
    assert ckpt.inspect(tmp_path / "adapter").adapter.ranks == (1, 2, 3)
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live)


def test_boft_keeps_the_factors_that_only_a_gpu_trains(base, tmp_path, out):
    from ckpt.adapters.methods.peft_layer import _without_compiling

    with _without_compiling():
        live = trained(tmp_path / "adapter", base, "BOFT", boft_n_butterfly_factor=2)
        wanted = tiny.outputs(live)
    assert {len(t) for n, t in tiny.read_tensors(tmp_path / "adapter").items() if "_R" in n} == {2}
    ckpt.merge(tmp_path / "adapter", output=out)
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), wanted, atol=2e-4, rtol=1e-4)


def test_a_whole_training_state_gives_the_adapter_back(base, tmp_path):
    live = trained(tmp_path / "adapter", base, "LOHA")
    tiny.edit_tensors(tmp_path / "adapter", lambda _: live.state_dict())
    ckpt.recover(tmp_path / "adapter", output=tmp_path / "recovered")
    assert all("hada_" in name for name in tiny.read_tensors(tmp_path / "recovered"))
    assert_same_outputs(load_adapter(base, tmp_path / "recovered"), live)


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (without("0.self_attn.q_proj.hada_w1_a"), "tensor-missing"),
        (without("1.self_attn.q_proj"), "tensor-missing"),
        (lambda tensors: {n: t[1:] for n, t in tensors.items()}, "adapter-config-mismatch"),
        (lambda tensors: {n: torch.zeros(0) for n in tensors}, "tensor-zero-size"),
        (lambda tensors: {n: t * torch.nan for n, t in tensors.items()}, "tensor-nonfinite"),
        (
            lambda tensors: {n: t.abs() * ("w2_b" not in n) for n, t in tensors.items()},
            "adapter-untrained",
        ),
        (
            lambda ts: {n.replace("layers.1", "layers.7"): t for n, t in ts.items()},
            "adapter-unmatched",
        ),
    ],
)
def test_damage_is_a_finding_and_stops_the_merge_before_it_writes(damage, code, base, tmp_path):
    trained(tmp_path / "adapter", base, "LOHA")
    tiny.edit_tensors(tmp_path / "adapter", damage)
    assert code in codes(ckpt.validate(tmp_path / "adapter"))
    with refused(code):
        ckpt.merge(tmp_path / "adapter", output=tmp_path / "out", dry_run=True)


def test_a_merge_of_pefts_that_is_wrong_is_caught(base, tmp_path, out, monkeypatch):
    trained(tmp_path / "adapter", base, "IA3")
    monkeypatch.setattr(peft.tuners.ia3.layer.Linear, "merge", lambda _: None)
    with refused("adapter-unsupported", "does not compute"):
        ckpt.merge(tmp_path / "adapter", output=out)
    assert not out.exists()


def test_a_layer_that_is_left_to_chance_is_refused(base, tmp_path, out, monkeypatch):
    trained(tmp_path / "adapter", base, "FOURIERFT")
    real = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda count, generator: real(count))
    with refused("adapter-unsupported", "random numbers"):
        ckpt.merge(tmp_path / "adapter", output=out)


def test_a_setting_that_peft_would_ignore_is_refused(base, tmp_path, out):
    trained(tmp_path / "adapter", base, "IA3")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", use_future=True)
    with refused("adapter-unsupported", "use_future"):
        ckpt.merge(tmp_path / "adapter", output=out)


@pytest.mark.parametrize("method", [each.value for each in peft.PeftType if each.value != "LORA"])
def test_loras_tensors_never_pass_for_another_methods(method, adapter, out):
    tiny.edit_json(adapter / "adapter_config.json", peft_type=method)
    with refused(
        "adapter-config-mismatch" if method in table.MERGED else "adapter-unsupported"
    ) as e:
        ckpt.merge(adapter, output=out)
    letters = [filter(str.isalnum, text.upper()) for text in (method, e.value.message)]
    assert "".join(letters[0]) in "".join(letters[1])


def test_every_option_of_lora_has_been_looked_at():
    options = {field.name: True for field in dataclasses.fields(peft.LoraConfig)}
    unchecked = {key: value for key, value in options.items() if key not in lora_config._TYPES}
    assert LoraConfig(unchecked, "PEFT").unknown_keys() == []


def test_every_initialisation_has_been_looked_at():
    annotation = typing.get_type_hints(peft.LoraConfig)["init_lora_weights"]
    names = [name for each in typing.get_args(annotation) for name in typing.get_args(each)]
    assert "gaussian" in names
    for name in names:
        LoraConfig({"init_lora_weights": name}, "PEFT").check_mergeable()
