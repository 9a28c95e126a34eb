"""DeepSpeed ZeRO checkpoints: where each parameter lies in the ranks' flat tensors."""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import dtypes
from ckpt.formats.ranks import shards, zero_files
from ckpt.formats.ranks.shards import MOMENTS, Adam, Member, Shards
from ckpt.formats.ranks.zero_files import ZeroFiles
from ckpt.formats.tensor import LazyTensor, joined
from ckpt.formats.torch.unpickle import TensorView

Shapes = dict[str, tuple[int, ...]]
Flats = list[list[LazyTensor]]  # by rank, then by group

_MAX_END_PADDING = 256  # for each rank. It is 2 unless the parameters are aligned.


def read(folders: Sequence[Path]) -> Shards:
    with shards.laid_out_by("DeepSpeed", folders[0]):
        files = zero_files.read(folders)
        flats = [[o.file.tensor("a group", v) for v in o.masters] for o in files.optimizers]
        return assemble(folders[0], files, _parameters(files, flats) if flats else {})


def assemble(where: Path, files: ZeroFiles, masters: dict[str, LazyTensor]) -> Shards:
    """Add to the master weights what only the model files have: buffers, frozen weights, ties."""
    model = files.models[0]
    module = {
        str(name): model.tensor(name, view)
        for name, view in model.root["module"].items()
        if isinstance(view, TensorView)
    }
    buffers = frozenset(model.root.get("buffer_names") or ()) & module.keys()
    if files.stage == 3:  # where `module` has only placeholders for the parameters
        others = {name: module[name] for name in buffers} | _frozen_of_stage_3(files)
    else:
        others = module
    tensors = others | masters
    aliases = _aliases(files, module, masters)
    zero_size_tensors = tuple(
        name for name in module if name not in tensors and name not in aliases
    )
    for alias, owner in aliases.items():
        if owner in tensors:
            tensors[alias] = tensors[owner]
        else:  # exclude_frozen_parameters drops a frozen owner and forgets its alias
            tensors.pop(alias, None)

    @functools.cache
    def adam() -> Adam | None:
        with shards.laid_out_by("DeepSpeed", where):
            return _adam(files)

    computed_in = Counter(module[name].dtype for name in masters or module if name in module)
    every = [*files.models, *(each.file for each in files.optimizers)]
    step = model.root.get("global_steps")
    note = (
        f"{where} holds no values for {wording.some(zero_size_tensors)}. ZeRO-3 saves a "
        "parameter only if it is frozen or in the optimizer."
    )
    return Shards(
        format=f"ZeRO-{files.stage}" if files.stage else "DeepSpeed without ZeRO",
        ranks=len(files.optimizers) or 1,
        step=step if type(step) is int else None,
        files=tuple(file.path for file in every),
        tensors={name: tensors[name] for name in (*module, *tensors) if name in tensors},
        trained=frozenset(masters) or None,
        dtype=next((d for d, _ in computed_in.most_common() if d.is_plain_float), dtypes.F32),
        adam=adam,
        members=functools.partial(_members, files),
        has_frozen=model.root.get("frozen_param_shapes") is not None and not zero_size_tensors,
        zero_size_tensors=zero_size_tensors,
        buffers=frozenset(buffers),
        working={name: module[name] for name in masters if files.stage < 3 and name in module},
        notes=(note,) if zero_size_tensors else (),
    )


def group_shapes(files: ZeroFiles) -> list[Shapes]:
    # Before DeepSpeed 0.6 they were in the optimizer's file, and at first as one mapping.
    saved = (
        files.models[0].root.get("param_shapes") or files.optimizers[0].file.root["param_shapes"]
    )
    groups = [saved] if isinstance(saved, dict) else saved
    return [{str(name): _shape(shape) for name, shape in group.items()} for group in groups]


def _shape(saved: Sequence[int]) -> tuple[int, ...]:
    if not all(type(length) is int and length >= 0 for length in saved):
        raise ValueError("impossible shape")
    return tuple(saved)


def _parameters(files: ZeroFiles, flats: Flats) -> dict[str, LazyTensor]:
    groups = group_shapes(files)
    if any(len(each) != len(groups) for each in flats):
        raise _misfit(files)
    paddings = files.optimizers[0].state.get("param_alignment_paddings")
    found: dict[str, LazyTensor] = {}
    for index, shapes in enumerate(groups):
        pieces = [of_rank[index] for of_rank in flats]
        if len({piece.dtype for piece in pieces}) > 1:
            raise _misfit(files)
        if files.stage == 3:
            found |= _cut_from_each_rank(files, pieces, shapes)
        else:
            gaps = paddings[index] if paddings else [0] * len(shapes)
            found |= _cut_from_the_whole(files, pieces, shapes, _shape(gaps))
    return found


