import shutil

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_outputs, codes, has, load_adapter, refused


def train_in_turn(base, folder, stages):
    """Each on the merge of the one before. Returns their folders and the last live model."""
    adapters = [folder / f"stage{number + 1}" for number in range(len(stages))]
    for seed, (adapter, lora) in enumerate(zip(adapters, stages, strict=True)):
        live = tiny.save_adapter(adapter, base, seed, **lora)
        base = folder / f"{adapter.name}-merged"
        ckpt.merge(adapter)
    return adapters, live


STAGE = st.fixed_dictionaries(
    {
        "r": st.integers(1, 5),
        "lora_alpha": st.integers(1, 8),
        "use_rslora": st.booleans(),
        "rank_pattern": st.sampled_from([{}, {"layers.1.self_attn.q_proj": 2}]),
        "target_modules": st.sampled_from(
            [[], ["up_proj"], ["embed_tokens"], ["lm_head", "v_proj"]]
        ).map(lambda more: ["q_proj", *more]),
        "modules_to_save": st.sampled_from(
            [None, ["lm_head"], ["embed_tokens"], ["norm", "up_proj"]]
        ),
        "bias": st.sampled_from(
            ["none", "none", "lora_only" if has("peft>=0.22") else "none", "all"]
        ),
    }
).filter(lambda lora: not set(lora["target_modules"]) & set(lora["modules_to_save"] or ()))


