"""torch.distributed.checkpoint folders, as FSDP, FSDP2 and accelerate write them."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError, damaged, truncated
from ckpt.formats import dtypes, limits, sniff, weights
from ckpt.formats.ranks import shards
from ckpt.formats.ranks.shards import MOMENTS, Adam, Member, Shards
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent, LazyTensor, built, main_dtype
from ckpt.formats.torch import torchfile, unpickle
from ckpt.formats.torch.torchfile import TorchFile

METADATA = ".metadata"
_RANK = re.compile(r"__([0-9]{1,6})_")
_MOMENT = re.compile(r"(?P<prefix>(?:.+?\.)??state\.)(?P<name>.+)\.exp_avg_sq")
_MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")
_WITH_TORCH = "Load it with torch.distributed.checkpoint, and save it again with the defaults."


@dataclass(frozen=True)
class _Chunk:
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    stored: Extent  # a whole file as torch.save writes it


class _Chunked:
    """One tensor. Its chunks are opened when they are read: a large run has 100,000 of them."""

    def __init__(
        self, name: str, dtype: dtypes.DType, shape: tuple[int, ...], chunks: list[_Chunk]
    ) -> None:
        self._name, self._dtype, self._shape = name, dtype, shape
        self._chunks = sorted((c for c in chunks if 0 not in c.shape), key=lambda c: c.offsets)
        self._starts = [0, *itertools.accumulate(self._size_bytes(c) for c in self._chunks)]
        self._opened = functools.lru_cache(maxsize=None)(self._open)

    def tensor(self) -> LazyTensor:
        if self._starts[-1] != self._dtype.size_bytes(math.prod(self._shape)):
            raise ValueError(f"the chunks of {self._name} do not cover it")
        rows = itertools.accumulate((c.shape[0] for c in self._chunks if c.shape), initial=0)
        by_rows = all(
            chunk.shape[1:] == self._shape[1:] and chunk.offsets[:1] in ((), (row,))
            for chunk, row in zip(self._chunks, rows, strict=False)
        )
        reader = self._read_rows if by_rows else built(self._gather)
        return LazyTensor(self._dtype, self._shape, reader=reader)

    def members(self) -> Iterator[Member]:
        for chunk in self._chunks:
            file = torchfile.read_inside(chunk.stored)
            yield from file.members([file.root])

    def _size_bytes(self, chunk: _Chunk) -> int:
        return self._dtype.size_bytes(math.prod(chunk.shape))

    def _open(self, chunk: _Chunk) -> LazyTensor:
        file: TorchFile = torchfile.read_inside(chunk.stored)
        found = file.tensor(self._name, file.root)
        if (found.dtype, found.shape) != (self._dtype, chunk.shape):
            raise shards.inconsistent(f"{file.path} does not hold {self._name} as it is listed")
        return found

    def _read_rows(self, buffer: memoryview, start: int) -> None:
        while len(buffer):
            index = bisect.bisect_right(self._starts, start) - 1
            length = min(len(buffer), self._starts[index + 1] - start)
            self._opened(self._chunks[index]).read_into(
                buffer[:length], start - self._starts[index]
            )
            buffer, start = buffer[length:], start + length

    def _gather(self) -> memoryview:
        """Assemble in memory a tensor that is also split by columns."""
        import numpy as np

        whole = np.zeros(self._shape, f"u{self._dtype.bits // 8}")
        covered = np.zeros(self._shape, bool)
        for chunk in self._chunks:
            box = tuple(slice(o, o + n) for o, n in zip(chunk.offsets, chunk.shape, strict=True))
            whole[box] = np.frombuffer(self._open(chunk).read(), whole.dtype).reshape(chunk.shape)
            covered[box] = True
        if not covered.all():
            raise shards.inconsistent(f"the chunks of {self._name} overlap")
        return whole.reshape(-1).view(np.uint8).data


@dataclass(frozen=True)
class _Folder:
    files: list[Path]
    ranks: int
    chunked: dict[str, _Chunked]
    tensors: dict[str, LazyTensor]
    paths: dict[str, tuple[str, ...]]  # each key as it was nested, since names hold dots


def read(folders: Sequence[Path], optimizer_folders: Sequence[Path] = ()) -> Shards:
    """Open a DCP save, with the optimizer that accelerate keeps in a folder of its own."""
    main = _read_folder(folders)
    state = _read_folder(optimizer_folders) if optimizer_folders else main
    stems = {m["name"]: m["prefix"] + m["name"] for m in map(_MOMENT.fullmatch, state.tensors) if m}
    keys, left_out = _model_keys(folders[0], main, set(stems.values()), set(stems))
    tensors = {name: main.tensors[key] for name, key in keys.items()}
    # An optimizer that was saved by position has numbers for names.
    stems = {name: stem for name, stem in stems.items() if stems.keys() <= tensors.keys()}
    moment_keys = {kind: {n: f"{stem}.{kind}" for n, stem in stems.items()} for kind in MOMENTS}

    def adam() -> Adam | None:
        if not stems or not all(key in state.tensors for key in moment_keys["exp_avg"].values()):
            return None
        step = state.tensors.get(f"{next(iter(stems.values()))}.step")
        moments = {k: {n: state.tensors[key] for n, key in moment_keys[k].items()} for k in MOMENTS}
        return Adam(int(step.number()) if step and step.elements == 1 else None, moments)

    def members(with_adam: bool) -> Iterator[Member]:
        for key in keys.values():
            yield from main.chunked[key].members()
        if with_adam and adam():
            for kind in MOMENTS:
                for key in moment_keys[kind].values():
                    yield from state.chunked[key].members()

    note = f"{folders[0]} also holds {wording.some(left_out)}, which is no part of the model."
    return Shards(
        format="DCP",
        ranks=main.ranks,
        step=None,
        files=tuple(dict.fromkeys([*main.files, *state.files])),
        tensors=tensors,
        trained=frozenset(stems) or None,
        dtype=main_dtype(tensors),
        adam=adam,
        members=members,
        has_masters=False,
        notes=(note,) if left_out else (),
    )


def _model_keys(
    where: Path, folder: _Folder, optimizer_stems: set[str], trained: set[str]
) -> tuple[dict[str, str], list[str]]:
    """The key of each of the model's tensors. The caller of `save` chose where they go."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key in folder.tensors:
        if key.rpartition(".")[0] not in optimizer_stems and "param_groups" not in key:
            *outer, name = folder.paths.get(key, (key,))
            groups[tuple(outer)][name] = key
    tests = (
        lambda outer: bool(trained) and trained <= groups[outer].keys(),
        lambda outer: bool(outer) and outer[-1] in _MODEL_KEYS,
        lambda outer: any(name.endswith("weight") for name in groups[outer]),
    )
    candidates = list(groups)
    for test in tests:
        candidates = list(filter(test, candidates)) or candidates
    labels = {outer: ".".join(outer) or wording.some(groups[outer]) for outer in groups}
    if not candidates:
        message = f"{where} holds an optimizer's state, and no weights."
        raise CkptError("no-weights", message, "Give the folder that holds the model, too.")
    if len(candidates) > 1:
        message = (
            f"Any of {wording.some(map(labels.get, candidates))} in {where} could be the model."
        )
        raise CkptError("ambiguous", message, "Save it again with the model under the key `model`.")
    return groups[candidates[0]], [label for o, label in labels.items() if o != candidates[0]]


