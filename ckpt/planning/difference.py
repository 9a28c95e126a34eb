"""The difference between a tuned model and its base, as an adapter that PEFT loads."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ckpt import wording
from ckpt.adapters import extraction, inferred, stacking
from ckpt.adapters.adapter import HEAD_TASKS, Adapter, FullTensor
from ckpt.adapters.config import LoraConfig
from ckpt.adapters.extraction import Change, Extracted
from ckpt.checks.finding import finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.plan import Plan
from ckpt.engine.spool import Spool
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.model import architecture, live_names, modelconfig, parameter_map
from ckpt.model.parameter_map import UNNAMED_HEAD, ParameterMap
from ckpt.planning import adapter_files
from ckpt.planning.options import OutputOptions
from ckpt.planning.whole_model import WholeModel
from ckpt.store import fingerprint
from ckpt.store.manifest import Lineage, Stage

_ITS_BASE = "Give the model that it was trained from with --base."
_MOSTLY_KEPT = 0.9
_SAVED_BY_TASK = ("classifier", "score", "qa_outputs")  # PEFT adds these to modules_to_save


@dataclass(frozen=True)
class Difference:
    plan: Plan
    ranks: dict[str, int]
    errors: dict[str, float]  # by module, relative to the norm of its change
    kept_by_rank: dict[int, float]
    kept_whole: list[str]
    merged_stages: tuple[Stage, ...]  # those that the lineages show to be this difference


def plan(
    tuned: WholeModel,
    base: WholeModel,
    rank: int | None,
    spool: Spool,
    guard: Guard,
    output: OutputOptions,
) -> Difference:
    parameters = live_names.parameters_of(tuned.draft)
    before, after = _loaded_tensors(tuned, base, parameters, guard)
    changed = [name for name, t in after.items() if not _is_unchanged(before.get(name), t)]
    changes = _linear_changes(tuned, parameters, changed, before, after)
    results = extraction.extract(changes, rank, spool, output.progress)
    _judge(results, rank, tuned.name, base.name, guard)

    # Without a rank, the few matrices that have no low one are kept whole.
    results = [each for each in results if each.layer or each.is_low_rank]
    factored = {each.change.name for each in results}
    whole = [name for name in changed if name not in factored]
    adapter = _adapter(tuned, parameters, results, whole, after, guard)
    stacked = stacking.stack([adapter], None, _unsupported)
    revision = base.checkpoint.revision
    named = {"base_model_name_or_path": base.checkpoint.lasting_name, "revision": revision}
    made = adapter_files.plan_files(stacked.config | named, stacked.recipes, base.opened.lineage)
    loaded = [LoadedAdapter(tuned.checkpoint, adapter)]
    companions = adapter_files.add_companions(
        made, loaded, base.checkpoint, guard, output.overrides
    )
    guard.warn(companions.lost_tokens(modelconfig.vocabulary_size(tuned.draft.config)))
    guard.report.changed += tuned.draft.notes
    return Difference(
        made,
        {each.module: each.layer.rank if each.layer else 0 for each in results},
        {each.module: math.sqrt(each.squared_error / (each.squared_norm or 1)) for each in results},
        _kept_by_rank(results),
        [saved.target for saved in adapter.saved],
        _stages_between(base.opened.lineage, tuned.opened.lineage),
    )


def _loaded_tensors(
    tuned: WholeModel, base: WholeModel, parameters: ParameterMap, guard: Guard
) -> tuple[Tensors, Tensors]:
    """Both models as the tuned one's class loads them, once they are known to be of one build."""
    if tuned.opened.inside:
        command = wording.command("recover", tuned.name, "--as", "adapter")
        guard.report.found.append(f"To get that LoRA exactly as it was trained: {command}")
    kinds = [model.draft.config.get("model_type") for model in (tuned, base)]
    if all(kinds) and kinds[0] != kinds[1]:
        message = f"{tuned.name} is a {kinds[0]} model, and {base.name} is a {kinds[1]} model."
        raise CkptError("base-mismatch", message, _ITS_BASE)
    theirs = live_names.parameters_of(base.draft, parameters.model_class)
    before = live_names.tensors_of(base.draft, theirs)
    after = live_names.tensors_of(tuned.draft, parameters)
    rows = [modelconfig.vocabulary_size(model.draft.config) for model in (base, tuned)]
    for name in sorted(before.keys() | after.keys(), key=wording.natural_order):
        old, new = (each[name].shape if name in each else None for each in (before, after))
        is_resized = old and new and [old[0], new[0]] == rows and old[1:] == new[1:]
        may_differ = is_resized or _is_head(name, parameters) or name in parameters.optional
        if old != new and not may_differ and (live_names.is_in_a_layer(name) or (old and new)):
            spelled = ["absent" if shape is None else wording.shape(shape) for shape in (new, old)]
            message = f"{name} is {spelled[0]} in {tuned.name}, and {spelled[1]} in {base.name}."
            raise CkptError("base-mismatch", message, _ITS_BASE)
    if parameters.model_class and (ignored := tuned.draft.recipes.keys() - parameters.used_keys()):
        guard.report.changed.append(
            f"Left out, as a {parameters.model_class} ignores it: {wording.some(sorted(ignored))}."
        )
    return before, {name: tensor for name, tensor in after.items() if name != UNNAMED_HEAD}


