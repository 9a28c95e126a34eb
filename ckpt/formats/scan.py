"""One pass over a file: its hash, the CRC of each zip member, and which tensors are not finite."""

from __future__ import annotations

import itertools
import zlib
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from ckpt.errors import CkptError
from ckpt.formats import filenames, safetensors, sniff, values
from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import Extent, LazyTensor
from ckpt.formats.torch import torchfile

_BLOCK_BYTES = 1 << 20


@dataclass
class Scan:
    hash: str | None = None
    damaged: list[str] = field(default_factory=list)  # tensors or members that fail their CRC
    nonfinite: dict[str, bool] = field(default_factory=dict)  # name: whether it has a NaN


def scan_all(paths: list[Path], hashed: Collection[Path] = ()) -> dict[Path, Scan]:
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda path: scan(path, with_hash=path in hashed), paths)
        return dict(zip(paths, results, strict=True))


def scan(path: Path, *, with_hash: bool = False) -> Scan:
    tensors, crcs = _contents(path)
    floats = {
        tensor.extents[0]: (name, tensor.dtype)
        for name, tensor in tensors.items()
        if tensor.elements and tensor.dtype.bits >= 8 and "float" in tensor.dtype.name
    }
    starting = defaultdict(list)
    for extent in {*floats, *crcs}:
        starting[extent.offset].append(extent)
    ends = (extent.offset + extent.length for extent in (*floats, *crcs))
    cuts = sorted({0, path.stat().st_size, *starting, *ends})

    result, digest, running = Scan(), xxhash.xxh3_128(), dict.fromkeys(crcs, 0)
    buffer = memoryview(bytearray(_BLOCK_BYTES))
    active: list[Extent] = []
    with path.open("rb") as file:
        # Cut wherever a tensor or a member starts or ends, so that no value straddles two blocks.
        for start, end in itertools.pairwise(cuts):
            active = [e for e in (*active, *starting[start]) if e.offset + e.length > start]
            for _, length in values.spans(end - start, _BLOCK_BYTES):
                block = buffer[: file.readinto(buffer[:length])]
                if with_hash:
                    digest.update(block)
                for extent in active:
                    if extent in running:
                        running[extent] = zlib.crc32(block, running[extent])
                    if extent in floats and not values.is_finite(block, floats[extent][1]):
                        name, dtype = floats[extent]
                        result.nonfinite[name] = result.nonfinite.get(name) or _has_nan(
                            block, dtype
                        )
    for member in (member for member, crc in crcs.items() if running[member] != crc):
        inside = range(member.offset, member.offset + member.length)
        names = [
            name for name, t in tensors.items() if t.elements and t.extents[0].offset in inside
        ]
        result.damaged += names or [f"the entry at byte {member.offset:,}"]
    result.hash = digest.hexdigest() if with_hash else None
    return result


def _contents(path: Path) -> tuple[dict[str, LazyTensor], dict[Extent, int]]:
    if not filenames.may_hold_tensors(path.name):
        return {}, {}
    try:
        if sniff.identify(path) == "safetensors":
            return safetensors.read(path), {}
        saved = torchfile.read(path)
    except CkptError:
        return {}, {}  # whoever needs its tensors reports that
    try:
        return saved.tensors(), saved.crcs
    except CkptError:
        return {}, saved.crcs


def _has_nan(block: memoryview, dtype: DType) -> bool:
    return bool(np.isnan(values.decode(block, dtype)).any())
