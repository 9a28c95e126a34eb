"""Odd paths, files and configs give a clear answer: no silence, no traceback and no hang."""

import json
import os
import resource
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import ckpt
import ckpt_trainer
from fixtures import faults, tiny, training
from tests.helpers import assert_same_outputs, codes, load_adapter, refused


def run_ckpt(*arguments, **options):
    """In a process with little memory and little time."""
    done = subprocess.run(
        [sys.executable, "-m", "ckpt", *map(str, arguments)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options},
        timeout=120,
    )
    assert "Traceback" not in done.stderr
    return done


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))


NARROWER = [
    {"target_modules": ["q_proj"]},
    {"target_modules": r".*\.q_proj"},
    {"exclude_modules": ["v_proj"]},
    {"layers_to_transform": [0]},
    {"layers_to_transform": 1, "layers_pattern": "layers"},
]


@pytest.mark.parametrize("narrower", NARROWER, ids=str)
def test_tensors_beyond_the_configs_targets(narrower, base, tmp_path, out):
    adapter = tmp_path / "adapter"
    live = tiny.save_adapter(adapter, base)
    tiny.edit_json(adapter / "adapter_config.json", **narrower)
    assert codes(ckpt.validate(adapter), "error") == {"adapter-config-mismatch"}
    for command in (ckpt.merge, ckpt.stack):
        with refused("adapter-config-mismatch", "PEFT skips"):
            command(adapter, output=out)
    assert "did not target" in " ".join(ckpt.recover(adapter, output=out).changed)
    assert_same_outputs(load_adapter(base, out), live)


@pytest.mark.parametrize("narrower", NARROWER, ids=str)
def test_the_same_settings_as_peft_saves_them_are_no_finding(narrower, base, tmp_path):
    tiny.save_adapter(tmp_path / "adapter", base, **narrower)
    assert ckpt.validate(tmp_path / "adapter").findings == ()


def test_a_second_wrap_with_narrower_targets_is_recovered_whole(adapter, base, out):
    live = load_adapter(base, adapter)
    faults.renamed("", "base_model.model.")(adapter)
    tiny.edit_json(adapter / "adapter_config.json", target_modules=["q_proj"])
    ckpt.recover(adapter, output=out)
    assert_same_outputs(peft.PeftModel.from_pretrained(tiny.load(base), out), live)


@pytest.mark.parametrize("key", ["target_modules", "exclude_modules", "rank_pattern"])
def test_a_pattern_that_backtracks_for_ever(key, adapter):
    pattern = r"(.*)*(.*)*\.k_proj"
    faults.tensors(lambda name, t: None if "0.self_attn.q" in name else t)(adapter)
    setting = {pattern: 4} if key == "rank_pattern" else pattern
    tiny.edit_json(adapter / "adapter_config.json", **{key: setting})
    assert run_ckpt("validate", adapter, "--quick").returncode == 1


@pytest.mark.parametrize("has_base", [True, False])
def test_a_stack_hides_no_missing_layer(has_base, adapter, base, tmp_path, out):
    tiny.save_adapter(tmp_path / "second", base, seed=2)
    faults.tensors(lambda name, t: None if "0.self_attn.q" in name else t)(tmp_path / "second")
    if not has_base:
        shutil.rmtree(base)
    with refused("tensor-missing", "layers.0.self_attn.q_proj"):
        ckpt.stack(adapter, tmp_path / "second", output=out)


@pytest.mark.parametrize("lost", ["0.self_attn.q_proj.lora_B", "0.self_attn.q_proj"])
def test_a_base_that_cannot_be_decoded_hides_no_missing_tensor(lost, adapter, base):
    faults.tensors(lambda name, t: None if lost in name else t)(adapter)
    faults.tensors(lambda name, t: t.to(torch.int32) if "proj" in name else t)(base)
    tiny.edit_json(base / "config.json", quantization_config={"quant_method": "hqq"})
    assert codes(ckpt.validate(adapter), "error") == {"tensor-missing"}


def test_each_further_adapter_costs_a_stack_the_same_reads(base, tmp_path):
    process = pytest.importorskip("psutil").Process()
    if not hasattr(process, "io_counters"):
        pytest.skip("this system does not count reads")
    adapters = [tmp_path / str(seed) for seed in range(32)]
    for seed, folder in enumerate(adapters):
        tiny.save_adapter(folder, base, seed=seed)
    reads = []
    for count in (2, 8, 32):  # the first also imports
        before = process.io_counters().read_count
        ckpt.stack(*adapters[:count], output=tmp_path / f"stack-{count}")
        reads.append(process.io_counters().read_count - before)
    assert reads[2] < 4.5 * reads[1]


