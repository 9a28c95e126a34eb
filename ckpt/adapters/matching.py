"""Finding the reading of a base under which every adapter tensor has a place."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

from ckpt import wording
from ckpt.adapters.adapter import Adapter
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.model import architecture, modelconfig, parameter_map
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap


def match(draft: Draft, adapter: Adapter) -> ParameterMap:
    parameters, unplaced = nearest(draft, adapter)
    if unplaced:
        raise _unmatched(draft, adapter, unplaced, parameters)
    return parameters


def nearest(draft: Draft, adapter: Adapter) -> tuple[ParameterMap, list[str]]:
    """Find the reading that places the most tensors, and name those that it does not."""
    tried = []
    for candidate in _readings(draft, adapter):
        tried.append((candidate, _unplaced(candidate, adapter)))
        if not tried[-1][1]:
            break
    return min(tried, key=lambda each: len(each[1]))


def trained_class(config: Json, adapter: Adapter) -> str | None:
    named = adapter.config.model_class
    return named or architecture.class_for_task(config, adapter.config.task_type)


def _readings(draft: Draft, adapter: Adapter) -> Iterator[ParameterMap]:
    shapes, config = draft.shapes(), draft.config
    shares_storage = len({recipe.source for recipe in draft.recipes.values()}) < len(shapes)
    if not shares_storage and (quick := parameter_map.plain(config, shapes, adapter.targets)):
        yield quick
    if "model_type" in config:
        classes = [modelconfig.architecture(config), trained_class(config, adapter)]
        if adapter.head:
            classes.reverse()
        classes += [
            architecture.class_for_task(config, t) for t in ("CAUSAL_LM", "FEATURE_EXTRACTION")
        ]
        for name in dict.fromkeys(classes):
            if name and (described := draft.describe(name, config, shapes)):
                yield described
    yield from parameter_map.from_files(config, shapes, adapter.targets)


def _unplaced(candidate: ParameterMap, adapter: Adapter) -> list[str]:
    brought = {saved.target for saved in adapter.saved if saved.side_file is None}
    # A model that transformers lacks cannot tell us its head's name, so the adapter's stands.
    new_head = {saved.target for saved in adapter.head}

    def has_place(name: str) -> bool:
        stored_as = candidate.find(name)
        if stored_as is None:
            return candidate.model_class is None and name in new_head
        return candidate.is_present(stored_as) or name in brought or name in new_head

    return [name for name in dict.fromkeys(adapter.targets) if not has_place(name)]


def _unmatched(
    draft: Draft, adapter: Adapter, names: list[str], nearest: ParameterMap
) -> CkptError:
    side_files = {s.target: s.side_file for s in adapter.saved if s.side_file}
    if all(name in side_files for name in names):
        return CkptError(
            "side-weights",
            f"{side_files[names[0]]} holds trained weights that {draft.name} has no place for: "
            f"{wording.some(names)}. A merged model would lack them.",
            "To copy that file into the output as it is, add --keep-side-weights. To leave out all "
            "weights beside the adapter, add --allow side-weights.",
        )
    if draft.build_failure:
        return CkptError(
            "model-unloadable",
            f"{draft.build_failure} Without it, the files of {draft.name} do not show where "
            f"{wording.some(names, 2)} belongs.",
            "Try the transformers version that saved it, or install what that error names.",
        )
    present = [
        name
        for name, stored_as in nearest.stored_parameters.items()
        if nearest.is_present(stored_as)
    ]
    similar = difflib.get_close_matches(names[0], present[:5000], n=1, cutoff=0.3)
    hint = f" The nearest name in the base is {similar[0]}." if similar else ""
    return CkptError(
        "adapter-unmatched",
        f"{draft.name} has no place for {len(names):,} of the "
        f"{wording.count(len(set(adapter.targets)), 'tensor')} that {adapter.name} changes: "
        f"{wording.some(names, 2)}.{hint}",
        f"Give the model that it was trained on with --base{trained_on(adapter)}.",
    )


def trained_on(adapter: Adapter) -> str:
    return f" (its config names {adapter.config.base})" if adapter.config.base else ""
