"""Choosing what trains: a LoRA, put on exactly once, or the weights of some parts."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import peft
import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.config import lora_options, model_parts
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.setup import four_bits
from ckpt_trainer.setup.model import is_multimodal
from ckpt_trainer.strategies import tensors, zero
from ckpt_trainer.strategies.strategy import compute_dtype

# As transformers 4 named them. PEFT moves these to the fused parameters of transformers 5.
_EXPERT_MATRICES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def lora_config(config: TrainConfig) -> Any:
    assert config.lora is not None
    return lora_options.build(config.lora)


def make_trainable(model: Any, config: TrainConfig, continued: Path) -> Any:
    """Add gradient checkpointing and the LoRA. `load_continued` fills a continued adapter."""
    has_parts = is_multimodal(config, model.config.to_dict())
    if config.gradient_checkpointing:
        with blamed_on(
            "config-invalid", "gradient_checkpointing is not possible", "Switch it off."
        ):
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if has_parts and hasattr(model, "_require_grads_hook"):
            model.disable_input_require_grads()  # or the backward pass goes through a frozen tower
    if config.is_lora:
        import_bitsandbytes()
    if config.continue_from:
        with _blamed_on_base(config):
            saved = peft.PeftConfig.from_pretrained(str(continued))
            saved.inference_mode = False
            lora_options.check_patterns(saved, model, config.continue_from)
            model = peft.get_peft_model(model, saved)
    elif config.lora is not None:
        model = _wrap(model, lora_config(config), config.train_parts if has_parts else None)
    elif has_parts:
        _freeze_other_parts(model, config)
    if has_parts and not config.continue_from:
        _check_parts_train(model, config)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        message = "The model has no trainable parameter."
        raise CkptError("nothing-to-train", message, "Check the options under `lora`.")
    return model.train()


def describe_training(model: Any, config: TrainConfig) -> Iterator[str]:
    if is_multimodal(config, model.config.to_dict()):
        every = dict.fromkeys(model_parts.of(name) for name, _ in model.named_parameters())
        trained = model_parts.trained(model)
        states = (f"{part} {'trains' if part in trained else 'is frozen'}" for part in every)
        yield f"Of the model's parts, {', '.join(states)}."
    if config.load_in_4bit:
        yield f"The base has {wording.count(len(four_bits.layers_in(model)), 'layer')} in 4 bits."


def _freeze_other_parts(model: Any, config: TrainConfig) -> None:
    dtype = compute_dtype(config)
    for name, parameter in model.named_parameters():
        if model_parts.of(name) in config.train_parts:
            continue
        parameter.requires_grad_(False)
        if not config.stage:  # to the values that a checkpoint holds, and a resume loads
            rounded = parameter.data.to(dtype)
            # A CPU cannot take fp32 activations through a norm with 16-bit weights.
            parameter.data = rounded if parameter.dim() > 1 else rounded.to(parameter.dtype)


def _check_parts_train(model: Any, config: TrainConfig) -> None:
    if idle := [part for part in config.train_parts if part not in model_parts.trained(model)]:
        message = f"train_parts has {idle[0]}, and nothing in that part of the model would train."
        fix = "Name its layers in lora.target_modules, or leave it out of train_parts."
        raise CkptError("nothing-to-train", message, fix)


def check_is_reached(model: Any, config: TrainConfig, has_images: bool) -> None:
    """Refuse a continued adapter that is only on the parts for images, if there are none."""
    has_parts = is_multimodal(config, model.config.to_dict())
    if (
        has_parts
        and not has_images
        and model_parts.LANGUAGE_MODEL not in model_parts.trained(model)
    ):
        message = f"{config.continue_from} acts only on images, and no training sample has one."
        raise CkptError("nothing-to-train", message, "Name it in `after`, and train a new LoRA.")


def load_continued(model: Any, config: TrainConfig, continued: Path) -> None:
    brought = Checkpoint.at(continued).tensors
    changed = [p for name, p in model.named_parameters() if p.requires_grad or name in brought]
    with _blamed_on_base(config), zero.gathered(changed, to_change=True):
        model.load_adapter(str(continued), "default", is_trainable=True, torch_device="cpu")


def _blamed_on_base(config: TrainConfig) -> AbstractContextManager[None]:
    what = f"{config.continue_from} does not fit the model"
    return blamed_on("base-mismatch", what, "Give its own base.")


def _wrap(model: Any, lora: Any, parts: Collection[str] | None) -> Any:
    """`parts` are those that get the LoRA, of a model that has several."""
    lora_options.check_patterns(lora, model, "`lora` in the config")
    names = [name for name, _ in model.named_modules()]
    adapted = {name for name in names if parts is None or model_parts.of(name) in parts}
    if parts is not None:
        _exclude(lora, model_parts.outside(model, parts))
    layers = sorted(
        {
            name.rpartition(".")[2]
            for name, m in model.named_modules()
            if name in adapted and isinstance(getattr(m, "weight", None), torch.Tensor)
            if len(tensors.whole_shape(m.weight)) > 1
        }
    )
    fix = f"The model's layers are named {', '.join(layers)}."
    if parts is not None:
        fix = f"The layers of its {' and '.join(parts)} are named {', '.join(layers)}."
        fix += " For those of another part, add it to train_parts."
    saved_whole = list(lora.modules_to_save or ())
    targets = [] if isinstance(lora.target_modules, str) else list(lora.target_modules or ())
    with blamed_on("nothing-to-train", "PEFT cannot apply the LoRA", fix):
        wrapped = peft.get_peft_model(model, lora)
    # PEFT is content if any one name matches, so a typo would silently train less.
    if fused := getattr(wrapped.peft_config["default"], "target_parameters", None):
        adapted |= {*fused, *_EXPERT_MATRICES}
    if stray := sorted({*_unmatched(saved_whole, names), *_unmatched(targets, adapted)}):
        message = f"No module of the model matches {', '.join(stray)} under `lora`."
        raise CkptError("nothing-to-train", message, fix)
    made = wrapped.peft_config["default"]
    if parts is not None and not isinstance(made.target_modules, str | None):
        # "all-linear" became the names in all parts, and a server may refuse those of a tower.
        made.target_modules -= set(_unmatched(list(made.target_modules), adapted))
    return wrapped


def _unmatched(endings: list[str], names: Collection[str]) -> list[str]:
    return [end for end in endings if not any(f".{name}".endswith(f".{end}") for name in names)]


def _exclude(lora: Any, modules: list[str]) -> None:
    """Keep the LoRA off these modules and all inside them, besides what it excludes already."""
    own = lora.exclude_modules or []
    patterns = [own] if isinstance(own, str) else [rf"(.*\.)?{re.escape(n)}" for n in sorted(own)]
    patterns += [rf"{re.escape(name)}(\..*)?" for name in modules]
    lora.exclude_modules = "|".join(patterns) or None
