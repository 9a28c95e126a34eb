"""A LoRA on a base in 4 bits, with the real bitsandbytes."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.store import manifest
from fixtures import elastic, tiny, training, vision, zero_runs
from fixtures.processes import on_ranks
from fixtures.training import everything_in, losses
from tests.helpers import assert_computes, load_adapter, refused

import_bitsandbytes()
pytest.importorskip("bitsandbytes")

WIDE = {"hidden_size": 64, "intermediate_size": 96}  # so down_proj's rows end inside a block


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture
def settings(base, tmp_path):
    changes = {"load_in_4bit": True, "max_steps": 4, "save_steps": 2, "warmup_steps": 0}
    return training.settings(tmp_path, base) | changes


def in_4_bits(folder, skipped=("lm_head", "down_proj"), **options):
    rounding = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=list(skipped), **options
    )
    model = tiny.load(folder, quantization_config=rounding, device_map={"": "cpu"})
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or it computes in bf16
    return model


def record(result):
    return manifest.read(Path(result.checkpoint)).lineage.adapters[-1].quantization


def test_a_killed_run_ends_bit_for_bit_and_its_merge_verifies(base, settings, train, out):
    settings |= {"eval_share": 0.2}  # an evaluation must not change the weights
    whole = train("whole")
    with pytest.raises(EOFError):
        on_ranks(1, zero_runs.killed_in_a_save, settings, rank=0, step=4)
    with refused("config-invalid", "cannot change load_in_4bit"):
        ckpt_trainer.resume(settings["output_dir"], "load_in_4bit=false")
    resumed = ckpt_trainer.resume(settings["output_dir"])
    assert Path(resumed.resumed_from).name == "checkpoint-2"
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert (len(record(resumed).matrices), record(resumed).dtype) == (12, "float32")

    assert ckpt.merge(resumed.output_dir, output=out, verify=True).verification
    assert_computes(out, load_adapter(in_4_bits(base), Path(resumed.checkpoint)))


def evaluation_loss(model, train, settings):
    """That of a plain model, from a run whose one step has a learning rate of 0."""
    still = {"load_in_4bit": False, "max_steps": 1, "warmup_steps": 1, "after": []}
    return train("still", model_name_or_path=model, **still).eval_loss


@pytest.mark.parametrize("kind", ["second-stage", "gpt2", "bf16", "stored", "llava"])
def test_the_merge_is_the_model_that_was_trained(
    kind, base, settings, train, tmp_path, out, vision_base
):
    if kind == "second-stage":
        settings["after"] = [train("first").checkpoint]
    elif kind == "gpt2":
        folder = tiny.save_base(tmp_path / kind, kind, n_embd=64)
        tiny.tokenizer().save_pretrained(folder)
        settings |= {"model_name_or_path": folder, "lora": {"r": 2}}
    elif kind == "bf16":
        settings |= {"bf16": True, "lora": {"r": 2, "modules_to_save": ["o_proj"]}}
    elif kind == "stored":
        folder = shutil.copytree(base, tmp_path / kind)
        in_4_bits(base, bnb_4bit_use_double_quant=True).save_pretrained(folder)
        settings |= {"model_name_or_path": folder, "load_in_4bit": False}
    else:
        settings |= vision.settings(tmp_path, vision_base(kind))
    settings["eval_file"] = settings["train_file"]
    result = train()
    assert (record(result) is None) == (kind == "stored")
    assert ckpt.merge(result.checkpoint, output=out, verify=True).verification
    tolerance = 2e-3 if kind == "bf16" else 1e-6
    assert evaluation_loss(out, train, settings) == pytest.approx(result.eval_loss, rel=tolerance)


@pytest.mark.parametrize("stage", [0, 1, 2] if os.environ.get("CKPT_WHOLE_MATRIX") else [2])
def test_two_ranks_take_the_same_steps(stage, settings, train):
    if stage:
        pytest.importorskip("deepspeed")
    settings |= {"lora": {"r": 2}, "adam_epsilon": 1e-4}
    alone = train("alone", gradient_accumulation_steps=4)
    shared, _ = on_ranks(2, ckpt_trainer.train, settings | {"zero_stage": stage})
    assert record(shared) == record(alone)
    assert losses(shared.output_dir)[0] == pytest.approx(losses(alone.output_dir)[0], rel=1e-6)
    masters = (elastic.masters(each.checkpoint) for each in (shared, alone))
    torch.testing.assert_close(*masters, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"lora": None}, "needs a `lora`"),
        ({"zero_stage": 3}, "zero_stage of 2 or lower"),
        ({"lora": {"bias": "all"}}, "lora.bias"),
    ],
)
def test_other_combinations_are_refused_before_loading(changes, problem, train, monkeypatch):
    monkeypatch.delattr("ckpt_trainer.setup.model.load")
    with refused("config-invalid", problem):
        train(**changes)


def test_the_estimate_counts_4_bits_and_suggests_them_last(base, settings, tmp_path):
    plain, rounded = (ckpt_trainer.estimate(settings, f"load_in_4bit={on}") for on in (False, True))
    layers = [m.weight for m in in_4_bits(base).modules() if hasattr(m, "quant_storage")]
    spared = sum(
        4 * w.quant_state.shape.numel() - w.nbytes - w.quant_state.absmax.nbytes for w in layers
    )
    assert plain.gpu.weights - rounded.gpu.weights == spared

    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    large = shutil.copytree(base, tmp_path / "large")
    tiny.edit_json(large / "config.json", **sizes)
    lean = ("lora.r=8", "bf16=true", "per_device_train_batch_size=1", "max_length=128")
    suggested = ckpt_trainer.estimate(large, *lean, gpus="8GB").suggestions
    assert suggested[-1].overrides == ("load_in_4bit=true",)
