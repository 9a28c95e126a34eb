"""What an adapter's folder holds: PEFT's two files, and trained weights beside them."""

from __future__ import annotations

import pickle
import re
from pathlib import Path

from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.verify import weight_files
from ckpt.verify.interface import Stage, reported_as, unavailable
from ckpt.verify.weight_files import Tensors

PREFIX = "base_model.model."
_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(base_model\.model|_orig_mod|_\w+_wrapped_module)\.")
_INSIDE_PEFT = re.compile(r"(?<![^.])(base_layer|token_adapter|modules_to_save\.[^.]+)\.")
_LIVE_NAME = re.compile(
    r"\.lora_[AB]\.[^.]+\.(weight|bias)$|\.lora_embedding_[AB]\.|\.(modules_to_save|original_module)\."
)


def peft_can_read(file: Path) -> bool:
    """Say whether PEFT would take this file, and find the keys and shapes that it writes."""
    path = file.with_name(_CONFIG)
    if (
        file != weights_file(file.parent)
        or not path.is_file()
        or jsonfile.has_byte_order_mark(path)
    ):
        return False
    config = jsonfile.read(path)
    if "peft_type" not in config or "swift_type" in config:
        return False
    try:
        tensors = weight_files.read(file)
    except pickle.UnpicklingError:  # it holds more than tensors, so PEFT refuses it too
        return False
    return bool(tensors) and all(
        key.startswith(PREFIX if config["peft_type"] == "LORA" else "base_model.")
        and not _WRAPPERS.search(key.removeprefix(PREFIX))
        and not _LIVE_NAME.search(key)
        and (tensor.ndim > 1 or not re.search(r"\.lora_[AB]\.weight$", key))
        for key, tensor in tensors.items()
    )


def loaded_folder(stage: Stage) -> Path:
    return stage.repaired or stage.adapter


def config(stage: Stage) -> Json:
    return jsonfile.read(loaded_folder(stage) / _CONFIG)


def tensors(stage: Stage) -> Tensors:
    file = weights_file(loaded_folder(stage))
    if file is None:
        raise unavailable(
            f"--verify needs PEFT to load {stage.adapter}, which has no {_WEIGHTS[0]}."
        )
    return weight_files.read(file)


def side_tensors(stage: Stage) -> dict[Path, Tensors]:
    """Read the weight files that a trainer saved beside the adapter, and that PEFT ignores."""
    if not stage.side_weights:
        return {}
    extra = stage.settings / "extra_states"
    folders = [f for f in dict.fromkeys([stage.adapter, stage.settings, extra]) if f.is_dir()]
    found = {}
    for file in (file for folder in folders for file in sorted(folder.iterdir())):
        is_weights = file.suffix in weight_files.SUFFIXES and file.is_file()
        is_model = file.name.startswith(("model.", "model-0", "pytorch_model"))
        is_main = is_model or filenames.is_adapter_file(file.name)
        is_state = filenames.is_hidden(file.name) or filenames.is_training_state(file.name)
        if is_weights and not is_state and (file.parent == extra or not is_main):
            with reported_as(unavailable, f"--verify cannot read {file}"):
                found[file] = {plain_name(k): t for k, t in weight_files.read(file).items()}
    return found


def plain_name(key: str) -> str:
    """Give the name that a saved tensor has in a model without wrappers."""
    return _INSIDE_PEFT.sub("", _WRAPPERS.sub("", key))


def weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
