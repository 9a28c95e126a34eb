"""Samples as the tensors of one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ckpt_trainer.data.pieces import TARGET
from ckpt_trainer.data.store import Dataset


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # padded on the right
    positions: torch.Tensor  # flat: where the next token is a target
    labels: torch.Tensor  # those targets


def of(dataset: Dataset, numbers: Sequence[int], pad_id: int, device: torch.device) -> Batch:
    """Pad these samples into a batch. With no samples, it is padding alone."""
    samples = [dataset.tokens(number) for number in numbers]
    marked = np.full((len(samples) or 1, max(map(len, samples), default=2)), pad_id, np.int64)
    for row, sample in zip(marked, samples, strict=False):
        row[: len(sample)] = sample
    ids = marked & (TARGET - 1)
    rows, columns = np.nonzero(marked[:, 1:] >= TARGET)
    arrays = (ids, rows * ids.shape[1] + columns, ids[rows, columns + 1])
    return Batch(*(torch.from_numpy(array).to(device) for array in arrays))
