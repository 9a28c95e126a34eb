import json
import shutil

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from ckpt.store import manifest
from fixtures import sharded, tiny
from tests.helpers import assert_computes, assert_same_outputs, codes, load_adapter, needs, refused


def tuned_copy(base, folder, seed, dtype=torch.float32):
    shutil.copytree(base, folder)
    torch.manual_seed(seed)
    tiny.edit_tensors(
        folder, lambda ts: {k: (t + 0.01 * torch.randn_like(t)).to(dtype) for k, t in ts.items()}
    )
    return folder


def weighted_sum(states, weights):
    return {
        name: sum(w * state[name].double() for w, state in zip(weights, states, strict=True))
        for name in states[0]
    }


def assert_holds(folder, wanted, atol=1e-6):
    got = tiny.load(folder).state_dict()
    torch.testing.assert_close(got, wanted, atol=atol, rtol=0, check_dtype=False)


@pytest.fixture
def pair(base, tmp_path):
    return [tuned_copy(base, tmp_path / name, seed) for seed, name in enumerate("ab")]


def test_task_arithmetic_on_models_in_three_formats(base, pair, tmp_path, out, command):
    states = [tiny.read_tensors(each) for each in (*pair, base)]
    (pair[0] / "model.safetensors").unlink()
    torch.save(states[0], pair[0] / "pytorch_model.bin")
    sharded.synthetic(tmp_path / "zero", states[1], ranks=2, stage=3)
    shutil.copy(base / "config.json", tmp_path / "zero")
    inputs = pair[0], tmp_path / "zero", base
    result = json.loads(command("blend", *inputs, "--weights=1,1,-1", "-o", out, "--json").stdout)
    assert_holds(out, weighted_sum(states, [1, 1, -1]))
    assert {entry["input"] for entry in result["ledger"]} == set(map(str, inputs))
    members = manifest.read(out).lineage.base.members
    assert [(m.name, m.weight) for m in members] == [("a", 1), ("zero", 1), ("base", -1)]
    assert ckpt.validate(out).ok


def test_a_16_bit_sum_is_rounded_once(base, tmp_path, out):
    models = [tuned_copy(base, tmp_path / str(n), n, torch.bfloat16) for n in range(4)]
    ckpt.blend(*models, output=out)
    exact = weighted_sum([tiny.read_tensors(each) for each in models], [0.25] * 4)
    rounded = {name: tensor.bfloat16() for name, tensor in exact.items()}
    torch.testing.assert_close(tiny.read_tensors(out), rounded, atol=0, rtol=0)


def test_two_spellings_of_one_model(tmp_path, out):
    one = tiny.save_base(tmp_path / "one", "gpt2")
    other = tuned_copy(one, tmp_path / "other", 1)
    states = [tiny.load(each).state_dict() for each in (one, other)]
    mask = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}  # as the original GPT-2 is stored
    tiny.rename_tensors(other, lambda name: name.removeprefix("transformer."))
    tiny.edit_tensors(other, lambda tensors: tensors | mask)
    assert any("h.0.attn.bias" in note for note in ckpt.blend(one, other, output=out).notes)
    assert_holds(out, weighted_sum(states, [0.5, 0.5]))
    assert tiny.read_tensors(out).keys() == tiny.read_tensors(one).keys()


def test_integers_are_never_averaged(tmp_path, out):
    one, other = (tiny.save_base(tmp_path / name, "resnet") for name in "ab")
    tiny.edit_tensors(other, lambda ts: {k: t if t.ndim else t + 9 for k, t in ts.items()})
    assert any("never averaged" in note for note in ckpt.blend(other, one, output=out).notes)
    assert {t.item() for t in tiny.read_tensors(out).values() if not t.ndim} == {9}
    for number, folder in enumerate((one, other)):
        tiny.edit_tensors(folder, lambda ts, n=number: ts | {"routes": torch.arange(4) + n})
    with refused("setting-conflict", "routes"):
        ckpt.blend(one, other)