def _is_head(name: str, parameters: ParameterMap) -> bool:
    is_outside = parameters.trunk and not name.startswith(f"{parameters.trunk}.")
    is_end = is_outside or parameter_map.is_head(name)
    return bool(is_end) and not live_names.is_in_a_layer(name)


def _is_unchanged(before: LazyTensor | None, after: LazyTensor) -> bool:
    """Whether it has the base's values, as they are or as loading in 16 bits rounds them."""
    if before is None or before.shape != after.shape:
        return False
    if values.same_values(before, after):
        return True
    return before.dtype.is_plain_float and any(
        all(
            (values.rounded(old, dtype) == new).all()
            for old, new in zip(values.chunks(before), values.chunks(after), strict=True)
        )
        for dtype in (dtypes.BF16, dtypes.F16)
        if dtype != before.dtype
    )


def _linear_changes(
    tuned: WholeModel,
    parameters: ParameterMap,
    changed: Sequence[str],
    before: Tensors,
    after: Tensors,
) -> list[Change]:
    shapes = {name: tensor.shape for name, tensor in after.items()}
    linear = live_names.linear_weights(tuned.draft, parameters, shapes)
    tied = {parameters.translate(key) for group in parameters.ties for key in group}
    if parameters.model_class is None:
        tuned.draft.note("Assumed: each matrix in a layer is the weight of a linear module.")
    return [
        Change(name, before[name], after[name], linear[name])
        for name in changed
        if name in linear and name not in tied and not _is_head(name, parameters)
        if name in before and before[name].shape == shapes[name]
        if after[name].dtype.is_plain_float and not parameter_map.is_embedding_or_head(name)
    ]


def _judge(
    results: Sequence[Extracted], rank: int | None, tuned: str, base: str, guard: Guard
) -> None:
    """Stop where there is no adapter to find, and warn where the rank loses part of the change."""
    if not results:
        message = f"No linear layer of {tuned} differs from that of {base}, so it holds no LoRA."
        fix = f"See what does differ: {wording.command('diff', base, tuned)}"
        raise CkptError("adapter-empty", message, fix)
    table = ", ".join(f"{r}: {share:.1%}" for r, share in _kept_by_rank(results).items())
    low = [each for each in results if each.is_low_rank]
    if rank is not None:
        if len(low) < len(results):
            lower = f" Lower ranks would keep {table}." if table else ""
            message = (
                f"The change in {tuned} is not of low rank, or not as low as {rank}: the adapter "
                f"keeps {_kept(results):.1%} of it, by its squared norm.{lower}"
            )
            fix = "Evaluate the adapter before you rely on it, or raise --rank."
            guard.raise_if_blocking([finding("rank-loss", message, fix)])
        return
    if 2 * _elements(low) <= _elements(results) or not any(each.layer for each in low):
        raise CkptError(
            "rank-unknown",
            f"The change from {base} to {tuned} is not of low rank, as far as it rises above the "
            f"rounding noise. By its squared norm, each rank would keep {table}.",
            f"Choose one: {wording.command('extract', tuned, '--base', base, '--rank', 'RANK')}",
        )
    if high := [each.module for each in results if not each.is_low_rank]:
        guard.report.changed.append(f"Not of low rank, and so kept whole: {wording.some(high)}.")
    if _kept(low) < _MOSTLY_KEPT:
        message = (
            f"The change in {tuned} is hardly larger than the rounding of its weights. The adapter "
            f"has what is of low rank in it: {_kept(low):.1%}, by its squared norm. The rest "
            "cannot be told from noise."
        )
        fix = "Evaluate the adapter before you rely on it. For a full fine-tune, give --rank."
        guard.raise_if_blocking([finding("rank-loss", message, fix)])
    elif 1 - _kept(low) > 1e-6:
        guard.report.found.append(
            f"The errors are within the rounding noise in {tuned}, which the adapter leaves out."
        )


