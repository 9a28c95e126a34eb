"""`layer_replication`: the base's layers are repeated, and each copy has its own LoRA."""

from __future__ import annotations

import re
from collections import defaultdict

from ckpt.adapters.adapter import Adapter
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.model.draft import Draft

# The stacks that PEFT looks for.
_IN_STACK = re.compile(r"(?P<stack>(?:.*?\.)??(?:layers|layer|h))\.(?P<n>[0-9]+)\.(?P<rest>.+)")
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_BY_LAYER = re.compile("layer|block_type")


def replicate(draft: Draft, adapter: Adapter) -> None:
    order = adapter.config.replicated_layers
    stacks: dict[str, dict[int, dict[str, Recipe]]] = defaultdict(lambda: defaultdict(dict))
    for key, recipe in draft.recipes.items():
        if found := _IN_STACK.fullmatch(key):
            stacks[found["stack"]][int(found["n"])][found["rest"]] = recipe
    depth_keys = [key for key in _DEPTH_KEYS if key in draft.config]
    depth = draft.config[depth_keys[0]] if depth_keys else None
    if len(stacks) != 1 or len(next(iter(stacks.values()))) != depth:
        raise CkptError(
            "adapter-unsupported",
            f"{adapter.name} uses layer replication, and {draft.name} is not one stack of as many "
            "layers as its config says.",
            "Load it on top of the base with PEFT instead.",
        )
    ((stack, layers),) = stacks.items()
    if absent := set(order) - layers.keys():
        raise CkptError(
            "base-mismatch",
            f"{adapter.name} repeats layer {max(absent)}, and {draft.name} has {depth} layers.",
            "Give the model that it was trained on with --base.",
        )
    draft.recipes = {k: r for k, r in draft.recipes.items() if not _IN_STACK.fullmatch(k)}
    for number, origin in enumerate(order):
        draft.recipes |= {f"{stack}.{number}.{rest}": r for rest, r in layers[origin].items()}
    for key, value in draft.config.items():
        if key in depth_keys:
            draft.config[key] = len(order)
        elif isinstance(value, list) and len(value) == depth and _BY_LAYER.search(key):
            draft.config[key] = [value[origin] for origin in order]
    draft.note(
        f"{adapter.name} repeats layers, so the model has {len(order)} in place of {depth}, each "
        "with its own weights."
    )
