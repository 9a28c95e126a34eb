"""Setting this process up for training on its device, and back again afterwards."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from ckpt.engine.devices import usable_cores
from ckpt.store.manifest import Training
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.job import Note
from ckpt_trainer.strategies import attention


@contextlib.contextmanager
def prepared(
    config: TrainConfig, saved: Training | None, ranks: Ranks, note: Note
) -> Iterator[None]:
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    on_gpu = ranks.device.type == "cuda"
    is_same_set_up = (
        saved and saved.world_size == ranks.size and saved.threads <= (os.cpu_count() or 1)
    )
    # A CPU's sums depend on how many threads share them.
    if saved and is_same_set_up and (not on_gpu or config.offloaded != "none"):
        torch.set_num_threads(saved.threads)
    if config.full_determinism:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ["FLASH_ATTENTION_DETERMINISTIC"] = "1"
        torch.use_deterministic_algorithms(True)
    for text in _remarks(config, ranks):
        note(text)
    lacks_flash = on_gpu and not attention.has_flash(config, ranks.device)
    try:
        with attention.repeating_keys(lacks_flash), warnings.catch_warnings():
            # DeepSpeed calls deprecated collectives, which the user can do nothing about.
            warnings.filterwarnings("ignore", category=FutureWarning, module="torch.distributed")
            yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)


def _remarks(config: TrainConfig, ranks: Ranks) -> Iterator[str]:
    if ranks.device.type == "cpu" and not config.use_cpu and torch.backends.mps.is_available():
        yield "Training runs on the CPU: ckpt does not use this Mac's GPU (MPS)."
    share = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE") or ranks.size)
    if config.offloaded != "none" and torch.get_num_threads() == 1 < share:
        yield (
            f"The offloaded optimizer has one thread, and each rank could have {share}. For a new "
            f"run, set OMP_NUM_THREADS={share}: torchrun's default is 1."
        )
