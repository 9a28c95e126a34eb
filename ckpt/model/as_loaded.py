"""Settings as transformers holds them once loaded, with each class's defaults spelled out.

This only tells a default from a change. Where transformers cannot load something, the answer is
empty, and every difference then counts as a change. No code from a checkpoint runs.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckpt.formats.jsonfile import Json
from ckpt.model import architecture
from ckpt.model.libraries import quiet

_PROCESSOR_CLASS_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")


def config(settings: Json) -> Json:
    return _as_json(_attempt(lambda: architecture.load_config(settings).to_dict()))


def processor(settings: Json) -> Json:
    """Load the settings of an image or video processor, or of a feature extractor."""
    import transformers

    names = (str(settings[key]) for key in _PROCESSOR_CLASS_KEYS if settings.get(key))
    name = next(names, "").removesuffix("Fast")

    def load(cls: str) -> Any:
        return _attempt(lambda: getattr(transformers, cls).from_dict(dict(settings)).to_dict())

    return _as_json(load(f"{name}Pil") or load(name))  # the first needs no torchvision


def tokenizer(folder: Path) -> Any:
    import transformers

    load = transformers.AutoTokenizer.from_pretrained
    return _attempt(lambda: load(folder, trust_remote_code=False))


def _attempt(load: Callable[[], Any]) -> Any:
    with quiet():
        try:
            return load()
        except Exception:  # a constructor can raise anything
            return None


def _as_json(settings: Json | None) -> Json:
    return dict(json.loads(json.dumps(settings or {}, default=str)))
