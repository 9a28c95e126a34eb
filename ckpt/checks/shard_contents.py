"""What only the values in rank files show."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ckpt.checks import contents
from ckpt.checks.finding import Finding, from_error
from ckpt.checks.subject import Subject
from ckpt.formats import scan, values
from ckpt.formats.checksums import Crc
from ckpt.formats.dtypes import DType
from ckpt.formats.ranks import shards as shard_errors
from ckpt.formats.ranks.shards import Member, Shards
from ckpt.formats.source import Source, listening
from ckpt.formats.tensor import LazyTensor

_THREADS = 4
_SAMPLE = 32
_COPY_SAMPLE_BYTES = 4096


def weights(subject: Subject) -> Iterator[Finding]:
    if subject.checkpoint.is_sharded and subject.checkpoint.shards:
        yield from check(subject.checkpoint.shards, with_adam=False)


def check(shards: Shards, *, with_adam: bool) -> Iterator[Finding]:
    """One pass over the stored tensors, for their CRCs and for values that are not finite."""
    with during_reads(shards, with_adam=with_adam) as findings:
        yield from findings()


@contextlib.contextmanager
def during_reads(shards: Shards, *, with_adam: bool) -> Iterator[Callable[[], Iterator[Finding]]]:
    """Check what the block reads anyway. The function reads the rest, and gives the findings."""
    by_file: dict[Source, list[Member]] = defaultdict(list)
    for member in dict.fromkeys(shards.members(with_adam)):
        assert member.extent.source is not None
        by_file[member.extent.source].append(member)
    files = [_RankFile(source, members) for source, members in by_file.items()]
    with contextlib.ExitStack() as stack:
        for file in files:
            stack.enter_context(listening(file.source, file.offer))
        yield lambda: _findings(shards, files, with_adam)


class _RankFile:
    """What the stored tensors of one file have shown so far."""

    def __init__(self, source: Source, members: list[Member]) -> None:
        self.source, self.is_finite = source, True
        self._members = sorted(members, key=lambda member: member.extent.offset)
        self._starts = [member.extent.offset for member in self._members]
        self._crcs = [Crc(source, member.extent.span) for member in self._members]

    def offer(self, offset: int, data: memoryview) -> None:
        index = bisect.bisect_right(self._starts, offset) - 1
        extent, dtype, _ = self._members[index]
        is_inside = offset in extent.span and offset + len(data) <= extent.span.stop
        # A read that cuts a value in two is not counted, so that value is read again whole.
        if is_inside and not any(n * 8 % dtype.bits for n in (offset - extent.offset, len(data))):
            self._crcs[index].offer(offset, data)
            self._search(dtype, offset, data)

    def finish(self) -> scan.Scan:
        damaged = []
        for (extent, dtype, recorded), crc in zip(self._members, self._crcs, strict=True):
            if crc.finish(functools.partial(self._search, dtype)) != recorded and recorded:
                damaged.append(f"the tensor at byte {extent.offset:,}")
        return scan.Scan(damaged=damaged)

    def _search(self, dtype: DType, _offset: int, data: memoryview) -> None:
        if dtype.bits >= 8 and "float" in dtype.name and not values.is_finite(data, dtype):
            self.is_finite = False


def _findings(shards: Shards, files: list[_RankFile], with_adam: bool) -> Iterator[Finding]:
    with ThreadPoolExecutor(_THREADS) as pool:
        scans = list(zip(files, pool.map(_RankFile.finish, files), strict=True))
    if damaged := {file.source.path: each for file, each in scans if each.damaged}:
        yield from contents.scan_findings(damaged)
        return
    nonfinite = []
    if not all(file.is_finite for file in files):
        named = {shards.files[0].parent: _nonfinite_by_name(shards, with_adam)}
        nonfinite = list(contents.scan_findings(named))
    yield from nonfinite or itertools.chain(_masters_match(shards), _copies_match(shards))


def _nonfinite_by_name(shards: Shards, with_adam: bool) -> scan.Scan:
    """Name the parameters that are not finite. It is slow, so a scan comes first."""
    named, found = dict(shards.tensors), scan.Scan()
    if with_adam and (adam := shards.adam()):
        for kind, moments in adam.moments.items():
            named |= {f"{name}.{kind}": tensor for name, tensor in moments.items()}
    for name, tensor in named.items():
        if tensor.dtype.is_plain_float and not all(
            np.isfinite(chunk).all() for chunk in values.chunks(tensor)
        ):
            found.nonfinite[name] = any(np.isnan(chunk).any() for chunk in values.chunks(tensor))
    return found


def _masters_match(shards: Shards) -> Iterator[Finding]:
    """Hold each rank's masters against the rounded weights that stages 1 and 2 save whole."""
    for name, working in shards.working.items():
        master = shards.tensors[name]
        lengths = [extent.length * 8 // master.dtype.bits for extent in master.extents]
        starts = itertools.accumulate(lengths, initial=0)
        for extent, start, length in zip(master.extents, starts, lengths, strict=False):
            if not _rounds_to(master, working, start, min(length, _SAMPLE)):
                evidence = f"{name} in {extent.path} is not what {working.extents[0].path} holds"
                yield from_error(shard_errors.inconsistent(evidence))
                return


def _copies_match(shards: Shards) -> Iterator[Finding]:
    """Compare both ends of each piece that two ranks saved, as under hybrid sharding."""
    for name, taken, spare in shards.copies:
        length = min(taken.size_bytes, _COPY_SAMPLE_BYTES)
        ends = (0, taken.size_bytes - length)
        if taken.dtype != spare.dtype or any(
            taken.read(start, length) != spare.read(start, length) for start in ends
        ):
            first, second = (each.extents[0].path for each in (taken, spare))
            evidence = f"{first} and {second} hold the same piece of {name} with other values"
            yield from_error(shard_errors.inconsistent(evidence))
            return


def _rounds_to(master: LazyTensor, working: LazyTensor, start: int, length: int) -> bool:
    if master.shape != working.shape:
        return False
    rounded = values.rounded(values.floats(master, start, length), working.dtype)
    return bool((rounded == values.floats(working, start, length)).all())
