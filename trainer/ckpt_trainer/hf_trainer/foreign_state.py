"""The weights and Adam's state in a Trainer's checkpoint, by the names that they have here."""

from __future__ import annotations

import copy
import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import keys
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks.shards import MOMENTS, Adam
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.formats.torch import torchfile
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.strategies import stored_weights, tensors
from ckpt_trainer.strategies.strategy import Strategy

_INERT = re.compile(r"_.*|(torch_)?dtype|transformers_version|use_cache|architectures|auto_map")
_SETTINGS = ("lr", "initial_lr")


def load(
    strategy: Strategy, source: Checkpoint, learning_rate: float, weights_only: bool
) -> list[str]:
    """Load the weights and Adam's state, and say what was lost. `learning_rate` is the next."""
    weights = _weights(strategy, source)
    adam, proof = (None, "") if weights_only else _adam(strategy, source)
    strategy.load("master", {name: weights[name] for name in strategy.shapes if name in weights})
    for name, buffer in strategy.model.named_buffers():
        if name in weights and weights[name].shape == buffer.shape:
            tensors.fill(buffer, weights[name])
    exact = ["the fp32 master weights" if source.shards else "the weights", "the step"]
    lost = [
        "the order of the data, so samples may come again",
        "its way of building prompts",
        "the random state",
    ]
    if adam is None:
        lost.insert(0, "Adam's state, as asked")
    else:
        for kind in MOMENTS:
            strategy.load(kind, adam.moments[kind])
        strategy.restore_scalars({"step": adam.step, "loss_scaler": {}})
        exact.append(f"Adam's state ({proof})")
        rates = sorted({each["lr"] for each in adam.settings.values() if "lr" in each})
        if rates and all(math.isclose(rate, learning_rate, rel_tol=1e-6) for rate in rates):
            exact.append(f"the place in the schedule (a learning rate of {learning_rate:.3g})")
        elif rates:
            was = " and ".join(f"{rate:.3g}" for rate in rates)
            lost.insert(0, f"the learning rate, which was {was} and is {learning_rate:.3g}")
    return [f"Carried over exactly: {'; '.join(exact)}.", f"Not carried over: {'; '.join(lost)}."]


def adopt_config(model: Any, source: Checkpoint) -> None:
    """Take the checkpoint's token ids, and refuse any other difference, such as another RoPE."""
    if source.kind == "adapter" or source.config is None:
        return
    ours = model.config.to_dict()
    theirs = type(model.config).from_dict(copy.deepcopy(source.config)).to_dict()
    differing = dict(_differences(model.config, ours, theirs))
    if differing:
        overrides = (f"model_kwargs.{k}={json.dumps(v, default=str)}" for k, v in differing.items())
        raise CkptError(
            "base-mismatch",
            f"{source.name} was trained with another {wording.some(differing)} than the model has.",
            f"Give the model that it was trained from, or add: {shlex.join(overrides)}",
        )


def _differences(config: Any, ours: Json, theirs: Json) -> Iterator[tuple[str, Any]]:
    """Yield the settings that differ, also in the sections of a multimodal model."""
    for key, value in theirs.items():
        if ours.get(key) == value or _INERT.fullmatch(key):
            continue
        if key.endswith("_token_id"):
            setattr(config, key, value)  # Trainer takes them from its tokenizer
        elif hasattr(section := getattr(config, key, None), "to_dict") and isinstance(value, dict):
            yield from ((f"{key}.{k}", v) for k, v in _differences(section, ours[key], value))
        else:
            yield key, value


def _weights(strategy: Strategy, source: Checkpoint) -> dict[str, LazyTensor]:
    """Return the weights to load. An adapter is loaded already, so only its shards count."""
    if source.shards is not None:
        found = _renamed(source.shards.tensors, strategy)
    elif source.kind == "adapter":
        return {}
    else:
        found = stored_weights.of(strategy.model, source)
    for name, shape in strategy.shapes.items():
        if name not in found or found[name].shape != shape:
            raise CkptError(
                "base-mismatch",
                f"{source.name} has no {name} of shape {wording.shape(shape)}.",
                "Give the model that it was trained from, under the same major version of "
                "transformers. Or run `ckpt consolidate`, and train from the result.",
            )
    return found


def _renamed(saved: Tensors, strategy: Strategy) -> dict[str, LazyTensor]:
    """Give saved tensors our parameter names, ignoring wrappers and the adapter's own name."""
    ours = {(key.role, key.stem): name for name, key in keys.parse(strategy.shapes).items()}
    names = {name: ours.get((k.role, k.stem), name) for name, k in keys.parse(saved).items()}
    return {names[name]: tensor for name, tensor in saved.items()}


