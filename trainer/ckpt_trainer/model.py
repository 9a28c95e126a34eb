"""Loading the model and its tokenizer, and wrapping it in LoRA exactly once."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer

from ckpt import wording
from ckpt.errors import CkptError
from ckpt_trainer import config_file
from ckpt_trainer.config import TrainConfig
from ckpt_trainer.failures import blamed_on
from ckpt_trainer.strategy import compute_dtype

_LORA_DEFAULTS = {"r": 16, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}


def lora_config(config: TrainConfig) -> Any:
    assert config.lora is not None
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in (key for key in config.lora if key not in known):
        meant = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout"}.get(key)
        raise config_file.unknown_key(key, known, "`lora` in the config", meant)
    options = {**_LORA_DEFAULTS, **config.lora}
    rank, alpha = options["r"], options.setdefault("lora_alpha", 2 * options["r"])
    if type(rank) is not int or rank < 1 or type(alpha) not in (int, float) or alpha <= 0:
        message = f"In the config, lora has r {rank!r} and lora_alpha {alpha!r}."
        raise CkptError(
            "config-invalid", message, "Both must be numbers above 0, and r a whole one."
        )
    with blamed_on("config-invalid", "PEFT rejects the options under `lora`", "Correct them."):
        return peft.LoraConfig(**options)


def load_tokenizer(folder: Path, config: TrainConfig, trust_remote_code: bool) -> Any:
    with blamed_on(
        "model-unloadable", f"The tokenizer of {config.model_name_or_path} does not load"
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    if config.chat_template:
        tokenizer.chat_template = config.chat_template
    return tokenizer


def load(folder: Path, config: TrainConfig, device: torch.device, trust_remote_code: bool) -> Any:
    attention = (
        {"attn_implementation": config.attn_implementation} if config.attn_implementation else {}
    )
    with blamed_on(
        "model-unloadable", f"{config.model_name_or_path} does not load as a causal language model"
    ):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            torch_dtype=compute_dtype(config) if config.is_lora else torch.float32,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **attention,
            **config.model_kwargs,
        )
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        message = (
            f"{config.model_name_or_path} wraps itself in PEFT as it loads, and would be wrapped "
            "twice."
        )
        raise CkptError("key-double-wrap", message, "Switch that off in its config.json.")
    if absent := sorted(info["missing_keys"]):
        message = (
            f"{config.model_name_or_path} lacks {wording.some(absent)}, which would be random."
        )
        raise CkptError("tensor-missing", message, "Start from a whole causal language model.")
    return model.to(device)


def make_trainable(model: Any, config: TrainConfig, continued: Path) -> Any:
    if config.gradient_checkpointing:
        with blamed_on(
            "config-invalid", "gradient_checkpointing is not possible", "Switch it off."
        ):
            model.gradient_checkpointing_enable({"use_reentrant": False})
    if config.continue_from:
        with blamed_on(
            "base-mismatch", f"{config.continue_from} does not fit the model", "Give its own base."
        ):
            model = peft.PeftModel.from_pretrained(
                model, str(continued), is_trainable=True, torch_device="cpu"
            )
    elif config.lora is not None:
        model = _wrap(model, lora_config(config))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise CkptError(
            "nothing-to-train",
            "The model has no trainable parameter.",
            "Check the options under `lora`.",
        )
    for parameter in trained:
        # In memory of its own: a mapped file's alignment would change the order of sums.
        parameter.data = parameter.data.to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )
    return model.train()


def _wrap(model: Any, lora: Any) -> Any:
    names = [name for name, _ in model.named_modules()]
    layers = sorted(
        {
            name.rpartition(".")[2]
            for name, m in model.named_modules()
            if getattr(getattr(m, "weight", None), "ndim", 0) > 1
        }
    )
    fix = f"The model's layers are named {', '.join(layers)}."
    asked = [
        *(lora.modules_to_save or ()),
        *(() if isinstance(lora.target_modules, str) else lora.target_modules or ()),
    ]
    with blamed_on("nothing-to-train", "PEFT cannot apply the LoRA", fix):
        wrapped = peft.get_peft_model(model, lora)
    # PEFT is content if any one name matches, so a typo would silently train less.
    has_experts = bool(getattr(wrapped.peft_config["default"], "target_parameters", None))
    if not has_experts and (
        stray := sorted(n for n in asked if not any(f".{name}".endswith(f".{n}") for name in names))
    ):
        raise CkptError(
            "nothing-to-train",
            f"No module of the model matches {', '.join(stray)} under `lora`.",
            fix,
        )
    return wrapped
