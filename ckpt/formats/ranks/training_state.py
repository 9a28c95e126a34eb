"""`state/` in a checkpoint of our trainer: one format for every strategy and world size.

Each rank's file holds flat slices of parameters, and `index.json` says where each belongs.
Nothing is addressed by position.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from ckpt.errors import damaged
from ckpt.formats import filenames, jsonfile, keys, limits, paths, weights
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks import shards
from ckpt.formats.ranks.shards import MOMENTS, Adam, Shards
from ckpt.formats.tensor import LazyTensor, joined, main_dtype

INDEX = f"{filenames.STATE}/index.json"
KINDS = ("master", *MOMENTS)


@dataclass(frozen=True)
class Slice:
    rank: int
    start: int
    length: int


@dataclass(frozen=True)
class Parameter:
    shape: tuple[int, ...]
    slices: tuple[Slice, ...]


def rank_stem(rank: int) -> str:
    return f"{filenames.STATE}/rank-{rank}"


def encode_index(parameters: dict[str, Parameter], ranks: int, optimizer: Json) -> bytes:
    listed = {name: asdict(parameter) for name, parameter in parameters.items()}
    return jsonfile.encode({"ranks": ranks, "optimizer": optimizer, "parameters": listed})


def read(folders: Sequence[Path]) -> Shards:
    return SavedState(paths.real(folders[0]).parent).as_shards()


class SavedState:
    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint
        self._files: dict[int, dict[str, LazyTensor]] = {}

    @cached_property
    def _index(self) -> Json:
        return jsonfile.read(self._checkpoint / INDEX)

    @property
    def optimizer(self) -> Json:
        """What is not kept for each parameter: Adam's step count and the loss scale."""
        return dict(self._index["optimizer"])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(entry["shape"]) for name, entry in self._index["parameters"].items()}

    def whole(self, kind: str, name: str) -> LazyTensor:
        entry = self._index["parameters"][name]
        slices = sorted((Slice(**each) for each in entry["slices"]), key=lambda each: each.start)
        pieces = [self._of_rank(each.rank)[f"{kind}/{name}"] for each in slices]
        if sum(piece.elements for piece in pieces) != math.prod(entry["shape"]):
            raise ValueError(f"the slices of {name} do not cover it")
        return joined(pieces, tuple(entry["shape"]))

    def as_shards(self) -> Shards:
        try:
            return self._as_shards()
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise damaged(
                self._checkpoint / INDEX, f"it does not fit the ranks' files ({error!r:.100})"
            ) from None

    def _as_shards(self) -> Shards:
        ranks = self._index["ranks"]
        if not 0 < ranks <= limits.RANKS:
            raise ValueError("impossible number of ranks")
        files = {rank: self._path(rank) for rank in range(ranks)}
        present = {rank: path for rank, path in files.items() if path.exists()}
        shards.check_ranks(self._checkpoint / filenames.STATE, "state file", present, ranks)
        kinds = {kind: {name: self.whole(kind, name) for name in self.shapes} for kind in KINDS}
        masters, adam = kinds.pop("master"), Adam(self.optimizer["step"], kinds)
        # Buffers, and whatever else is saved and not trained, are only in the loadable file.
        loadable = weights.standard(
            self._checkpoint, (*weights.MODEL_FILES, *weights.ADAPTER_FILES)
        )
        saved = weights.read(loadable) if loadable else {}
        is_model = loadable is not None and loadable.name in weights.MODEL_FILES
        spelled = {key.canonical for key in keys.parse(masters).values()}
        parsed = keys.parse(saved)
        others = {n: t for n, t in saved.items() if parsed[n].canonical not in spelled}
        return Shards(
            format="ckpt",
            ranks=ranks,
            step=None,
            files=tuple(files.values()),
            tensors=masters | others,
            trained=frozenset(masters),
            dtype=main_dtype(saved),
            adam=lambda: adam,
            members=lambda _: (),  # the manifest has their hashes
            has_frozen=is_model,
            buffers=frozenset(others if is_model else ()),
        )

    def rng(self, rank: int) -> dict[str, LazyTensor]:
        tensors = self._of_rank(rank)
        return {
            name.removeprefix("rng/"): t for name, t in tensors.items() if name.startswith("rng/")
        }

    def _of_rank(self, rank: int) -> dict[str, LazyTensor]:
        if rank not in self._files:
            self._files[rank] = weights.read(self._path(rank))
        return self._files[rank]

    def _path(self, rank: int) -> Path:
        return self._checkpoint / f"{rank_stem(rank)}.safetensors"
