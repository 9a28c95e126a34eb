"""What a model's folder says of how it was quantized."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckpt import wording
from ckpt.errors import damaged
from ckpt.formats import filenames, jsonfile, tensor
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text
from ckpt.model import modelconfig
from ckpt.store.checkpoint import Checkpoint

# Older quantizers wrote their settings only there.
_SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_OLDER_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_RECIPE = "recipe.yaml"  # llm-compressor's steps
# What quantizers leave beside a model. Loaders would take the dense one to be quantized by these.
FILES = (*_SETTINGS_FILES, _RECIPE, "quant_log.csv")
_RESCALING_STEP = re.compile(r"\b(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant)\w*Modifier")


def settings(model: Checkpoint) -> Json:
    """Its `quantization_config`, completed from the quantizer's own file. Empty for a plain one."""
    config = model.config or {}
    found = dict(modelconfig.quantization_settings(config))
    if method := modelconfig.quantization(config):
        found["quant_method"] = method.lower()
    elif config.get("quantization_bit"):  # ChatGLM's own
        found["quant_method"] = "quantization_bit"
    if not any(name.endswith(".qweight") for name in model.tensors):
        return found
    for file, usual in _SETTINGS_FILES.items():
        if stored := jsonfile.read_optional(model.folder / file):
            own = {_OLDER_KEYS.get(key, key): value for key, value in stored.items()}
            _check_agreement(model, file, found, own)
            return {"quant_method": usual} | own | found
    return found


def _check_agreement(model: Checkpoint, file: str, config: Json, own: Json) -> None:
    """transformers reads the config and GPTQModel the other file, so neither can be preferred."""
    for key in ("bits", "group_size", "checkpoint_format"):
        if None not in (config.get(key), own.get(key)) and config[key] != own[key]:
            raise damaged(model.name, f"{filenames.CONFIG} and {file} disagree on its {key}")


def summary(model: Checkpoint) -> str | None:
    """Say what a quantized model decodes to. Its stored tensors' sizes count codes and scales."""
    from ckpt.formats import quantized  # only here, because NumPy takes longer than `inspect`

    found = settings(model)
    if layout := quantized.unreadable_layout(model.name, found, model.tensors):
        return f"It is quantized with {layout}. ckpt cannot decode that."
    if model.snapshot and model.snapshot.remote_weights:  # of which only the headers were fetched
        return "It is quantized in a layout that ckpt decodes."
    dense = quantized.dequantize(model.name, model.tensors, found)
    if not dense.schemes:
        return None
    held = tensor.distinct(dense.tensors)
    count, size = sum(t.elements for t in held), wording.size(sum(t.size_bytes for t in held))
    return (
        f"Decoded from {', '.join(dense.schemes)}, it has {count:,} parameters, which take {size} "
        f"in {dense.dtype.name}."
    )


def rescaled_by(model: Checkpoint) -> str | None:
    """The method that moved factors between its norms and matrices before they were rounded."""
    if settings(model).get("quant_method") == "awq":
        return "AWQ"
    recipe = model.folder / _RECIPE
    step = _RESCALING_STEP.search(read_text(recipe)) if recipe.is_file() else None
    return step[1] if step else None


def norms(names: Collection[str]) -> list[str]:
    return [name for name in names if re.search(r"(norm|\bln_?)\w*\.weight$", name, re.IGNORECASE)]
