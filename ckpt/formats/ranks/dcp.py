"""torch.distributed.checkpoint folders, as FSDP, FSDP2 and accelerate write them."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError, truncated
from ckpt.formats import dtypes, limits, safetensors, sniff, weights
from ckpt.formats.ranks import shards, tiles
from ckpt.formats.ranks.shards import MOMENTS, Adam, Member, Shards
from ckpt.formats.ranks.tiles import Tile
from ckpt.formats.source import Source
from ckpt.formats.tensor import Extent, LazyTensor, main_dtype
from ckpt.formats.torch import torchfile, unpickle

METADATA = ".metadata"
FILE = re.compile(r"__.*\.distcp|(__[0-9]+)?\.metadata")
ACCELERATE_MODEL, ACCELERATE_OPTIMIZER = "pytorch_model_fsdp_0", "optimizer_0"
_RANK = re.compile(r"__([0-9]{1,6})_")
_MOMENT = re.compile(r"(?P<prefix>(?:.+?\.)??state\.)(?P<name>.+)\.exp_avg_sq")
MODEL_KEYS = ("model", "module", "state_dict", "model_state_dict", "model_state")
_WITH_TORCH = "Load it with torch.distributed.checkpoint, and save it again with the defaults."


@dataclass(frozen=True)
class Saved:
    """The tensors of one call of `dcp.save`, by their flat keys."""

    files: list[Path]
    ranks: int
    tensors: dict[str, LazyTensor]
    members: Callable[[str], Iterable[Member]]
    paths: dict[str, tuple[str, ...]]  # each key as it was nested, since names hold dots


class _Chunk:
    """One rank's piece of a tensor. It is opened when it is read: a large run has 100,000."""

    def __init__(
        self, name: str, dtype: dtypes.DType, shape: tiles.Shape, stored: Extent | LazyTensor
    ) -> None:
        self._name, self._dtype, self._shape, self._stored = name, dtype, shape, stored

    def lazy(self) -> LazyTensor:
        return LazyTensor(self._dtype, self._shape, reader=self._read)

    @property
    def member(self) -> Member:
        return self._opened[1]

    def _read(self, buffer: memoryview, start: int) -> None:
        self._opened[0].read_into(buffer, start)

    @functools.cached_property
    def _opened(self) -> tuple[LazyTensor, Member]:
        if isinstance(self._stored, LazyTensor):
            found, member = self._stored, Member(self._stored.extents[0], self._stored.dtype, 0)
        else:  # a whole file as torch.save writes it
            file = torchfile.read_inside(self._stored)
            found, (member,) = file.tensor(self._name, file.root), file.members([file.root])
        if (found.dtype, found.shape) != (self._dtype, self._shape):
            evidence = f"{member.extent.path} does not hold {self._name} as it is listed"
            raise shards.inconsistent(evidence)
        return found, member


def read(folders: Sequence[Path]) -> Shards:
    """Open a DCP save, with the optimizer that accelerate keeps in a folder of its own."""
    beside = [f.with_name(ACCELERATE_OPTIMIZER) for f in folders if f.name == ACCELERATE_MODEL]
    beside = [folder for folder in beside if any(FILE.fullmatch(p.name) for p in folder.glob("*"))]
    return assemble(folders[0], _read_folder(folders), _read_folder(beside) if beside else None)


