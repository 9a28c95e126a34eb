"""Storing a model in another dtype, except for what transformers keeps in fp32."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpt import wording
from ckpt.formats import dtypes
from ckpt.formats.dtypes import DType
from ckpt.model import architecture, modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import PLAIN_MODEL_TYPES


def cast(draft: Draft, dtype: DType) -> None:
    kept = kept_in_fp32(draft, dtype)
    for name, recipe in draft.recipes.items():
        if recipe.dtype.is_plain_float:
            draft.recipes[name] = replace(recipe, dtype=dtypes.F32 if name in kept else dtype)
    if kept:
        draft.note(f"Kept in float32, as the model needs: {wording.some(kept, 2)}.")
    if draft.config:
        modelconfig.set_dtype(draft.config, dtype)


def kept_in_fp32(draft: Draft, dtype: DType) -> list[str]:
    """List the fp32 tensors that 16 bits would spoil, such as a router's bias."""
    wide = [name for name, recipe in draft.recipes.items() if recipe.dtype == dtypes.F32]
    if not wide or dtype.bits > 16 or draft.config.get("model_type") in PLAIN_MODEL_TYPES:
        return []
    name = modelconfig.architecture(draft.config)
    model = architecture.weightless(name, draft.config, draft.note) if name else None
    if name is None or model is None:  # only the files can tell: its maker kept these wider
        return wide if draft.dtype.bits <= 16 else []
    modules = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == dtypes.F16:  # these only need bfloat16's range
        modules.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    parameters = draft.describe(name, draft.config, draft.shapes()) if modules else None
    if parameters is None:
        return []
    pattern = re.compile("|".join(module.replace("*", ".*") for module in modules))
    keys = {
        key
        for parameter, stored_as in parameters.stored_parameters.items()
        if pattern.search(parameter)
        for key in stored_as.stored_keys
    }
    return [key for key in wide if key in keys]
