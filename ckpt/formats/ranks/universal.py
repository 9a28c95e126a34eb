"""DeepSpeed's universal checkpoints: a folder for each parameter, beside ZeRO's model files."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import weights
from ckpt.formats.ranks import shards, zero, zero_files
from ckpt.formats.ranks.shards import MOMENTS, Adam, Member, Shards
from ckpt.formats.ranks.zero_files import RankOptimizer, ZeroFiles
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.torch import torchfile

PARAMETERS = "zero"
_MASTER = "fp32"

Stored = dict[str, tuple[LazyTensor, Member]]  # by parameter


def read(folders: Sequence[Path]) -> Shards:
    with shards.laid_out_by("DeepSpeed", folders[0]):
        return _assemble(folders[0], zero_files.read_models(folders))


def _assemble(where: Path, files: ZeroFiles) -> Shards:
    folder, groups = where / PARAMETERS, zero.group_shapes(files)
    shapes = {name: shape for group in groups for name, shape in group.items()}
    if not all(map(weights.stays_inside, shapes)):
        raise ValueError("a parameter's name leads out of the folder")
    masters = _read_kind(folder, _MASTER, shapes)

    @functools.cache
    def moments() -> dict[str, Stored]:
        if not any((folder / name / f"{kind}.pt").exists() for name in shapes for kind in MOMENTS):
            return {}
        return {kind: _read_kind(folder, kind, shapes) for kind in MOMENTS}

    def adam() -> Adam | None:
        by_kind = {kind: _tensors(stored) for kind, stored in moments().items()}
        return Adam(_adam_step(folder, next(iter(shapes))), by_kind) if by_kind else None

    def members(with_adam: bool) -> Iterator[Member]:
        yield from found.members(False)
        for stored in (masters, *(moments().values() if with_adam else ())):
            yield from (member for _, member in stored.values())

    found = zero.assemble(where, files, _tensors(masters))
    return replace(
        found,
        format="DeepSpeed universal",
        ranks=zero_files.saving_ranks(files.models[0]),
        files=(*found.files, *(folder / name / f"{_MASTER}.pt" for name in shapes)),
        adam=adam,
        members=members,
    )


def _read_kind(folder: Path, kind: str, shapes: zero.Shapes) -> Stored:
    paths = {name: folder / name / f"{kind}.pt" for name in shapes}
    if absent := [name for name, path in paths.items() if not path.is_file()]:
        raise CkptError(
            "shard-missing",
            f"{folder} lacks {kind}.pt for {wording.some(absent)}.",
            "Copy the folder again, or convert the ZeRO checkpoint again.",
        )
    return {name: _read_parameter(path, name, shapes[name]) for name, path in paths.items()}


def _read_parameter(path: Path, name: str, shape: tuple[int, ...]) -> tuple[LazyTensor, Member]:
    """From stages 1 and 2 a file has a dict with the shaped tensor, and from stage 3 a flat one."""
    file = torchfile.read_weights(path)
    view = file.root.get("param") if isinstance(file.root, dict) else file.root
    tensor = file.tensor(name, view)
    if tensor.shape not in (shape, (math.prod(shape),)):
        found, wanted = wording.shape(tensor.shape), wording.shape(shape)
        raise shards.inconsistent(f"{path} is {found}, and the model's {name} is {wanted}")
    return tensor.reshaped(*shape), file.members([view])[0]


def _tensors(stored: Stored) -> dict[str, LazyTensor]:
    return {name: tensor for name, (tensor, _) in stored.items()}


def _adam_step(folder: Path, parameter: str) -> int | None:
    with shards.laid_out_by("DeepSpeed", folder):
        if (path := folder / parameter / "step.pt").exists():
            file = torchfile.read_weights(path)
            return int(file.number(file.root))
        if (path := folder / "optimizer_state.pt").exists():
            file = torchfile.read_weights(path)
            return RankOptimizer(file, file.root).step
        return None
