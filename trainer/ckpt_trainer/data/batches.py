"""Samples as the tensors of one forward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ckpt_trainer.data.pieces import TARGET
from ckpt_trainer.data.processor import ImageInputs
from ckpt_trainer.data.store import Dataset


@dataclass(frozen=True)
class Batch:
    input_ids: torch.Tensor  # padded on the right
    positions: torch.Tensor  # flat: where the next token is a target
    labels: torch.Tensor  # those targets
    others: dict[str, torch.Tensor] = field(default_factory=dict)  # the model's other arguments

    def with_images(self, images: ImageInputs, dtype: torch.dtype) -> Batch:
        ids = self.input_ids
        others = {
            key: tensor.to(ids.device, dtype if tensor.is_floating_point() else None)
            for key, tensor in images.tensors.items()
        }
        for key, table in images.by_token.items():
            others[key] = torch.zeros_like(ids)
            for token, value in table.items():
                others[key].masked_fill_(ids == token, value)
        return replace(self, others=others)


def of(
    dataset: Dataset,
    numbers: Sequence[int],
    pad_id: int,
    device: torch.device,
    untrained: Sequence[int] = (),
) -> Batch:
    """Pad these samples into a batch, and after them the `untrained`, which have no targets.

    With no samples, it is padding alone.
    """
    samples = [dataset.tokens(number) for number in numbers]
    samples += [dataset.tokens(number) & np.uint32(TARGET - 1) for number in untrained]
    marked = np.full((len(samples) or 1, max(map(len, samples), default=2)), pad_id, np.int64)
    for row, sample in zip(marked, samples, strict=False):
        row[: len(sample)] = sample
    ids = marked & (TARGET - 1)
    rows, columns = np.nonzero(marked[:, 1:] >= TARGET)
    arrays = (ids, rows * ids.shape[1] + columns, ids[rows, columns + 1])
    input_ids, positions, labels = (torch.from_numpy(array).to(device) for array in arrays)
    return Batch(input_ids, positions, labels)