def _read_folder(folders: Sequence[Path]) -> _Folder:
    where, files = folders[0], shards.files_by_name(folders)
    if METADATA not in files:
        if any(name.endswith(METADATA) for name in files):
            raise shards.unsupported(where, "a DCP save with metadata for each rank", _WITH_TORCH)
        raise CkptError(
            "save-incomplete",
            f"{where} has no {METADATA}, which is written last, and only on the first node.",
            "It is a hidden file, so `cp *` leaves it behind. Copy it, or use an earlier save.",
        )
    with Source.at(files[METADATA]).open() as file:
        sniff.reject_placeholder(files[METADATA], file.read(sniff.HEAD_BYTES))
        file.seek(0)
        saved = unpickle.load(files[METADATA], file, {}, limits.DCP_READS)
    try:
        return _described(where, files, saved.state)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        reason = f"it is not laid out as torch writes it ({error!r:.100})"
        raise damaged(files[METADATA], reason) from None


def _described(where: Path, files: dict[str, Path], metadata: dict[str, Any]) -> _Folder:
    ranges = [(index.state, info.state) for index, info in metadata["storage_data"].items()]
    if any(info.get("transform_descriptors") for _, info in ranges):
        raise shards.unsupported(where, "a compressed DCP save", _WITH_TORCH)
    ends: dict[str, int] = defaultdict(int)
    for _, info in ranges:
        name = info["relative_path"]
        ends[name] = max(ends[name], sum(_sizes((info["offset"], info["length"]))))
    ranks = _check_files(where, files, ends)
    sources = {name: Source.at(files[name]) for name in ends}
    stored = {
        (index["fqn"], tuple(index.get("offset") or ())): Extent(
            sources[info["relative_path"]], info["offset"], info["length"]
        )
        for index, info in ranges
    }
    chunked = {}
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.maker.name == "TensorStorageMetadata":
            shape, chunks = _sizes(entry.state["size"]), []
            for each in entry.state["chunks"]:
                offsets, sizes = _sizes(each.state["offsets"]), _sizes(each.state["sizes"])
                if any(n and o + n > m for o, n, m in zip(offsets, sizes, shape, strict=True)):
                    raise ValueError(f"a chunk of {key} lies outside it")
                if 0 not in sizes:
                    chunks.append(_Chunk(offsets, sizes, stored[key, offsets]))
            dtype = dtypes.BY_NAME[entry.state["properties"].state[0].name]
            chunked[str(key)] = _Chunked(key, dtype, shape, chunks)
    tensors = {key: each.tensor() for key, each in chunked.items()}
    if max((t.size_bytes for t in tensors.values()), default=0) > sum(ends.values()):
        raise ValueError("a tensor is larger than the files")
    paths = {k: tuple(map(str, p)) for k, p in (metadata.get("planner_data") or {}).items() if p}
    return _Folder([files[name] for name in ends], ranks, chunked, tensors, paths)


def _check_files(where: Path, files: dict[str, Path], ends: dict[str, int]) -> int:
    """Raise if a rank's file is absent or short. Returns the number of ranks."""
    if not all(map(weights.stays_inside, ends)):
        raise ValueError("it names a file outside its folder")
    rank_of = {name: int(match[1]) if (match := _RANK.match(name)) else 0 for name in ends}
    ranks = max(rank_of.values(), default=0) + 1
    if absent := sorted({rank for name, rank in rank_of.items() if name not in files}):
        raise shards.rank_missing(where, ".distcp file", absent, ranks)
    for name, end in ends.items():
        if sniff.identify(files[name]) == "safetensors":
            raise shards.unsupported(where, "a DCP save in safetensors files", _WITH_TORCH)
        if (missing := end - files[name].stat().st_size) > 0:
            raise truncated(files[name], f"is {missing:,} bytes shorter than {METADATA} says")
    return ranks


def _sizes(numbers: Sequence[int]) -> tuple[int, ...]:
    if len(numbers) > limits.DIMENSIONS or not all(map(unpickle.is_size, numbers)):
        raise ValueError("impossible sizes")
    return tuple(numbers)
