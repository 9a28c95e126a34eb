"""Running a model on a probe, and measuring how far apart two results are."""

from __future__ import annotations

import copy
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ckpt.verify import deferred
from ckpt.verify.blockwise import Blockwise
from ckpt.verify.probes import Probe
from ckpt.wording import cause

Outputs = list[torch.Tensor]
_MASKED = 1e30  # models rule a token out with -inf or the lowest float


def run(model: Any, probe: Probe) -> Outputs:
    """Give the logits, or else every floating-point tensor that the model returns."""
    torch.manual_seed(0)  # some models draw random masks even in evaluation
    with Blockwise():
        result = operator.attrgetter(probe.method)(model)(**copy.deepcopy(probe.inputs))
    if isinstance(result, Mapping) and isinstance(result.get("logits"), torch.Tensor):
        result = result["logits"]
    if not (tensors := _tensors(result)):
        raise ValueError("the model returned no floating-point tensor")
    return tensors


def first_that_run(
    model: Any, groups: Sequence[Sequence[Probe]]
) -> tuple[list[tuple[Probe, Outputs]], list[tuple[Probe, str]]]:
    """Run the first probe of each group that the model takes.

    Also give each group's preferred probe with the reason, if the model refused it.
    """
    ran, refused = [], []
    for group in groups:
        for probe in group:
            try:
                ran.append((probe, run(model, probe)))
                break
            except Exception as error:  # a model can raise anything at an input it does not take
                if probe is group[0]:
                    refused.append((probe, cause(error)))
    return ran, refused


def distance(found: Outputs, wanted: Outputs) -> float:
    """Give the root-mean-square difference, over the values that `wanted` has not masked."""
    if [each.shape for each in found] != [each.shape for each in wanted]:
        return float("inf")
    total, count = 0.0, 0
    for first, second in zip(found, wanted, strict=True):
        counted = second.abs() < _MASKED
        total += (first - second).masked_fill_(~counted, 0).square_().sum().item()
        count += int(counted.count_nonzero())
    return float((total / count) ** 0.5) if count else float("nan")


def magnitude(outputs: Outputs) -> float:
    return distance([torch.zeros(()).expand(each.shape) for each in outputs], outputs)


def _tensors(value: Any) -> Outputs:
    if isinstance(value, torch.Tensor):
        return [deferred.whole(value)] if value.is_floating_point() else []
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return []
