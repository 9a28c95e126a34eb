"""Whether checkpoints have enough in common for their weighted sum to mean something."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PureWindowsPath

import numpy as np

from ckpt import wording
from ckpt.checks import stages
from ckpt.checks.catalog import Severity
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine.recipes import Recipe
from ckpt.formats import hub, values
from ckpt.formats.checksums import same_bytes
from ckpt.model import tokenizer
from ckpt.model.draft import Draft
from ckpt.store import fingerprint
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage

SAME_BASE = "Blend only what was trained from one base."
_SAMPLED_MATRICES, _SAMPLE_LENGTH = 32, 1024
_RELATED = 0.3  # the cosine of independent weights is near 0, and of fine-tunes near 1


def same_tensors(first: Draft, name: str, theirs: Mapping[str, Recipe]) -> Iterator[Finding]:
    """Hold another model's recipes, under the first's keys, against the first's."""
    ours = first.recipes
    for key in sorted(ours.keys() & theirs.keys(), key=wording.natural_order):
        one, other = ours[key], theirs[key]
        if one.shape != other.shape:
            shapes = wording.shape(one.shape), wording.shape(other.shape)
            message = f"{key} is {shapes[0]} in {first.name}, and {shapes[1]} in {name}."
            yield finding("blend-mismatch", message, SAME_BASE)
        elif one.dtype != other.dtype and not (
            one.dtype.is_plain_float and other.dtype.is_plain_float
        ):
            message = (
                f"{key} is {one.dtype.name} in {first.name}, and {other.dtype.name} in {name}."
            )
            yield finding("blend-mismatch", message, SAME_BASE)
    for has, lacks, keys in (
        (first.name, name, ours.keys() - theirs.keys()),
        (name, first.name, theirs.keys() - ours.keys()),
    ):
        if keys:
            listed = wording.some(sorted(keys, key=wording.natural_order))
            yield finding("blend-mismatch", f"{has} has {listed}, and {lacks} has not.", SAME_BASE)


