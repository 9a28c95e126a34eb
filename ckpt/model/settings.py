"""Comparing saved settings by what they mean, whichever version of a library spelled them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ckpt.engine.ledger import State
from ckpt.formats import filenames
from ckpt.formats.jsonfile import Json
from ckpt.model import tokenizer

PROCESSOR = "processor_config.json"

_OF_THE_LOAD = "it describes how training loaded or saved the model"
_BY_THE_TENSORS = "the tensors settle it"
_LAYOUT = "it is how one version of transformers lays the file out"
_OF_A_CALL = "it is left over from the last call in training"
# Keys that are no part of a trained model, by file and by reason. So is any that starts with "_".
_NOISE = {
    filenames.CONFIG: {
        _OF_THE_LOAD: """
            attn_implementation auto_map compression_config dtype gradient_checkpointing
            keys_to_ignore_at_inference quantization_config torch_dtype transformers_version
            unsloth_fixed unsloth_version use_cache
            """,
        _BY_THE_TENSORS: "architectures model_type tie_word_embeddings vocab_size",
    },
    filenames.GENERATION_CONFIG: {_OF_THE_LOAD: "transformers_version use_cache"},
    tokenizer.CONFIG: {
        _OF_THE_LOAD: """
            auto_map from_slow is_local local_files_only merges_file name_or_path processor_class
            special_tokens_map_file tokenizer_file use_fast vocab_file
            """,
        _LAYOUT: "backend model_specific_special_tokens tokenizer_class",
        _OF_A_CALL: "max_length pad_to_multiple_of pad_token_type_id stride truncation_strategy",
    },
    PROCESSOR: {
        _OF_THE_LOAD: "auto_map device disable_grouping return_tensors",
        _LAYOUT: """
            feature_extractor_type image_processor_type processor_class video_processor_type
            """,
    },
}
# What transformers 4 spells out in every config, and transformers 5 in none.
GENERATION_DEFAULTS: Json = {
    "assistant_confidence_threshold": 0.4,
    "assistant_lookbehind": 10,
    "encoder_repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "max_length": 20,
    "num_assistant_tokens": 20,
    "num_assistant_tokens_schedule": "constant",
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "target_lookbehind": 10,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
}


@dataclass(frozen=True)
class Difference:
    """A setting that is spelled differently in two files."""

    key: str
    before: Any
    after: Any
    state: State
    reason: str


def noise_reason(kind: str, key: str) -> str | None:
    """Say why a key of this kind of file is no part of a trained model, if it is not."""
    reasons = (reason for reason, keys in _NOISE.get(kind, {}).items() if key in keys.split())
    return _OF_THE_LOAD if key.startswith("_") else next(reasons, None)


def compare(
    kind: str, saved: Json, current: Json, means_the_same: Callable[[str], bool]
) -> Iterator[Difference]:
    """Classify each saved setting that differs. `means_the_same` is asked last, as it is slow."""
    for key, value in saved.items():
        before = current.get(key)
        if value == before:
            continue
        if reason := noise_reason(kind, key.rpartition(".")[2]):
            yield Difference(key, before, value, "noise", reason)
        elif means_the_same(key):
            yield Difference(key, before, value, "same", "it spells out what the base means")
        else:
            yield Difference(key, before, value, "used", "the adapter was trained with it")


def is_generation_default(key: str, value: Any) -> bool:
    return bool(value == GENERATION_DEFAULTS[key]) if key in GENERATION_DEFAULTS else not value


def assign(settings: Json, dotted: str, value: Any) -> None:
    """Set a key that may reach into sections, which are made where they are absent."""
    *path, key = dotted.split(".")
    for name in path:
        if not isinstance(settings.get(name), dict):
            settings[name] = {}
        settings = settings[name]
    settings[key] = value


def get(settings: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def spelled(value: Any) -> str:
    """Spell a value short enough for a message."""
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 100 else f"{text[:96]} ..."
