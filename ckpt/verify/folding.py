"""PEFT's own merge, put off for each layer until its weight is read."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper

from ckpt.verify import deferred, loading
from ckpt.verify.deferred import Deferred

ADAPTER = "default"


def fold(model: Any) -> set[str]:
    """Replace every wrapper of PEFT's with a plain module, and name the weights that it merges.

    Each merged weight is a copy, so a change to one side of a tie leaves the other side alone,
    as it did in training. `merge_and_unload` would change both.
    """
    merged = set(_fold_children(model))
    names = {
        name for name, each in model.named_parameters(remove_duplicate=False) if each in merged
    }
    for module in model.modules():
        vars(module).pop("peft_config", None)
    loading.read_small_tensors(model)
    return names


def _fold_children(parent: Any) -> list[torch.Tensor]:
    merged = []
    for name, child in list(parent._modules.items()):
        if isinstance(child, ModulesToSaveWrapper):
            child = child.modules_to_save[ADAPTER]
        child = getattr(child, "_modules", {}).get("token_adapter", child)
        if isinstance(child, BaseTunerLayer):
            inner = child.get_base_layer()
            if not isinstance(inner, torch.nn.MultiheadAttention):  # that merges its own child
                merged += _fold_children(inner)
            layer = copy.deepcopy(child)
            child = _unload(copy.deepcopy(child), merge=False)
            for leaf, old in list(child.named_parameters()):
                compute = functools.partial(_merged_parameter, layer, leaf)
                new = deferred.parameter(deferred.computed(old.shape, old.dtype, compute))
                loading.set_tensor(child, leaf, new)
                merged.append(new)
        elif child is not None:
            merged += _fold_children(child)
        parent._modules[name] = child
    return merged


def _merged_parameter(layer: Any, leaf: str) -> torch.Tensor:
    in_memory = {
        id(each): deferred.parameter(deferred.whole(each))
        for each in layer.parameters()
        if isinstance(each, Deferred)
    }
    plain = _unload(copy.deepcopy(layer, in_memory), merge=True)
    value: torch.Tensor = plain.get_parameter(leaf).detach()
    return value


def _unload(layer: Any, *, merge: bool) -> Any:
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge, safe_merge=False, adapter_names=None)
    if merge:
        layer.merge()
    return layer.get_base_layer()
