"""A model's processor as transformers loads it, less the part for video that needs torchvision."""

from pathlib import Path
from typing import Any

from ckpt.formats import filenames, jsonfile

IMAGE_SETTINGS = "preprocessor_config.json"
FILES = ("processor_config.json", IMAGE_SETTINGS)


def without_video(folder: Path) -> Any:
    """Return the class whose `from_pretrained` loads the folder's processor."""
    from transformers import AutoProcessor
    from transformers.models.auto import processing_auto

    saved = [jsonfile.read_optional(folder / name) or {} for name in (*FILES, filenames.CONFIG)]
    usual = processing_auto.PROCESSOR_MAPPING_NAMES.get(saved[-1].get("model_type"))
    name = next(filter(None, (each.get("processor_class") for each in saved)), usual)
    whole = name and processing_auto.processor_class_from_name(name)
    if not hasattr(whole, "get_attributes") or "video_processor" not in whole.get_attributes():
        return AutoProcessor

    def attributes(_: type) -> list[str]:
        return [each for each in whole.get_attributes() if each != "video_processor"]

    return type(name, (whole,), {"get_attributes": classmethod(attributes)})
