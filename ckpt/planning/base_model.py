"""A whole model, made ready to merge into: plain names, and any LoRA inside it set apart."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.adapters.embedded import Embedded
from ckpt.checks import contents, finding, models, quantized, stages
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import hub, values
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import Tensors
from ckpt.model import modelconfig, saved_names
from ckpt.model.draft import Draft
from ckpt.planning import adapter_repair, bases, qlora
from ckpt.planning.apply import Applied, apply_stages
from ckpt.planning.options import ReadOptions
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage

_SWITCH = re.compile(r"use_\w*lora|lora_enabled?|enable_lora")
_MAX_HOPS = 4  # from a stage to the one before it, in search of the code


@dataclass
class BaseModel:
    checkpoint: Checkpoint
    tensors: Tensors
    config: Json | None
    inside: list[LoadedAdapter] = field(default_factory=list)  # merged before any other stage
    code_folder: Path | None = None
    schemes: tuple[str, ...] = ()  # that its tensors were decoded from, such as "NF4"

    @property
    def is_dequantized(self) -> bool:
        return bool(self.schemes)

    @cached_property
    def lineage(self) -> Lineage:
        """The model's lineage, with any LoRA inside it as merged."""
        # Dequantized values would count as different from the original's, and not as unknown.
        own = stages.lineage_of(self.checkpoint, None if self.is_dequantized else self.tensors)
        return own.then(*(each.stage for each in self.inside))

    def stages(self, sources: Sequence[Checkpoint], read: ReadOptions) -> list[LoadedAdapter]:
        """These usable adapters, and whichever of their ancestors this model lacks."""
        loaded = adapter_repair.read_stages(sources, self.draft(), read)
        loaded = adapter_repair.complete_stages(loaded, self.checkpoint, self.lineage, read.guard)
        loaded = qlora.settle(loaded, read.guard, rounds_base=read.rounds_base)
        read.guard.warn(qlora.rounded_twice(self, loaded))
        return loaded

    def with_stages(self, loaded: Sequence[LoadedAdapter], guard: Guard | None = None) -> Applied:
        every = [*self.inside, *loaded]
        roundings = [each.stage.quantization for each in every]
        return apply_stages(self.draft(), [each.adapter for each in every], guard, roundings)

    def draft(self) -> Draft:
        return Draft.of(self.checkpoint.name, self.config, self.tensors)


def draft_for_checks(base: Checkpoint | None) -> Draft | None:
    """The base for an operation that only compares with it. None if we cannot decode it."""
    if base is None:
        return None
    tensors = embedded.plain_tensors(base)
    dense, refusal = quantized.dequantized(base, tensors)
    return (
        None if refusal else Draft.of(base.name, base.config, dense.tensors if dense else tensors)
    )


def open_base_model(
    model: Checkpoint,
    read: ReadOptions,
    *,
    origin: Checkpoint | None = None,
    previous: Checkpoint | None = None,
) -> BaseModel:
    """Check a model and make it ready to merge into.

    `origin` is the model that it was trained from, which may have its remote code.
    """
    guard = read.guard
    guard.check_model(model)
    has_lora = embedded.has_lora(model)
    tensors = model.tensors if has_lora else embedded.plain_tensors(model)
    dense, refusal = quantized.dequantized(model, tensors)
    guard.raise_if_blocking(filter(None, [refusal]))
    if dense:
        guard.raise_if_blocking(quantized.faults(model, dense))
        config = modelconfig.dequantized(model.config, dense.dtype) if model.config else None
        opened = BaseModel(model, dense.tensors, config, schemes=dense.schemes)
        guard.report.changed.append(
            f"Dequantized {model.name} from {', '.join(dense.schemes)} to {dense.dtype.name}. "
            "Quantizing the result again can erase most of an update. To serve it quantized, "
            "load the adapter unmerged on the quantized base."
        )
    elif not has_lora:
        opened = BaseModel(model, tensors, model.config)
    else:
        parts = take_apart(model, read)
        opened = BaseModel(
            model, parts.base, _unflagged(model, guard), [LoadedAdapter(model, parts.adapter)]
        )
        guard.report.changed.append("Merged that LoRA, and gave the weights their plain names.")
        if previous is not None:
            opened.inside.insert(0, _earlier_stage(previous, parts, guard, read.alpha))
    if previous is not None and not opened.inside:
        raise _nothing_was_lost(model.name)
    if model.is_sharded:
        draft = opened.draft()
        saved_names.restore(draft)
        opened.tensors = {name: recipe.source for name, recipe in draft.recipes.items()}
        guard.report.changed += draft.notes
    opened.code_folder = find_code(model, origin, guard)
    return opened


def take_apart(model: Checkpoint, read: ReadOptions) -> Embedded:
    parts, report = embedded.split(model, read.alpha, read.adapter_name), read.guard.report
    subject = Subject(model, read.adapter_name)
    read.guard.raise_if_blocking(finding.run([contents.untrained], subject))
    for tower, wraps in parts.wraps.items():
        layers = [layer for layer in parts.adapter.layers if layer.module.startswith(tower)]
        config = parts.adapter.config
        strengths = sorted({f"rank {p.rank}, alpha {config.alpha(p.module):g}" for p in layers})
        where = f"{tower} of {model.name}" if tower else model.name
        report.found.append(
            f"There is a LoRA inside {where}, on {wording.count(len(layers), 'module')} "
            f"({'; '.join(strengths)}, from {parts.alpha_source})."
        )
        if wraps > 1:
            report.found.append(
                f"PEFT wrapped {tower or 'the model'} {wraps} times, and wrapping again starts "
                "the LoRA afresh. So stage 2 was trained without stage 1's LoRA: what it learned "
                "is base + stage 2 alone. `ckpt recover --previous STAGE1` adds stage 1 on "
                "request."
            )
    report.assumed += parts.assumed
    return parts


