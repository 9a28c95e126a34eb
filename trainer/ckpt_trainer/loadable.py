"""The part of a checkpoint that PEFT or transformers loads as it is."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch

from ckpt.engine.plan import DEFAULT_SHARD_BYTES, Plan
from ckpt.errors import CkptError
from ckpt.formats import dtypes, filenames, jsonfile
from ckpt.lora.updates import Recipe
from ckpt.ops import adapter_files
from ckpt.ops.companions import Companions
from ckpt.store import modelconfig, tokenizer
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer import tensors
from ckpt_trainer.config import TrainConfig
from ckpt_trainer.origin import CONTINUED, Origin
from ckpt_trainer.strategy import Replicated, compute_dtype


class Loadable:
    def __init__(
        self, strategy: Replicated, config: TrainConfig, folder: Path, origin: Origin
    ) -> None:
        """`folder` is what the model was loaded from. It may be gone by the time of a save."""
        model, self._config = strategy.model, config
        if config.is_lora:
            state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            state.update(_frozen_extras(model, config, state))
            files = {
                **adapter_files.companions_of(folder),
                filenames.ADAPTER_CONFIG: _adapter_config(model, origin),
            }
        else:
            # A tied weight is stored under its first name only.
            seen: dict[int, tuple[str, torch.Tensor]] = {}
            for name, tensor in model.state_dict().items():
                seen.setdefault(tensor.data_ptr() or -len(seen), (name, tensor))
            state = dict(seen.values())
            files = {
                n: f
                for n, f in Companions(Checkpoint.at(folder)).files.items()
                if not filenames.may_hold_tensors(n)
            }
            files[filenames.CONFIG] = _model_config(model, folder, compute_dtype(config))
        if config.chat_template:
            files[tokenizer.TEMPLATE] = config.chat_template.encode()
        self._files = {n: f if isinstance(f, bytes) else f.read_bytes() for n, f in files.items()}

        trained = {parameter.data_ptr(): name for name, parameter in strategy.parameters.items()}
        self._trained = {
            key: trained[t.data_ptr()] for key, t in state.items() if t.data_ptr() in trained
        }
        self._others = {key: tensor for key, tensor in state.items() if key not in self._trained}
        self._shapes = {key: tensor.shape for key, tensor in state.items()}
        if unsaved := sorted(strategy.parameters.keys() - self._trained.values()):
            message = f"{unsaved[0]} would be trained, and PEFT would not save it."
            raise CkptError("config-invalid", message, "Check the options under `lora`.")

    def copy_others(self) -> dict[str, torch.Tensor]:
        """Buffers, which a forward pass may change while a save is being written."""
        return {key: tensor.detach().to("cpu", copy=True) for key, tensor in self._others.items()}

    def add_to(
        self, plan: Plan, masters: Mapping[str, torch.Tensor], others: Mapping[str, torch.Tensor]
    ) -> None:
        dtype = torch.float32 if self._config.is_lora else compute_dtype(self._config)
        weights = {
            key: tensors.lazy(masters[name].view(self._shapes[key]), dtype)
            for key, name in self._trained.items()
        }
        weights.update({key: tensors.lazy(tensor) for key, tensor in others.items()})
        recipes = {key: Recipe.copy_of(tensor) for key, tensor in weights.items()}
        if self._config.is_lora:
            plan.add_weights("adapter_model", recipes)
        else:
            plan.add_weights("model", recipes, DEFAULT_SHARD_BYTES)
        plan.other_files.update(self._files)

    def restore(self, strategy: Replicated, checkpoint: Checkpoint) -> None:
        for key, name in self._trained.items():
            if key not in checkpoint.tensors or checkpoint.tensors[key].shape != self._shapes[key]:
                raise other_parameters(checkpoint, name)
            tensors.fill(strategy.parameters[name], checkpoint.tensors[key])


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


def _frozen_extras(
    model: Any, config: TrainConfig, state: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """What a continued adapter brought besides its trainable tensors, such as a side file's."""
    if not config.continue_from:
        return {}
    brought = Checkpoint.at(Path(config.output_dir, filenames.PARENTS, CONTINUED)).tensors
    live = model.state_dict()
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
    settings["architectures"] = [type(model).__name__]
    if auto_map := jsonfile.read(folder / filenames.CONFIG).get("auto_map"):
        settings["auto_map"] = auto_map
    modelconfig.set_dtype(settings, dtypes.BY_NAME[str(dtype).removeprefix("torch.")])
    return jsonfile.encode(settings)
