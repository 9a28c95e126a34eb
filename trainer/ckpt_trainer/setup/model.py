"""Loading the model and its tokenizer."""

from __future__ import annotations

import importlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft.tuners.tuners_utils import BaseTunerLayer

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.formats.dtypes import F32
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import Tensors, main_dtype
from ckpt.model import modelconfig
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.config import model_parts
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.failures import blamed_on, blamed_on_keys
from ckpt_trainer.setup import four_bits
from ckpt_trainer.strategies import stored_weights, tensors, zero
from ckpt_trainer.strategies.strategy import compute_dtype


def is_multimodal(config: TrainConfig, settings: Json) -> bool:
    """Whether the run loads the model with its tower. See `older_runs.as_started` for the rest."""
    return bool(config.train_parts) and model_parts.takes_images(settings)


def load_tokenizer(folder: Path, config: TrainConfig, trust_remote_code: bool) -> Any:
    _check_sizes(folder)  # transformers builds the model's config to choose the tokenizer
    with blamed_on(
        "model-unloadable", f"The tokenizer of {config.model_name_or_path} does not load"
    ):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    if config.chat_template:
        tokenizer.chat_template = config.chat_template
    return tokenizer


def _check_sizes(folder: Path) -> None:
    if (path := folder / filenames.CONFIG).is_file():
        modelconfig.check_sizes(jsonfile.read(path), path)


def asks_for_hub_kernels(config: TrainConfig) -> bool:
    """Whether `use_kernels` is on, or attention is a repository such as `org/flash-attn2`."""
    return bool(config.model_kwargs.get("use_kernels")) or "/" in (config.attn_implementation or "")


def load(
    folder: Path, config: TrainConfig, ranks: Ranks, settings: Json, trust_remote_code: bool
) -> Any:
    """Load the base model, under ZeRO-3 only this rank's share. `settings` are DeepSpeed's."""

    def load_without_weights(kwargs: Json) -> None:
        changed = replace(config, model_kwargs=kwargs)
        _from_pretrained(folder, changed, trust_remote_code, device_map="meta")

    _check_sizes(folder)
    what = f"{config.model_name_or_path} does not load as a causal language model"
    with (
        blamed_on_keys("model_kwargs", config.model_kwargs, load_without_weights),
        blamed_on("model-unloadable", what),
    ):
        if config.stage == 3:
            described, options = read_config(folder, config, trust_remote_code)
            with zero.partitioning(settings):
                model = build_empty(described, config, trust_remote_code, options)
            absent = _fill_partitions(model, Checkpoint.at(folder), ranks)
        else:
            rounding = _rounding(folder, config, trust_remote_code, ranks.device)
            model, info = _from_pretrained(folder, config, trust_remote_code, **rounding)
            absent = sorted(info["missing_keys"])
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        message = (
            f"{config.model_name_or_path} wraps itself in PEFT as it loads, and would be wrapped "
            "twice."
        )
        raise CkptError("key-double-wrap", message, "Switch that off in its config.json.")
    if absent:
        message = (
            f"{config.model_name_or_path} lacks {wording.some(absent)}, which would be random."
        )
        raise CkptError("tensor-missing", message, "Start from a whole causal language model.")
    if config.load_in_4bit:  # which went straight to the device
        four_bits.make_ready(model, config)
    elif config.stage < 3:
        model.to(ranks.device)
    if config.model_kwargs.get("use_kernels"):
        # Only now, since the device and the training mode decide which kernels fit.
        with blamed_on("model-unloadable", "The Hub's kernels do not load", "Remove use_kernels."):
            model.train().set_use_kernels(True)
    return model


