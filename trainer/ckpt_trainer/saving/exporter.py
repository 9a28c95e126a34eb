"""The part of a checkpoint that PEFT or transformers loads as it is."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch

from ckpt.checks.guard import Guard
from ckpt.engine.plan import DEFAULT_SHARD_BYTES, Plan
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks.training_state import SavedState
from ckpt.formats.source import Source
from ckpt.formats.tensor import LazyTensor
from ckpt.model import modelconfig, tokenizer
from ckpt.model.settings import PROCESSOR
from ckpt.planning.companions import generation
from ckpt.planning.companions.collect import Companions
from ckpt.processors import IMAGE_SETTINGS
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Manifest
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.processor import Processor
from ckpt_trainer.setup.model import is_multimodal
from ckpt_trainer.setup.origin import CONTINUED, Origin
from ckpt_trainer.setup.vocabulary import Vocabulary
from ckpt_trainer.strategies import stored_weights, tensors
from ckpt_trainer.strategies.strategy import Strategy, compute_dtype

Files = Mapping[str, bytes | Source]


class WeightExporter:
    def __init__(
        self,
        strategy: Strategy,
        config: TrainConfig,
        folder: Path,
        origin: Origin,
        vocabulary: Vocabulary,
        processor: Processor | None,
    ) -> None:
        """`folder` is what the model was loaded from. It may be gone by the time of a save."""
        model, self._config = strategy.model, config
        live = model.state_dict(keep_vars=True)
        if config.is_lora:
            state = peft.get_peft_model_state_dict(model, live, save_embedding_layers=False)
            state.update(_frozen_extras(live, config, state))
            files = _tokenizer_files(folder)
            if origin.tokenizer_home:
                files = _with_tokenizer(files, _tokenizer_files(origin.tokenizer_home))
            files[filenames.ADAPTER_CONFIG] = _adapter_config(model, origin)
        else:
            # A tied weight is stored under its first name only.
            seen: dict[int, tuple[str, torch.Tensor]] = {}
            for name, tensor in live.items():
                seen.setdefault(id(tensor), (name, tensor))
            state = dict(seen.values())
            if is_multimodal(config, model.config.to_dict()):
                state = _as_the_base_names_them(state, model, folder)
            companions = Companions(Checkpoint.at(folder), Guard(), {})
            if origin.tokenizer_home:
                companions.take_tokenizer(Checkpoint.at(origin.tokenizer_home))
            every = companions.output.files
            files = {n: f for n, f in every.items() if not filenames.may_hold_tensors(n)}
            files[filenames.CONFIG] = _model_config(model, folder, compute_dtype(config))
        if vocabulary.files:
            files = _with_tokenizer(files, vocabulary.files)
        if stopping := _generation_config(files, folder, vocabulary.stop_ids):
            files[filenames.GENERATION_CONFIG] = stopping
        if config.chat_template:
            files[tokenizer.TEMPLATE] = config.chat_template.encode()
            files.pop("chat_template.json", None)  # which a processor would prefer
        if processor and processor.is_changed:
            files |= _image_settings(files, processor.settings)
        self._files = {n: f if isinstance(f, bytes) else f.read_bytes() for n, f in files.items()}

        trained = {id(parameter): name for name, parameter in strategy.parameters.items()}
        self._trained = {key: trained[id(t)] for key, t in state.items() if id(t) in trained}
        self._buffers: dict[str, torch.Tensor] = {}
        self._frozen: dict[str, torch.Tensor] = {}
        for key, tensor in state.items():
            if not isinstance(tensor, torch.nn.Parameter):
                self._buffers[key] = tensor
            elif key not in self._trained and (whole := strategy.whole(tensor)) is not None:
                self._frozen[key] = whole if config.is_lora else whole.to(compute_dtype(config))
        self._shapes = strategy.shapes
        if unsaved := sorted(strategy.parameters.keys() - self._trained.values()):
            message = f"{unsaved[0]} would be trained, and PEFT would not save it."
            raise CkptError("config-invalid", message, "Check the options under `lora`.")

    def copy_others(self) -> dict[str, torch.Tensor]:
        """Copy the buffers, which a forward pass may change while a save is being written."""
        copies = {key: each.detach().to("cpu", copy=True) for key, each in self._buffers.items()}
        return self._frozen | copies

    def plan(self, state: SavedState, others: Mapping[str, torch.Tensor]) -> Plan:
        """Plan the weights from the ranks' written slices, so that no rank holds the whole."""
        is_lora, plan = self._config.is_lora, Plan(Manifest("share"), other_files=dict(self._files))
        dtype = None if is_lora else tensors.stored_dtype(compute_dtype(self._config))
        recipes = {key: Recipe.copy_of(tensors.lazy(tensor)) for key, tensor in others.items()}
        for key, name in self._trained.items():
            recipes[key] = Recipe.cast(state.whole("master", name), dtype)
        if is_lora:
            plan.add_weights("adapter_model", recipes)
        else:
            plan.add_weights("model", recipes, DEFAULT_SHARD_BYTES)
        return plan

    def weights_in(self, checkpoint: Checkpoint) -> dict[str, LazyTensor]:
        """A checkpoint's loadable weights, by the names of the parameters."""
        stored = checkpoint.tensors
        for key, name in self._trained.items():
            if key not in stored or stored[key].shape != self._shapes[name]:
                raise other_parameters(checkpoint, name)
        return {name: stored[key] for key, name in self._trained.items()}