def _elements(results: Sequence[Extracted]) -> int:
    return sum(each.change.after.elements for each in results)


def _kept(results: Sequence[Extracted]) -> float:
    total = sum(each.squared_norm for each in results)
    return 1 - sum(each.squared_error for each in results) / total if total else 1


def _kept_by_rank(results: Sequence[Extracted]) -> dict[int, float]:
    total = sum(each.squared_norm for each in results) or 1
    known = max(each.searched_rank for each in results)
    return {
        rank: 1 - sum(each.squared_errors[rank] for each in results) / total
        for rank in results[0].squared_errors
        if rank <= known or rank == extraction.LISTED_RANKS[0]
    }


def _adapter(
    tuned: WholeModel,
    parameters: ParameterMap,
    results: Sequence[Extracted],
    whole: Collection[str],
    after: Tensors,
    guard: Guard,
) -> Adapter:
    model_class = parameters.model_class
    task = architecture.task_of(tuned.draft.config, model_class)
    layers = [each.layer for each in results if each.layer]
    modules = _saved_modules(whole, {layer.module for layer in layers}, after, task)
    inside = tuple(f"{module}." for module in modules)
    layers = [layer for layer in layers if not layer.target.startswith(inside)]
    saved = [
        FullTensor(name, name, tensor, is_private=name.startswith(inside))
        for name, tensor in after.items()
        if name in whole or name.startswith(inside)
    ]
    if loose := [s.target for s in saved if not s.is_private and not s.target.endswith("bias")]:
        guard.report.changed.append(
            f"PEFT has no setting for {wording.some(loose)}. It loads that into the base itself, "
            "where disabling the adapter does not undo it."
        )
    described = {"base_model_class": model_class, "parent_library": "transformers"}
    raw = {
        "peft_version": inferred.PEFT_VERSION,
        "task_type": task,
        "auto_mapping": described if model_class and not task else None,
        "modules_to_save": modules,
        "target_parameters": [layer.target for layer in layers if layer.parameter != "weight"],
        "fan_in_fan_out": any(
            each.change.inputs_first for each in results if each.change.name.endswith(".weight")
        ),
    }
    return Adapter(tuned.name, LoraConfig(raw, tuned.name), tuple(layers), tuple(saved))


def _saved_modules(
    whole: Collection[str], adapted: Collection[str], names: Collection[str], task: str | None
) -> list[str]:
    """The modules that PEFT has to copy for these tensors. It takes a bias without its module."""
    with_lora = {outer for module in adapted for outer in _around(f"{module}.weight")}
    wanted = {
        module
        for module, _, leaf in (name.rpartition(".") for name in whole)
        if module and module not in with_lora and leaf != "bias" and not leaf.isdigit()
    }
    # PEFT copies every module whose name ends in a listed one.
    endings = (*wanted, *(_SAVED_BY_TASK if task in HEAD_TASKS else ()))
    copied = {outer for name in names for outer in _around(name) if outer.endswith(endings)}
    return sorted(m for m in copied if not copied.intersection(_around(m)))


def _around(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def _stages_between(base: Lineage, tuned: Lineage) -> tuple[Stage, ...]:
    held = len(base.adapters)
    same_root = fingerprint.compare(base.base.fingerprint, tuned.base.fingerprint) == "same"
    same_start = [s.id for s in tuned.adapters[:held]] == [s.id for s in base.adapters]
    return tuned.adapters[held:] if same_root and same_start else ()


def _unsupported(reason: str) -> CkptError:
    message = f"No adapter holds this difference: {reason}."
    return CkptError("adapter-unsupported", message, "Use the whole model as it is.")
