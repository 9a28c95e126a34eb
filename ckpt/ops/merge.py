"""`ckpt merge`: adapters and a base become one model, file to file."""

from __future__ import annotations

import time
from collections.abc import Collection
from dataclasses import dataclass

from ckpt.adapters import embedded
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import devices, executor
from ckpt.engine.executor import Progress
from ckpt.engine.measures import Measures
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.errors import plain_errors
from ckpt.ops import destination
from ckpt.ops.verify import Verification, Verifier
from ckpt.planning import adapter_repair, bases, model_files
from ckpt.planning.base_model import BaseModel, open_base_model
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike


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
    destination.choose(output, sources[-1], "merged", sources, force)  # before any download
    opened, loaded = _open_inputs(sources, base, guard, adapter_name)
    base_model = opened.checkpoint
    target = destination.choose(output, sources[-1], "merged", [*sources, base_model], force)
    plan, draft = model_files.plan_model(opened, loaded, guard, new_dtype, shard_bytes)
    planned = time.monotonic()
    verifier = Verifier(opened, loaded, draft, trust_remote_code) if verify else None
    started += time.monotonic() - planned  # importing transformers is no part of the merge's speed

    measures, verification = Measures(), None
    if not dry_run:
        with executor.writing(
            plan, target, force=force, device=chosen_device, progress=progress
        ) as written:
            measures = written.measures
            seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()
            verification = verifier.run(written.staging.path) if verifier else None
    else:
        seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()

    stored_dtype = new_dtype or draft.dtype
    chosen_notes = [note for each in dict.fromkeys([*sources, base_model]) for note in each.notes]
    return MergeResult(
        output=str(target),
        base=base_model.name,
        adapters=tuple(source.name for source in sources),
        dry_run=dry_run,
        files=plan.file_names,
        size_bytes=plan.size_bytes,
        dtype=stored_dtype.name,
        tensors=len(draft.recipes),
        changed=tuple(draft.changed(opened.tensors)),
        relative_update=measures.relative_update,
        survived_rounding=measures.survived,
        device=chosen_device.name,
        seconds=seconds,
        peak_memory_bytes=peak_bytes,
        peak_device_bytes=chosen_device.peak_bytes(),
        verification=verification,
        notes=(*chosen_notes, *guard.report.notes()),
        findings=(*guard.warnings, *model_files.rounding_findings(measures, stored_dtype)),
    )


def _open_inputs(
    sources: list[Checkpoint], base: PathLike | None, guard: Guard, adapter_name: str | None
) -> tuple[BaseModel, list[LoadedAdapter]]:
    first = sources[0]
    is_own_base = first.kind in ("model", "weights") and embedded.has_lora(first)
    adapters = [
        adapter_repair.usable_source(each, guard, adapter_name) for each in sources[is_own_base:]
    ]
    if is_own_base:
        origin = bases.given(base, first) if base is not None else None
        opened = open_base_model(first, guard, origin=origin, adapter_name=adapter_name)
    else:
        opened = open_base_model(bases.required(base, first), guard)
    return opened, opened.stages(adapters, guard, adapter_name)
