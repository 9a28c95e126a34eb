"""A model's layout according to transformers, from a weightless copy on the meta device.

Only classes that transformers ships are built: no code from a checkpoint runs.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt.model.libraries import hub_kernels, quiet
from ckpt.model.parameter_map import ParameterMap, Piece, Shape, Shapes, StoredParameter, fused

_TASK_MAPPINGS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
    "FEATURE_EXTRACTION": "MODEL_MAPPING_NAMES",
}


def class_for_task(config: Json, task_type: str | None) -> str | None:
    from transformers.models.auto import modeling_auto

    names = getattr(modeling_auto, _TASK_MAPPINGS.get(task_type or "", ""), {})
    found = names.get(str(config.get("model_type")))
    return found[0] if isinstance(found, tuple) else found


def scores_last_token(config: Json) -> bool:
    """Whether it is a decoder's classifier, which finds the end of a row by `pad_token_id`."""
    if not (modelconfig.architecture(config) or "").endswith("ForSequenceClassification"):
        return False
    from transformers.models.auto import modeling_auto

    kind = modelconfig.lookup(config, "model_type")
    is_encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES  # BERT can decode too
    is_decoder = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_decoder and not is_encoder and not config.get("is_encoder_decoder")


def _raise(reason: str) -> None:
    raise CkptError("model-unloadable", reason, "Try the transformers version that saved it.")


def describe(
    model_class: str, config: Json, shapes: Shapes, on_failure: Callable[[str], object] = _raise
) -> ParameterMap | None:
    """Map a class's parameters to these stored tensors. None where `weightless` gives none."""
    model = weightless(model_class, config, on_failure)
    if model is None:
        return None
    with quiet():
        names = _Names(model)
    expected = {name: tuple(tensor.shape) for name, tensor in names.state.items()}
    stored_parameters = _stored_parameters(names, shapes, expected)
    stored = {name: stored_as.key for name, stored_as in stored_parameters.items() if stored_as.key}
    for name in expected.keys() - stored_parameters.keys():
        stored_parameters[name] = StoredParameter(names.key_for(name, stored))

    modules = dict(model.named_modules(remove_duplicate=False))
    for name, stored_as in stored_parameters.items():
        module = modules.get(name.rpartition(".")[0])
        first = type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)
        stored_parameters[name] = replace(stored_as, inputs_first=bool(first))

    ties = [tuple(stored_parameters[name].key or name for name in group) for group in _ties(model)]
    trunk = model.base_model_prefix if model.base_model is not model else ""
    ignored = getattr(model, "_keys_to_ignore_on_load_missing", None) or ()
    optional = {name for name in expected if any(re.search(pattern, name) for pattern in ignored)}
    optional |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return ParameterMap(
        shapes, model_class, stored_parameters, expected, ties, optional, trunk, names.in_memory
    )


def load_config(config: Json) -> Any:
    """Make transformers' config object, as loading the file would."""
    import transformers

    def with_floats(section: Json) -> Any:
        # transformers 5 writes infinity as {"__float__": "Infinity"}.
        return float(section["__float__"]) if section.keys() == {"__float__"} else section

    modelconfig.check_sizes(config, "its config")
    ignored = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")
    kept = json.dumps({key: value for key, value in config.items() if key not in ignored})
    settings = json.loads(kept, object_hook=with_floats)
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)


def weightless(model_class: str, config: Json, on_failure: Callable[[str], object]) -> Any:
    """Build a class on the meta device. None if transformers has no such class.

    If it has one and cannot build it, `on_failure` is told why.
    """
    with quiet(), hub_kernels(allowed=False):
        try:
            return _build(model_class, config)
        except Exception as error:  # a constructor can raise anything
            on_failure(f"transformers cannot build a {model_class} here: {wording.cause(error)}.")
            return None


def linear_modules(model: Any) -> list[str]:
    """Name the layers that a LoRA can stand in for: linear ones, which are called as modules."""
    import torch

    # nn.MultiheadAttention reads the weight of its out_proj, and never calls it.
    never_called = torch.nn.modules.linear.NonDynamicallyQuantizableLinear
    return [
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) and not isinstance(module, never_called))
        or type(module).__name__ == "Conv1D"
    ]


def task_of(config: Json, model_class: str | None) -> str | None:
    """PEFT's task type for a class, if it has one."""
    tasks = (task for task in _TASK_MAPPINGS if class_for_task(config, task) == model_class)
    return next(tasks, None) if model_class else None


def _build(model_class: str, config: Json) -> Any:
    import torch
    import transformers

    # The class of the config comes from its model_type, so a stranger's model with a familiar
    # class name is not mistaken for ours.
    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return None
    cls: Any = getattr(transformers, model_class, None)
    if not inspect.isclass(cls) or not issubclass(cls, transformers.PreTrainedModel):
        return None
    whole, wanted = load_config(config), cast(Any, cls).config_class
    # The class may be that of one tower, such as CLIP's vision model.
    towers = (getattr(whole, name, None) for name in getattr(whole, "sub_configs", ()))
    fitting = [c for c in (whole, whole.get_text_config(), *towers) if isinstance(c, wanted)]
    if not fitting:
        return None
    with torch.device("meta"):
        return cast(Any, cls)(fitting[0])


