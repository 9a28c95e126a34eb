import pytest
import torch

from fixtures import gpu_runs, training
from fixtures.processes import on_gpus


@pytest.fixture
def config(base, tmp_path):
    return training.settings(tmp_path, base) | {"use_cpu": False, "full_determinism": True}


@pytest.fixture(scope="module")
def measurable(tmp_path_factory):
    return gpu_runs.measurable(tmp_path_factory.mktemp("measurable"), width=64, layers=3)


@pytest.fixture
def run():
    """Runs a function on so many GPUs, with no network."""

    def start(ranks, work, *arguments, **hardware):
        if torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
        return on_gpus(ranks, work, *arguments, HF_HUB_OFFLINE=1, **hardware)

    return start
