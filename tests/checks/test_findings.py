import shutil

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt
from fixtures import faults, tiny
from tests.helpers import codes, has


@pytest.mark.parametrize("kind", tiny.MODELS)
def test_a_healthy_model_of_every_kind_has_no_finding(kind, tmp_path):
    assert ckpt.validate(tiny.save_base(tmp_path, kind)).findings == ()


def test_oddities_that_are_healthy(tmp_path):
    base = tiny.save_base(tmp_path / "base", "qwen2", tie_word_embeddings=True)
    odd = {"mask": torch.tensor([-torch.inf]), "model.norm.weight": torch.ones(32).half()}
    tiny.edit_tensors(
        base, lambda ts: {k: t.zero_() if "bias" in k else t for k, t in ts.items()} | odd
    )
    torch.save(tiny.read_tensors(base), base / "pytorch_model.bin")
    assert ckpt.validate(base).findings == ()

    model = tiny.load(base, transformers.AutoModelForSequenceClassification)
    model.resize_token_embeddings(300)
    tiny.adapt(model, task_type="SEQ_CLS").save_pretrained(
        tmp_path / "adapter", save_embedding_layers=True
    )
    result = ckpt.validate(tmp_path / "adapter")
    assert (result.findings, result.base) == ((), str(base))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (
            faults.tensors(lambda name, t: None if "1.layer.0.SelfAttention.q" in name else t),
            "tensor-missing",
        ),
        (faults.setting("config.json", d_ff=64), "model-config-mismatch"),
    ],
)
def test_other_architectures_are_held_against_transformers(change, code, tmp_path):
    change(tiny.save_base(tmp_path, "t5"))
    assert codes(ckpt.validate(tmp_path)) == {code}


def test_findings_that_need_the_base(adapter, base, tmp_path, out):
    ckpt.merge(adapter, output=out)
    assert codes(ckpt.validate(adapter, base=out), "error") == {"already-merged"}

    tied = tiny.save_base(tmp_path / "tied", tie_word_embeddings=True)
    tiny.save_adapter(tmp_path / "head", tied, target_modules=["lm_head"])
    assert codes(ckpt.validate(tmp_path / "head")) == {"tie-conflict"}

    tiny.save_adapter(tmp_path / "new-names", tiny.save_base(tmp_path / "llava", "llava"))
    assert codes(ckpt.validate(tmp_path / "new-names")) == (
        {"key-layout"} if has("transformers>=5") else set()
    )

    faults.tensors(lambda name, t: t.to(torch.int8) if "proj" in name else t)(base)
    tiny.edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert codes(ckpt.validate(adapter)) == {"quantized-base"}


def test_our_own_output_is_held_to_its_manifest(adapter, out):
    ckpt.merge(adapter, output=out)
    tiny.edit_json(out / "generation_config.json", temperature=0.5)
    assert codes(ckpt.validate(out)) == {"manifest-stale"}
    faults.flip_a_bit(out / "model.safetensors")
    assert codes(ckpt.validate(out), "error") == {"file-corrupt"}
    assert ckpt.validate(out, quick=True).ok


@pytest.fixture(scope="module", params=["safetensors", "zip", "legacy", "config", "manifest"])
def victim(request, originals, tmp_path_factory):
    folder = shutil.copytree(originals / "adapter", tmp_path_factory.mktemp("victim") / "adapter")
    if request.param in ("zip", "legacy"):
        return faults.to_bin(folder, _use_new_zipfile_serialization=request.param == "zip")
    if request.param == "manifest":
        ckpt.recover(folder)
        return folder.with_name("adapter-recovered") / "ckpt.json"
    return folder / (
        "adapter_config.json" if request.param == "config" else "adapter_model.safetensors"
    )


@settings(max_examples=150)
@given(random=st.randoms(use_true_random=True), truncate=st.booleans())
def test_a_file_cut_or_altered_anywhere_gives_a_finding_or_a_clean_read(random, truncate, victim):
    whole = victim.read_bytes()
    # Most of the structure is at the two ends.
    position = random.choice(
        [
            random.randrange(len(whole)),
            random.randrange(min(1500, len(whole))),
            -random.randrange(1, 700),
        ]
    ) % len(whole)
    altered = (
        whole[:position]
        + bytes([whole[position] ^ random.randrange(1, 256)])
        + whole[position + 1 :]
    )
    try:
        victim.write_bytes(whole[:position] if truncate else altered)
        result = ckpt.validate(victim.parent)
        ckpt.inspect(victim.parent)
    finally:
        victim.write_bytes(whole)
    assert all(each.message and each.fix for each in result.findings)
    if truncate and whole[position:].strip():
        assert not result.ok


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo",
    [
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_real_models_have_no_finding(repo, download):
    assert ckpt.validate(download(repo)).findings == ()