@pytest.mark.parametrize("path", ["loop", "loop/inner", "~no-such-user/x"])
def test_a_path_that_leads_nowhere(path, adapter, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (adapter / "loop").symlink_to("loop")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    config = tmp_path / "c.yaml"
    config.write_text(json.dumps(training.settings(tmp_path, tmp_path / "base")))
    spelled = path if path.startswith("~") else f"./{path}"
    for name in ("inspect", "validate", "merge", "stack", "recover", "consolidate", "resume-train"):
        command(name, spelled, status=1)
    for name in ("estimate", "train"):
        command(name, spelled, status=1)
    command("prune", spelled, "--keep=1", status=1)
    command("merge", adapter, "-o", spelled, status=1)
    command("merge", adapter, "--base", spelled, status=1)
    command("train", config, f"output_dir={spelled}", status=1)


def test_a_closed_or_full_standard_output(adapter, out):
    assert run_ckpt("inspect", adapter, preexec_fn=lambda: os.close(1)).returncode == 0
    assert run_ckpt("merge", adapter, "-o", out, preexec_fn=lambda: os.close(1)).returncode == 0
    assert ckpt.validate(out).findings == ()
    if os.path.exists("/dev/full"):  # noqa: PTH110
        with open("/dev/full", "w") as full:  # noqa: PTH123
            done = run_ckpt("inspect", adapter, "--json", stdout=full)
        assert (done.returncode, "could not be printed" in done.stderr) == (1, True)


@pytest.fixture
def ours(base, tmp_path):
    ckpt_trainer.train({**training.settings(tmp_path, base), "max_steps": 4, "save_steps": 2})
    return tmp_path / "run"


def test_nulls_in_the_metrics(ours):
    with (ours / "metrics.jsonl").open("a") as log:
        for value in (None, 1.5, "n/a", 10**400):
            log.write(json.dumps({"step": 2, "eval_loss": value, "loss": None}) + "\n")
    assert [row.best for row in ckpt.inspect(ours).checkpoints] == [True, False]
    assert ckpt.validate(ours).ok


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "checkpoint-4/latest"])
def test_a_small_file_that_is_huge(name, ours):
    with (ours / name).open("ab") as file:
        file.truncate(2 << 30)
    (ours / "checkpoint-4/state").rename(ours / "checkpoint-4/moved")  # so `latest` is looked at
    assert "checkpoint-2" in run_ckpt("inspect", ours, preexec_fn=little_memory).stdout


def test_a_base_with_a_billion_layers(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "neox")
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["query_key_value"])
    tiny.edit_json(base / "config.json", num_hidden_layers=10**9, hidden_size=0)
    assert "1,000,000,000" in run_ckpt("validate", base).stdout


def test_a_class_that_cannot_be_built_is_not_blamed_on_the_adapter(tmp_path, out, monkeypatch):
    base = tiny.save_base(tmp_path / "base", "t5")
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["q"])

    def needs_a_package(*_):
        raise ImportError("No module named 'timm'")

    for name in ("T5ForConditionalGeneration", "T5Model"):
        monkeypatch.setattr(getattr(transformers, name), "__init__", needs_a_package)
    assert "timm" in " ".join(each.message for each in ckpt.validate(base).findings)
    assert "timm" in " ".join(ckpt.merge(tmp_path / "adapter", output=out).notes)
    faults.renamed("SelfAttention", "renamed_on_loading")(tmp_path / "adapter")
    with refused("model-unloadable", "timm"):
        ckpt.merge(tmp_path / "adapter", output=out, force=True)


def test_diff_tells_apart_what_float32_cannot(tmp_path):
    from safetensors.torch import save_file

    pairs = {
        "int64": (torch.tensor([2**62, 5]), torch.tensor([2**62 + 1, 5])),
        "int32": (torch.tensor([2**24], dtype=torch.int32), torch.tensor([2**24 + 1])),
        "float64": (
            torch.tensor([1.0]).double(),
            torch.tensor([1 + 2.0**-40], dtype=torch.float64),
        ),
        "tiny": (torch.tensor([2.0**-100]), torch.tensor([2.0**-99])),
        "equal": (torch.tensor([-(2**62) - 1]), torch.tensor([-(2**62) - 1])),
    }
    for side in (0, 1):
        save_file({n: pair[side] for n, pair in pairs.items()}, tmp_path / f"{side}.safetensors")
    found = ckpt.diff(tmp_path / "0.safetensors", tmp_path / "1.safetensors")
    distances = {each.name: each.distance for each in found.changed}
    assert distances == {"int64": 1, "int32": 1, "float64": 2.0**-40, "tiny": 2.0**-100}
