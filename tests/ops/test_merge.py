import shutil

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_tensors, codes, contents, has, refused


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_equal_pefts_merge_bit_for_bit(dtype, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=dtype)
    tiny.save_adapter(tmp_path / "adapter", base, lora_alpha=8, target_modules="all-linear")
    theirs = peft.PeftModel.from_pretrained(tiny.load(base).to(dtype), tmp_path / "adapter")
    theirs.merge_and_unload().save_pretrained(tmp_path / "theirs")
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_same_tensors(out, tmp_path / "theirs")


STAGE = st.fixed_dictionaries(
    {
        "r": st.integers(1, 5),
        "use_rslora": st.booleans(),
        "use_dora": st.booleans(),
        "target_modules": st.sampled_from([["q_proj"], ["q_proj", "up_proj"], ["embed_tokens"]]),
        "modules_to_save": st.sampled_from([None, ["lm_head"], ["norm"]]),
    }
)


@settings(max_examples=12)
@given(
    stages=st.lists(STAGE, min_size=2, max_size=3),
    tied=st.booleans(),
    last=st.sampled_from([None, "float32"]),
)
def test_merging_at_once_equals_merging_in_turn(stages, tied, last, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    model = root = tiny.save_base(folder / "base", dtype=torch.bfloat16, tie_word_embeddings=tied)
    adapters = [folder / f"stage{number}" for number in range(len(stages))]
    for seed, (adapter, lora) in enumerate(zip(adapters, stages, strict=True)):
        tiny.save_adapter(adapter, model, seed, **lora)
        model = folder / f"{adapter.name}-merged"
        ckpt.merge(adapter, dtype=last if adapter == adapters[-1] else None)
    ckpt.merge(*adapters, base=root, output=folder / "at-once", dtype=last)
    assert_same_tensors(folder / "at-once", model)
    assert (folder / "at-once/config.json").read_text() == (model / "config.json").read_text()


@pytest.mark.parametrize("as_zip", [True, False])
def test_sharded_bin_files(as_zip, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=True)
    live = tiny.save_adapter(tmp_path / "adapter", base)
    for folder, stem, state in (
        (base, "pytorch_model", tiny.load(base).state_dict()),
        (tmp_path / "adapter", "adapter_model", tiny.read_tensors(tmp_path / "adapter")),
    ):
        homes = {name: f"{stem}-0000{1 + ('layers.1' in name)}-of-00002.bin" for name in state}
        for file in set(homes.values()):
            shard = {name: tensor for name, tensor in state.items() if homes[name] == file}
            torch.save(shard, folder / file, _use_new_zipfile_serialization=as_zip)
        (folder / f"{stem}.bin.index.json").write_text("{}")
        tiny.edit_json(folder / f"{stem}.bin.index.json", weight_map=homes)
        next(folder.glob("*.safetensors")).unlink()
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live)
    assert "lm_head.weight" not in tiny.read_tensors(out)
    assert not list(out.glob("*.bin*"))