class _Names:
    """transformers' own translation from the keys in a file to the names in memory."""

    def __init__(self, model: Any) -> None:
        self.state: dict[str, Any] = model.state_dict()
        self._prefix: str = model.base_model_prefix
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        self._loading: Any = None
        with contextlib.suppress(ImportError):  # transformers 4 renames next to nothing
            from transformers import conversion_mapping, core_model_loading

            self._loading = core_model_loading
            for rule in conversion_mapping.get_model_conversion_mapping(model):
                renames = isinstance(rule, core_model_loading.WeightRenaming)
                (self._renamings if renames else self._converters).append(rule)

    def resolve(self, key: str) -> tuple[str, Any, str | None]:
        """The name in memory; and for a rearranged tensor, its rule and the pattern it matched."""
        pattern = None
        if not self._loading:
            renamed = key.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
            key = renamed
        else:
            renamed, pattern = self._loading.rename_source_key(
                key, self._renamings, self._converters, self._prefix, self.state
            )
        if renamed in self.state:
            rules = (rule for rule in reversed(self._converters) if pattern in rule.source_patterns)
            return renamed, next(rules, None), pattern
        spellings = (key, f"{self._prefix}.{key}", key.removeprefix(f"{self._prefix}."))
        return next((name for name in spellings if name in self.state), key), None, None

    def in_memory(self, key: str) -> str:
        return self.resolve(key)[0]

    def key_for(self, name: str, stored: dict[str, str]) -> str:
        """The key for a parameter that the files lack, in the spelling that they use."""
        if self._loading and any(name != key for name, key in stored.items()):
            with contextlib.suppress(Exception):  # not every rule can be reversed
                backwards = [
                    rule.reverse_transform()
                    for rule in reversed(self._renamings)
                    if type(rule) is self._loading.WeightRenaming
                ]
                key: str = self._loading.rename_source_key(name, backwards, [])[0]
                if self.in_memory(key) == name and "LayerNorm." not in name:
                    return key
        return name


def _stored_parameters(
    names: _Names, shapes: Shapes, expected: dict[str, Shape]
) -> dict[str, StoredParameter]:
    stored_parameters = {}
    rules: dict[str, Any] = {}
    sources: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(shapes, key=wording.natural_order):
        name, rule, pattern = names.resolve(key)
        if rule is not None:
            rules[name] = rule
            sources[name][pattern].append(key)
        elif name in expected:
            stored_parameters[name] = StoredParameter(key)
    for name, rule in rules.items():
        groups = [sources[name][pattern] for pattern in rule.source_patterns]
        stored_parameters.update(
            _rearranged(name, rule, [g for g in groups if g], shapes, expected)
        )
    return stored_parameters


def _rearranged(
    name: str, rule: Any, groups: list[list[str]], shapes: Shapes, expected: dict[str, Shape]
) -> dict[str, StoredParameter]:
    """Follow a rule that stacks, joins, splits or transposes. `groups` has its stored tensors."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in rule.operations]
    key = groups[0][0]
    targets = [name.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
    stack = ("MergeModulelist", 0)
    pieces: list[Piece] = []

    if steps in ([stack], [stack, ("Concatenate", 1)]):
        if experts_as_one := fused(groups, shapes):
            return {name: experts_as_one}
    elif steps == [("Concatenate", 0)]:
        start = 0
        for part in (key for group in groups for key in group):
            pieces.append(Piece(part, 0, range(start, start + shapes[part][0]), 0))
            start += shapes[part][0]
        return {name: StoredParameter(None, tuple(pieces), (start, *shapes[key][1:]))}
    elif steps in ([("Chunk", 0)], [("Split", 0)]) and len(set(targets) & expected.keys()) > 1:
        lengths = [expected.get(target, (0,))[0] for target in targets]
        if sum(lengths) == shapes[key][0]:
            return {
                target: StoredParameter(
                    None, (Piece(key, 0, range(rows), sum(lengths[:i])),), (rows, *shapes[key][1:])
                )
                for i, (target, rows) in enumerate(zip(targets, lengths, strict=True))
            }
    elif steps == [("Transpose", None)] and len(shapes[key]) in (2, 3):
        step, (*experts, stored_rows, rows) = rule.operations[0], shapes[key]
        if getattr(step, "check_dims", False) and shapes[key] == expected[name]:
            return {name: StoredParameter(key)}
        if {step.dim0, step.dim1} == {len(experts), len(experts) + 1}:
            each = range(experts[0] if experts else 1)
            pieces = [Piece(key, e, range(rows), e * stored_rows, transposed=True) for e in each]
            return {name: StoredParameter(None, tuple(pieces), (*experts, rows, stored_rows))}
    how = " and ".join(step for step, _ in steps)
    return {
        t: StoredParameter(shape=expected[t], unsupported=how)
        for t in {name, *targets}
        if t in expected
    }


def _ties(model: Any) -> list[list[str]]:
    groups: dict[Any, list[str]] = defaultdict(list)
    declared = getattr(model, "all_tied_weights_keys", None)
    if declared is None:  # transformers 4 has already tied them
        for name, parameter in model.named_parameters(remove_duplicate=False):
            groups[id(parameter)].append(name)
        return [group for group in groups.values() if len(group) > 1]
    state = model.state_dict()
    for name, owner in declared.items():
        while owner in declared and declared[owner] != name:
            owner = declared[owner]
        if name in state and owner in state:
            groups[owner].append(name)
    return [[owner, *others] for owner, others in groups.items()]
