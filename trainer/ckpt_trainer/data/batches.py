"""The samples of one step, shared out among ranks and forward passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ckpt_trainer.data.encoding import TARGET
from ckpt_trainer.data.store import Dataset
from ckpt_trainer.ranks import Ranks


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    is_target: torch.Tensor


def own_batches(
    dataset: Dataset, numbers: Sequence[int], batch_size: int, pad_id: int, ranks: Ranks
) -> Iterator[Batch]:
    """In a last, short step a rank may get none."""
    for start in range(ranks.rank * batch_size, len(numbers), ranks.size * batch_size):
        samples = [dataset.tokens(number) for number in numbers[start : start + batch_size]]
        lengths = np.array([len(sample) for sample in samples])
        mask = np.arange(lengths.max()) < lengths[:, None]
        marked = np.full(mask.shape, pad_id, np.int64)
        marked[mask] = np.concatenate(samples)
        arrays = (marked & (TARGET - 1), mask.astype(np.int64), marked >= TARGET)
        yield Batch(*(torch.from_numpy(array).to(ranks.device) for array in arrays))
