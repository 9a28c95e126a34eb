import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckpt
from fixtures import sharded, tiny
from tests.helpers import assert_computes, assert_same_tensors, contents, refused


def bits(folder):
    return {name: t.view(torch.uint8).tolist() for name, t in tiny.read_tensors(folder).items()}


@settings(max_examples=12)
@given(
    dtype=st.sampled_from(["bfloat16", "float16"]),
    seed=st.integers(0, 1 << 30),
    shard_bytes=st.integers(1, 2000),
)
def test_there_and_back_changes_no_bit(dtype, seed, shard_bytes, tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("convert"), torch.Generator().manual_seed(seed)
    (folder / "start").mkdir()
    tensors = {"ids": torch.arange(5), "empty": torch.zeros(0, dtype=getattr(torch, dtype))}
    for number in range(3):  # any bit pattern: subnormals, both zeros and infinities too
        drawn = torch.randint(-(1 << 15), 1 << 15, (7, 31), generator=generator).short()
        drawn = drawn.view(getattr(torch, dtype))
        tensors[f"layer.{number}.weight"] = drawn.masked_fill(drawn.isnan(), -torch.inf)
    save_file(tensors, folder / "start/model.safetensors")
    wide = ckpt.convert(folder / "start", dtype="float32", max_shard_size=shard_bytes)
    ckpt.convert(wide.output, dtype=dtype, output=folder / "back")
    assert "model.safetensors.index.json" in wide.files
    assert bits(folder / "back") == bits(folder / "start")


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_pickle_becomes_what_save_pretrained_writes(kind, tmp_path, out):
    saved = tiny.save_base(tmp_path / "saved", kind, tie_word_embeddings=True)
    pickled = shutil.copytree(saved, tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save(tiny.load(saved).state_dict(), pickled / "pytorch_model.bin")
    (pickled / "README.md").write_text("# My model\n")
    before = contents(pickled)
    result = ckpt.convert(pickled, output=out)
    assert_same_tensors(out, saved)
    assert_computes(out, tiny.load(saved))
    assert contents(pickled) == before
    for name in ("README.md", "config.json"):
        assert (out / name).read_bytes() == (pickled / name).read_bytes()
    assert {entry.file for entry in result.ledger} == {str(name) for name in before}


def test_an_overflow_in_fp16_is_an_error(base, out):
    tiny.edit_tensors(base, lambda ts: ts | {"model.norm.weight": ts["model.norm.weight"] * 1e6})
    with refused("tensor-nonfinite", "model.norm.weight .* float16 cannot hold"):
        ckpt.convert(base, dtype="float16", output=out)
    assert not out.exists()


def test_shards_convert_as_they_consolidate(base, tmp_path, out):
    sharded.synthetic(tmp_path / "zero", tiny.read_tensors(base), ranks=2, stage=3)
    shutil.copy(base / "config.json", tmp_path / "zero")
    ckpt.convert(tmp_path / "zero", dtype="bfloat16", output=out)
    joined = ckpt.consolidate(tmp_path / "zero", dtype="bfloat16", output=tmp_path / "joined")
    assert_same_tensors(out, tmp_path / "joined")
    assert tiny.read_json(out / "config.json") == tiny.read_json(tmp_path / "joined/config.json")
    assert joined.dtype == "bfloat16"


def test_a_converted_merge_still_knows_its_adapter(adapter, tmp_path, out, command):
    merged = ckpt.merge(adapter).output
    assert "bfloat16" in command("convert", merged, "--dtype", "bf16", "-o", out).stdout
    with refused("already-merged"):
        ckpt.merge(adapter, base=out, output=tmp_path / "twice")
    with refused("output-exists", "replace the input"):
        ckpt.convert(out, output=out, force=True)
    ckpt.convert(adapter, dtype="float16", output=tmp_path / "half")
    assert {t.dtype for t in tiny.read_tensors(tmp_path / "half").values()} == {torch.float16}
