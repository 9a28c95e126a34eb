"""`ckpt merge`: adapters and a base become one model, file to file."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpt.adapters import embedded
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import devices
from ckpt.engine.executor import Progress
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.measures import Measures
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.formats import hub
from ckpt.formats.paths import PathLike
from ckpt.ops import streaming
from ckpt.ops.live import watching_inputs
from ckpt.ops.output import choose, writing
from ckpt.ops.verify import Verification, Verifier
from ckpt.planning import adapter_repair, bases, model_files
from ckpt.planning.base_model import BaseModel, open_base_model, open_base_of
from ckpt.planning.options import (
    OutputOptions,
    ReadOptions,
    parse_dtype,
    parse_overrides,
    parse_size,
)
from ckpt.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class MergeResult:
    """What a merge did. After a dry run, what had to be measured is None."""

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
    ledger: tuple[LedgerEntry, ...] = ()


@watching_inputs
def merge(
    *adapters: PathLike,
    base: PathLike | None = None,
    output: PathLike | None = None,
    adapter_name: str | None = None,
    device: str = "cpu",
    dtype: str | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_BYTES,
    verify: bool = False,
    prompts: Sequence[str] = (),
    trust_remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    keep_side_weights: bool = False,
    unrounded_base: bool = False,
    no_cache: bool = False,
    allow: Collection[str] = (),
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> MergeResult:
    """Merge adapters into a base, in order, and write a model that transformers loads.

    With no adapter, it takes the one in or below the current folder. `base` defaults to the model
    that the first adapter names. `progress` is called with the bytes written and their total.
    `prompts` are texts for `verify` to run both models on, and imply it. `overrides` sets values
    in the output by `[FILE:]KEY`. `keep_side_weights` copies weights that fit nowhere.
    `unrounded_base` merges a QLoRA into the original weights, and not into the 4-bit ones that it
    was trained on. `no_cache` reads a base on the Hub in ranges, and keeps none of its weights.
    """
    started, guard = time.monotonic(), Guard(allow)
    read = ReadOptions(
        guard,
        base,
        adapter_name,
        keeps_side_weights=keep_side_weights,
        rounds_base=not unrounded_base,
    )
    options = OutputOptions(
        output,
        force,
        parse_dtype(dtype),
        parse_size(max_shard_size),
        progress,
        parse_overrides(overrides),
    )
    chosen_device = devices.open_device(device)
    sources = adapter_repair.open_adapters(adapters or [None], "merge", read)
    target = choose(options, "merged", reversed(sources))  # before any download
    with hub.downloads(merges_into=None if dtype else target):
        opened, loaded = _open_inputs(sources, read)
    base_model = opened.checkpoint
    target = choose(options, "merged", [*reversed(sources), base_model])
    plan, draft = model_files.plan_model(opened, loaded, guard, options)
    planned = time.monotonic()
    verify = verify or bool(prompts)
    if verify:
        streaming.check_verifiable(base_model)
    verifier = (
        Verifier(opened, loaded, allow, prompts, trust_remote_code, options.overrides)
        if verify
        else None
    )
    started += time.monotonic() - planned  # importing transformers is no part of the merge's speed

    measures, verification = Measures(), None
    if not dry_run:
        with (
            streaming.reading_ahead(plan, base_model, guard),
            writing(plan, target, guard, options, chosen_device) as written,
        ):
            measures = written.measures
            seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()
            verification = verifier.run(written.staging.path) if verifier else None
    else:
        seconds, peak_bytes = time.monotonic() - started, devices.peak_memory_bytes()

    stored_dtype = options.dtype or draft.dtype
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
        ledger=plan.ledger,
    )


def _open_inputs(
    sources: list[Checkpoint], read: ReadOptions
) -> tuple[BaseModel, list[LoadedAdapter]]:
    first = sources[0]
    if first.kind in ("model", "weights") and embedded.has_lora(first):  # it is its own base
        adapters = [adapter_repair.usable_source(each, read) for each in sources[1:]]
        origin = bases.given(read.base, first) if read.base is not None else None
        opened = open_base_model(first, read, origin=origin)
    else:
        adapters = [adapter_repair.usable_source(each, read) for each in sources]
        opened = open_base_of(first, read)
    return opened, opened.stages(adapters, read)