def add_token(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


def spoil(folder):
    tiny.edit_tensors(folder, lambda ts: ts | {"model.norm.weight": ts["model.norm.weight"] / 0})


@pytest.mark.parametrize(
    ("change", "code", "says"),
    [
        (lambda f: tiny.save_base(f, intermediate_size=16), "blend-mismatch", "_proj.weight is"),
        (lambda f: tiny.save_base(f, num_hidden_layers=3), "blend-mismatch", "layers.2"),
        (lambda f: tiny.save_base(f, "qwen2"), "blend-mismatch", "qwen2"),
        (add_token, "vocab-mismatch", "<new>"),
        (
            lambda f: tiny.edit_json(f / "config.json", hidden_act="relu"),
            "setting-conflict",
            "relu",
        ),
        (lambda f: torch.save({"w": torch.ones(2)}, f / "head.pt"), "side-weights", "blended"),
        (spoil, "tensor-nonfinite", "input number 2"),
    ],
    ids=["width", "depth", "kind", "vocabulary", "setting", "side-file", "infinity"],
)
def test_models_that_do_not_belong_together(change, code, says, pair, out):
    change(pair[1])
    with refused(code, says):
        ckpt.blend(*pair, output=out)
    assert not out.exists()


def test_the_first_models_files_win_and_the_ledger_says_so(pair, out):
    tiny.edit_json(pair[1] / "config.json", hidden_act="relu")
    tiny.edit_json(pair[1] / "generation_config.json", max_new_tokens=7)
    result = ckpt.blend(*pair, output=out, overrides={"hidden_act": "gelu"})
    assert tiny.read_json(out / "config.json")["hidden_act"] == "gelu"
    assert "max_new_tokens" not in tiny.read_json(out / "generation_config.json")
    states = {e.setting or e.file: e.state for e in result.ledger if e.input == str(pair[1])}
    assert states["max_new_tokens"] == states["hidden_act"] == "unused"
    assert (states["tokenizer.json"], states["model.safetensors"]) == ("same", "used")
    assert any("generation_config.json" in note for note in result.notes)


def test_other_bases_are_refused(base, adapter, tmp_path, out):
    stranger = tiny.save_base(tmp_path / "stranger", seed=5)
    assert codes(ckpt.blend(base, stranger, dry_run=True)) == {"base-mismatch"}
    other = tmp_path / "other"
    tiny.save_adapter(other, stranger)
    for inputs in ((adapter, other), (ckpt.merge(adapter).output, ckpt.merge(other).output)):
        with refused("base-mismatch", "weights"):
            ckpt.blend(*inputs, output=out)
    for folder, name in ((adapter, "one/model"), (other, "two/model")):
        tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=name)
    with refused("base-mismatch", "one/model and two/model"):
        ckpt.blend(adapter, other, output=out)
    with refused("blend-mismatch", "is an adapter"):
        ckpt.blend(base, adapter, output=out)


LORA = st.fixed_dictionaries(
    {
        "r": st.integers(1, 5),
        "lora_alpha": st.integers(1, 8),
        "use_rslora": st.booleans(),
        "target_modules": st.sampled_from(
            [[], ["up_proj"], ["embed_tokens"], ["lm_head", "v_proj"]]
        ).map(lambda more: ["q_proj", *more]),
        "modules_to_save": st.sampled_from(
            [None, ["lm_head"], ["embed_tokens"], ["norm", "up_proj"]]
        ),
        "bias": st.sampled_from(["none", "none", "all"]),
    }
).filter(lambda lora: not set(lora["target_modules"]) & set(lora["modules_to_save"] or ()))
WEIGHT = st.sampled_from([1, 0.5, 0.3, 0.25, -0.4])