def related_weights(first: Draft, name: str, theirs: Mapping[str, Recipe]) -> Iterator[Finding]:
    """Warn of models that share no ancestor, by a sample of their matrices."""
    keys = [
        key
        for key, recipe in first.recipes.items()
        if len(recipe.shape) > 1 and recipe.dtype.is_plain_float and recipe.source.elements
    ]
    cosines = []
    for key in keys[:: 1 + len(keys) // _SAMPLED_MATRICES]:
        length = min(_SAMPLE_LENGTH, theirs[key].source.elements)
        one, other = (values.floats(r[key].source, 0, length) for r in (first.recipes, theirs))
        with np.errstate(all="ignore"):
            cosines.append(one @ other / (np.linalg.norm(one) * np.linalg.norm(other)))
    if (known := [c for c in cosines if np.isfinite(c)]) and np.median(known) < _RELATED:
        message = (
            f"The weights of {first.name} and {name} are unrelated (cosine "
            f"{np.median(known):.2f}), so neither was trained from the other or from one base. A "
            "sum of such models is rarely of use."
        )
        yield finding("base-mismatch", message, SAME_BASE, "warning")


def same_roots(lineages: Mapping[str, Lineage]) -> Iterator[Finding]:
    """Report merged models, by name, whose lineages start from other weights."""
    merged = [(name, each.base) for name, each in lineages.items() if each.adapters]
    for name, root in merged[1:]:
        first_name, first = merged[0]
        if fingerprint.compare(first.fingerprint, root.fingerprint) == "different":
            message = (
                f"{first_name} was merged into {first.name}, and {name} into {root.name}, whose "
                "weights differ."
            )
            yield finding("base-mismatch", message, SAME_BASE)


def same_base(loaded: Sequence[LoadedAdapter], *, base_is_given: bool) -> Iterator[Finding]:
    """Report adapters that were trained on other weights than the first, by the best evidence."""
    first = loaded[0]
    ours = _trained_on(first)
    for each in loaded[1:]:
        both = f"{first.adapter.name} and {each.adapter.name}"
        if each.stage.quantization != first.stage.quantization:
            message = f"{both} were trained on bases that were not quantized alike."
            yield finding("base-mismatch", message, SAME_BASE)
        theirs = _trained_on(each)
        verdict = fingerprint.compare(ours.base.fingerprint, theirs.base.fingerprint)
        if each.stage.id in first.ancestor_ids or first.stage.id in each.ancestor_ids:
            message = f"One of {both} was trained on top of the other."
            yield finding("base-mismatch", message, "Join such stages with `ckpt stack`.")
        elif verdict == "different" or (verdict == "same" and _stages(ours) != _stages(theirs)):
            yield finding("base-mismatch", f"{both} were trained on other weights.", SAME_BASE)
        elif verdict == "not-comparable" and not _are_named_alike(first, each):
            names = " and ".join(_base_name(one) for one in (first, each))
            severity: Severity = "warning" if base_is_given else "error"
            yield finding(
                "base-mismatch", f"{both} name other bases: {names}.", SAME_BASE, severity
            )


def same_vocabulary(sources: Sequence[Checkpoint]) -> Iterator[Finding]:
    """Report tokenizers that give a token another id than the first one does."""
    saved = [each for each in (tokenizer.Tokenizer(s.home) for s in sources) if each.exists]
    for theirs in saved[1:]:
        if difference := _vocabulary_difference(saved[0], theirs):
            message = (
                f"{saved[0].folder} and {theirs.folder} have other vocabularies: {difference}. The "
                "rows of their embeddings do not stand for the same tokens."
            )
            yield finding("vocab-mismatch", message, "Blend only what shares one tokenizer.")


def _vocabulary_difference(ours: tokenizer.Tokenizer, theirs: tokenizer.Tokenizer) -> str | None:
    names = {*ours.file_names(), *theirs.file_names()}
    changed = sorted(n for n in names if not same_bytes(ours.folder / n, theirs.folder / n))
    if not changed:
        return None
    (known, is_whole), (tokens, are_whole) = ours.vocabulary, theirs.vocabulary
    if is_whole and are_whole:
        compared = known.keys() | tokens.keys()
    else:  # a SentencePiece model or the like, of which we read only the added tokens
        compared = known.keys() & tokens.keys()
        shared = {f.name for f in ours.vocabulary_files()} & {*theirs.file_names()}
        if differing := sorted(shared.intersection(changed) - {tokenizer.FAST}):
            return f"their {differing[0]} differs"
    if moved := [token for token in compared if known.get(token) != tokens.get(token)]:
        return f"they disagree on {wording.some(map(repr, sorted(moved)))}"
    return None


def _trained_on(each: LoadedAdapter) -> Lineage:
    if each.ancestry:
        return each.ancestry
    return stages.lineage_of(each.local_base) if each.local_base else Lineage()


def _stages(lineage: Lineage) -> list[str]:
    return [part.id for stage in lineage.adapters for part in stage.parts()]


def _base_name(each: LoadedAdapter) -> str:
    revision = each.adapter.config.raw.get("revision")
    return f"{each.adapter.config.base}{f'@{revision}' if revision else ''}"


def _are_named_alike(first: LoadedAdapter, second: LoadedAdapter) -> bool:
    """Whether two recorded names can be one model. A folder is known only by its last part."""
    configs = first.adapter.config, second.adapter.config
    names = [config.base for config in configs if config.base]
    if len(names) < 2:
        return True
    revisions = {config.raw.get("revision") for config in configs} - {None}
    hub_ids = [hub.from_cache_path(name) or hub.parse(name) for name in names]
    names = [found.repo if found else name for found, name in zip(hub_ids, names, strict=True)]
    if not all(found and "/" in found.repo for found in hub_ids):
        names = [PureWindowsPath(name).name for name in names]
    return names[0].lower() == names[1].lower() and len(revisions) < 2
