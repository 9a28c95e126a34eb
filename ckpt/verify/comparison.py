"""The merged model against base + adapters: tensor by tensor, and by what they compute."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.verify import classes, outputs, qlora, reference, settings, weights
from ckpt.verify.interface import (
    Stage,
    Verification,
    failed,
    raise_if_any,
    reported_as,
    unavailable,
)
from ckpt.verify.loading import Loaded
from ckpt.verify.outputs import Outputs
from ckpt.verify.probes import Probe
from ckpt.verify.reference import Reference

_NOISE_MARGIN = 2.0
_LEAST_FP32_NOISE, _MOST_FP32_NOISE = 1e-4, 1e-3  # relative to the outputs


def compare_models(
    merged: Loaded,
    base: Loaded,
    bare: Loaded,
    stages: Sequence[Stage],
    groups: Sequence[Sequence[Probe]],
) -> Verification:
    """Put the stages on `base`, and compare. `bare` is a second copy, which stays without them."""
    trained = _trained(merged, base, stages)
    layers = [n for n, each in trained.model.named_modules() if isinstance(each, BaseTunerLayer)]
    with _noting_calls(trained.model, layers) as reached:
        ran, refused = outputs.first_that_run(trained.model, groups)
    unreached = [name for name in layers if name not in reached]

    trained.fold()
    dtype_of = weights.expected_dtypes(trained.base, merged)
    raise_if_any(
        itertools.chain(
            weights.differences(merged, trained, dtype_of, len(stages)),
            weights.false_tie(merged),
            _lost_weights(merged, trained),
        )
    )
    state = merged.model.state_dict(keep_vars=True)
    tensors = len({id(state[name]) for name in state.keys() - merged.missing})  # a tie counts once
    if not ran:
        raise _nothing_runs(type(merged.model).__name__, tensors, refused)

    tolerances, drifts = _tolerances(trained, dtype_of, ran)
    errors = [
        _error(merged, probe, wanted, tolerance, _explanation(drift, tolerance, unreached))
        for (probe, wanted), tolerance, drift in zip(ran, tolerances, drifts, strict=True)
    ]
    effects = _effects(bare.model, merged.model, ran)
    best = max(range(len(ran)), key=lambda n: effects[n] / (tolerances[n] or 1))

    has_run_prompts = any(probe.has_prompts for probe, _ in ran)
    return Verification(
        error=errors[best],
        tolerance=tolerances[best],
        adapter_effect=effects[best],
        modules_exercised=len(reached),
        modules=len(layers),
        tensors=tensors,
        inputs=tuple(probe.name for probe, _ in ran),
        remarks=tuple(
            f"Base + adapter did not run on {probe.name} ({reason})."
            for probe, reason in refused
            if unreached or (probe.has_prompts and not has_run_prompts)
        ),
    )


@contextlib.contextmanager
def _noting_calls(model: Any, names: Sequence[str]) -> Iterator[set[str]]:
    """Collect the names of those of these modules that run inside the block."""
    called: set[str] = set()
    with contextlib.ExitStack() as hooks:
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(lambda *_, n=name: called.add(n)))
        yield called


def _trained(merged: Loaded, base: Loaded, stages: Sequence[Stage]) -> Reference:
    """Build the model that the last stage was trained as, with that stage unmerged."""
    # What the base lacks under its own class, such as BERT's pooler, was never part of it.
    unused = merged.missing & base.missing if _keeps_class(merged, base) else frozenset()
    if lacking := sorted(merged.missing - unused):
        raise failed(
            f"transformers finds no {wording.some(lacking)} of the right shape in the merged "
            f"model, so a {type(merged.model).__name__} would get random values there."
        )
    trained = Reference(base)
    trained.mark_missing(set(base.missing - unused))
    state = merged.model.state_dict()
    for name, tensor in base.model.state_dict().items():
        if name in unused and tensor.shape == state[name].shape:
            tensor.copy_(state[name])
    # Now, while the parameters still know which stored tensors they are.
    rounded = [qlora.parameters(base, stage.rounding) for stage in stages]
    for index, stage in enumerate(stages):
        if index:
            trained.fold()
            trained.round(base.dtype_of)
        if stage.rounding:
            qlora.round_weights(trained.model, rounded[index], stage.rounding)
        trained.add(stage)
    return trained


def _keeps_class(merged: Loaded, base: Loaded) -> bool:
    name = type(merged.model).__name__
    own = classes.named(settings.read(base.folder / "config.json"))
    return name == own or (own is None and not classes.has_task_head(name))


def _lost_weights(merged: Loaded, trained: Reference) -> Iterator[str]:
    base = trained.base
    yield from weights.lost_files(merged, base)
    for file, tensors in trained.homeless.items():
        yield from weights.lost_tensors(merged, file, tensors)
    if _keeps_class(merged, base):  # otherwise the old head is rightly gone
        yield from weights.lost_tensors(merged, base.folder, base.unused)


def _nothing_runs(name: str, tensors: int, refused: Sequence[tuple[Probe, str]]) -> CkptError:
    reasons = "".join(f" On {probe.name}: {reason}." for probe, reason in refused)
    return unavailable(
        f"The settings and {wording.count(tensors, 'tensor')} are right, but --verify found no "
        f"text, image or sound that {name} runs on.{reasons}"
    )


def _tolerances(
    trained: Reference, dtype_of: Callable[[str], torch.dtype], ran: Sequence[tuple[Probe, Outputs]]
) -> tuple[list[float], list[float]]:
    """Measure what rounding does to PEFT's own merge, so that the tolerance owes nothing to ours.

    Also give how far that merge is from the unmerged model. This leaves `trained` rounded.
    """
    model = trained.model
    exact = rounded = [outputs.run(model, probe) for probe, _ in ran]
    if any(dtype_of(name).itemsize < 4 for name, _ in model.named_parameters()):
        trained.round(dtype_of)
        rounded = [outputs.run(model, probe) for probe, _ in ran]
    tolerances, drifts = [], []
    for (probe, wanted), before, after in zip(ran, exact, rounded, strict=True):
        size = outputs.magnitude(wanted)
        # Merging changes the order of fp32 sums, and some models magnify that.
        drifts.append(outputs.distance(before, wanted))
        reordering = min(_MOST_FP32_NOISE * size, drifts[-1])
        noise = outputs.distance(after, before) + reordering
        tolerances.append(_NOISE_MARGIN * noise + _LEAST_FP32_NOISE * size)
        if not math.isfinite(tolerances[-1]):
            raise unavailable(f"Base + adapter under PEFT gives no finite output on {probe.name}.")
    return tolerances, drifts


def _explanation(drift: float, tolerance: float, unreached: Sequence[str]) -> str:
    """Say so if the model is to blame, because PEFT's own merge changes its outputs too."""
    if drift <= tolerance:
        return ""
    explanation = (
        f" PEFT's own merge is {drift:.3g} from them, so merging itself changes this model."
    )
    if unreached:
        explanation += (
            f" It never called {wording.some(unreached)}. If it reads such a layer's weight "
            "directly, the LoRA there has no effect until it is merged."
        )
    return explanation


def _error(
    merged: Loaded, probe: Probe, wanted: Outputs, tolerance: float, explanation: str
) -> float:
    """Measure the merged model's error on a probe, and raise unless it is within the tolerance."""
    with reported_as(failed, f"Base + adapter runs on {probe.name}, and the merged model does not"):
        error = outputs.distance(outputs.run(merged.model, probe), wanted)
    if error <= tolerance:
        return error
    raise failed(
        f"On {probe.name}, the merged model's outputs are {error:.3g} from those of base + "
        f"adapter under PEFT, and rounding explains only {tolerance:.3g}.{explanation}"
    )


def _effects(bare: Any, merged: Any, ran: Sequence[tuple[Probe, Outputs]]) -> list[float]:
    """Measure how far the adapters move the outputs from the base's."""
    before, after = reference.embeddings(bare), reference.embeddings(merged)
    if before is not None and len(before.weight) != len(after.weight):
        reference.resize_vocabulary(bare, len(after.weight))
    return [outputs.distance(outputs.run(bare, probe), wanted) for probe, wanted in ran]
