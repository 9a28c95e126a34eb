"""How tensor names and shapes fit the class that a config names."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ckpt import wording
from ckpt.checks import layer_stacks, models
from ckpt.checks.finding import Finding, finding
from ckpt.formats.jsonfile import Json
from ckpt.model import architecture, modelconfig
from ckpt.model.parameter_map import Shape, Shapes

_USUAL_NAME = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.[0-9]+\.(self_attn\.([qkvo]_proj|[qk]_norm)"
    r"|mlp\.(gate|up|down)_proj|\w+_layernorm)))\.(weight|bias)"
)


@dataclass(frozen=True)
class Fit:
    absent: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # as stored, as wanted
    unused: list[str] = field(default_factory=list)


def of(
    config: Json, shapes: Shapes, on_failure: Callable[[str], object], *, is_whole: bool = False
) -> Fit | None:
    """Hold shapes against the config's class. None where only the model's own code knows.

    It costs seconds, except for a usual decoder that is known to be whole: names alone do not show
    a module that was left out of every layer.
    """
    if is_whole and _is_usual_decoder(config, shapes):
        return Fit()
    name = modelconfig.architecture(config)
    parameters = (
        name
        and "auto_map" not in config
        and architecture.describe(name, config, shapes, on_failure)
    )
    if not parameters:
        return None
    faults, used = parameters.faults(), parameters.used_keys()
    return Fit(
        [name for name, shape in faults.items() if shape is None],
        {name: (s, parameters.expected[name]) for name, s in faults.items() if s is not None},
        [
            key
            for key in shapes
            if key not in used and parameters.translate(key) not in parameters.expected
        ],
    )


def misshapen(where: str, fit: Fit) -> list[Finding]:
    return [
        mismatch(
            f"The config of {where} does not fit {wording.count(len(fit.misshapen), 'tensor')}: "
            f"{name} is {wording.shape(stored)}, not {wording.shape(wanted)}. "
            "Loading fails with a size mismatch."
        )
        for name, (stored, wanted) in list(fit.misshapen.items())[:1]
    ]


def after_change(before: Json, after: Json, shapes: Shapes) -> list[Finding]:
    """Report settings that were changed so that the tensors no longer fit the config."""
    failures: list[str] = []
    now = of(after, shapes, failures.append)
    if now == Fit() or (earlier := of(before, shapes, lambda _: None)) is None:
        return []
    if now is not None:
        failures = [
            f"{name} would have to be {wording.shape(wanted)}, and is {wording.shape(stored)}."
            for name, (stored, wanted) in now.misshapen.items()
            if name not in earlier.misshapen
        ]
        failures += [f"{n} would be missing." for n in now.absent if n not in earlier.absent]
        failures += [f"{n} would be ignored." for n in now.unused if n not in earlier.unused]
    changed = [key for key in after if after[key] != before.get(key)]
    return [
        finding(
            "model-config-mismatch",
            f"The new {wording.some(changed)} in config.json contradicts the tensors: {failure}",
            "Give the model that the adapter was trained on with --base, or the right value with "
            "--set KEY=VALUE.",
        )
        for failure in failures[:1]
    ]


def mismatch(message: str) -> Finding:
    return finding(
        "model-config-mismatch", message, "Copy the config that was saved with these weights."
    )


def _is_usual_decoder(config: Json, shapes: Shapes) -> bool:
    embedding = (config.get("vocab_size"), config.get("hidden_size"))
    return (
        models.is_uniform(config)
        and all(map(_USUAL_NAME.fullmatch, shapes))
        and shapes.get("model.embed_tokens.weight") == embedding
        and len(layer_stacks.stacks(shapes)["model.layers"]) == config.get("num_hidden_layers")
        and not models.absent_by_name(config, shapes)
    )
