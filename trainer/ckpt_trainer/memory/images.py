"""The images for which a run's memory is estimated, and a batch that holds them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ckpt_trainer.config import data_files
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import columns, image_rows, pictures, rows
from ckpt_trainer.data.batches import Batch
from ckpt_trainer.data.cells import BadSample
from ckpt_trainer.data.pictures import Size
from ckpt_trainer.data.processor import Processor
from ckpt_trainer.data.selection import Selection

SURVEYED_ROWS = 100


@dataclass(frozen=True)
class SampleImages:
    processor: Processor
    sizes: tuple[Size, ...]
    is_heaviest: bool  # of all the data, and not just of its first rows

    @property
    def ids(self) -> list[int]:
        """Their tokens, with another between two images."""
        return [n for each in self.processor.expansions(self.sizes) for n in (*each.ids, 0)]

    def put_into(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """Start each sample of the batch with these images."""
        ids, own = batch.input_ids.clone(), self.ids
        ids[:, : len(own)] = torch.tensor(own)
        inputs = self.processor.inputs([list(map(pictures.blank, self.sizes))] * len(ids))
        return replace(batch, input_ids=ids).with_images(inputs, dtype)


def largest_of_first_rows(config: TrainConfig) -> tuple[Size, ...]:
    """Find the row with the most pixels. Data on the Hub is not downloaded for this."""
    selection = Selection(replace(config, eval_share=0, eval_steps=None, eval_strategy=None))
    is_at_hand = all(path.is_file() for path in selection.paths)
    if not is_at_hand or any(map(data_files.hub_dataset, selection.names)):
        return ()
    return max(_sizes(selection), key=lambda sizes: sum(w * h for w, h in sizes), default=())


def _sizes(selection: Selection) -> Iterator[tuple[Size, ...]]:
    given = selection.config.columns
    for file, line, row in itertools.islice(selection.rows(), SURVEYED_ROWS):
        try:
            parts = columns.with_images(columns.recognise(row, given), row, given)
            _, origins = image_rows.split(row, parts, lambda concern, detail="": None)
            yield tuple(pictures.examine(o, selection.image_folders[file]).size for o in origins)
        except BadSample as error:
            raise rows.bad_row(selection.names[file], line, *error.args) from None
