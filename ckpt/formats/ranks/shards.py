"""What the ranks of a distributed run saved, put together again by parameter name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ckpt import wording
from ckpt.errors import CkptError, damaged
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import Extent, LazyTensor

MOMENTS = ("exp_avg", "exp_avg_sq")


class Member(NamedTuple):
    """The bytes of one stored tensor, with their CRC. That is 0 where none was recorded."""

    extent: Extent
    dtype: DType
    crc: int


class Copy(NamedTuple):
    """A piece that two ranks both saved."""

    name: str
    taken: LazyTensor
    spare: LazyTensor


@dataclass(frozen=True)
class Adam:
    step: int | None
    moments: dict[str, dict[str, LazyTensor]]  # by kind, then by parameter
    settings: dict[str, Json] = field(default_factory=dict)  # of each parameter's group


@dataclass(frozen=True, eq=False)
class Shards:
    format: str
    ranks: int
    step: int | None
    files: tuple[Path, ...]
    # The state dict, every tied name included. Trained parameters are the master weights.
    tensors: dict[str, LazyTensor]
    trained: frozenset[str] | None  # None where nothing says
    dtype: DType  # that the run computed in
    # Putting the moments together costs twice what the weights do, and is seldom needed.
    adam: Callable[[], Adam | None]
    members: Callable[[bool], Iterable[Member]]  # of the weights, and on request of Adam's state
    has_frozen: bool = False  # whether the format vouches that no frozen weight was left out
    zero_size_tensors: tuple[str, ...] = ()  # parameters that it lists, and holds no values for
    has_masters: bool = True  # or else every tensor is stored in the dtype that the model had
    buffers: frozenset[str] = frozenset()
    working: dict[str, LazyTensor] = field(default_factory=dict)  # the masters, as rounded for use
    copies: tuple[Copy, ...] = ()
    has_shapes: bool = True  # or else a tensor is only known to reach as far as its pieces do
    adapter_config: Json | None = None  # where the trainer records its LoRA in a way of its own
    settings_files: tuple[Path, ...] = ()  # that this was read from
    notes: tuple[str, ...] = ()


@contextlib.contextmanager
def laid_out_by(writer: str, where: Path) -> Iterator[None]:
    """Report as damage whatever goes wrong as the block picks a saved object apart."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        reason = f"it is not laid out as {writer} writes it ({error!r:.100})"
        raise damaged(where, reason) from None


def files_by_name(folders: Sequence[Path]) -> dict[str, Path]:
    """Collect the files of several nodes, which each keep their own ranks' and a few copies."""
    found: dict[str, Path] = {}
    for path in (path for folder in folders for path in sorted(folder.iterdir())):
        first = found.setdefault(path.name, path)
        if path.is_file() and first.stat().st_size != path.stat().st_size:
            raise inconsistent(f"{first} and {path} differ in size")
    return found


def check_ranks(where: Path, what: str, present: Mapping[int, Path], ranks: int) -> None:
    if absent := [rank for rank in range(ranks) if rank not in present]:
        raise rank_missing(where, what, absent, ranks)
    if stray := [path for rank, path in present.items() if rank >= ranks]:
        raise inconsistent(f"{wording.count(ranks, 'rank')} saved {where}, and {stray[0]} is there")


def rank_missing(where: Path, what: str, absent: Sequence[int], ranks: int) -> CkptError:
    named = wording.some((f"rank {rank}" for rank in absent), 8)
    return CkptError(
        "zero-rank-missing",
        f"{where} lacks the {what} of {named}, out of {wording.count(ranks, 'rank')}. Each rank "
        "holds a part that no other has.",
        "After training on several nodes, the rest is often on their own disks. Copy it here, or "
        f"name each node's folder: {wording.command('consolidate', where, 'OTHER_NODE')}",
    )


def inconsistent(evidence: str) -> CkptError:
    return CkptError(
        "zero-inconsistent",
        f"The rank files come from different steps or runs: {evidence}.",
        "Copy all of them again from one save, or use another checkpoint of the run.",
    )


def unsupported(where: Path, what: str, fix: str) -> CkptError:
    return CkptError("zero-unsupported", f"{where} is {what}, which ckpt does not assemble.", fix)
