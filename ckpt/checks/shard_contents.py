"""What only the values in rank files show."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator

from ckpt.checks import contents
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.formats import values
from ckpt.formats.ranks import shards as shard_errors
from ckpt.formats.ranks.shards import Member, Shards
from ckpt.formats.tensor import Extent, LazyTensor, read_extent

_BLOCK_BYTES = 1 << 20
_SAMPLE = 32


def check(shards: Shards, *, with_adam: bool) -> Iterator[Finding]:
    """One pass over the stored tensors, for their CRCs and for values that are not finite."""
    buffer, all_finite = memoryview(bytearray(_BLOCK_BYTES)), True
    for member in shards.members(with_adam):
        crc, is_finite = _scan(member, buffer)
        if member.crc and crc != member.crc:
            yield finding(
                "file-corrupt",
                f"{member.extent.path} is damaged: the tensor at byte {member.extent.offset:,} "
                "does "
                "not match its CRC. torch.load does not check that, and would give wrong values.",
                "Copy it again, or use an earlier checkpoint.",
            )
            return
        all_finite &= is_finite
    nonfinite = [] if all_finite else list(_nonfinite(shards, with_adam))
    yield from nonfinite or _masters_match(shards)


def _nonfinite(shards: Shards, with_adam: bool) -> Iterator[Finding]:
    adam, named = shards.adam() if with_adam else None, dict(shards.tensors)
    for kind, moments in adam.moments.items() if adam else ():
        named |= {f"{name}.{kind}": tensor for name, tensor in moments.items()}
    return contents.nonfinite_among(named, shards.files[0].parent)


def _scan(member: Member, buffer: memoryview) -> tuple[int, bool]:
    path, offset, size_bytes = member.extent
    crc, is_finite = 0, True
    for start, length in values.spans(size_bytes, len(buffer)):
        read_extent(Extent(path, offset + start, length), buffer[:length])
        crc = zlib.crc32(buffer[:length], crc) if member.crc else 0
        is_finite &= not member.dtype.is_plain_float or values.is_finite(
            buffer[:length], member.dtype
        )
    return crc, is_finite


def _masters_match(shards: Shards) -> Iterator[Finding]:
    """Stages 1 and 2 also save the rounded weights whole, which a stranger's rank cannot match."""
    for name, working in shards.working.items():
        master = shards.tensors[name]
        lengths = [extent.length * 8 // master.dtype.bits for extent in master.extents]
        starts = itertools.accumulate(lengths, initial=0)
        for extent, start, length in zip(master.extents, starts, lengths, strict=False):
            if not _rounds_to(master, working, start, min(length, _SAMPLE)):
                evidence = f"{name} in {extent.path} is not what {working.extents[0].path} holds"
                yield from_error(shard_errors.inconsistent(evidence))
                return


def _rounds_to(master: LazyTensor, working: LazyTensor, start: int, length: int) -> bool:
    if master.shape != working.shape:
        return False
    rounded = values.rounded(values.floats(master, start, length), working.dtype)
    return bool((rounded == values.floats(working, start, length)).all())
