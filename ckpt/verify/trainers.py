"""Settings that a trainer keeps in files of its own, or writes without having trained with them."""

from __future__ import annotations

import json
from pathlib import Path

import yaml

from ckpt.formats.jsonfile import Json
from ckpt.verify import settings

_SWIFT_2_ARGUMENTS = "sft_args.json"


def swift_arguments(folder: Path) -> Json:
    arguments = settings.read(folder / "args.json")
    if "swift_version" in arguments:
        return arguments
    return settings.read(folder / _SWIFT_2_ARGUMENTS)


def new_special_tokens(folder: Path) -> list[str]:
    tokens = swift_arguments(folder).get("new_special_tokens") or []
    return [tokens] if isinstance(tokens, str) else list(tokens)


def rope_scaling(folder: Path, trained_length: int | None) -> Json | None:
    """Read ms-swift's RoPE scaling, which may be an object, JSON text or just the method's name."""
    arguments = swift_arguments(folder)
    scaling = arguments.get("rope_scaling")
    if not isinstance(scaling, str):
        return scaling or None
    if scaling.lstrip().startswith("{"):
        return dict(json.loads(scaling))
    length = arguments.get("max_model_len") or arguments.get("max_length")
    if not (length and trained_length):
        return {"type": scaling}
    factor = float(-(-length // trained_length))
    return {"type": scaling, "factor": factor, "original_max_position_embeddings": trained_length}


def writes_own_generation_defaults(folder: Path) -> bool:
    """ms-swift 2 saves its own sampling defaults with every adapter."""
    return (folder / _SWIFT_2_ARGUMENTS).is_file()


def writes_own_tokenizer_defaults(folder: Path) -> bool:
    """LLaMA-Factory saves its own padding side and length limit with every adapter."""
    card = folder / "README.md"
    has_tag = card.is_file() and b"llama-factory" in card.read_bytes()
    return has_tag or any((f / "trainer_log.jsonl").is_file() for f in (folder, folder.parent))


def llama_factory_rope(folder: Path, trained_length: int | None) -> Json | None:
    """Work out the scaling that LLaMA-Factory's web interface recorded for the run."""
    folders = (folder, folder.parent) if folder.name.startswith("checkpoint") else (folder,)
    files = [each / "training_args.yaml" for each in folders]
    arguments = next((yaml.safe_load(f.read_bytes()) for f in files if f.is_file()), None) or {}
    method, length = arguments.get("rope_scaling"), arguments.get("cutoff_len", 2048)
    if method in (None, "none") or not trained_length or length <= trained_length:
        return None
    original = {"original_max_position_embeddings": trained_length}
    extras = {"linear": {}, "llama3": {**original, "low_freq_factor": 1, "high_freq_factor": 4}}
    factor = float(-(-length // trained_length))
    return {"rope_type": method, "factor": factor, **extras.get(method, original)}