def test_shards_and_a_cast(adapter, base, out):
    result = ckpt.merge(adapter, output=out, max_shard_size="20KB", dtype="bf16")
    shards = sorted(out.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert (
        max(sum(t.nbytes for t in tiny.read_tensors(out, s.name).values()) for s in shards)
        <= 20_000
    )
    assert {tensor.dtype for tensor in tiny.read_tensors(out).values()} == {torch.bfloat16}
    assert tiny.read_json(out / "config.json") == {
        **tiny.read_json(base / "config.json"),
        "dtype" if has("transformers>=5") else "torch_dtype": "bfloat16",
    }
    assert set(result.files) == {file.name for file in out.iterdir()}
    assert_computes(out, peft.PeftModel.from_pretrained(tiny.load(base), adapter), atol=0.1)


def test_tensors_that_we_do_not_understand_are_carried_over(adapter, base, out):
    extra = {
        "mtp.0.weight": torch.randn(3, 5).half(),
        "odd": torch.arange(3, dtype=torch.uint8),
        "mask": torch.tensor([float("-inf"), 0]),
        "count": torch.tensor(7),
        "scales": torch.randn(4).to(torch.float8_e4m3fn),
    }
    tiny.edit_tensors(base, lambda tensors: tensors | extra)
    result = ckpt.merge(adapter, output=out)
    before, after = tiny.read_tensors(base), tiny.read_tensors(out)
    assert after.keys() == before.keys()
    differing = {name for name in before if not before[name].double().equal(after[name].double())}
    assert differing == set(result.changed)
    assert len(differing) == 4


def test_fp16_overflow_is_refused_but_a_masks_infinity_is_not(adapter, base, out):
    tiny.edit_tensors(base, lambda t: t | {"mask": torch.tensor([float("-inf")])})
    ckpt.merge(adapter, output=out.with_name("fine"), dtype="float16")
    tiny.edit_tensors(base, lambda t: t | {"model.norm.weight": torch.full((32,), 1e5)})
    with refused("tensor-nonfinite", "model.norm.weight"):
        ckpt.merge(adapter, output=out, dtype="float16")
    assert not out.exists()


@pytest.mark.parametrize(("strength", "warns"), [(0.05, False), (0.0001, True)])
def test_the_receipt_measures_the_update_and_its_rounding(strength, warns, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16)
    tiny.save_adapter(tmp_path / "adapter", base, strength=strength)
    result = ckpt.merge(tmp_path / "adapter", output=out)
    exact = ckpt.merge(tmp_path / "adapter", output=tmp_path / "exact", dtype="float32")

    before, rounded, wanted = (
        torch.cat([tiny.read_tensors(folder)[name].float() for name in result.changed])
        for folder in (base, out, tmp_path / "exact")
    )
    update, lost = (wanted - before).norm().item(), (rounded - wanted).norm().item()
    assert result.relative_update == pytest.approx(update / before.norm().item(), rel=1e-3)
    assert result.survived_rounding == pytest.approx(1 - lost / update, abs=1e-3)
    assert ("rounding-loss" in codes(result)) == warns
    assert (exact.survived_rounding, exact.findings) == (1, ())


def test_a_dry_run_writes_nothing_and_a_merge_changes_no_input(adapter, tmp_path, out):
    before = contents(tmp_path)
    planned = ckpt.merge(adapter, output=out, dry_run=True)
    assert contents(tmp_path) == before
    assert ckpt.merge(adapter, output=out).changed == planned.changed
    shutil.rmtree(out)
    assert contents(tmp_path) == before


def test_pissa_merges_into_its_residual_when_allowed(base, tmp_path, out):
    live = tiny.adapt(tiny.load(base), init_lora_weights="pissa")
    live.save_pretrained(tmp_path / "pissa")
    expected = tiny.outputs(live)
    live.unload().save_pretrained(tmp_path / "residual")
    ckpt.merge(
        tmp_path / "pissa",
        base=tmp_path / "residual",
        output=out,
        allow=["adapter-alters-base"],
        verify=True,
    )
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("declared", [True, False])
def test_a_quantized_base_is_refused(declared, adapter, base, out):
    name = "model.layers.0.self_attn.q_proj.weight"
    tiny.edit_tensors(base, lambda tensors: tensors | {name: tensors[name].to(torch.int8)})
    if declared:
        tiny.edit_json(base / "config.json", quantization_config={"quant_method": "gptq"})
    with refused("quantized-base", "gptq" if declared else "int8"):
        ckpt.merge(adapter, output=out)


def test_an_adapter_is_not_merged_twice(adapter, tmp_path, out):
    ckpt.merge(adapter, output=tmp_path / "once")
    copy = shutil.copytree(adapter, tmp_path / "copy")  # known by its values, not its name or keys
    tiny.rename_tensors(copy, lambda name: f"module.{name}")
    with refused("already-merged"):
        ckpt.merge(copy, base=tmp_path / "once", output=out)
    with refused("already-merged"):
        ckpt.merge(adapter, copy, output=out)
    twice = ckpt.merge(copy, base=tmp_path / "once", output=out, allow=["already-merged"])
    assert "already-merged" in codes(twice, "warning")


def test_another_base_than_the_named_one_earns_a_warning(adapter, tmp_path, out):
    other = tiny.save_base(tmp_path / "other", seed=5)
    assert codes(ckpt.merge(adapter, base=other, output=out)) == {"base-mismatch"}


def test_a_device_that_is_not_there_is_an_error(adapter, out):
    with refused("device-unavailable", "cuda:99"):
        ckpt.merge(adapter, output=out, device="cuda:99")


def test_the_callers_torch_settings_are_left_as_they_were(adapter, out):
    torch.set_num_threads(2)
    torch.set_float32_matmul_precision("medium")
    try:
        ckpt.merge(adapter, output=out)
        assert (torch.get_num_threads(), torch.get_float32_matmul_precision()) == (2, "medium")
    finally:
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")
    ckpt.merge(adapter, output=out.with_name("plain"))
    assert_same_tensors(out, out.with_name("plain"))


@pytest.mark.gpu
def test_a_gpu_holds_blocks_and_never_the_model(tmp_path, out):
    base = tiny.save_base(
        tmp_path / "base", hidden_size=1024, intermediate_size=16384, num_hidden_layers=3
    )
    tiny.save_adapter(tmp_path / "adapter", base, target_modules="all-linear")
    torch.cuda.reset_peak_memory_stats()
    result = ckpt.merge(tmp_path / "adapter", output=out, device="cuda")
    assert 0 < result.peak_device_bytes < result.size_bytes / 2
    ckpt.merge(tmp_path / "adapter", output=tmp_path / "cpu")
    torch.testing.assert_close(
        tiny.read_tensors(out), tiny.read_tensors(tmp_path / "cpu"), atol=1e-6, rtol=1e-6
    )


def test_an_audit_reports_the_rounding_that_the_merge_did(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", dtype=torch.bfloat16)
    tiny.save_adapter(tmp_path / "adapter", base)
    merged = ckpt.merge(tmp_path / "adapter", output=out)
    audit = ckpt.diff(base, out, with_adapters=[tmp_path / "adapter"]).audit
    assert audit.survived_rounding == pytest.approx(merged.survived_rounding, abs=1e-3)
    assert audit.survived_rounding < 0.9999