def _unflagged(model: Checkpoint, guard: Guard) -> Json | None:
    """The config without the flags that would wrap the merged model in LoRA again."""
    config = copy.deepcopy(model.config)
    if config is None:
        return None
    mentions = modelconfig.lora_keys(config)
    if switches := [key for key in mentions if _SWITCH.fullmatch(key)]:
        config.update({key: False if config[key] is True else 0 for key in switches})
        guard.report.changed.append(f"Switched off {', '.join(switches)} in config.json.")
    elif mentions and "auto_map" in config:
        message = (
            f"The config of {model.name} keeps {wording.some(mentions)}. If its code wraps the "
            "model by that, the merged weights will not load."
        )
        guard.raise_if_blocking(
            [finding.finding("lora-embedded", message, "Switch that off in config.json.")]
        )
    return config


def _earlier_stage(
    previous: Checkpoint, later: Embedded, guard: Guard, alpha: float | None
) -> LoadedAdapter:
    rewrapped = tuple(tower for tower, wraps in later.wraps.items() if wraps > 1)
    if previous.kind == "adapter":
        guard.check_adapter(previous)
        whole, frozen = adapter_repair.repair(previous, None, ReadOptions(guard)), {}
    elif embedded.has_lora(previous):
        guard.check_model(previous)
        try:
            parts = embedded.split(previous, None, None)
        except CkptError as error:
            if alpha is None or error.code != "alpha-unknown":
                raise
            parts = embedded.split(previous, alpha, None)
            guard.report.assumed.append(f"{previous.name} has the same alpha, {alpha:g}.")
        whole, frozen = parts.adapter, parts.base
    else:
        message = f"{previous.name} holds no LoRA to add."
        raise CkptError("wrong-kind", message, "Give the first stage as it was saved, unmerged.")

    # Only what the second wrap started afresh is lost. The rest is in the later stage already.
    restarted = {p.module for p in later.adapter.layers if p.module.startswith(rewrapped)}
    layers = [
        p
        for p in whole.layers
        if p.module in restarted or any(f"{t}.{p.module}" in restarted for t in rewrapped)
    ]
    current = {layer.module: layer for layer in later.adapter.layers}
    layers = [
        p
        for p in layers
        if p.module not in current or not values.same_values(p.b, current[p.module].b)
    ]
    if not layers:
        raise _nothing_was_lost(later.adapter.name)
    for name in (layer.target for layer in layers if layer.target in frozen):
        if not values.same_values(frozen[name], later.base.get(name, frozen[name])):
            raise CkptError(
                "base-mismatch",
                f"{later.adapter.name} did not start from {previous.name}: their frozen {name} "
                "differs.",
                "Give the stage that it started from, or leave --previous out.",
            )
    guard.report.changed.append(
        f"Added the LoRA of {previous.name} on {wording.count(len(layers), 'module')}, as asked. "
        "Stage 2 never saw it, so evaluate this model before relying on it."
    )
    return LoadedAdapter(previous, replace(whole, layers=tuple(layers), saved=(), tokens=()))


def _nothing_was_lost(name: str) -> CkptError:
    return CkptError(
        "adapter-continued",
        f"No second wrap of {name} dropped the earlier stage's LoRA, so adding it could count it "
        "twice.",
        "Leave --previous out.",
    )


def find_code(model: Checkpoint, origin: Checkpoint | None, guard: Guard) -> Path | None:
    subject = Subject(model)
    absent = models.absent_code(subject)
    if not absent:
        return None
    candidate = origin or _named_origin(model)
    for _ in range(_MAX_HOPS):
        if candidate is None:
            break
        if all((candidate.folder / name).is_file() for name in absent):
            return candidate.folder
        candidate = _named_origin(candidate)
    fix = "Copy the .py files from the original model into the output, or name it with --base."
    guard.raise_if_blocking(
        replace(each, severity="warning", fix=fix) for each in models.remote_code(subject)
    )
    return None


def _named_origin(model: Checkpoint) -> Checkpoint | None:
    """The model that this one names as its origin. From the Hub, only its code and headers."""
    name = bases.recorded_name(model)
    if name and (folder := locate.local_base(name, model.folder)):
        return Checkpoint.at(folder)
    if (
        name
        and (hub_id := hub.from_cache_path(name) or hub.parse(name))
        and not Path(name).exists()
    ):
        try:
            return Checkpoint.at(hub.fetch(hub_id, headers_only=True).folder)
        except CkptError:
            return None
    return None


def open_base_of(adapter: Checkpoint, read: ReadOptions) -> BaseModel:
    """The base that was given, or else the one that the adapter names."""
    # The other options speak of the adapter, and not of a LoRA inside its base.
    return open_base_model(bases.required(read.base, adapter), ReadOptions(read.guard))
