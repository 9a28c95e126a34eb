"""Whether these adapters, in this order, belong on this base."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters.adapter import Adapter
from ckpt.checks.finding import Finding, finding
from ckpt.errors import CkptError
from ckpt.formats import filenames, keys, values
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.store import fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """An adapter that the user named, and what is known of where it came from."""

    checkpoint: Checkpoint
    adapter: Adapter

    @cached_property
    def stage(self) -> Stage:
        recorded = self.checkpoint.manifest
        if recorded and recorded.kind == "adapter" and recorded.lineage.adapters:
            last = recorded.lineage.adapters[-1]
            if last.id == self.adapter.id:
                return last
        try:
            step = self.checkpoint.history.step if self.checkpoint.history else None
        except CkptError:
            step = None  # a damaged log is no reason to refuse the weights
        return Stage(self.adapter.id, self.checkpoint.lasting_name, step)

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
            return lineage if self.stage.id not in _ids(lineage.adapters) else None
        return None


def lineage_of(base: Checkpoint, plain_tensors: Tensors | None = None) -> Lineage:
    if base.manifest and base.manifest.lineage.base.fingerprint:
        return base.manifest.lineage
    return Lineage(
        Root(base.lasting_name, base.revision, fingerprint.take(plain_tensors or base.tensors))
    )


def with_ancestors(loaded: Sequence[LoadedAdapter], held: Lineage | None) -> list[LoadedAdapter]:
    """With the earlier stages that a run of ours keeps copies of, where the base lacks them."""
    supplied = _ids([*(held.adapters if held else ()), *(each.stage for each in loaded)])
    complete = []
    for each in loaded:
        kept = sorted((each.checkpoint.home.resolve().parent / filenames.PARENTS).glob("*/"))
        copies = {
            copy.manifest.lineage.adapters[-1].id: copy
            for copy in map(Checkpoint.at, kept if each.checkpoint.training else ())
            if copy.manifest and copy.manifest.lineage.adapters
        }
        for stage in each.ancestry.adapters if each.ancestry else ():
            if stage.id in copies and not _ids([stage]) & supplied:
                ancestor = LoadedAdapter(copies[stage.id], lora_adapter.read(copies[stage.id]))
                if ancestor.adapter.id != stage.id:
                    message = f"{ancestor.checkpoint.name} is not the stage that was copied there."
                    raise CkptError(
                        "file-corrupt", message, f"Name {stage.name} first, or copy it again."
                    )
                complete.append(ancestor)
                supplied |= _ids([stage])
        complete.append(each)
    return complete


def check(
    loaded: Sequence[LoadedAdapter], base: Checkpoint | None, held: Lineage | None
) -> list[Finding]:
    """`held` is the lineage of the base. Without a base, the first adapter's ancestry stands."""
    held = held or loaded[0].ancestry or Lineage()
    found = list(_order(loaded))
    for index, each in enumerate(loaded):
        before = held.then(*(earlier.stage for earlier in loaded[:index]))
        found += _repeats(each, held, before, base)
        found += _ancestors(each, held, before, base, loaded[index + 1 :])
    for first, second in itertools.combinations(loaded, 2):
        found += _continued(first, second)
    if base is not None:
        found += _frozen_in_shards(loaded[0], base) or _named_base(loaded[0], base)
    return found


def _ids(stages: Sequence[Stage]) -> set[str]:
    return {part.id for stage in stages for part in (stage, *stage.parts())}


def _order(loaded: Sequence[LoadedAdapter]) -> Iterator[Finding]:
    for first, second in itertools.combinations(loaded, 2):
        if first.ancestry and _ids([second.stage]) & _ids(first.ancestry.adapters):
            yield finding(
                "stage-order",
                f"{first.adapter.name} was trained on top of {second.adapter.name}, and comes "
                "first.",
                f"Name {second.adapter.name} first.",
            )


def _repeats(
    each: LoadedAdapter, held: Lineage, before: Lineage, base: Checkpoint | None
) -> Iterator[Finding]:
    name, ids = each.adapter.name, _ids([each.stage])
    if ids & _ids(held.adapters):
        yield finding(
            "already-merged",
            f"The lineage of {base.name if base else 'the base'} says that {name} is already "
            "merged into it. Merging it again would double its effect.",
            f"Use that model as it is, or start from its own base, {held.base.name}.",
        )
    elif ids & _ids(before.adapters):
        message = f"{name} repeats an adapter that is named before it, which would count twice."
        yield finding("already-merged", message, "Name it once.")
    elif set(each.stage.continues) & _ids(before.adapters) or (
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
    supplied = _ids([*before.adapters, *(other.stage for other in later)])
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
        if part.id not in _ids(needed) | _ids([each.stage])
    ]:
        message = f"{name} was trained without {wording.some(extra)}, and would go on top of it."
        yield finding("base-mismatch", message, "Nothing, if you mean to combine them.", "warning")


def _named_base(first: LoadedAdapter, base: Checkpoint) -> Iterator[Finding]:
    named = first.local_base
    if first.ancestry or named is None or named.folder.resolve() == base.folder.resolve():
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
    """Shards that kept the frozen weights show what the LoRA was really trained on."""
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


def _continued(first: LoadedAdapter, second: LoadedAdapter) -> Iterator[Finding]:
    """A continued adapter keeps its A, and keeps the B that it started from inside the new one."""
    ours = {layer.stem: layer for layer in first.adapter.layers}
    theirs = {layer.stem: layer for layer in second.adapter.layers}
    if second.checkpoint.training or (
        second.ancestry and first.stage.id in _ids(second.ancestry.adapters)
    ):
        return  # the lineage settles it
    if first.stage.id == second.stage.id or not ours or ours.keys() != theirs.keys():
        return
    if any(
        (p.a.shape, p.b.shape) != (theirs[k].a.shape, theirs[k].b.shape) for k, p in ours.items()
    ):
        return
    a = [_likeness(layer.a, theirs[stem].a) for stem, layer in ours.items()]
    b = [each for stem, layer in ours.items() if (each := _likeness(layer.b, theirs[stem].b))]
    if not b or not all(a):
        return
    cos_a = statistics.median(each[0] for each in a if each)
    cos_b, kept, kept_backwards = (statistics.median(column) for column in zip(*b, strict=True))
    certain = cos_b >= 0.7 and max(kept, kept_backwards) >= 0.9
    if cos_a < 0.1 or (kept < 0.5 and not certain):
        return
    names = [first.adapter.name, second.adapter.name]
    homes = [each.checkpoint.home.resolve() for each in (first, second)]
    same_run = homes[0].parent == homes[1].parent and all("checkpoint-" in h.name for h in homes)
    certain = certain or same_run
    backwards = kept < 0.9 <= kept_backwards and certain
    earlier, later = reversed(names) if backwards else names
    yield finding(
        "adapter-continued",
        f"{later} {'is' if certain else 'may be'} {earlier} trained further, not a new stage on "
        f"top of it (cosine of A {cos_a:.2f}, of B {cos_b:.2f}). Applying both would count the "
        "earlier training twice.",
        f"Use the later one alone: {wording.command('merge', later)}",
        "error" if certain else "warning",
    )


def _likeness(first: LazyTensor, second: LazyTensor) -> tuple[float, float, float] | None:
    """The cosine, and how much of each is in the other."""
    one, other = values.floats(first), values.floats(second)
    shared, ones, others = (float(np.dot(*v)) for v in ((one, other), (one, one), (other, other)))
    return (
        (shared / (ones * others) ** 0.5, shared / ones, shared / others)
        if ones and others
        else None
    )