@settings(max_examples=12)
@given(terms=st.lists(st.tuples(LORA, WEIGHT), min_size=1, max_size=3), tied=st.booleans())
def test_blending_then_merging_equals_blending_the_merges(terms, tied, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    base = tiny.save_base(folder / "base", "qwen2", tie_word_embeddings=tied)
    adapters, weights = [folder / f"lora{n}" for n in range(len(terms))], [w for _, w in terms]
    for seed, (adapter, (lora, _)) in enumerate(zip(adapters, terms, strict=True)):
        tiny.save_adapter(adapter, base, seed, **lora)
    merges = [ckpt.merge(adapter).output for adapter in adapters]
    ckpt.blend(*merges, base, weights=[*weights, 1 - sum(weights)], output=folder / "of-merges")
    wanted = tiny.load(folder / "of-merges")

    ckpt.blend(*adapters, weights=weights, output=folder / "blend")
    assert_same_outputs(load_adapter(base, folder / "blend"), wanted, atol=1e-3)
    ckpt.merge(folder / "blend")
    assert_holds(folder / "blend-merged", wanted.state_dict(), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "loras"),
    [
        ("mixtral", [{"target_parameters": ["mlp.experts.down_proj"], "r": r} for r in (2, 3)]),
        ("llama", [{"trainable_token_indices": [9, 3]}, {"trainable_token_indices": [3, 70]}]),
        ("qwen2", [{"lora_bias": True}, {"target_modules": ["q_proj", "k_proj"]}]),
    ],
    ids=["experts", "tokens", "lora-bias"],
)
def test_other_layers_blend(kind, loras, tmp_path, out):
    needs("peft>=0.22")  # 0.14 lacks these layers, or merges lora_bias without its scale
    base, adapters = tiny.save_base(tmp_path / "base", kind), [tmp_path / "a", tmp_path / "b"]
    states = [tiny.load(base).state_dict()]
    for seed, (adapter, lora) in enumerate(zip(adapters, loras, strict=True)):
        states.append(
            tiny.save_adapter(adapter, base, seed, **lora).merge_and_unload().state_dict()
        )
    ckpt.blend(*adapters, weights=[0.6, -0.3], output=out)
    got = peft.PeftModel.from_pretrained(tiny.load(base), out).merge_and_unload().state_dict()
    wanted = weighted_sum(states, [0.7, 0.6, -0.3])
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0, check_dtype=False)


def test_what_the_base_lacks_is_not_scaled(base, tmp_path, out):
    classifier = tiny.load(base, transformers.LlamaForSequenceClassification)
    classifier.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
    adapter = tmp_path / "adapter"
    tiny.adapt(classifier, task_type="SEQ_CLS", modules_to_save=["embed_tokens"]).save_pretrained(
        adapter
    )
    ckpt.blend(adapter, weights=[0.5], output=out)
    whole, half = tiny.read_tensors(adapter), tiny.read_tensors(out)
    head, embedding = (f"base_model.model.{m}.weight" for m in ("score", "model.embed_tokens"))
    old_rows = (whole[embedding][:-2] + tiny.read_tensors(base)["model.embed_tokens.weight"]) / 2
    torch.testing.assert_close(half[head], whole[head])
    torch.testing.assert_close(half[embedding], torch.cat([old_rows, whole[embedding][-2:]]))
    base.rename(tmp_path / "elsewhere")
    with refused("base-unresolved", "embed_tokens"):
        ckpt.blend(adapter, weights=[0.5])


def test_the_last_whole_checkpoints_of_a_run(run, originals, tmp_path, out, command):
    shutil.copytree(run / "checkpoint-6", run / "checkpoint-8")
    (run / "checkpoint-8/trainer_state.json").write_text("{")
    said = command("blend", run, "--last", 2, "--weights=0.25,0.75", "-o", out).stdout
    assert "checkpoint-8, which is not whole" in said
    states = [
        load_adapter(originals / "base", run / f"checkpoint-{step}").merge_and_unload().state_dict()
        for step in (4, 6)
    ]
    ckpt.merge(out, output=tmp_path / "merged")
    assert_holds(tmp_path / "merged", weighted_sum(states, [0.25, 0.75]))
    assert set(ckpt.blend(run, last=3, rank=4, dry_run=True).ranks.values()) == {4}
    with refused("adapter-continued"):
        ckpt.merge(run / "checkpoint-6", out, dry_run=True)
    with refused("not-found", "3 whole checkpoints"):
        ckpt.blend(run, last=4)
    command("blend", run, "--last", 2, "--weights=1", status=2)


def test_a_blended_model_is_a_base_like_any_other(pair, tmp_path, out):
    ckpt.blend(*pair, output=out)
    live = tiny.save_adapter(tmp_path / "lora", out)
    assert not ckpt.merge(tmp_path / "lora").findings
    assert_computes(tmp_path / "lora-merged", live)
    with refused("output-exists"):
        ckpt.blend(pair[0], out, output=out, force=True)


def test_dora_has_no_exact_blend(base, adapter, tmp_path):
    tiny.save_adapter(tmp_path / "dora", base, use_dora=True)
    with refused("blend-inexact", "DoRA"):
        ckpt.blend(adapter, tmp_path / "dora")
