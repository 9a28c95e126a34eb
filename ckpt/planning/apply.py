"""Applying adapters to a base. No value is computed here: only the recipes change."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ckpt import wording
from ckpt.adapters import matching
from ckpt.adapters.adapter import HEAD_TASKS, Adapter, FullTensor, TokenRows
from ckpt.adapters.methods import merging, replication, starts
from ckpt.adapters.placement import Placement
from ckpt.checks.adapters import missing_layers
from ckpt.checks.finding import Finding, finding
from ckpt.checks.guard import Guard
from ckpt.engine.recipes import AssignTokens, Factor, Recipe
from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.model import heads, modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap
from ckpt.model.ties import Ties
from ckpt.planning import qlora
from ckpt.store.manifest import Quantization

_START_TOLERANCE = 0.5


@dataclass
class Applied:
    draft: Draft
    parameters: ParameterMap  # as the last adapter found them
    untied: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def vocabulary_size(self) -> int | None:
        return modelconfig.vocabulary_size(self.draft.config)


def apply_stages(
    base: Draft,
    adapters: Iterable[Adapter],
    guard: Guard | None = None,
    roundings: Iterable[Quantization | None] = (),
) -> Applied:
    """Apply adapters in order to a copy of `base`. With `guard`, a blocking finding raises.

    `roundings` says for each adapter how the model so far is rounded to 4 bits before it.
    """
    applied = Applied(base.copy(), ParameterMap(base.shapes()))
    for adapter, rounding in itertools.zip_longest(adapters, roundings):
        _apply(applied, adapter, rounding)
        applied.findings += missing_layers(adapter, applied.parameters)
        applied.findings += _lost_head(applied.draft, adapter)
    if guard:
        guard.raise_if_blocking(applied.findings)
    return applied


def check_stages(base: Draft | None, adapters: Sequence[Adapter], guard: Guard) -> Applied | None:
    """Check stages for an output that is an adapter: on the base, if that is at hand."""
    if base is not None:
        return apply_stages(base, adapters, guard)
    adapted = {module for adapter in adapters for module in adapter.modules}
    for adapter in adapters:
        guard.raise_if_blocking(missing_layers(adapter, elsewhere=adapted))
    return None


def _lost_head(draft: Draft, adapter: Adapter) -> Iterator[Finding]:
    """Report an adapter that was trained under a head which neither it nor the base holds."""
    config = adapter.config
    if adapter.head or not (
        config.task_type in HEAD_TASKS or heads.is_task_class(config.model_class)
    ):
        return
    name = matching.trained_class(draft.config, adapter)
    parameters = draft.describe(name, draft.config, draft.shapes()) if name else None
    faults = parameters.faults() if parameters else {}
    if absent := [parameter for parameter, shape in faults.items() if shape is None]:
        yield finding(
            "saved-module-missing",
            f"{adapter.name} was trained as a {name}, and neither it nor {draft.name} holds its "
            f"head: {wording.some(absent)}. That was random during training, and is lost.",
            "Train again with that module in modules_to_save. If the model was no such thing, "
            "correct task_type in adapter_config.json.",
        )


def _apply(applied: Applied, adapter: Adapter, rounding: Quantization | None) -> None:
    """Use every tensor of the adapter, or raise."""
    draft = applied.draft
    draft.recipes = {key: recipe.as_stored() for key, recipe in draft.recipes.items()}
    if rounding:
        qlora.round_weights(draft, rounding, adapter.name)
    base_config = copy.deepcopy(draft.config)
    if adapter.config.replicated_layers:
        replication.replicate(draft, adapter)
    parameters = applied.parameters = matching.match(draft, adapter)
    stage = _Stage(draft, adapter, parameters)
    stage.replace_saved()
    stage.add_token_rows()
    for tokens in adapter.tokens:
        stage.assign_tokens(tokens)
    if adapter.config.has_recomputable_start:
        applied.findings += stage.remove_starts()
    for layer in adapter.layers:
        stage.placement.add_layer(layer)
    merging.add_layers(draft, stage.placement, adapter)
    applied.untied += stage.ties.settle()

    if adapter.head or draft.recipes.keys() - parameters.shapes.keys():
        heads.change_class(draft, parameters)
        heads.add_trunk_prefix(draft, parameters)
    if draft.config != base_config or draft.shapes() != parameters.shapes:
        heads.check_loadable(draft, adapter.name, parameters, base_config)


class _Stage:
    def __init__(self, draft: Draft, adapter: Adapter, parameters: ParameterMap) -> None:
        self._draft, self._adapter, self._parameters = draft, adapter, parameters
        self.placement = Placement(draft, parameters, adapter)
        self.ties = Ties(draft, parameters)
        self._keys = {saved: self.placement.find(saved.target).key for saved in adapter.saved}
        self._vocabulary = modelconfig.vocabulary_size(draft.config)

    def replace_saved(self) -> None:
        head, sizes = set(self._adapter.head), set()
        for saved, key in self._keys.items():
            if key is None:
                self.placement.assign(saved.target, self.placement.find(saved.target), saved.tensor)
                continue
            old, new = self._parameters.shapes.get(key), saved.tensor.shape
            if key in self._draft.recipes and saved not in head:
                old = old or self._draft.recipes[key].shape
                if old != new and (old[:1] != (self._vocabulary,) or old[1:] != new[1:]):
                    self.placement.check_plain(key)
                    raise self.placement.mismatch(saved.target, old, new)
                if old != new:
                    sizes.add(new[0])
            shared = not saved.is_private or self._adapter.config.flag("ensure_weight_tying")
            others = [k for k in self.ties.sharing(key) if shared and k not in self._keys.values()]
            for each in (key, *others):
                self._replace(each, saved)
        heads.set_labels(self._draft, {each.target: each.tensor.shape for each in head})
        if len(sizes) > 1:
            message = f"{self._adapter.name} saves tensors for {sorted(sizes)} tokens at once."
            raise CkptError("vocab-mismatch", message, "Use another checkpoint of the run.")
        if sizes:
            heads.resize_vocabulary(self._draft, self._adapter.name, self._parameters, sizes.pop())

    def remove_starts(self) -> Iterator[Finding]:
        name, init = self._adapter.name, self._adapter.config.base_altering_init
        for layer in self._adapter.layers:
            key = self.placement.whole_key(layer.target)
            if not layer.is_embedding and self.ties.sharing(key):
                message = f"{init} in {name} changed {key}, and with it the weights tied to it."
                raise CkptError("adapter-unsupported", message, "Load it with PEFT instead.")
        share = starts.remove(self._draft, self.placement, self._adapter)
        self._draft.note(
            f"{name} started by moving part of the base into its LoRA ({init}). That part was "
            "worked out again from the base, and subtracted."
        )
        if not abs(share - 1) < _START_TOLERANCE:
            yield finding(
                "adapter-alters-base",
                f"{name} was initialised with {init}, but not from {self._draft.name}: it holds "
                f"{share:.0%} of the start that those weights give.",
                "Give the original model with --base. Go on only if this one is the residual that "
                "the run trained on.",
            )

    def add_token_rows(self) -> None:
        """Grow the embedding and the head together, where every new row was trained."""
        sizes = set()
        for tokens in self._adapter.tokens:
            key, *_ = keys = self._keys_of(tokens)
            shape, needed = self._draft.recipes[key].shape, max(tokens.indices, default=-1) + 1
            if shape[1:] != tokens.rows.shape[1:]:
                raise self.placement.mismatch(key, shape, (shape[0], *tokens.rows.shape[1:]))
            if needed > shape[0]:
                new_rows = sum(index >= shape[0] for index in tokens.indices)
                if shape[0] != self._vocabulary or new_rows != needed - shape[0]:
                    raise self.placement.mismatch(key, shape, (needed, shape[1]))
                for each in keys:
                    heads.resize(self._draft, each, (needed, shape[1]))
                sizes.add(needed)
        if sizes:
            heads.resize_vocabulary(self._draft, self._adapter.name, self._parameters, max(sizes))

    def assign_tokens(self, tokens: TokenRows) -> None:
        rows = range(max(tokens.indices, default=-1) + 1)
        update, recipes = (
            AssignTokens(rows, tokens.indices, Factor.of(tokens.rows)),
            self._draft.recipes,
        )
        for key in self._keys_of(tokens):
            recipes[key] = recipes[key].then(update, recipes[key].shape[1])

    def _keys_of(self, tokens: TokenRows) -> list[str]:
        key = self.placement.find(f"{tokens.module}.weight").key
        if key is None:
            message = f"{self._adapter.name} trains rows of {tokens.module}, which is stored split."
            raise CkptError("adapter-unsupported", message, "Merge it with PEFT.")
        self.placement.check_plain(key)
        # They are stored for the embedding alone, and a tied head shows them too.
        own = {self.placement.find(f"{t.module}.weight").key for t in self._adapter.tokens}
        own |= {k for saved, k in self._keys.items() if saved.is_private}
        return [key, *(other for other in self.ties.sharing(key) if other not in own)]

    def _replace(self, key: str, saved: FullTensor) -> None:
        recipes, tensor = self._draft.recipes, saved.tensor
        old = recipes.get(key)
        if old is not None and old.is_copy and values.same_values(old.source, tensor):
            return  # PEFT also saves frozen weights
        dtype = old.dtype if old else self._draft.dtype
        if tensor.dtype.is_plain_float and old is not None:
            self.placement.check_plain(key)
        elif old is not None and old.dtype.is_plain_float:
            message = (
                f"{self._adapter.name} holds {saved.target} as {tensor.dtype.name}, quantized."
            )
            raise CkptError(
                "adapter-unsupported", message, "Save the adapter with save_pretrained."
            )
        recipes[key] = Recipe(tensor, dtype if tensor.dtype.is_plain_float else tensor.dtype)
