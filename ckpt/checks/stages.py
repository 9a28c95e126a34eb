"""Whether these adapters, in this order, belong on this base."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters.adapter import Adapter
from ckpt.checks import quantized
from ckpt.checks.finding import Finding, finding
from ckpt.errors import CkptError
from ckpt.formats import filenames, keys, paths
from ckpt.formats.tensor import Tensors
from ckpt.store import fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage, ids_of


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """An adapter that the user named, and what is known of where it came from."""

    checkpoint: Checkpoint
    adapter: Adapter
    kept_files: tuple[Path, ...] = ()  # side files that go into the output as they are
    is_unrounded: bool = False  # whether a QLoRA goes on weights that are not rounded to 4 bits

    @cached_property
    def stage(self) -> Stage:
        recorded = self.checkpoint.manifest
        if recorded and recorded.kind == "adapter" and recorded.lineage.adapters:
            last = recorded.lineage.adapters[-1]
            if last.id == self.adapter.id:
                return replace(last, quantization=None) if self.is_unrounded else last
        try:
            step = self.checkpoint.history.step if self.checkpoint.history else None
        except CkptError:
            step = None  # a damaged log is no reason to refuse the weights
        return Stage(self.adapter.id, self.checkpoint.lasting_name, step)

    @cached_property
    def ids(self) -> set[str]:
        return ids_of([self.stage])

    @cached_property
    def ancestor_ids(self) -> set[str]:
        return ids_of(self.ancestry.adapters) if self.ancestry else set()

    @cached_property
    def local_base(self) -> Checkpoint | None:
        recorded = self.adapter.config.base
        folder = locate.local_base(recorded, self.checkpoint.folder) if recorded else None
        return Checkpoint.at(folder) if folder else None

    @cached_property
    def ancestry(self) -> Lineage | None:
        """What it was trained on: from its own manifest, or that of the base that it names."""
        recorded = self.checkpoint.manifest
        if recorded and recorded.kind == "adapter" and recorded.lineage.base.fingerprint:
            return Lineage(recorded.lineage.base, recorded.lineage.adapters[:-1])
        if self.local_base and self.local_base.manifest:
            lineage = self.local_base.manifest.lineage
            # A base that holds this adapter was written over since the training.
            return lineage if self.stage.id not in ids_of(lineage.adapters) else None
        return None


def lineage_of(base: Checkpoint, plain_tensors: Tensors | None = None) -> Lineage:
    if base.manifest and base.manifest.lineage.base.fingerprint:
        return base.manifest.lineage
    return Lineage(
        Root(base.lasting_name, base.revision, fingerprint.take(plain_tensors or base.tensors))
    )


def is_unrounded_in(lineage: Lineage, stage: Stage) -> bool:
    """Whether the lineage holds this stage, on weights that were not rounded to 4 bits for it."""
    first = stage.parts()[0].id
    return any(each.parts()[0].id == first and not each.quantization for each in lineage.adapters)


def copied_stages(run: Path) -> list[Path]:
    """The folders in which a run of ours keeps its earlier stages, in order."""
    folders = sorted((run / filenames.PARENTS).glob("*/"))
    return [folder for folder in folders if re.fullmatch("[0-9]{3,}|continued", folder.name)]


def with_ancestors(loaded: Sequence[LoadedAdapter], held: Lineage | None) -> list[LoadedAdapter]:
    """Add the earlier stages that the base lacks, from the copies that a run of ours keeps."""
    supplied = ids_of([*(held.adapters if held else ()), *(each.stage for each in loaded)])
    complete = []
    for each in loaded:
        run = paths.real(each.checkpoint.home).parent
        kept = copied_stages(run) if each.checkpoint.training else []
        copies = {
            copy.manifest.lineage.adapters[-1].id: copy
            for copy in map(Checkpoint.at, kept)
            if copy.manifest and copy.manifest.lineage.adapters
        }
        for stage in (each.ancestry or Lineage()).adapters:
            if stage.id in copies and not ids_of([stage]) & supplied:
                ancestor = LoadedAdapter(copies[stage.id], lora_adapter.read(copies[stage.id]))
                if ancestor.adapter.id != stage.id:
                    message = f"{ancestor.checkpoint.name} is not the stage that was copied there."
                    raise CkptError(
                        "file-corrupt", message, f"Name {stage.name} first, or copy it again."
                    )
                complete.append(ancestor)
                supplied |= ids_of([stage])
        complete.append(each)
    return complete


def check(
    loaded: Sequence[LoadedAdapter], base: Checkpoint | None, held: Lineage | None
) -> list[Finding]:
    """Hold the adapters against `held`, the base's lineage, or else the first one's ancestry."""
    held = held or loaded[0].ancestry or Lineage()
    found = list(_order(loaded))
    for index, each in enumerate(loaded):
        before = held.then(*(earlier.stage for earlier in loaded[:index]))
        found += _repeats(each, held, before, base)
        found += _ancestors(each, held, before, base, loaded[index + 1 :])
        found += _other_rounding(each, held, base)
    if base is not None:
        first = loaded[0]
        found += (
            _frozen_in_shards(first, base)
            or _rescaled(first, held, base)
            or _named_base(first, base)
        )
    return found


def _order(loaded: Sequence[LoadedAdapter]) -> Iterator[Finding]:
    for first, second in itertools.combinations(loaded, 2):
        if second.ids & first.ancestor_ids:
            yield finding(
                "stage-order",
                f"{first.adapter.name} was trained on top of {second.adapter.name}, and comes "
                "first.",
                f"Name {second.adapter.name} first.",
            )


def _repeats(
    each: LoadedAdapter, held: Lineage, before: Lineage, base: Checkpoint | None
) -> Iterator[Finding]:
    name, ids = each.adapter.name, each.ids
    if ids & ids_of(held.adapters):
        yield finding(
            "already-merged",
            f"The lineage of {base.name if base else 'the base'} says that {name} is already "
            "merged into it. Merging it again would double its effect.",
            f"Use that model as it is, or start from its own base, {held.base.name}.",
        )
    elif ids & ids_of(before.adapters):
        message = f"{name} repeats an adapter that is named before it, which would count twice."
        yield finding("already-merged", message, "Name it once.")
    elif set(each.stage.continues) & ids_of(before.adapters) or (
        each.stage.run
        and any(part.run == each.stage.run for s in before.adapters for part in s.parts())
    ):
        message = (
            f"{name} and a stage before it are one adapter at two points of its training, which "
            "would count twice."
        )
        yield finding("adapter-continued", message, "Use the later adapter alone.")


def _ancestors(
    each: LoadedAdapter,
    held: Lineage,
    before: Lineage,
    base: Checkpoint | None,
    later: Sequence[LoadedAdapter],
) -> Iterator[Finding]:
    ancestry, name = each.ancestry, each.adapter.name
    if ancestry is None:
        return
    base_name = base.name if base else "the first adapter's base"
    needed = [part for stage in ancestry.adapters for part in stage.parts()]
    supplied = ids_of([*before.adapters, *(other.stage for other in later)])
    absent = [stage.name for stage in needed if stage.id not in supplied]
    root = fingerprint.compare(ancestry.base.fingerprint, held.base.fingerprint)
    starts_right = root == "same" or bool(held.adapters) or (needed and needed[0].id in supplied)
    if absent and not starts_right:
        # Another tool may have merged the earlier stages, and left no lineage.
        if held.base.fingerprint:
            message = (
                f"{name} was trained on top of {wording.some(absent)}, and {base_name} has no "
                "lineage to show that it holds that."
            )
            yield finding("stage-missing", message, "Make sure that it does.", "warning")
    elif root == "different":
        yield finding(
            "base-mismatch",
            f"{name} was trained on {ancestry.base.name}, and {base_name} comes from other "
            "weights: their fingerprints differ.",
            f"Give {ancestry.base.name} with --base.",
        )
    elif absent:
        yield finding(
            "stage-missing",
            f"{name} was trained on top of {wording.some(absent)}, which is neither in {base_name} "
            "nor named before it.",
            f"Name that stage first: {wording.command('merge', *absent, name)}",
        )
    elif extra := [
        part.name
        # Another trainer names the bare base even where it trained on top of an adapter.
        for stage in (before if each.checkpoint.manifest else held).adapters
        for part in stage.parts()
        if part.id not in each.ancestor_ids and part.id not in each.ids
    ]:
        message = f"{name} was trained without {wording.some(extra)}, and would go on top of it."
        yield finding("base-mismatch", message, "Nothing, if you mean to combine them.", "warning")


def _other_rounding(
    each: LoadedAdapter, held: Lineage, base: Checkpoint | None
) -> Iterator[Finding]:
    """Report a base that holds an earlier QLoRA, merged the other way than it was for this one."""
    if base is None or each.ancestry is None:
        return
    for ours, theirs in ((held, each.ancestry), (each.ancestry, held)):
        for stage in ours.adapters:
            if stage.quantization and is_unrounded_in(theirs, stage):
                was, is_now = ("unrounded", "rounded") if ours is held else ("rounded", "unrounded")
                yield finding(
                    "base-mismatch",
                    f"{each.adapter.name} was trained with {stage.name} on {was} weights, and "
                    f"{base.name} has it on {is_now} ones.",
                    f"Merge all the stages at once, into {held.base.name}.",
                    "warning",
                )


def _rescaled(first: LoadedAdapter, held: Lineage, base: Checkpoint) -> list[Finding]:
    root = first.ancestry.base if first.ancestry else Root()
    if fingerprint.compare(root.fingerprint, held.base.fingerprint) != "not-comparable":
        return []
    named = first.adapter.config.base or root.name
    return list(quantized.other_channels(first.checkpoint, named, base))


def _named_base(first: LoadedAdapter, base: Checkpoint) -> Iterator[Finding]:
    named = first.local_base
    if first.ancestry or named is None or paths.real(named.folder) == paths.real(base.folder):
        return
    try:
        verdict = fingerprint.compare(
            fingerprint.take(named.tensors), fingerprint.take(base.tensors)
        )
    except CkptError:
        return  # it is not the base that was asked for, so its faults are not ours
    if verdict == "different":
        yield finding(
            "base-mismatch",
            f"{first.adapter.name} names {named.name} as its base, and {base.name} has other "
            "weights.",
            "Leave --base out, unless you mean to move the adapter to another model.",
            "warning",
        )


def _frozen_in_shards(first: LoadedAdapter, base: Checkpoint) -> list[Finding]:
    """Compare the base with the frozen weights in the shards, which the LoRA was trained on."""
    shards = first.checkpoint.shards if first.checkpoint.is_sharded else None
    if shards is None or shards.trained is None:
        return []
    frozen = {
        key.target: shards.tensors[name]
        for name, key in keys.parse(shards.tensors).items()
        if key.role is keys.Role.WHOLE and name not in shards.trained
        if key.target in base.tensors
        and base.tensors[key.target].shape == shards.tensors[name].shape
    }
    theirs = fingerprint.take({name: base.tensors[name] for name in frozen})
    if fingerprint.compare(fingerprint.take(frozen), theirs) != "different":
        return []
    message = (
        f"The frozen weights in the shards of {first.checkpoint.name} are not those of {base.name}."
    )
    return [finding("base-mismatch", message, "Give the model that it was trained on with --base.")]