def _cut_from_the_whole(
    files: ZeroFiles, pieces: list[LazyTensor], shapes: Shapes, gaps: Sequence[int]
) -> dict[str, LazyTensor]:
    """Locate parameters under stages 1 and 2, which lay them end to end and cut equal parts."""
    lengths = [math.prod(shape) + gap for shape, gap in zip(shapes.values(), gaps, strict=True)]
    needed, share = sum(lengths) - (gaps[-1] if gaps else 0), pieces[0].elements
    # The padding at the end may have been cut off, from the last rank or from several.
    fits = all(
        min(share, needed - rank * share) <= piece.elements <= share
        for rank, piece in enumerate(pieces)
    )
    if not fits or not 0 <= share * len(pieces) - needed <= _MAX_END_PADDING * len(pieces):
        raise _misfit(files)
    whole = joined(pieces, (sum(piece.elements for piece in pieces),))
    starts = itertools.accumulate(lengths, initial=0)
    return {
        name: whole.part(start, *shape)
        for (name, shape), start in zip(shapes.items(), starts, strict=False)
    }


def _cut_from_each_rank(
    files: ZeroFiles, pieces: list[LazyTensor], shapes: Shapes
) -> dict[str, LazyTensor]:
    """Locate parameters under stage 3, which pads each and gives every rank an equal part."""
    shares = [-(-math.prod(shape) // len(pieces)) for shape in shapes.values()]
    if any(piece.elements != sum(shares) for piece in pieces):
        raise _misfit(files)
    starts = itertools.accumulate(shares, initial=0)
    return {
        name: joined([piece.part(start, share) for piece in pieces], shape)
        for (name, shape), start, share in zip(shapes.items(), starts, shares, strict=False)
    }


def _frozen_of_stage_3(files: ZeroFiles) -> dict[str, LazyTensor]:
    found: dict[str, LazyTensor] = {}
    for name, shape in (files.models[0].root.get("frozen_param_shapes") or {}).items():
        pieces = [m.tensor(name, m.root["frozen_param_fragments"][name]) for m in files.models]
        found |= _cut_from_each_rank(files, pieces, {str(name): _shape(shape)})
    return found


def _aliases(
    files: ZeroFiles, module: dict[str, LazyTensor], masters: dict[str, LazyTensor]
) -> dict[str, str]:
    """The second names of tied parameters. DeepSpeed 0.9 misses them, but their bytes tell."""
    owners = {module[name]: name for name in masters if files.stage < 3 and name in module}
    by_bytes = {name: owners[t] for name, t in module.items() if t in owners and t.elements}
    recorded = dict(files.models[0].root.get("shared_params") or ())
    return {str(a): str(owner) for a, owner in (recorded | by_bytes).items() if a not in masters}


def _adam(files: ZeroFiles) -> Adam | None:
    states = [[state for state, _ in each.groups] for each in files.optimizers]
    if not states or not all(
        of_rank and all(kind in state for state in of_rank for kind in MOMENTS)
        for of_rank in states
    ):
        return None
    moments = {
        kind: _parameters(
            files,
            [
                [each.file.tensor(kind, state[kind]) for state in of_rank]
                for each, of_rank in zip(files.optimizers, states, strict=True)
            ],
        )
        for kind in MOMENTS
    }
    first = files.optimizers[0]
    groups = zip(group_shapes(files), first.settings, strict=True)
    return Adam(first.step, moments, {name: each for shapes, each in groups for name in shapes})


def _members(files: ZeroFiles, with_adam: bool) -> Iterator[Member]:
    for model in files.models:
        for part in (model.root["module"], model.root.get("frozen_param_fragments")):
            yield from model.members(part.values() if isinstance(part, dict) else ())
    for each in files.optimizers:
        moments = [state.get(kind) for state, _ in each.groups for kind in MOMENTS]
        yield from each.file.members([*each.masters, *(moments if with_adam else ())])


def _misfit(files: ZeroFiles) -> CkptError:
    return shards.inconsistent(
        f"the ranks' tensors do not add up to the parameters that {files.models[0].path} lists"
    )
