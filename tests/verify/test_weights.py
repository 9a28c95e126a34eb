"""The output's tensors against PEFT's merge."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckpt
from ckpt.verify import config, deferred, loading, weight_files
from ckpt.verify.interface import Stage
from ckpt.verify.run import verify
from fixtures import tiny
from tests.helpers import needs, refused
from tests.ops.test_quantized import BITSANDBYTES, WHOLE_BLOCKS, quantize, to_fp8

QUERY = "model.layers.0.self_attn.q_proj.weight"
NORM = "model.norm.weight"


def scale(folder, name, factor):
    tiny.edit_tensors(folder, lambda tensors: tensors | {name: tensors[name] * factor})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [QUERY, NORM])
def test_rounding_passes_and_two_percent_does_not(name, dtype, merge):
    checked = merge.by_peft(dtype=dtype).passes()
    assert checked.error <= checked.tolerance < checked.adapter_effect / 10
    assert (checked.modules_exercised, checked.modules, checked.tensors) == (4, 4, 21)
    scale(merge.out, name, 1.02)
    merge.fails(f"{name} is .* from PEFT's merge")


def test_a_lost_tensor(merge):
    tiny.edit_tensors(merge.out, lambda tensors: {k: t for k, t in tensors.items() if k != NORM})
    merge.fails(f"finds no {NORM}")


@pytest.mark.parametrize("name", ["model-mtp.safetensors", "vocoder/model.safetensors"])
def test_a_weight_file_that_no_index_names_is_kept(name, merge):
    (merge.base / name).parent.mkdir(exist_ok=True)
    save_file({"mtp.weight": torch.ones(2, 2)}, merge.base / name)
    torch.save(tiny.read_tensors(merge.out), merge.base / "another_copy.pt")
    merge.fails("mtp.weight")
    (merge.out / name).parent.mkdir(exist_ok=True)
    shutil.copyfile(merge.base / name, merge.out / name)
    merge.passes()


def test_a_tensor_that_the_class_ignores_is_kept(merge):
    extra = {"mtp.weight": torch.ones(2, 2)}
    tiny.edit_tensors(merge.base, lambda tensors: tensors | extra)
    merge.fails("mtp.weight")
    tiny.edit_tensors(merge.out, lambda tensors: tensors | extra)
    merge.passes()


def test_side_weights_are_applied_or_kept(merge):
    norm, head = torch.full((32,), 2.0), {"v_head.weight": torch.ones(1, 32)}
    torch.save({f"base_model.model.{NORM}": norm}, merge.adapter / "non_lora_trainables.bin")
    save_file(head, merge.adapter / "value_head.safetensors")
    verify(merge.out, merge.base, [Stage(merge.adapter, merge.adapter, side_weights=False)])
    merge.fails(NORM)
    tiny.edit_tensors(merge.out, lambda tensors: tensors | {NORM: norm})
    merge.needs("value_head.safetensors", "v_head.weight")


def test_a_head_that_was_never_saved(unmerged):
    merge, cls = unmerged, transformers.LlamaForSequenceClassification
    tiny.save_base(merge.base)
    tiny.adapt(tiny.load(merge.base, cls)).save_pretrained(merge.adapter)
    with refused("verify-failed", "score.weight is in neither"):
        merge.by_peft(tiny.load(merge.base, cls)).passes()


def test_what_transformers_keeps_in_fp32_is_not_rounded(merge, monkeypatch):
    cls = transformers.LlamaForCausalLM
    monkeypatch.setattr(cls, "_keep_in_fp32_modules_strict", ["model.norm"], raising=False)
    merge.by_peft(dtype=torch.bfloat16).fails(f"{NORM} is rounded to .*keeps it in fp32")
    tiny.edit_tensors(merge.out, lambda t: t | {NORM: tiny.read_tensors(merge.base)[NORM]})
    merge.passes()


def test_an_earlier_stage_is_rounded_to_the_bases_dtype(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16)
    first, second = tmp_path / "one", tmp_path / "two"
    tiny.save_adapter(first, base, modules_to_save=["norm"])
    tiny.save_adapter(second, base, seed=2)
    ckpt.merge(first, second, output=out, dtype="float32", verify=True)

    ckpt.merge(first, output=tmp_path / "unrounded", dtype="float32")
    ckpt.merge(second, base=tmp_path / "unrounded", output=tmp_path / "wrong")
    with refused("verify-failed", "norm.weight"):
        verify(tmp_path / "wrong", base, [Stage(first, first), Stage(second, second)])


def test_one_side_of_a_tie_changes_alone(unmerged):
    merge = unmerged
    tiny.save_base(merge.base, tie_word_embeddings=True)
    tiny.save_adapter(merge.adapter, merge.base, target_modules=["lm_head"])
    ckpt.merge(merge.adapter, output=merge.out, verify=True)
    tiny.edit_json(merge.out / "config.json", tie_word_embeddings=True)
    merge.fails("tie_word_embeddings|PEFT's merge")


@pytest.mark.parametrize("scheme", [*BITSANDBYTES, "fp8", "conv1d"])
def test_a_quantized_base(scheme, unmerged, tmp_path):
    merge, plain = unmerged, tmp_path / "plain"
    if scheme == "conv1d":
        tiny.save_base(plain, "gpt2", n_embd=64)
        tiny.save_adapter(merge.adapter, plain, target_modules=["c_proj"])
    else:
        tiny.save_adapter(merge.adapter, tiny.save_base(plain, **WHOLE_BLOCKS))
    if scheme == "fp8":
        to_fp8(shutil.copytree(plain, merge.base), [24, 24])
    else:
        needs("transformers>=5")
        pytest.importorskip("bitsandbytes")
        quantize(plain, merge.base, scheme.replace("conv1d", "nf4"))
    ckpt.merge(merge.adapter, base=merge.base, output=merge.out, verify=True)
    ckpt.merge(merge.adapter, base=plain, output=merge.out, force=True)
    merge.fails("from PEFT's merge")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_matrices_stay_on_disk(kind, tmp_path, monkeypatch):
    needs("transformers>=5")
    base, read, keys = tiny.save_base(tmp_path / "base", kind), weight_files._rows, []
    monkeypatch.setattr(weight_files, "_rows", lambda *a: keys.append(a[1]) or read(*a))
    monkeypatch.setattr(deferred, "_BLOCK_ELEMENTS", 100)
    expected = tiny.load(base)
    model = loading.load(base, type(expected), config.load(base, False)).model
    assert keys
    assert all("norm" in key for key in keys)
    torch.testing.assert_close(tiny.outputs(model), tiny.outputs(expected))
    matrices = [each for each in model.parameters() if each.ndim > 1]
    assert all(isinstance(each, deferred.Deferred) for each in matrices)


@pytest.mark.parametrize("proof", ["its log", "equal weights"])
def test_weights_that_the_run_went_past(proof, merge):
    def log(folder, step, **others):
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, **others}))

    older, newer = merge.adapter / "checkpoint-2", merge.adapter / "checkpoint-4"
    shutil.copytree(merge.adapter, older)
    log(merge.adapter if proof == "its log" else older, 2)
    tiny.save_adapter(newer, merge.base, seed=2)
    merge.passes()  # that save has not finished
    log(newer, 4)
    merge.fails("is from step 2, and the run went on to checkpoint-4")
    named = merge.adapter / "adapter_model.safetensors"
    assert ckpt.merge(named, output=merge.out.with_name("named"), verify=True).verification
    if proof == "equal weights":
        log(newer, 4, best_model_checkpoint=str(older))
        merge.passes()
