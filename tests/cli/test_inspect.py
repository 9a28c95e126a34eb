import json
import os
import subprocess
import sys

import pytest
import torch

import ckpt
from fixtures import tiny


def test_a_model(base, command):
    found = ckpt.inspect(base, tensors=True)
    state = tiny.read_tensors(base)
    assert (found.kind, found.architecture, found.findings) == ("model", "LlamaForCausalLM", ())
    assert found.parameters == tiny.load(base).num_parameters()
    assert found.size_bytes == sum(tensor.nbytes for tensor in state.values())
    assert {t.name: t.shape for t in found.tensors} == {n: tuple(t.shape) for n, t in state.items()}
    assert "model.norm.weight" in command("inspect", base, "--tensors").stdout


def test_tied_weights_in_a_bin_count_once(tmp_path):
    model = tiny.model(tie_word_embeddings=True)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert ckpt.inspect(tmp_path).parameters == model.num_parameters()


def test_an_adapter_and_its_merge(adapter, base, out, command):
    text = command("inspect", adapter).stdout
    for expected in (
        "rank 4, alpha 12",
        "q_proj, v_proj (4 modules)",
        str(base),
        f"ckpt merge {adapter}",
    ):
        assert expected in text
    command("merge", adapter, "-o", out)
    assert ckpt.inspect(out).lineage == ("base", "adapter")


def test_a_run(run, command):
    (run / "checkpoint-6/optimizer.pt").unlink()
    found = ckpt.inspect(run)
    log = tiny.read_json(run / "checkpoint-6/trainer_state.json")["log_history"]
    assert [(row.step, row.loss, row.whole) for row in found.checkpoints] == [
        (step, log[step - 1]["loss"], step != 6) for step in (2, 4, 6)
    ]
    text = command("inspect", run).stdout
    for expected in (
        "█",
        "▁",
        "NOT WHOLE",
        "[save-incomplete]",
        f"ckpt merge {run / 'checkpoint-4'}",
    ):
        assert expected in text


def test_exit_statuses_and_json_errors(adapter, tmp_path, command):
    failed = command("inspect", tmp_path / "absent", "--json", status=1)
    assert json.loads(failed.stdout)["error"]["code"] == "not-found"
    for wrong in (["--device", "tpu"], ["--max-shard-size", "big"], ["--allow", "file-corrupt"]):
        command("merge", adapter, *wrong, status=2)


def test_a_nan_loss_is_still_json(run, command):
    tiny.edit_json(
        run / "checkpoint-6/trainer_state.json", log_history=[{"step": 1, "loss": float("nan")}]
    )
    document = json.loads(command("inspect", run, "--json").stdout, parse_constant=pytest.fail)
    assert document["training"]["loss"] is None


def test_text_from_files_stays_text(adapter, command):
    hostile = "[red]x[/red]\x1b]0;title\x07\nnext: rm"
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path=hostile)
    assert "[red]x[/red]\\x1b]0;title\\x07\\nnext: rm" in command("inspect", adapter).stdout


def test_no_heavy_import_and_an_ascii_locale(run, tmp_path):
    renamed = run.rename(tmp_path / "实验 一")
    torch.save(
        tiny.read_tensors(renamed / "checkpoint-6"), renamed / "checkpoint-6/adapter_model.bin"
    )
    (renamed / "checkpoint-6/adapter_model.safetensors").unlink()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ckpt", "inspect", renamed],
        env={**os.environ, "PYTHONIOENCODING": "latin-1"},
        capture_output=True,
        check=True,
    )
    assert b"rank 4" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert any(name.startswith("ckpt.formats") for name in imported)
    assert not imported & {"torch", "transformers", "peft", "numpy", "huggingface_hub"}