def assemble(where: Path, main: Saved, optimizer: Saved | None = None) -> Shards:
    """Tell the model's tensors from Adam's, and from whatever else was saved with them."""
    state = optimizer or main
    stems = {m["name"]: m["prefix"] + m["name"] for m in map(_MOMENT.fullmatch, state.tensors) if m}
    keys, left_out = _model_keys(where, main, set(stems.values()), set(stems))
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
            yield from main.members(key)
        if with_adam and adam():
            for kind in MOMENTS:
                for key in moment_keys[kind].values():
                    yield from state.members(key)

    note = f"{where} also holds {wording.some(left_out)}, which is no part of the model."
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
    where: Path, folder: Saved, optimizer_stems: set[str], trained: set[str]
) -> tuple[dict[str, str], list[str]]:
    """The key of each of the model's tensors. The caller of `save` chose where they go."""
    groups: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for key in folder.tensors:
        if key.rpartition(".")[0] not in optimizer_stems and "param_groups" not in key:
            *outer, name = folder.paths.get(key, (key,))
            groups[tuple(outer)][name] = key
    tests = (
        lambda outer: bool(trained) and trained <= groups[outer].keys(),
        lambda outer: bool(outer) and outer[-1] in MODEL_KEYS,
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


def _read_folder(folders: Sequence[Path]) -> Saved:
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
    with shards.laid_out_by("torch", files[METADATA]):
        return _described(where, files, saved.state)


def _described(where: Path, files: dict[str, Path], metadata: dict[str, Any]) -> Saved:
    ranges = [(index.state, info.state) for index, info in metadata["storage_data"].items()]
    if any(info.get("transform_descriptors") for _, info in ranges):
        raise shards.unsupported(where, "a compressed DCP save", _WITH_TORCH)
    names = dict.fromkeys(info["relative_path"] for _, info in ranges)
    ranks = _check_ranks(where, files, names)
    sources = {name: Source.at(files[name]) for name in names}
    # With serialization_format=SAFETENSORS, the offsets in the metadata mean nothing.
    headers = {
        name: safetensors.read(files[name])
        for name in names
        if sniff.identify(files[name]) == "safetensors"
    }
    stored: dict[tuple[str, tiles.Shape], Extent | LazyTensor] = {}
    for index, info in ranges:
        key, file = index["fqn"], info["relative_path"]
        stored[key, tuple(index.get("offset") or ())] = (
            headers[file][key] if file in headers else _zip_in(sources[file], info)
        )
    tensors, chunks = {}, defaultdict(list)
    for key, entry in metadata["state_dict_metadata"].items():
        if entry.maker.name != "TensorStorageMetadata":
            continue
        dtype = dtypes.BY_NAME[entry.state["properties"].state[0].name]
        pieces = [Tile((0,), LazyTensor(dtype, (0,)))]  # which gives an empty tensor its dtype
        for each in entry.state["chunks"]:
            offsets, sizes = tiles.sizes(each.state["offsets"]), tiles.sizes(each.state["sizes"])
            if 0 not in sizes:
                chunks[key].append(_Chunk(key, dtype, sizes, stored[key, offsets]))
                pieces.append(Tile(offsets, chunks[key][-1].lazy()))
        tensors[str(key)] = tiles.tiled(key, tiles.sizes(entry.state["size"]), pieces)
    if max((t.size_bytes for t in tensors.values()), default=0) > sum(
        source.size for source in sources.values()
    ):
        raise ValueError("a tensor is larger than the files")
    paths = {k: tuple(map(str, p)) for k, p in (metadata.get("planner_data") or {}).items() if p}
    return Saved(
        [files[name] for name in names],
        ranks,
        tensors,
        lambda key: (chunk.member for chunk in chunks[key]),
        paths,
    )


def _zip_in(source: Source, info: dict[str, Any]) -> Extent:
    offset, length = tiles.sizes((info["offset"], info["length"]))
    if offset + length > source.size:
        raise truncated(source.path, f"is shorter than {METADATA} says")
    return Extent(source, offset, length)


def _check_ranks(where: Path, files: dict[str, Path], names: Iterable[str]) -> int:
    """Raise if one of these files is absent. Returns the number of ranks."""
    rank_of = {name: int(match[1]) if (match := _RANK.match(name)) else 0 for name in names}
    if not all(map(weights.stays_inside, rank_of)):
        raise ValueError("it names a file outside its folder")
    ranks = max(rank_of.values(), default=0) + 1
    if absent := sorted({rank for name, rank in rank_of.items() if name not in files}):
        raise shards.rank_missing(where, ".distcp file", absent, ranks)
    return ranks
