"""Estimates against the allocator's own record of real runs."""

import json
import os
import subprocess
import sys

import pytest
import transformers

import ckpt_trainer
from ckpt_trainer.memory.traced import Traced
from fixtures import memory, reports, simulated_gpu, tiny, training
from tests.helpers import needs, refused

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 7, "vocab_size": 3000}
RUNS = {
    "llama": (SIZES | {"tie_word_embeddings": True}, {"lora": None, "max_length": 32}),
    "gpt2": ({"n_embd": 64, "n_layer": 6}, {"lora": {}, "gradient_checkpointing": True}),
    "mixtral": (SIZES, {"lora": None, "attn_implementation": "eager"}),
    "qwen2": (SIZES, {"bf16": True}),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", RUNS)
def test_the_estimate_is_the_peak_of_the_real_run(kind, device, settings, tmp_path):
    if kind == "mixtral":
        needs("transformers>=5")
    sizes, changes = RUNS[kind]
    if device == "cuda" and simulated_gpu.LIBRARY not in os.environ:
        # Large enough that cuBLAS's workspaces are within the tolerance.
        sizes = sizes | {"n_embd" if kind == "gpt2" else "hidden_size": 4096}
    model = tiny.save_base(tmp_path / kind, kind, **sizes)
    tiny.tokenizer().save_pretrained(model)
    data = training.write_jsonl(tmp_path / "long.jsonl", [{"text": "abc " * 50}] * 8)
    config = settings | {"model_name_or_path": model, "train_file": data, "max_length": 128}
    config |= {"use_cpu": device == "cpu", **changes}

    estimate = ckpt_trainer.estimate(config)

    tolerance = 0.05 if device == "cpu" else 0.1
    assert estimate.method == "traced"
    assert estimate.gpu_bytes == pytest.approx(memory.peak_of_a_step(config), rel=tolerance)


def test_a_run_is_estimated_from_its_own_data_and_its_size_on_disk_is_right(train, tmp_path):
    model = tiny.save_base(tmp_path / "large", **SIZES)
    run = tmp_path / train(model_name_or_path=model, lora=None, bf16=True, max_steps=4).output_dir
    estimate = ckpt_trainer.estimate(run)
    on_disk = sum(file.stat().st_size for file in run.glob("checkpoint-*/**/*.safetensors"))
    assert (estimate.run_bytes, estimate.length < 100) == (pytest.approx(on_disk, rel=0.02), True)


@pytest.mark.parametrize(("name", "billions"), [("chatglm-6b", 6.17), ("glm-4-9b", 9.40)])
def test_remote_code_gets_a_formula_and_never_runs(name, billions, tmp_path):
    estimate = ckpt_trainer.estimate(reports.save_config(tmp_path / name, name))
    assert (estimate.method, round(estimate.parameters / 1e9, 2)) == ("formula", billions)
    assert "formula" in estimate.notes[0]


@pytest.mark.parametrize("changes", ["bf16=true", "lora.r=8 bf16=true gradient_checkpointing=true"])
def test_the_formula_is_near_the_trace(changes, tmp_path, monkeypatch):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    traced = ckpt_trainer.estimate(tmp_path, *changes.split())
    monkeypatch.delattr(Traced, "passes")
    by_formula = ckpt_trainer.estimate(tmp_path, *changes.split())
    assert (traced.method, by_formula.method) == ("traced", "formula")
    assert by_formula.gpu_bytes == pytest.approx(traced.gpu_bytes, rel=0.2)


def test_four_cards_do_not_add_up_and_the_suggestions_fit(tmp_path, command):
    model = reports.save_config(tmp_path / "model", "chatglm-6b")
    arguments = ["estimate", model, "fp16=true", "zero_stage=2", "--gpus", "4x24GB"]
    found = json.loads(command(*arguments, "--json").stdout)
    assert (found["verdict"], len(found["suggestions"])) == ("does-not-fit", 2)
    for suggestion in found["suggestions"]:
        again = json.loads(command(*arguments, *suggestion["overrides"], "--json").stdout)
        assert (again["verdict"], again["gpu_bytes"]) == ("fits", suggestion["gpu_bytes"])
    printed = command(*arguments).stdout
    assert all(text in printed for text in ("do not add up", "No batch size", "█", "This fits"))


def test_zero_shards_state_and_never_activations(tmp_path):
    model = reports.save_config(tmp_path / "model", "glm-4-9b")
    by_stage = [
        ckpt_trainer.estimate(model, "bf16=true", f"zero_stage={n}", gpus="8x800GB").gpu
        for n in (1, 2, 3)
    ]
    assert len({(each.activations, each.logits, each.optimizer) for each in by_stage}) == 1
    assert by_stage[2].weights == pytest.approx(by_stage[1].weights / 8)


def test_bad_input(adapter, base, command):
    with refused("wrong-kind", "give its base"):
        ckpt_trainer.estimate(adapter)
    with refused("nothing-to-train", "q_porj"):
        ckpt_trainer.estimate(base, "lora.target_modules=[q_porj]")
    assert "4x24GB" in command("estimate", base, "--gpus", "four", status=2).stderr


@pytest.mark.hub
def test_a_hub_id_downloads_only_its_config(tmp_path, download):
    download(name := "HuggingFaceTB/SmolLM2-135M-Instruct")  # or skip
    command = [sys.executable, "-m", "ckpt", "estimate", name, "--json"]
    printed = subprocess.check_output(command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert json.loads(printed)["parameters"] == 134_515_008
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 100_000


@pytest.mark.parametrize(("name", "gpus", "settings", "ran"), reports.OUTCOMES)
def test_no_reported_failure_simply_fits(name, gpus, settings, ran, tmp_path, command):
    model = reports.save_config(tmp_path / name, name)
    found = ckpt_trainer.estimate(model, *settings.split(), gpus=gpus)
    if ran:
        assert found.verdict != "does-not-fit"
    elif found.verdict == "fits":
        cause = {"chatglm-6b": "in fp32", "glm-4-9b": "eager", "glm-4v-9b": "vision tower"}[name]
        printed = command("estimate", model, *settings.split(), "--gpus", gpus).stdout
        assert cause in " ".join(printed.partition("assuming")[2].split())


def test_a_verdict_that_hangs_on_nothing_has_no_assumptions(base):
    assert not ckpt_trainer.estimate(base, "max_length=64", gpus="24GB").assumptions


def test_the_start_up_of_an_offloaded_7b_does_not_fit_one_24_gb_card(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    small = ["bf16=true", "gradient_checkpointing=true", "per_device_train_batch_size=1"]
    offloaded = [*small, "zero_stage=2", "offload=optimizer", "max_length=128"]
    assert ckpt_trainer.estimate(tmp_path, *offloaded, gpus="24GB").verdict == "does-not-fit"
    assert ckpt_trainer.estimate(tmp_path, *offloaded, gpus="4x24GB").verdict == "fits"
