"""The merged model against base + adapters: tensor by tensor, and by what they compute."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from ckpt import wording
from ckpt.verify import classes, outputs, reference, settings, weights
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
_FP32_NOISE = 1e-4  # relative to the outputs: the order of fp32 sums differs between the two


def compare_models(
    merged: Loaded,
    load_base: Callable[[], Loaded],
    stages: Sequence[Stage],
    groups: Sequence[Sequence[Probe]],
) -> Verification:
    trained = _trained(merged, load_base(), stages)
    layers = [each for each in trained.model.modules() if isinstance(each, BaseTunerLayer)]
    reached: set[int] = set()
    hooks = [each.register_forward_hook(lambda m, *_: reached.add(id(m))) for each in layers]
    ran, refused = outputs.first_that_run(trained.model, groups)
    for hook in hooks:
        hook.remove()

    trained.fold()
    dtype_of = weights.expected_dtypes(trained.base, merged)
    raise_if_any(
        itertools.chain(
            weights.differences(merged, trained, dtype_of, len(stages)),
            weights.false_tie(merged),
            _lost_weights(merged, trained),
        )
    )

    # The tolerance is what this very rounding does to PEFT's merge, so it owes nothing to ours.
    noise = [0.0 for _ in ran]
    if any(dtype_of(name).itemsize < 4 for name, _ in merged.model.named_parameters()):
        exact = [outputs.run(trained.model, probe) for probe, _ in ran]
        trained.round(dtype_of)
        noise = [outputs.distance(outputs.run(trained.model, p), exact.pop(0)) for p, _ in ran]
    measured = [
        _measure(merged, probe, wanted, each)
        for (probe, wanted), each in zip(ran, noise, strict=True)
    ]
    effects = _effects(load_base().model, merged.model, ran)
    best = max(range(len(ran)), key=lambda n: effects[n] / (measured[n][1] or 1))

    is_incomplete = len(reached) < len(layers)
    has_run_prompts = any(probe.has_prompts for probe, _ in ran)
    return Verification(
        error=measured[best][0],
        tolerance=measured[best][1],
        adapter_effect=effects[best],
        modules_exercised=len(reached),
        modules=len(layers),
        tensors=len(merged.model.state_dict().keys() - merged.missing),
        inputs=tuple(probe.name for probe, _ in ran),
        remarks=tuple(
            f"Base + adapter did not run on {probe.name} ({reason})."
            for probe, reason in refused
            if is_incomplete or (probe.has_prompts and not has_run_prompts)
        ),
    )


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
    for stage in stages[:-1]:
        trained.add(stage)
        trained.fold()
        trained.round(base.dtype_of)
    trained.add(stages[-1])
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


def _measure(merged: Loaded, probe: Probe, wanted: Outputs, noise: float) -> tuple[float, float]:
    """Give the merged model's error on a probe and the tolerance, which it has to be within."""
    tolerance = _NOISE_MARGIN * noise + _FP32_NOISE * outputs.magnitude(wanted)
    if not math.isfinite(tolerance):
        raise unavailable(f"Base + adapter under PEFT gives no finite output on {probe.name}.")
    with reported_as(failed, f"Base + adapter runs on {probe.name}, and the merged model does not"):
        error = outputs.distance(outputs.run(merged.model, probe), wanted)
    if not error <= tolerance:
        raise failed(
            f"On {probe.name}, the merged model's outputs are {error:.3g} from those of base + "
            f"adapter under PEFT, and rounding explains only {tolerance:.3g}."
        )
    return error, tolerance


def _effects(bare: Any, merged: Any, ran: Sequence[tuple[Probe, Outputs]]) -> list[float]:
    """Measure how far the adapters move the outputs from the base's."""
    before, after = reference.embeddings(bare), reference.embeddings(merged)
    if before is not None and len(before.weight) != len(after.weight):
        reference.resize_vocabulary(bare, len(after.weight))
    return [outputs.distance(outputs.run(bare, probe), wanted) for probe, wanted in ran]
