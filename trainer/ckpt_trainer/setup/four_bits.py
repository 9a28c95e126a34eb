"""QLoRA: the base in 4 bits through bitsandbytes, and the record of how it was rounded."""

from __future__ import annotations

import importlib.util
from dataclasses import replace
from typing import Any

import torch
import transformers

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Quantization
from ckpt_trainer.config import model_parts
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.strategies import stored_weights
from ckpt_trainer.strategies.strategy import compute_dtype

_BLOCK = 64  # values that share a scale


def is_stored_so(settings: Json) -> bool:
    stored = modelconfig.quantization_settings(settings)
    return bool(stored.get("load_in_4bit") or stored.get("_load_in_4bit"))


def for_base(config: TrainConfig, settings: Json) -> TrainConfig:
    """Switch `load_in_4bit` on for a base that is stored in 4 bits."""
    if config.load_in_4bit or not is_stored_so(settings):
        return config
    try:
        return replace(config, load_in_4bit=True)
    except CkptError as error:
        message = f"{config.model_name_or_path} is stored in 4 bits. {error.message}"
        raise CkptError(
            "quantized-base", message, "Correct that, or use the plain model."
        ) from None


def check_installed(config: TrainConfig) -> None:
    if config.load_in_4bit and importlib.util.find_spec("bitsandbytes") is None:
        message = "A base in 4 bits needs bitsandbytes, which is not installed."
        raise CkptError("config-invalid", message, "pip install bitsandbytes")


def check_lora(config: TrainConfig, adapter: Json) -> None:
    """`adapter` is the config of one that is trained further."""
    if config.load_in_4bit and (config.lora or adapter).get("bias") not in (None, "none"):
        message = "A layer in 4 bits rounds its bias in place, so lora.bias cannot train that."
        raise CkptError("config-invalid", message, "Leave out lora.bias, or load_in_4bit.")


def rounded_layers(model: Any, whole: list[str], is_multimodal: bool) -> dict[str, Any]:
    """Pick the layers to round, by name. `whole` are the modules that are trained whole.

    The head stays as it is, as do a tower and a projector: they are small, and lose the most.
    So does a layer whose rows end inside a block, which bitsandbytes misreads on some CPUs.
    """
    head, in_fp32 = model.get_output_embeddings(), getattr(model, "_keep_in_fp32_modules", None)
    return {
        name: layer
        for name, layer in _linear_layers(model).items()
        if layer is not head
        and not any(f".{n}." in f".{name}." for n in (*whole, *(in_fp32 or ())))
        if _inputs(layer) % _BLOCK == 0
        if not is_multimodal or model_parts.of(name) == model_parts.LANGUAGE_MODEL
    }


def loading_config(empty: Any, rounded: dict[str, Any], config: TrainConfig) -> Any:
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        # It subtracts a mean, whose last bits change with the device and the number of threads.
        bnb_4bit_use_double_quant=False,
        bnb_4bit_compute_dtype=compute_dtype(config),
        llm_int8_skip_modules=[name for name in _linear_layers(empty) if name not in rounded],
    )


def make_ready(model: Any, config: TrainConfig) -> None:
    for name, layer in layers_in(model).items():
        if layer.weight.is_cpu and layer.in_features % layer.weight.quant_state.blocksize:
            message = (
                f"The rows of {name} end inside a block, which bitsandbytes can misread on a CPU."
            )
            raise CkptError(
                "quantized-base", message, "Use a GPU, or the plain model with load_in_4bit."
            )
        layer.compute_dtype = compute_dtype(config)  # a stored model names its own
        # Or the first evaluation repacks the weights for a kernel that has no backward pass.
        layer.support_avx512bf16_for_cpu = False
        # Codes that are stored as floats would not survive DeepSpeed's cast of the model.
        layer.weight.data = layer.weight.data.view(torch.uint8)
        layer.quant_storage = layer.weight.quant_storage = torch.uint8


def record(model: Any, saved: Checkpoint) -> Quantization | None:
    """Describe how loading rounded the model. None if it is stored in 4 bits."""
    if is_stored_so(saved.config or {}):
        return None
    if not (layers := layers_in(model)):
        message = f"{saved.name} has no linear layer whose inputs are a multiple of {_BLOCK}."
        raise CkptError("config-invalid", message, "Leave load_in_4bit out.")
    keys = stored_weights.keys(model, saved)
    if lost := [name for name in layers if f"{name}.weight" not in keys]:
        message = (
            f"transformers rearranges {lost[0]} of {saved.name} as it loads, so `ckpt merge` could "
            "not round it as training did."
        )
        raise CkptError("model-unloadable", message, "Leave load_in_4bit out.")
    state = next(iter(layers.values())).weight.quant_state
    turned = [name for name, layer in layers.items() if layer.source_cls is not torch.nn.Linear]
    return Quantization(
        state.quant_type,
        state.blocksize,
        state.nested,
        str(state.dtype).removeprefix("torch."),
        tuple(keys[f"{name}.weight"] for name in layers),
        tuple(keys[f"{name}.weight"] for name in turned),
    )


def _linear_layers(model: Any) -> dict[str, Any]:
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    return {name: layer for name, layer in model.named_modules() if type(layer) in kinds}


def _inputs(layer: Any) -> int:
    return int(layer.weight.shape[1 if type(layer) is torch.nn.Linear else 0])


def layers_in(model: Any) -> dict[str, Any]:
    return {n: layer for n, layer in model.named_modules() if hasattr(layer, "quant_storage")}
