"""`state/` in a checkpoint of our trainer: one format for every strategy and world size.

Each rank's file holds flat slices of parameters, and `index.json` says where each belongs.
Nothing is addressed by position.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from ckpt.formats import filenames, jsonfile, weights
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor

INDEX = f"{filenames.STATE}/index.json"
KINDS = ("master", "exp_avg", "exp_avg_sq")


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


def even_slices(elements: int, world_size: int) -> tuple[Slice, ...]:
    share = -(-elements // world_size)
    starts = (min(rank * share, elements) for rank in range(world_size))
    return tuple(
        Slice(rank, start, min(share, elements - start)) for rank, start in enumerate(starts)
    )


def encode_index(parameters: dict[str, Parameter], optimizer: Json) -> bytes:
    listed = {name: asdict(parameter) for name, parameter in parameters.items()}
    return jsonfile.encode({"optimizer": optimizer, "parameters": listed})


class SavedState:
    """For a checkpoint whose hashes have been checked."""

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
        extents = tuple(extent for piece in pieces for extent in piece.extents)
        return LazyTensor(pieces[0].dtype, tuple(entry["shape"]), extents)

    def rng(self, rank: int) -> dict[str, LazyTensor]:
        tensors = self._of_rank(rank)
        return {
            name.removeprefix("rng/"): t for name, t in tensors.items() if name.startswith("rng/")
        }

    def _of_rank(self, rank: int) -> dict[str, LazyTensor]:
        if rank not in self._files:
            self._files[rank] = weights.read(self._checkpoint / f"{rank_stem(rank)}.safetensors")
        return self._files[rank]
