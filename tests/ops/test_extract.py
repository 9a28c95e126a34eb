import json

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt.adapters import low_rank
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_outputs, codes, has, load_adapter, refused

WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}


def fine_tuned(model, folder, strength=0.03):
    torch.manual_seed(3)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(strength * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model


def updates(model):
    layers = ((name, each) for name, each in model.named_modules() if hasattr(each, "lora_A"))
    return {name: layer.get_delta_weight("default") for name, layer in layers}


@settings(max_examples=12)
@given(
    ranks=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    targets=st.sets(st.sampled_from(["k_proj", "up_proj", "down_proj"])),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    seed=st.integers(0, 1000),
)
def test_extract_after_merge_gives_the_update_back(ranks, targets, dtype, seed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("extract")
    base = tiny.save_base(folder / "base", dtype=dtype, **WIDE)
    lora = {"r": ranks[0], "rank_pattern": {"q_proj": ranks[1]}, "lora_alpha": 4}
    live = tiny.save_adapter(
        folder / "lora", base, seed, target_modules=["q_proj", *targets], **lora
    )
    result = ckpt.extract(ckpt.merge(folder / "lora").output, base=base, output=folder / "found")
    assert result.ranks == {name: ranks[name.endswith("q_proj")] for name in result.ranks}
    assert not result.findings and not result.kept_whole
    wanted, got = updates(live), updates(load_adapter(base, folder / "found"))
    assert got.keys() == wanted.keys()
    limit = {torch.float32: 1e-5, torch.float16: 0.003, torch.bfloat16: 0.02}[dtype]
    assert all((got[k] - wanted[k]).norm() < limit * wanted[k].norm() for k in wanted)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("bert", {}),
        ("t5", {}),
        ("vit", {}),
        ("llava", {}),
        ("mixtral", {}),
        ("gpt_oss", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_at_full_rank_a_fine_tune_loses_nothing(kind, settings, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind, **settings)
    tuned = fine_tuned(tiny.load(base), tmp_path / "tuned")
    result = ckpt.extract(tmp_path / "tuned", base=base, rank=32, output=out)
    assert not result.findings and max(result.errors.values()) < 1e-5
    if kind != "t5" or has("transformers>=5"):  # else PEFT replaces only one of the shared tables
        assert_same_outputs(peft.PeftModel.from_pretrained(tiny.load(base), out), tuned, atol=1e-3)
    ckpt.merge(out)
    assert_computes(tmp_path / "out-merged", tuned, atol=1e-3)


def test_a_new_head_new_tokens_and_settings_come_along(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "distilbert")
    labels = {"id2label": {0: "no", 1: "yes", 2: "maybe"}}
    model = tiny.load(base, transformers.DistilBertForSequenceClassification, **labels)
    model.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    tuned = fine_tuned(model, tmp_path / "tuned")
    ckpt.extract(tmp_path / "tuned", base=base, rank=32, output=out)
    fresh = tiny.load(base, transformers.DistilBertForSequenceClassification, **labels)
    fresh.resize_token_embeddings(tiny.VOCABULARY + 3, mean_resizing=False)
    assert_same_outputs(load_adapter(fresh, out), tuned)
    ckpt.merge(out)
    assert assert_computes(tmp_path / "out-merged", tuned).config.id2label == labels["id2label"]


def test_a_change_of_high_rank_needs_a_rank_and_reports_its_loss(tmp_path, out, command):
    base = tiny.save_base(tmp_path / "base", **WIDE)
    tuned = fine_tuned(tiny.load(base), tmp_path / "tuned").state_dict()
    with refused("rank-unknown", r"not of low rank.* 8: [\d.]+%.* 128: 100.0%"):
        ckpt.extract(tmp_path / "tuned", base=base, output=out)
    arguments = "extract", tmp_path / "tuned", "--base", base, "--rank", 8, "-o", out
    assert "rank-loss" in command(*arguments, "--dry-run").stdout and not out.exists()
    result, original = json.loads(command(*arguments, "--json").stdout), tiny.read_tensors(base)
    got = updates(load_adapter(base, out).base_model.model)
    assert got.keys() == result["errors"].keys()
    for module, error in result["errors"].items():
        change = tuned[f"{module}.weight"] - original[f"{module}.weight"]
        measured = (got[module] - change).norm() / change.norm()
        assert error == pytest.approx(measured.item(), rel=1e-4)


@pytest.mark.parametrize("decay", [0, 0.3, 1, 3])
def test_the_randomized_svd_is_as_good_as_the_exact_one(decay):
    random = np.random.default_rng(0)
    u, v = (np.linalg.qr(random.standard_normal((size, 256)))[0] for size in (400, 256))
    singular = np.arange(1.0, 257) ** -decay
    matrix = (u * singular @ v.T).astype(np.float32)
    found = low_rank.decompose(matrix, 16)
    error = np.linalg.norm(matrix - found.left[:, :16] @ found.right[:16])
    assert error < 1.005 * np.linalg.norm(singular[16:])
    assert found.squared_error(16) == pytest.approx(error**2, rel=1e-3)
    assert (low_rank.decompose(matrix, 16).left == found.left).all()


def test_a_module_that_was_trained_whole_beside_a_lora(base, tmp_path, out):
    lora = {"target_modules": ["up_proj", "down_proj"], "modules_to_save": ["o_proj", "norm"]}
    live = tiny.save_adapter(tmp_path / "lora", base, **lora)
    result = ckpt.extract(ckpt.merge(tmp_path / "lora").output, base=base, output=out)
    assert set(result.ranks.values()) == {4}
    assert "model.layers.0.self_attn.o_proj.weight" in result.kept_whole
    assert_same_outputs(load_adapter(base, out), live)
    with refused("already-merged"):  # it stands for the adapter that was lost
        ckpt.merge(tmp_path / "lora", out, dry_run=True)


def test_an_update_that_rounding_mostly_took_comes_back_with_a_warning(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16, **WIDE)
    live = tiny.save_adapter(tmp_path / "lora", base, strength=0.001, lora_alpha=4)
    result = ckpt.extract(ckpt.merge(tmp_path / "lora").output, base=base, output=out)
    assert codes(result) == {"rank-loss"} and set(result.ranks.values()) == {4}
    wanted, got = updates(live), updates(load_adapter(base, out))
    assert all(torch.cosine_similarity(got[k].ravel(), wanted[k].ravel(), 0) > 0.8 for k in wanted)


def test_a_cast_of_the_base_is_no_change(base, adapter, tmp_path):
    half = ckpt.convert(base, dtype="bfloat16").output
    result = ckpt.extract(ckpt.merge(adapter, base=half).output, base=base, dry_run=True)
    assert list(result.ranks.values()) == [4] * 4 and not result.kept_whole and not codes(result)
    with refused("adapter-empty", "No linear layer"):
        ckpt.extract(half, base=base)


def test_another_model_is_no_base(base, adapter, tmp_path):
    merged = ckpt.merge(adapter).output
    for settings_, says in (
        ({"intermediate_size": 16}, "_proj"),
        ({"num_hidden_layers": 3}, "absent"),
    ):
        with refused("base-mismatch", says):
            ckpt.extract(merged, base=tiny.save_base(tmp_path / "other", **settings_))
    with refused("wrong-kind", "is an adapter"):
        ckpt.extract(adapter, base=base)
    with refused("output-exists"):
        ckpt.extract(merged, base=base, output=base, force=True)
