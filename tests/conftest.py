import contextlib
import gc
import os
import shutil
import tempfile

# Before transformers is imported: remote code is copied here, under the name of its folder.
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="ckpt-modules-")
os.environ["TORCH_COMPILE_DISABLE"] = "1"  # or bitsandbytes compiles for seconds in each process

import hypothesis
import pytest
import torch
from click.testing import CliRunner
from huggingface_hub import constants, file_download, snapshot_download

from ckpt.cli.main import cli
from ckpt.formats import remote
from fixtures import simulated_gpu, stand_in_hub, tiny
from tests.helpers import has

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # each full collection would walk all that the libraries allocated on import


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip(os.environ.get(simulated_gpu.UNAVAILABLE, "no CUDA device"))
    if item.get_closest_marker("simulated") and simulated_gpu.LIBRARY not in os.environ:
        pytest.skip("it steers the simulated GPU")


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Built once. Tests get copies, through the fixtures below."""
    folder = tmp_path_factory.mktemp("originals")
    tiny.save_base(folder / "base")
    tiny.save_adapter(folder / "adapter", folder / "base")
    return folder


@pytest.fixture(scope="session")
def original_run(originals):
    return tiny.train_run(originals / "run", originals / "base")


@pytest.fixture
def base(originals, tmp_path):
    return shutil.copytree(originals / "base", tmp_path / "base")


@pytest.fixture
def adapter(originals, base, tmp_path):
    folder = shutil.copytree(originals / "adapter", tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder


@pytest.fixture
def run(original_run, tmp_path):
    return shutil.copytree(original_run, tmp_path / "run")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command():
    """Runs the command line in this process."""

    def invoke(*arguments, status=0):
        apart = {} if has("click>=8.2") else {"mix_stderr": False}
        result = CliRunner(**apart).invoke(cli, [str(a) for a in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.stdout + result.stderr
        return result

    return invoke


@pytest.fixture(scope="session")
def download():
    def fetch(repo):
        try:
            return snapshot_download(
                repo, allow_patterns=["*.json", "*.txt", "*.model", "model.safetensors"]
            )
        except Exception as error:
            pytest.skip(f"{repo} cannot be downloaded: {type(error).__name__}")

    return fetch


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves a folder as the one repository of a Hub on loopback."""
    with contextlib.ExitStack() as stack:

        def start(folder, **behaviour):
            hub = stack.enter_context(stand_in_hub.serving(stand_in_hub.Hub([folder], **behaviour)))
            template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(constants, "ENDPOINT", hub.endpoint)
            for module in (constants, file_download):  # where older versions keep a copy
                monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
            return hub

        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(remote, "_WAITS_SECONDS", (0,) * len(remote._WAITS_SECONDS))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield start