def _rounding(
    folder: Path, config: TrainConfig, trust_remote_code: bool, device: torch.device
) -> Json:
    """Return the arguments with which `from_pretrained` loads the model in 4 bits, if it should."""
    if not config.load_in_4bit:
        return {}
    import_bitsandbytes()
    placed: Json = {"device_map": {"": device}}
    if four_bits.is_stored_so(jsonfile.read(folder / filenames.CONFIG)):
        return placed
    described, options = read_config(folder, config, trust_remote_code)
    with torch.device("meta"):
        empty = build_empty(described, config, trust_remote_code, options)
    rounded = layers_to_round(empty, config)
    return placed | {"quantization_config": four_bits.loading_config(empty, rounded, config)}


def layers_to_round(model: Any, config: TrainConfig) -> dict[str, Any]:
    """Pick those of a model without a LoRA. `continue_from` must name the adapter's folder."""
    options = config.lora or {}
    if config.continue_from:
        options = jsonfile.read(Path(config.continue_from, filenames.ADAPTER_CONFIG))
    whole = options.get("modules_to_save") or []
    return four_bits.rounded_layers(model, whole, is_multimodal(config, model.config.to_dict()))


def _auto_class(config: TrainConfig, settings: Json) -> Any:
    if is_multimodal(config, settings):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _from_pretrained(
    folder: Path, config: TrainConfig, trust_remote_code: bool, **more: Any
) -> Any:
    kwargs = {key: value for key, value in config.model_kwargs.items() if key != "use_kernels"}
    if hasattr(transformers.PreTrainedModel, "use_kernels"):  # not in older versions
        kwargs["use_kernels"] = False
    return _auto_class(config, jsonfile.read(folder / filenames.CONFIG)).from_pretrained(
        folder,
        trust_remote_code=trust_remote_code,
        output_loading_info=True,
        **_options(config),
        **kwargs,
        **more,
    )


def read_config(folder: Path, config: TrainConfig, trust_remote_code: bool) -> tuple[Any, Json]:
    """The model's config under `model_kwargs`, and those of them that are for its constructor."""
    described, options = transformers.AutoConfig.from_pretrained(
        folder,
        return_unused_kwargs=True,
        trust_remote_code=trust_remote_code,
        **config.model_kwargs,
    )
    for_constructor = config.model_kwargs.keys() & options.keys() - {"use_kernels"}
    return described, {key: options[key] for key in for_constructor}


def build_empty(described: Any, config: TrainConfig, trust_remote_code: bool, options: Json) -> Any:
    """Build the model with uninitialised weights, since random ones take minutes."""
    module = "modeling_utils" if transformers.__version__.startswith("4.") else "initialization"
    with importlib.import_module(f"transformers.{module}").no_init_weights():
        model = _auto_class(config, described.to_dict()).from_config(
            described, trust_remote_code=trust_remote_code, **_options(config), **options
        )
    model.tie_weights()
    return model


def _options(config: TrainConfig) -> Json:
    is_its_own_master = not config.is_lora and not config.stage
    options: Json = {"torch_dtype": torch.float32 if is_its_own_master else compute_dtype(config)}
    if config.attn_implementation:
        options["attn_implementation"] = config.attn_implementation
    return options


def _fill_partitions(model: Any, saved: Checkpoint, ranks: Ranks) -> list[str]:
    """Read this rank's share of each parameter, and return the names that the files lack.

    transformers would read everything on the first rank.
    """
    stored = stored_weights.of(model, saved)
    for name, parameter in model.named_parameters():
        if name in stored:
            zero.fill_partition(parameter, stored[name], ranks)
    for name, buffer in model.named_buffers():
        if name in stored:
            tensors.fill(buffer, stored[name])
        buffer.data = buffer.to(ranks.device)
    return [name for name, _ in model.named_parameters() if name not in stored]


def exact_weights(model: Any, config: TrainConfig, folder: Path) -> Tensors:
    """Return the stored weights for ZeRO's masters, if loading in 16 bits rounded them."""
    saved = Checkpoint.at(folder)
    dtypes = (tensors.stored_dtype(compute_dtype(config)), main_dtype(saved.tensors))
    if config.is_lora or dtypes[0] in (F32, dtypes[1]):
        return {}
    return stored_weights.of(model, saved)
