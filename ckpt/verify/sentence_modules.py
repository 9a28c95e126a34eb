"""The steps that sentence-transformers runs after the model, read from their files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ckpt.formats.jsonfile import Json
from ckpt.verify import settings, weight_files
from ckpt.verify.deferred import whole
from ckpt.verify.interface import Overrides, Stage

_MODULES = "modules.json"
_INPUT = "sentence_bert_config.json"
_GENERAL = "config_sentence_transformers.json"
# What later versions spell out, and earlier ones leave unsaid.
_DEFAULTS = {
    "do_lower_case": False,
    "include_prompt": True,
    "model_type": "SentenceTransformer",
    "similarity_fn_name": "cosine",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_input_name": "sentence_embedding",
}
_USUAL_OUTPUTS = ("sentence_embedding", "token_embeddings")


def subfolders(folder: Path) -> list[str]:
    return [module["path"] for module in _modules(folder) if module["path"]]


def classifies(folder: Path) -> bool:
    """Say whether this is a CrossEncoder, whose adapter may name any task."""
    return settings.read(folder / _INPUT).get("transformer_task") == "sequence-classification"


def differences(
    output: Path, base: Path, stages: Sequence[Stage], overrides: Overrides
) -> Iterator[str]:
    saved = [stage.settings for stage in stages]
    for file in (_INPUT, _GENERAL):
        present = [_read(folder, file, overrides) for folder in saved if (folder / file).is_file()]
        found, original = _read(output, file, {}), _read(base, file, overrides)
        if present or (base / file).is_file():
            yield from settings.differences(file, found, original, present)

    trained = [folder for folder in (base, *saved) if _modules(folder)]
    if not trained:
        return
    found_steps, steps = _steps(output), _steps(trained[-1])
    if found_steps != steps:
        yield settings.describe(_MODULES, "the list of modules", found_steps or None, steps)
        return
    for path in subfolders(trained[-1]):
        file = f"{path}/config.json"
        present = [_read(folder, file, overrides) for folder in saved if (folder / file).is_file()]
        original = _read(base, file, overrides)
        yield from settings.differences(file, _read(output, file, {}), original, present)
        holders = [f for f in (base, *saved) if weight_files.model_files(f / path)]
        if holders:
            yield from _weight_differences(output, holders[-1], path)


def _modules(folder: Path) -> list[Json]:
    file = folder / _MODULES
    return list(json.loads(file.read_bytes())) if file.is_file() else []


def _steps(folder: Path) -> list[str]:
    """List the modules without their Python packages, which move between versions."""
    return [f"{m['type'].rpartition('.')[2]} in {m['path'] or '.'}" for m in _modules(folder)]


def _read(folder: Path, file: str, overrides: Overrides) -> Json:
    """Read a file's settings in one spelling, whichever version saved them."""
    saved = settings.overridden(settings.read(folder / file), overrides.get(file, {}))
    result = {**_DEFAULTS, **{key: value for key, value in saved.items() if value is not None}}
    if result.get("module_output_name") in _USUAL_OUTPUTS:
        del result["module_output_name"]
    if "word_embedding_dimension" in result:
        result["embedding_dimension"] = result.pop("word_embedding_dimension")
    flags = [key for key in saved if key.startswith("pooling_mode_")]
    modes = [key.removeprefix("pooling_mode_") for key in flags if result.pop(key, None)]
    if modes := result.get("pooling_mode") or modes:
        names = [modes] if isinstance(modes, str) else modes
        result["pooling_mode"] = [n.removesuffix("_tokens").removesuffix("_token") for n in names]
    result["prompts"] = {name: text for name, text in result.get("prompts", {}).items() if text}
    if file == _INPUT and saved and "max_seq_length" not in result:  # later versions keep it there
        name = "tokenizer_config.json"
        tokenizer = settings.overridden(settings.read(folder / name), overrides.get(name, {}))
        result["max_seq_length"] = tokenizer.get("model_max_length")
    return result


def _weight_differences(output: Path, trained: Path, path: str) -> Iterator[str]:
    found = weight_files.read_model(output / path)
    for key, tensor in weight_files.read_model(trained / path).items():
        if key not in found or not torch.equal(
            whole(found[key]), whole(tensor).to(found[key].dtype)
        ):
            yield f"{path}: {key} is not the one in {trained / path}"