def other_parameters(checkpoint: Checkpoint, name: str) -> CkptError:
    message = (
        f"{checkpoint.name} and the model as it is now do not train the same parameters, such as "
        f"{name}."
    )
    return CkptError(
        "base-mismatch",
        message,
        "Resume with the model, and the versions of transformers and PEFT, that its ckpt.json "
        "lists.",
    )


def _as_the_base_names_them(state: dict[str, Any], model: Any, folder: Path) -> dict[str, Any]:
    """In memory, transformers 5 gives a multimodal model names that vLLM does not load."""
    keys = stored_weights.keys(model, Checkpoint.at(folder))
    if not state.keys() <= keys.keys():  # fused experts, for which those names must do
        return state
    return {keys[name]: tensor for name, tensor in state.items()}


def _image_settings(files: Files, settings: bytes) -> dict[str, bytes]:
    """Write them into each file from which transformers may read them."""
    combined = _json(files[PROCESSOR]) if PROCESSOR in files else {}
    if "image_processor" not in combined:
        return {IMAGE_SETTINGS: settings}
    combined["image_processor"] = json.loads(settings)
    return {IMAGE_SETTINGS: settings, PROCESSOR: jsonfile.encode(combined)}


def _json(file: bytes | Source) -> Json:
    return dict(json.loads(file)) if isinstance(file, bytes) else jsonfile.read(file.path)


def _tokenizer_files(folder: Path) -> dict[str, bytes | Source]:
    names = (*tokenizer.Tokenizer(folder).file_names(), filenames.GENERATION_CONFIG)
    return {name: Source.at(folder / name) for name in names if (folder / name).is_file()}


def _with_tokenizer(files: Files, other: Files) -> dict[str, bytes | Source]:
    """Replace the tokenizer's settings as a set, since its files override one another."""
    own = (*tokenizer.SETTINGS_FILES, *tokenizer.TEMPLATE_FILES)
    return {**{name: file for name, file in files.items() if not name.startswith(own)}, **other}


def _generation_config(files: Files, folder: Path, stop_ids: Sequence[int]) -> bytes | None:
    """Return generation settings that also stop at these tokens, unless the present ones do."""
    if not stop_ids:
        return None
    saved = files.get(filenames.GENERATION_CONFIG)
    settings = derived = generation.derived_from(jsonfile.read(folder / filenames.CONFIG))
    if saved is not None:
        settings = _json(saved)
    known = tokenizer.stop_ids(settings, derived)
    if not (added := [n for n in stop_ids if n not in known]):
        return None
    # With this flag, transformers 4 would let config.json overrule the file.
    settings.pop("_from_model_config", None)
    return jsonfile.encode({**settings, "eos_token_id": [*known, *added]})


def _frozen_extras(
    live: Mapping[str, Any], config: TrainConfig, state: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """What a continued adapter brought besides its trainable tensors, such as a side file's."""
    if not config.continue_from:
        return {}
    brought = Checkpoint.at(Path(config.output_dir, filenames.PARENTS, CONTINUED)).tensors
    if stray := sorted(brought.keys() - state.keys() - live.keys()):
        message = f"PEFT did not load {stray[0]} from {config.continue_from}."
        raise CkptError("adapter-unmatched", message, "Give it in `after`, which maps its names.")
    return {key: live[key] for key in brought if key not in state}


def _adapter_config(model: Any, origin: Origin) -> bytes:
    settings = json.loads(json.dumps(model.peft_config["default"].to_dict(), default=sorted))
    # With no base named, no other tool can silently put a later stage on the bare model.
    name, revision = (
        (None, None) if origin.has_stages else (origin.start.name, origin.start.revision)
    )
    return jsonfile.encode(
        {**settings, "base_model_name_or_path": name, "revision": revision, "inference_mode": True}
    )


def _model_config(model: Any, folder: Path, dtype: torch.dtype) -> bytes:
    settings = json.loads(model.config.to_json_string())
    # With this, transformers 4 would load it with eager attention.
    settings.pop("_attn_implementation_autoset", None)
    settings["architectures"] = [type(model).__name__]
    if auto_map := jsonfile.read(folder / filenames.CONFIG).get("auto_map"):
        settings["auto_map"] = auto_map
    modelconfig.set_dtype(settings, tensors.stored_dtype(dtype))
    return jsonfile.encode(settings)