@settings(max_examples=12)
@given(stages=st.lists(STAGE, min_size=2, max_size=3), tied=st.booleans())
def test_stack_then_merge_equals_merging_in_sequence(stages, tied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stack")
    base = tiny.save_base(folder / "base", "qwen2", tie_word_embeddings=tied)
    adapters, live = train_in_turn(base, folder, stages)
    ckpt.stack(*adapters, output=folder / "stack")
    assert_same_outputs(load_adapter(base, folder / "stack"), live, atol=1e-3)
    ckpt.merge(folder / "stack")
    in_sequence = tiny.load(folder / f"{adapters[-1].name}-merged").state_dict()
    torch.testing.assert_close(tiny.load(folder / "stack-merged").state_dict(), in_sequence)


EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        (
            "gpt2",
            [{"target_modules": ["c_proj"]}, {"target_modules": ["c_attn", "c_proj"], "r": 2}],
        ),
        (
            "gpt2",
            [
                {"target_modules": ["c_fc"], "modules_to_save": ["attn"]},
                {"target_modules": ["c_proj"]},
            ],
        ),
        ("resnet", [{"target_modules": ["convolution"], "r": r} for r in (2, 3)]),
        ("qwen2", [{"lora_bias": True}, {"target_modules": ["q_proj", "o_proj"]}]),
        ("mixtral", [{"target_parameters": EXPERTS[:1]}, {"target_parameters": EXPERTS, "r": 2}]),
        ("llama", [{"trainable_token_indices": [9, 3]}, {"trainable_token_indices": [3, 70]}]),
    ],
    ids=["conv1d", "lora-on-a-saved-module", "conv2d", "lora-bias", "experts", "tokens"],
)
def test_other_layers_stack(kind, stages, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    adapters, live = train_in_turn(base, tmp_path, stages)
    ckpt.stack(*adapters, output=out)
    assert_same_outputs(peft.PeftModel.from_pretrained(tiny.load(base), out), live, atol=1e-3)
    ckpt.merge(out)
    assert_computes(tmp_path / "out-merged", live, atol=1e-3)


def test_compression_is_the_best_of_its_rank_and_reports_its_error(base, tmp_path, out):
    adapters, _ = train_in_turn(
        base, tmp_path, [{}, {"r": 6, "target_modules": ["q_proj", "k_proj"]}]
    )
    ckpt.stack(*adapters, output=tmp_path / "exact")
    result = ckpt.stack(*adapters, rank=5, output=out)
    exact, compressed = (
        load_adapter(base, folder).base_model.model for folder in (tmp_path / "exact", out)
    )
    assert {name.rpartition(".")[2] for name in result.errors} == {"q_proj", "k_proj"}
    for name, rank in result.ranks.items():
        wanted, got = (
            model.get_submodule(name).get_delta_weight("default") for model in (exact, compressed)
        )
        best = torch.linalg.svdvals(wanted)[5:].norm() / wanted.norm()
        assert rank <= 5
        assert ((got - wanted).norm() / wanted.norm()).item() == pytest.approx(
            best.item(), abs=1e-5
        )
        assert result.errors.get(name, 0) == pytest.approx(best.item(), abs=1e-5)


def test_a_16_bit_base_earns_a_note(base, tmp_path):
    for dtype, notes in ((torch.float32, 0), (torch.bfloat16, 1)):
        folder = tmp_path / str(notes)
        adapters, _ = train_in_turn(tiny.save_base(folder / "base", dtype=dtype), folder, [{}, {}])
        assert sum("rounding" in note for note in ckpt.stack(*adapters).notes) == notes


@pytest.mark.parametrize(
    "second",
    [
        {"use_dora": True},
        {"target_modules": ["embed_tokens"], "trainable_token_indices": {"lm_head": [1]}},
    ],
)
def test_what_cannot_be_exact_is_refused(second, base, tmp_path):
    adapters, _ = train_in_turn(base, tmp_path, [{}, second])
    with refused("stack-inexact", "ckpt merge"):
        ckpt.stack(*adapters)


@pytest.mark.parametrize("operation", [ckpt.stack, ckpt.merge])
def test_a_lineage_catches_a_wrong_order_and_a_missing_stage(operation, base, tmp_path, out):
    (one, two, three), _ = train_in_turn(base, tmp_path, [{}, {}, {}])
    for stages, code in (
        ((two, one), "stage-order"),
        ((one, three), "stage-missing"),
        ((two,), "stage-missing"),
    ):
        with refused(code):
            operation(*stages, base=base, output=out)
    with refused("base-mismatch", "fingerprints"):
        operation(one, two, base=tiny.save_base(tmp_path / "other", seed=9), output=out)
    assert not operation(two, three, output=out).findings  # on the merge of the first


def test_a_stack_remembers_its_members(base, tmp_path, out):
    (one, two, three), live = train_in_turn(base, tmp_path, [{}, {}, {}])
    ckpt.stack(one, two, output=tmp_path / "both")
    with refused("already-merged"):
        ckpt.merge(tmp_path / "both", base=tmp_path / "stage1-merged", output=out)
    assert not ckpt.merge(tmp_path / "both", three, output=out).findings
    assert_computes(out, live, atol=1e-3)
    assert ckpt.inspect(out).lineage == tuple(each.name for each in (base, one, two, three))


@pytest.mark.parametrize("operation", [ckpt.stack, ckpt.merge])
def test_an_adapter_that_was_only_trained_further(operation, run, tmp_path, out):
    first = shutil.copytree(run / "checkpoint-4", tmp_path / "first")
    second = shutil.copytree(run / "checkpoint-6", tmp_path / "second")
    for stages in ((first, second), (second, first)):
        with refused("adapter-continued", "twice"):
            operation(*stages, output=out)
    assert codes(operation(first, second, output=out, allow=["adapter-continued"])) == {
        "adapter-continued"
    }

    # The same seed gives a new adapter the same A, which proves nothing.
    torch.manual_seed(0)
    tiny.edit_tensors(
        second,
        lambda ts: {
            k: torch.randn_like(t) * t.std() if "lora_B" in k else t for k, t in ts.items()
        },
    )
    assert not operation(first, second, dry_run=True).findings


@pytest.mark.parametrize("lost", [(2,), (0,), (4,), (1, 3)], ids=str)
def test_a_stage_that_lost_whole_layers(lost, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", num_hidden_layers=5)
    one, two = tmp_path / "one", tmp_path / "two"
    tiny.save_adapter(one, base)
    tiny.save_adapter(two, base, seed=2)
    gone = tuple(f"base_model.model.model.layers.{number}." for number in lost)
    tiny.edit_tensors(one, lambda ts: {k: t for k, t in ts.items() if not k.startswith(gone)})
    with refused("tensor-missing", f"layers.{lost[0]}"):
        ckpt.merge(one, two, output=out)
    base.rename(tmp_path / "elsewhere")
    with refused("tensor-missing", f"layers.{lost[0]}"):
        ckpt.stack(one, two, output=out)
    assert ckpt.validate(one).ok == (lost != (2,))  # alone, only a lone gap shows

    kept = [number for number in range(5) if number not in lost]
    tiny.edit_json(one / "adapter_config.json", layers_to_transform=kept)
    assert not ckpt.merge(one, two, base=tmp_path / "elsewhere", output=out).findings
