"""Lightning's `.ckpt`, or any other file of `torch.save` with a state dict: a save of one rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import keys, weights
from ckpt.formats.keys import Role
from ckpt.formats.ranks import holders, shards
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import Tensors, main_dtype
from ckpt.formats.torch import torchfile

SUFFIX = ".ckpt"
TRAINING_STATE = "meta.pt"  # beside the rank files, where a `.ckpt` is a folder of those


def read(paths: Sequence[Path]) -> Shards:
    path, *others = paths
    if others:
        message = f"{path} is a whole save, and not one node's part of it."
        raise CkptError("wrong-kind", message, "Give only that file.")
    file = torchfile.read_weights(path)
    root = file.root if isinstance(file.root, dict) else {}
    is_lightning, step = "pytorch-lightning_version" in root, root.get("global_step")
    views, notes = weights.state_dict_in(file), []
    if is_lightning and "state_dict" in root:  # beside it, a callback may keep a second model
        own = file.views(root["state_dict"])
        if beside := dict.fromkeys(name.partition(".")[0] for name in views if name not in own):
            notes.append(
                f"{path} also holds {wording.some(beside)}, which is no part of the model."
            )
        views = own
    if prefix := holders.prefix_of(views):
        notes.append(f"Removed a wrapper's `{prefix}` from the model's names.")
    tensors = {name.removeprefix(prefix): file.tensor(name, view) for name, view in views.items()}
    if not tensors:
        raise CkptError("no-weights", f"{path} holds no tensors.", "Use another checkpoint.")
    with shards.laid_out_by("Lightning", path):
        trained = _lora_alone(tensors, root.get("optimizer_states")) if is_lightning else None
    return Shards(
        format="Lightning" if is_lightning else "torch.save",
        ranks=1,
        step=step if type(step) is int else None,
        files=(path,),
        tensors=tensors,
        trained=trained,
        dtype=main_dtype(tensors),
        adam=lambda: None,  # which is keyed by position
        members=lambda _: file.members(views.values()),
        has_frozen=keys.has_lora_inside(tensors),
        has_masters=False,
        notes=tuple(notes),
    )


def _lora_alone(tensors: Tensors, optimizers: Any) -> frozenset[str] | None:
    """PEFT's tensors, if the optimizers have state of just their shapes and so trained no other."""
    parsed = keys.parse(tensors)
    of_peft = [name for name, key in parsed.items() if key.role not in (Role.WHOLE, Role.ORIGINAL)]
    states = [state for each in optimizers or () for state in each.get("state", {}).values()]
    stepped = Counter(getattr(state.get("exp_avg"), "shape", None) for state in states)
    is_match = bool(of_peft) and stepped == Counter(tensors[name].shape for name in of_peft)
    return frozenset(of_peft) if is_match else None
