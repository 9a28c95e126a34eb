"""Which rows go into a set of samples."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt_trainer.config import data_files
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import hub_datasets, order, rows
from ckpt_trainer.data.cells import Row

Numbered = Iterator[tuple[int, int, Row]]  # with the number of its file, and its line
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])")


@dataclass(frozen=True)
class Selection:
    config: TrainConfig
    is_eval: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        config = self.config
        return config.eval_file if self.is_eval and config.eval_file else config.train_file

    @functools.cached_property
    def paths(self) -> list[Path]:
        """The files among the names. The others are on the Hub."""
        return [Path(name) for name in self.names if not data_files.hub_dataset(name)]

    @functools.cached_property
    def image_folders(self) -> tuple[Path, ...]:
        """For each name, where the paths of its images start."""
        given = self.config.image_folder
        return tuple(
            Path(given or ("." if data_files.hub_dataset(name) else Path(name).parent))
            for name in self.names
        )

    @property
    def short_names(self) -> list[str]:
        return [name if data_files.hub_dataset(name) else Path(name).name for name in self.names]

    @property
    def named_as_held_out(self) -> list[str]:
        return [path.name for path in self.paths if _HELD_OUT.search(path.name.lower())]

    @property
    def title(self) -> str:
        is_held_out = self.is_eval and self.config.eval_share
        return wording.some(self.short_names) + (", held out" if is_held_out else "")

    @property
    def settings(self) -> Json:
        config = self.config
        if self.is_eval and config.eval_file:
            return {}
        share = {"eval_share": config.eval_share, "seed": config.seed} if config.eval_share else {}
        return share | ({"max_samples": config.max_samples} if config.max_samples else {})

    def check_present(self) -> None:
        for path in self.paths:
            if not path.is_file():
                message = f"The data file {path} does not exist."
                raise CkptError("not-found", message, "Check the path.")

    def rows(self) -> Numbered:
        if "eval_share" not in self.settings:
            yield from self._first_rows()
            return
        # Whole rows are held out, so that no conversation has samples on both sides.
        total = sum(1 for _ in self._first_rows())
        held_out = max(1, round(self.config.eval_share * total))
        if total <= held_out:
            message = f"eval_share leaves none of {wording.count(total, 'row')} to train on."
            raise CkptError("nothing-to-train", message, "Lower it, or add data.")
        for position, row in enumerate(self._first_rows()):
            if (order.sample_at(position, total, self.config.seed) < held_out) == self.is_eval:
                yield row

    def _first_rows(self) -> Numbered:
        every = (
            (number, line, row)
            for number, name in enumerate(self.names)
            for line, row in self._read(name)
        )
        return itertools.islice(every, self.settings.get("max_samples"))

    def _read(self, name: str) -> Iterator[tuple[int, Row]]:
        if dataset := data_files.hub_dataset(name):
            return rows.named(name, hub_datasets.read(dataset))
        return rows.read(Path(name), self.config.columns)
