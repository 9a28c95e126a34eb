"""Adapters that apply one after the other, as one adapter on the first base."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ckpt.adapters import factors, inferred
from ckpt.adapters.adapter import Adapter, LoraLayer
from ckpt.adapters.config import wrapping_order
from ckpt.adapters.placement import Placement
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, values
from ckpt.formats.jsonfile import Json
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor
from ckpt.model import parameter_map
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap


@dataclass
class Stacked:
    config: Json
    recipes: dict[str, Recipe] = field(default_factory=dict)  # by key in the adapter file
    ranks: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # of each module that was compressed


def stack(
    stages: Sequence[Adapter],
    rank: int | None,
    inexact: Callable[[str], CkptError],
    computed: Mapping[str, Recipe] | None = None,
) -> Stacked:
    """Join the stages, at no more than `rank`.

    `inexact` makes the error from a reason why no adapter can. `computed` has, by target, recipes
    to take the place of saved tensors.
    """
    total = _Sum(stages, inexact, computed or {})
    for stage in stages:
        total.add(stage)
    return total.write(rank)


class _Sum:
    def __init__(
        self,
        stages: Sequence[Adapter],
        inexact: Callable[[str], CkptError],
        computed: Mapping[str, Recipe],
    ) -> None:
        self._stages, self._inexact, self._computed = stages, inexact, computed
        self._layers: dict[str, list[LoraLayer]] = defaultdict(list)  # by their target
        self._whole = Draft("the stack", {}, {}, dtypes.F32)
        self._private: set[str] = set()
        self._saved_modules: set[str] = set()
        self._parameters: set[str] = set()  # adapted through target_parameters
        self._tokens: dict[str, dict[int, tuple[LazyTensor, int]]] = defaultdict(dict)
        self._ends_changed = False  # an embedding or a head, after which a tie is broken

    def add(self, stage: Adapter) -> None:
        self._check(stage)
        for saved in stage.saved:
            name, is_end = saved.target, parameter_map.is_embedding_or_head(saved.target)
            self._check_shape(stage, name, saved.tensor.shape if is_end else None)
            # It already holds what earlier stages did to it.
            self._cancel(name)
            self._whole.recipes[name] = self._computed.get(name) or Recipe.copy_of(saved.tensor)
            if saved.is_private or (is_end and self._ends_changed):
                self._private.add(name)
                if not saved.is_private:
                    self._saved_modules.add(name.rpartition(".")[0])
        held = [saved.target for saved in stage.saved]
        self._saved_modules |= {
            m for m in stage.config.modules_to_save if any(f"{m}." in n for n in held)
        }
        for tokens in stage.tokens:
            self._tokens[tokens.module].update(
                {index: (tokens.rows, n) for n, index in enumerate(tokens.indices)}
            )
        for layer in stage.layers:
            if layer.target in self._private:
                self._fold(stage, layer)
                continue
            earlier = self._layers[layer.target]
            if earlier and not factors.fit_together(layer, earlier[-1]):
                raise self._inexact(f"{layer.module} has another shape in {stage.name} than before")
            self._layers[layer.target].append(layer)
            if layer.parameter in stage.config.targeted_parameters(layer.module):
                self._parameters.add(layer.target)
        changed = [p.target for p in stage.layers] + [s.target for s in stage.saved if s.is_private]
        self._ends_changed |= any(map(parameter_map.is_embedding_or_head, changed))

    def write(self, rank: int | None) -> Stacked:
        result = Stacked({})
        groups = {target: layers for target, layers in self._layers.items() if layers}
        has_bias = any(layer.bias for layers in groups.values() for layer in layers)
        if has_bias and (
            self._parameters or any(layers[0].is_embedding for layers in groups.values())
        ):
            raise self._inexact("PEFT has no lora_bias beside adapted embeddings or experts")
        if not groups:
            raise self._inexact("every module that has a LoRA is also saved whole")
        # One rank for all, with zeros where a module has less: llama.cpp reads no patterns.
        widest = max(sum(layer.rank for layer in layers) for layers in groups.values())
        widest = min(widest, rank or widest)
        modules = []
        for target, layers in groups.items():
            stem, configured_as = layers[0].stem, layers[0].module
            if target in self._parameters:
                stem, configured_as = self._parameter_stem(layers[0]), target
            elif not stem.endswith(".base_layer.out_proj"):
                modules.append(configured_as)
            result.ranks[configured_as] = _write_factors(
                result, stem, configured_as, layers, widest, has_bias
            )

        # PEFT wraps a module once, or once for each of its parameters that it adapts.
        wraps = Counter(layers[0].module for layers in groups.values())
        for name, recipe in self._whole.recipes.items():
            module, _, leaf = name.rpartition(".")
            stem = f"{module}{'.base_layer' * wraps[module]}.{leaf}" if module else name
            result.recipes[Key(Role.WHOLE, stem).canonical] = recipe
        shared = self._whole.recipes.keys() - self._private
        result.config = {
            "peft_type": "LORA",
            "peft_version": inferred.PEFT_VERSION,
            "task_type": next(
                (s.config.task_type for s in reversed(self._stages) if s.config.task_type), None
            ),
            "auto_mapping": self._stages[-1].config.raw.get("auto_mapping"),
            "inference_mode": True,
            # With alpha equal to the rank, every scale is 1.
            "r": widest,
            "lora_alpha": widest,
            "rank_pattern": {},
            "alpha_pattern": {},
            "target_modules": sorted(modules),
            "fan_in_fan_out": any(stage.config.flag("fan_in_fan_out") for stage in self._stages),
            "bias": "all" if any(name.endswith("bias") for name in shared) else "none",
            "modules_to_save": sorted(self._saved_modules) or None,
        }
        optional = {
            "lora_bias": has_bias,
            "target_parameters": sorted(self._parameters & groups.keys()),
            "trainable_token_indices": self._write_tokens(result),
        }
        result.config.update({key: value for key, value in optional.items() if value})
        return result

    def _check(self, stage: Adapter) -> None:
        if any(layer.magnitude for layer in stage.layers):
            raise self._inexact(
                f"{stage.name} is DoRA, whose update depends on the weights under it"
            )
        if reason := stage.beyond_lora:
            raise self._inexact(f"{stage.name} {reason}")
        if any(layer.experts > 1 for layer in stage.layers) and stage.config.saved_before("0.19.1"):
            raise self._inexact(f"{stage.name} has its experts as PEFT before 0.19.1 laid them out")
        ends = (
            name
            for each in self._stages
            for name in (*(p.target for p in each.layers), *(s.target for s in each.saved))
        )
        if stage.tokens and any(map(parameter_map.is_embedding_or_head, ends)):
            raise self._inexact(
                f"{stage.name} trains single tokens, and the embedding or head is changed in "
                "another way too"
            )

    def _check_shape(self, stage: Adapter, name: str, shape: tuple[int, ...] | None) -> None:
        if shape is None:
            return
        rows = {
            r.shape[0]
            for n, r in self._whole.recipes.items()
            if parameter_map.is_embedding_or_head(n)
        }
        for target, layers in self._layers.items():
            if layers and parameter_map.is_embedding_or_head(target):
                rows.add(layers[0].a.shape[1] if layers[0].is_embedding else layers[0].b.shape[0])
        if rows - {shape[0]}:
            raise self._inexact(
                f"{name} has {shape[0]:,} tokens in {stage.name}, and {min(rows):,} before"
            )

    def _cancel(self, name: str) -> None:
        module, _, leaf = name.rpartition(".")
        if leaf == "bias":
            weight = f"{module}.weight"
            self._layers[weight] = [replace(layer, bias=None) for layer in self._layers[weight]]
        self._layers.pop(name, None)

    def _fold(self, stage: Adapter, layer: LoraLayer) -> None:
        """Add a LoRA into a saved tensor, since PEFT cannot put one on a saved module."""
        recipes = self._whole.recipes
        for name in (layer.target, *([f"{layer.module}.bias"] if layer.bias else [])):
            if name in recipes:
                recipes[name] = replace(recipes[name], dtype=dtypes.F32)
        Placement(self._whole, ParameterMap(self._whole.shapes()), stage).add_layer(layer)

    def _parameter_stem(self, layer: LoraLayer) -> str:
        held = [
            t.rpartition(".")[2]
            for t in self._parameters
            if t.rpartition(".")[0] == layer.module and self._layers.get(t)
        ]
        outermost_first = wrapping_order(held)[::-1]
        return layer.module + ".base_layer" * outermost_first.index(layer.parameter)

    def _write_tokens(self, result: Stacked) -> dict[str, list[int]]:
        for module, rows in self._tokens.items():
            width = next(iter(rows.values()))[0].shape[1]

            def gather(
                rows: dict[int, tuple[LazyTensor, int]] = rows, width: int = width
            ) -> values.Floats:
                return np.stack(
                    [values.floats(tensor, n * width, width) for tensor, n in rows.values()]
                )

            tensor = values.computed((len(rows), width), gather)
            result.recipes[Key(Role.TOKENS, module).canonical] = Recipe.copy_of(tensor)
        return {module: list(rows) for module, rows in self._tokens.items()}


def _write_factors(
    result: Stacked,
    stem: str,
    name: str,
    layers: list[LoraLayer],
    stored_rank: int,
    with_bias: bool,
) -> int:
    """Add one module's tensors, to be computed as they are written. Returns its own rank."""
    first, rank = layers[0], sum(layer.rank for layer in layers)
    compression = factors.compress(layers, stored_rank) if rank > stored_rank else None
    if compression:
        rank, result.errors[name] = compression.after_b.shape[2], compression.error
    unpadded, padding = (0, 0), (0, stored_rank - rank)

    def a() -> factors.Matrices:
        whole = factors.joined(layers)[1]
        whole = compression.before_a @ whole if compression else whole
        return np.pad(whole, (unpadded, padding, unpadded))

    def b() -> factors.Matrices:
        whole = factors.joined(layers)[0]
        whole = whole @ compression.after_b if compression else whole
        return np.pad(whole, (unpadded, unpadded, padding)).transpose(1, 2, 0)

    def bias() -> factors.Matrices:
        scaled = (layer.scale * values.floats(layer.bias) for layer in layers if layer.bias)
        return np.asarray(sum(scaled) + np.zeros(first.b.shape[0]))

    roles = (Role.EMBEDDING_A, Role.EMBEDDING_B) if first.is_embedding else (Role.A, Role.B)
    stacked_rank, outputs = stored_rank * first.experts, first.b.shape[0]
    tensors = {
        roles[0]: values.computed((stacked_rank, *first.a.shape[1:]), a),
        roles[1]: values.computed((outputs, stacked_rank, *first.b.shape[2:]), b),
    }
    if with_bias:
        tensors[Role.B_BIAS] = values.computed((outputs,), bias)
    result.recipes.update(
        {Key(role, stem).canonical: Recipe.copy_of(t) for role, t in tensors.items()}
    )
    return rank
