"""What one rank pickles of a DTensor or a ShardedTensor, and where that lies in the whole."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt.formats.ranks import shards, tiles
from ckpt.formats.ranks.shards import Member
from ckpt.formats.ranks.tiles import Shape, Tile
from ckpt.formats.torch.torchfile import TorchFile
from ckpt.formats.torch.unpickle import Inert, TensorView, tensor_subclass

_WITH_TORCH = "Load it on as many ranks as saved it, and save it with torch.distributed.checkpoint."


@dataclass(frozen=True)
class Share:
    """One rank's part of a tensor."""

    path: Path
    shape: Shape  # of the whole
    pieces: list[tuple[Tile, Member]]
    # Of a DTensor, for each axis of its mesh: the dimension that it splits, and the rank's place.
    # Its offsets are known only once every rank's place is.
    splits: tuple[int | None, ...] = ()
    coordinate: Shape = ()


def share_of(file: TorchFile, name: str, saved: Any) -> Share | None:
    """Read an entry of a rank's state dict. None if it is no tensor."""

    def piece(view: Any, offsets: Sequence[int] | None = None) -> tuple[Tile, Member]:
        values = file.tensor(name, view)
        start = (0,) * len(values.shape) if offsets is None else tiles.sizes(offsets)
        return Tile(start, values), file.members([view])[0]

    if isinstance(saved, TensorView):  # a buffer, which each rank has whole
        return Share(file.path, saved.shape, [piece(saved)])
    kind = tensor_subclass(saved)
    if kind is None:
        if isinstance(saved, Inert):
            raise shards.unsupported(file.path, f"a save with an object for {name}", _WITH_TORCH)
        return None
    shape = tiles.sizes(saved.arguments[2])
    if kind == "ShardedTensor":
        local = map(_fields, saved.state[0])
        pieces = [piece(s["tensor"], _fields(s["metadata"])["shard_offsets"]) for s in local]
        return Share(file.path, shape, pieces)
    if kind != "DTensor":
        raise shards.unsupported(file.path, f"a save with a {kind} for {name}", _WITH_TORCH)
    fields = _fields(saved)
    spec = _fields(fields["_spec"])
    splits = tuple(_split_dimension(file.path, name, each) for each in spec["placements"])
    # All else about a mesh is pickled differently from one version of torch to the next.
    coordinate = tiles.sizes(_fields(spec["mesh"])["_coordinate_on_dim"])
    return Share(file.path, shape, [piece(fields["_local_tensor"])], splits, coordinate)


def tiles_of(name: str, shares: Sequence[Share]) -> Iterator[tuple[Tile, Member]]:
    """Place every rank's pieces of one tensor. Replicas come out with the same offsets."""
    first = shares[0]
    for share in shares:
        if (share.shape, share.splits) != (first.shape, first.splits):
            raise shards.inconsistent(f"{first.path} and {share.path} disagree about {name}")
    mesh = [max(places) + 1 for places in zip(*(s.coordinate for s in shares), strict=True)]
    for share in shares:
        for tile, member in share.pieces:
            if share.splits:
                offsets, lengths = _box(share, mesh)
                if lengths != tile.values.shape and (0 not in lengths or tile.values.elements):
                    evidence = f"{share.path} does not hold its rank's piece of {name}"
                    raise shards.inconsistent(evidence)
                tile = Tile(offsets, tile.values)
            yield tile, member


def _box(share: Share, mesh: Sequence[int]) -> tuple[Shape, Shape]:
    """Cut as torch.chunk does: equal pieces, of which the last are short or empty."""
    offsets, lengths = [0] * len(share.shape), list(share.shape)
    for dimension, place, ranks in zip(share.splits, share.coordinate, mesh, strict=True):
        if dimension is not None:
            chunk = -(-lengths[dimension] // ranks)
            skipped = min(place * chunk, lengths[dimension])
            offsets[dimension] += skipped
            lengths[dimension] = min(chunk, lengths[dimension] - skipped)
    return tuple(offsets), tuple(lengths)


def _split_dimension(path: Path, name: str, placement: Inert) -> int | None:
    kind = placement.maker.name
    if kind not in ("Shard", "Replicate"):
        raise shards.unsupported(path, f"a save with a {kind} placement of {name}", _WITH_TORCH)
    return int(_fields(placement)["dim"]) if kind == "Shard" else None


def _fields(saved: Inert) -> dict[str, Any]:
    """An object's attributes. Those of a class with slots are pickled as (None, dict)."""
    parts = saved.state if isinstance(saved.state, tuple) else (saved.state,)
    return {key: value for part in parts if part for key, value in part.items()}