def _adam(strategy: Strategy, source: Checkpoint) -> tuple[Adam, str]:
    if source.shards is None:
        adam, proof = _from_optimizer_file(strategy, source)
    elif (in_shards := source.shards.adam()) is not None:
        adam, proof = in_shards, "its shards name each parameter"
    else:
        raise _unproven(source, "its shards hold no plain state of Adam")
    moments = {kind: _renamed(adam.moments[kind], strategy) for kind in MOMENTS}
    for of_kind in moments.values():
        if other := sorted({(n, t.shape) for n, t in of_kind.items()} ^ strategy.shapes.items()):
            raise _unproven(source, f"it did not train the same parameters, such as {other[0][0]}")
    if adam.step is None:
        raise _unproven(source, "it does not record how many steps Adam took")
    return Adam(adam.step, moments, adam.settings), proof


def _from_optimizer_file(strategy: Strategy, source: Checkpoint) -> tuple[Adam, str]:
    """Read optimizer.pt, with the evidence for its order: torch keys the state by position."""
    path = source.home / "optimizer.pt"
    if not path.is_file():
        raise _unproven(source, "it has no optimizer.pt")
    file = torchfile.read(path)
    try:
        groups, states = list(file.root["param_groups"]), dict(file.root["state"])
        if not states or any(set(state) != {"step", *MOMENTS} for state in states.values()):
            held = wording.some(sorted({str(key) for each in states.values() for key in each}), 6)
            raise _unproven(source, f"its optimizer is not plain Adam (it keeps {held})")
        groups = [group for group in groups if group["params"]]  # ms-swift leaves those out
        named, proof = _parameter_names(groups, strategy, source)
        idle = [
            name
            for group, names in zip(groups, named, strict=True)
            for index, name in zip(group["params"], names, strict=True)
            if index not in states
        ]
        placed = [
            (name, states[index], group)
            for group, names in zip(groups, named, strict=True)
            for index, name in zip(group["params"], names, strict=True)
            if index in states
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise _unproven(source, "its optimizer.pt is not laid out as torch writes it") from error
    steps = {int(file.number(state["step"])) for _, state, _ in placed}
    if len(steps) != 1:
        raise _unproven(source, "its parameters have taken different numbers of steps")
    moments = {k: {name: file.tensor(name, state[k]) for name, state, _ in placed} for k in MOMENTS}
    if not all(t.dtype.is_plain_float for each in moments.values() for t in each.values()):
        raise _unproven(source, "its moments are quantized")
    # torch has no state for what never had a gradient, such as the last layer of LLaVA's tower.
    for name in strategy.shapes.keys() & set(idle):
        zeros = tensors.lazy(torch.zeros(strategy.shapes[name]))
        for kind in MOMENTS:
            moments[kind][name] = zeros
    settings = {name: {k: group[k] for k in _SETTINGS if k in group} for name, _, group in placed}
    return Adam(steps.pop(), moments, settings), proof


def _parameter_names(
    groups: list[Json], strategy: Strategy, source: Checkpoint
) -> tuple[list[list[str]], str]:
    recorded = source.manifest.foreign if source.manifest else None
    if recorded and recorded.parameter_names:
        names = [list(group) for group in recorded.parameter_names if group]
        return names, "its ckpt.json names each parameter"
    if all("param_names" in group for group in groups):
        return [group["param_names"] for group in groups], "its optimizer names each parameter"
    expected = [names for names in _groups_of_trainer(strategy.model, strategy.shapes) if names]
    sizes = [len(group["params"]) for group in groups]
    if sizes != [len(names) for names in expected] or len({g["lr"] for g in groups}) > 1:
        raise _unproven(
            source,
            f"its optimizer has groups of {sizes} parameters, and Trainer's own would have "
            f"{[len(names) for names in expected]} with one learning rate. LoRA+, frozen layers "
            "or an optimizer of your own do that. So does a frozen part that is in train_parts",
        )
    return expected, "its groups and shapes are those that Trainer makes for this model"


def _groups_of_trainer(model: torch.nn.Module, trained: Mapping[str, object]) -> list[list[str]]:
    from transformers import Trainer

    decaying = set(Trainer.get_decay_parameter_names(None, model))
    return [[name for name in trained if (name in decaying) == decays] for decays in (True, False)]


def _unproven(source: Checkpoint, reason: str) -> CkptError:
    return CkptError(
        "resume-weights-only",
        f"Adam's state cannot be taken over from {source.name}: {reason}.",
        "Add --weights-only to go on with a new optimizer.",
    )
