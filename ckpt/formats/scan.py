"""One pass over a file: its hash, the CRC of each zip member, and which tensors are not finite."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ckpt.errors import CkptError
from ckpt.formats import filenames, safetensors, sniff, values
from ckpt.formats.checksums import Checksum, Crc, new_hash
from ckpt.formats.dtypes import DType
from ckpt.formats.source import Source, listening
from ckpt.formats.tensor import Extent, LazyTensor, Tensors
from ckpt.formats.torch import torchfile

_BLOCK_BYTES = 1 << 20


@dataclass
class Scan:
    hash: str | None = None
    damaged: list[str] = field(default_factory=list)  # tensors or members that fail their CRC
    nonfinite: dict[str, bool] = field(default_factory=dict)  # name: whether it has a NaN


Scans = Mapping[Path, Scan]


def scan_all(paths: Collection[Path], hashed: Collection[Path] = ()) -> dict[Path, Scan]:
    def scan_file(path: Path) -> Scan:
        source = Source.at(path)
        return scan(source, *_contents(source), with_hash=path in hashed)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(paths, pool.map(scan_file, paths), strict=True))


def scan(source: Source, tensors: Tensors, crcs: Mapping[Extent, int], *, with_hash: bool) -> Scan:
    """Read these tensors and members of one file, and with `with_hash` all of it."""
    floats: dict[Extent, tuple[str, DType]] = {
        tensor.extents[0]: (name, tensor.dtype)
        for name, tensor in tensors.items()
        if tensor.elements and tensor.dtype.bits >= 8 and "float" in tensor.dtype.name
    }
    starting = defaultdict(list)
    for extent in {*floats, *crcs}:
        starting[extent.offset].append(extent)
    cuts = sorted({0, source.size, *starting, *(each.span.stop for each in (*floats, *crcs))})
    sums, nonfinite = _Sums(source, tensors, crcs, with_hash), dict[str, bool]()
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    active: list[Extent] = []
    # Cut wherever a tensor or a member starts or ends, so that no value straddles two blocks.
    for start, end in itertools.pairwise(cuts):
        active = [each for each in (*active, *starting[start]) if start in each.span]
        if not (active or with_hash):
            continue
        for done, length in values.spans(end - start, _BLOCK_BYTES):
            block = buffer[:length]
            source.read_into(block, start + done)
            sums.offer(start + done, block)
            for name, dtype in filter(None, map(floats.get, active)):
                if not values.is_finite(block, dtype):
                    has_nan = bool(np.isnan(values.decode(block, dtype)).any())
                    nonfinite[name] = nonfinite.get(name) or has_nan
    return sums.finish(nonfinite)


@contextlib.contextmanager
def during_reads(sources: Collection[Source], *, with_hash: bool) -> Iterator[Callable[[], Scans]]:
    """Check what is read of these files anyway. The function reads the rest and gives the sums."""
    with contextlib.ExitStack() as stack:
        running = {}
        for source in sources:
            running[source.path] = _Sums(source, *_contents(source), with_hash)
            stack.enter_context(listening(source, running[source.path].offer))
        yield lambda: {path: sums.finish({}) for path, sums in running.items()}


class _Sums:
    """The hash of a file and the CRCs of its members, which do not overlap."""

    def __init__(
        self, source: Source, tensors: Tensors, crcs: Mapping[Extent, int], with_hash: bool
    ) -> None:
        self._tensors, self._expected = tensors, crcs
        self._hash = Checksum(source, range(source.size), new_hash()) if with_hash else None
        self._members = sorted(crcs, key=lambda member: member.offset)
        self._crcs = {member: Crc(source, member.span) for member in crcs}

    def offer(self, offset: int, data: memoryview) -> None:
        if self._hash:
            self._hash.offer(offset, data)
        index = bisect.bisect_right(self._members, offset, key=lambda member: member.offset)
        if index and offset in self._members[index - 1].span:
            self._crcs[self._members[index - 1]].offer(offset, data)

    def finish(self, nonfinite: dict[str, bool]) -> Scan:
        damaged = []
        for member, crc in self._crcs.items():
            if crc.finish() != self._expected[member]:
                stored = (item for item in self._tensors.items() if item[1].elements)
                names = [name for name, t in stored if t.extents[0].offset in member.span]
                damaged += names or [f"the entry at byte {member.offset:,}"]
        return Scan(self._hash.finish() if self._hash else None, damaged, nonfinite)


def _contents(source: Source) -> tuple[dict[str, LazyTensor], dict[Extent, int]]:
    """The tensors and CRCs of a file. Whoever needs its tensors reports one that is faulty."""
    tensors, crcs = dict[str, LazyTensor](), dict[Extent, int]()
    if not filenames.may_hold_tensors(source.path.name):
        return tensors, crcs
    with contextlib.suppress(CkptError):
        if sniff.identify_head(source.path, source.read_bytes(sniff.HEAD_BYTES)) == "safetensors":
            tensors = safetensors.read_with_metadata(source)[0]
        else:
            saved = torchfile.read_from(source)
            crcs = saved.crcs
            tensors = saved.tensors()
    return tensors, crcs
