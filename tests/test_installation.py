"""Installed away from the checkout, with this environment supplying the dependencies."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fixtures import tiny, training

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_merging_and_training_work_when_installed_from(source, base, adapter, tmp_path, out):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a Git checkout")
    site = tmp_path / "site"
    subprocess.run([*pip, "install", *offline, "--target", site, package], check=True)
    assert not (site / "fixtures").exists()

    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}, "check": True}
    where = subprocess.run(
        [sys.executable, "-c", "import ckpt; print(ckpt.__file__)"],
        capture_output=True,
        text=True,
        **options,
    )
    assert Path(where.stdout.strip()).is_relative_to(site)
    subprocess.run([site / "bin/ckpt", "merge", adapter, "-o", out], **options)
    assert tiny.load(out).config.model_type == "llama"
    for target in ("vllm", "llama.cpp"):  # whose lists of architectures are data files
        subprocess.run([site / "bin/ckpt", "validate", out, "--for", target, "--quick"], **options)
    config = training.settings(tmp_path, base) | {"max_steps": 2, "warmup_steps": 0}
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(config))
    subprocess.run([site / "bin/ckpt", "train", "sft.yaml"], **options)
    assert (tmp_path / "run/checkpoint-2/adapter_model.safetensors").exists()
