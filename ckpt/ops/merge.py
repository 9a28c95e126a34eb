"""`ckpt merge`: adapters and a base become one model, file to file."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ckpt import wording
from ckpt.checks import adapters as adapter_checks
from ckpt.checks import models, stages
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import Given
from ckpt.engine import devices, executor
from ckpt.engine.executor import Progress
from ckpt.engine.measures import Measures
from ckpt.engine.plan import DEFAULT_SHARD_BYTES, Plan
from ckpt.errors import CkptError, plain_errors
from ckpt.formats import dtypes
from ckpt.formats.tensor import Tensors
from ckpt.lora import adapter as lora_adapter
from ckpt.lora import keys
from ckpt.lora.apply import apply
from ckpt.lora.draft import Draft
from ckpt.lora.updates import Recipe, Round
from ckpt.ops import destination
from ckpt.ops.companions import Companions
from ckpt.ops.guard import Guard
from ckpt.ops.verify import Verification, Verifier
from ckpt.store import atomic, locate, manifest, modelconfig
from ckpt.store.checkpoint import Checkpoint, main_dtype
from ckpt.store.locate import PathLike

_LITTLE_SURVIVED = 0.7


@dataclass(frozen=True)
class MergeResult:
    """The receipt of a merge. After a dry run, what had to be measured is None."""

    output: str
    base: str
    adapters: tuple[str, ...]
    dry_run: bool
    files: tuple[str, ...]
    size_bytes: int
    dtype: str
    tensors: int
    changed: tuple[str, ...]  # the names of the tensors that differ from the base's
    relative_update: float | None  # the norm of the LoRA update over that of the weights it changed
    survived_rounding: float | None  # 1 - the norm of the rounding error over that of the update
    device: str
    seconds: float
    peak_memory_bytes: int
    peak_device_bytes: int | None
    verification: Verification | None
    notes: tuple[str, ...]
    findings: tuple[Finding, ...]


@plain_errors()
def merge(
    *adapters: PathLike,
    base: PathLike | None = None,
    output: PathLike | None = None,
    adapter_name: str | None = None,
    device: str = "cpu",
    dtype: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    verify: bool = False,
    trust_remote_code: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> MergeResult:
    """Merge LoRA adapters into a base, in order, and write a model that transformers loads.

    With no adapter, it takes the one in or below the current folder. `base` defaults to the model
    that the first adapter names. `progress` is called with the bytes written and their total.
    """
    started, guard = time.monotonic(), Guard(allow)
    new_dtype, shard_bytes = destination.parse_dtype(dtype), destination.parse_size(max_shard_size)
    chosen_device = devices.open_device(device)

    sources = [
        locate.checkpoint(spec, "merge", adapter=adapter_name, prefer_adapter=True)
        for spec in adapters or [None]
    ]
    for source in sources:
        _admit_source(source, guard, adapter_name)
    destination.choose(output, sources[-1], "merged", sources, force)  # before any download
    base_model = _open_base(base, sources[0], guard)
    target = destination.choose(output, sources[-1], "merged", [*sources, base_model], force)

    base_tensors = _unwrapped(base_model.tensors)
    given = [_read_stage(source, base_tensors, guard, adapter_name) for source in sources]
    draft = Draft.of(base_model.name, base_model.config, base_tensors)
    plan = _plan(draft, base_model, given, guard, new_dtype, shard_bytes)
    verifier = Verifier(base_model, given, draft, trust_remote_code) if verify else None

    measures, verification = Measures(), None
    if not dry_run:
        with atomic.staged(target, size_bytes=plan.size_bytes, force=force) as staging:
            measures = executor.execute(plan, staging, chosen_device, progress)
            seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()
            verification = verifier.run(staging.path) if verifier else None
            staging.commit(plan.manifest)
    else:
        seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()

    stored_dtype = new_dtype or main_dtype(base_tensors)
    chosen_notes = [note for each in (*sources, base_model) for note in each.notes]
    return MergeResult(
        output=str(target),
        base=base_model.name,
        adapters=tuple(source.name for source in sources),
        dry_run=dry_run,
        files=(*plan.weight_files, *sorted(plan.other_files), "ckpt.json"),
        size_bytes=plan.size_bytes,
        dtype=stored_dtype.name,
        tensors=len(draft.recipes),
        changed=_changed(draft.recipes, base_tensors),
        relative_update=measures.relative_update,
        survived_rounding=measures.survived,
        device=chosen_device.name,
        seconds=seconds,
        peak_memory_bytes=peak_bytes,
        peak_device_bytes=chosen_device.peak_bytes(),
        verification=verification,
        notes=(*chosen_notes, *guard.repairs, *draft.notes),
        findings=(*guard.warnings, *_rounding_findings(measures, stored_dtype)),
    )


def _admit_source(source: Checkpoint, guard: Guard, adapter_name: str | None) -> None:
    if source.kind in ("model", "weights") and source.tensors:
        raise CkptError(
            "wrong-kind",
            f"{source.name} is a whole model and not an adapter, so there is nothing to merge.",
            "To merge into it: " + wording.command("merge", "ADAPTER", "--base", source.name),
        )
    guard.admit_adapter(source, adapter_name)


def _open_base(spec: PathLike | None, first: Checkpoint, guard: Guard) -> Checkpoint:
    base = locate.checkpoint(spec, "merge") if spec is not None else _recorded_base(first)
    if base.kind == "adapter":
        raise CkptError(
            "wrong-kind",
            f"The base, {base.name}, is an adapter and not a whole model.",
            f"To merge both in order: {wording.command('merge', base.name, first.name)}",
        )
    guard.admit_model(base)
    method = modelconfig.quantization(base.config or {})
    if models.is_quantized(base.tensors) and (
        method or (base.config or {}).get("quantization_bit")
    ):
        raise CkptError(
            "quantized-base",
            f"{base.name} is quantized ({method or 'quantization_bit'}), and an update cannot be "
            "added to quantized weights.",
            "Give the unquantized model that it was made from with --base.",
        )
    return base


def _recorded_base(first: Checkpoint) -> Checkpoint:
    config = lora_adapter.config_of(first)
    try:
        base = locate.recorded_base(config.base, first.folder, revision=config.raw.get("revision"))
    except CkptError as error:
        message = f"{first.name} names its base as {config.base}. {error.message}"
        fix = (
            f"{error.fix} Or give the base: "
            f"{wording.command('merge', first.name, '--base', 'BASE')}"
        )
        raise CkptError("base-unresolved", message, fix) from None
    if base is None:
        unresolved = adapter_checks.unresolved_base(first.name, config.base)
        raise CkptError(unresolved.code, unresolved.message, unresolved.fix)
    return base


def _unwrapped(tensors: Tensors) -> Tensors:
    parsed = keys.parse(tensors)
    if any(key.is_leaf for key in parsed.values()):
        return tensors  # its own code wraps it again, and looks for these names
    return {
        key.stem if key.wrappers or key.prefixes else name: tensors[name]
        for name, key in parsed.items()
    }


def _read_stage(source: Checkpoint, base: Tensors, guard: Guard, adapter_name: str | None) -> Given:
    with_side_files = "side-weights" not in guard.allow
    if not with_side_files and (files := source.side_files()):
        guard.repairs.append(f"Left out, as allowed: {wording.some(files)}.")
    read = lora_adapter.read(
        source, name=adapter_name, base_names=base, with_side_files=with_side_files
    )
    return Given(source, read)


def _plan(
    draft: Draft,
    base: Checkpoint,
    given: Sequence[Given],
    guard: Guard,
    dtype: dtypes.DType | None,
    shard_bytes: int,
) -> Plan:
    lineage = stages.lineage_of(base)
    guard.admit(stages.check(given, base, lineage))
    companions = Companions(base)
    for each in given:
        applied = apply(draft, each.adapter)
        guard.admit(adapter_checks.holes(each.adapter, applied.layout))
        companions.take_changes_from(each.checkpoint.home)
        if side_files := dict.fromkeys(s.side_file for s in each.adapter.saved if s.side_file):
            draft.note(f"Also applied the weights in {wording.some(side_files)}.")
    if dtype is not None:
        for name, recipe in draft.recipes.items():
            if recipe.dtype.is_plain_float:
                draft.recipes[name] = replace(recipe, dtype=dtype)
        if draft.config:
            modelconfig.set_dtype(draft.config, dtype)
    companions.set_config(draft.config)
    guard.admit(companions.vocabulary_findings(draft.config))
    draft.notes += companions.notes

    lineage = lineage.then(*(each.stage for each in given))
    plan = Plan(manifest.Manifest("model", lineage, versions=manifest.library_versions(["torch"])))
    plan.other_files.update(companions.files)
    plan.add_weights("model", draft.recipes, shard_bytes)
    return plan


def _changed(recipes: dict[str, Recipe], base: Tensors) -> tuple[str, ...]:
    originals = set(base.values())
    changed = (
        name
        for name, recipe in recipes.items()
        if recipe.source not in originals or not all(isinstance(u, Round) for u in recipe.updates)
    )
    return tuple(sorted(changed, key=wording.natural_order))


def _rounding_findings(measures: Measures, dtype: dtypes.DType) -> list[Finding]:
    survived = measures.survived
    if survived is None or survived >= _LITTLE_SURVIVED or dtype.bits > 16:
        return []
    remedy = "--dtype float32"
    if dtype == dtypes.BF16:
        remedy = "--dtype float16, which is 8 times finer at the same size, or with " + remedy
    return [
        finding(
            "rounding-loss",
            f"The update is so small beside the weights that only {survived:.0%} of it survived "
            f"rounding to {dtype.name}. The merged model may do worse than base + adapter.",
            f"Merge again with {remedy}, and load it in that dtype.",
        )
    ]
