"""An adapter that is trained further, under the names that its modules have in this model.

A multimodal model's modules had other names in transformers 4, and in its class for text alone.
"""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import peft
from peft.utils.other import get_pattern_key

from ckpt.formats.tensor import Tensors
from ckpt.model import architecture
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.config import lora_options
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.setup.model import is_multimodal
from ckpt_trainer.strategies import tensors, zero

_KEY = re.compile(r"(?P<start>base_model\.model\.)(?P<module>.+?)(?P<end>\.lora_.+|\.\w+)")


def wrap(model: Any, config: TrainConfig, folder: Path) -> Any:
    """Give the model the adapter's layers. `load` fills them."""
    with _blamed_on_base(config):
        saved = peft.PeftConfig.from_pretrained(str(folder))
        saved.inference_mode = False
        lora_options.check_patterns(saved, model, str(config.continue_from))
        keys = _parse(Checkpoint.at(folder).tensors)
        if moved := _moved(model, config, keys):
            old = {key["module"] for key in keys if key["end"].startswith(".lora_")}
            _retarget(saved, {name: moved.get(name, name) for name in sorted(old)})
        return peft.get_peft_model(model, saved)


def load(wrapped: Any, config: TrainConfig, folder: Path) -> None:
    brought = tensors_for(wrapped, config, folder)
    changed = [p for name, p in wrapped.named_parameters() if p.requires_grad or name in brought]
    with _blamed_on_base(config), zero.gathered(changed, to_change=True):
        peft.set_peft_model_state_dict(wrapped, {k: tensors.load(t) for k, t in brought.items()})


def tensors_for(wrapped: Any, config: TrainConfig, folder: Path) -> Tensors:
    """Return the adapter's tensors, under the keys with which this model would save them."""
    stored = Checkpoint.at(folder).tensors
    keys = _parse(stored)
    moved = _moved(wrapped.get_base_model(), config, keys)
    renamed = {
        k[0]: k["start"] + moved[k["module"]] + k["end"] for k in keys if k["module"] in moved
    }
    return {renamed.get(key, key): tensor for key, tensor in stored.items()}


def _parse(stored: Tensors) -> list[re.Match[str]]:
    return list(filter(None, map(_KEY.fullmatch, stored)))


def _moved(model: Any, config: TrainConfig, keys: list[re.Match[str]]) -> dict[str, str]:
    """Map each of the adapter's modules that has another name in the model to that name."""
    modules, settings = dict(model.named_modules()), model.config.to_dict()
    absent = {key["module"] for key in keys} - modules.keys()
    if not absent or not is_multimodal(config, settings):
        return {}
    layout = architecture.describe(type(model).__name__, settings, {})
    decoder = next(name for name, module in modules.items() if module is model.get_decoder())
    moved = {}
    for name in absent:
        translated = layout.translate(f"{name}.weight") if layout else name
        spellings = (translated.removesuffix(".weight"), f"{decoder}.{name.removeprefix('model.')}")
        if found := next((each for each in spellings if each in modules), None):
            moved[name] = found
    return moved


def _retarget(lora: Any, names: dict[str, str]) -> None:
    """Name each module in full, since the config's patterns were written for the old names."""
    lora.target_modules, lora.exclude_modules = set(names.values()), None
    lora.layers_to_transform = lora.layers_pattern = None
    for field in ("rank_pattern", "alpha_pattern"):
        values = getattr(lora, field) or {}
        matches = {new: get_pattern_key(values, old) for old, new in names.items()}
        setattr(lora, field, {new: values[key] for new, key in matches.items() if key in values})


def _blamed_on_base(config: TrainConfig) -> AbstractContextManager[None]:
    what = f"{config.continue_from} does not fit the model"
    return blamed_on("base-mismatch", what, "Give its own base.")
