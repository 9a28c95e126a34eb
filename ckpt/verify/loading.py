"""A folder as a model that transformers builds in fp32, with its matrices left on disk."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ckpt.verify import deferred, quantized, weight_files
from ckpt.verify.deferred import Deferred
from ckpt.verify.weight_files import Tensors

# Earlier versions copy each tensor into a model that is already in memory.
IS_TRANSFORMERS_5 = int(transformers.__version__.partition(".")[0]) >= 5
_SERIAL_SWITCH = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass(frozen=True)
class Loaded:
    model: Any
    dtype: torch.dtype  # in which most of it is stored
    stored: dict[str, torch.dtype]  # by the name in memory
    missing: frozenset[str]  # what the files lack, or hold in another shape
    tensors: Tensors  # by the name in the files
    unused: Tensors  # what the files hold and the model has no place for
    folder: Path

    def dtype_of(self, name: str) -> torch.dtype:
        return self.stored.get(name, self.dtype)


def load(folder: Path, cls: Any, config: Any) -> Loaded:
    tensors = weight_files.read_model(folder)
    if scheme := quantized.settings_of(folder, tensors):
        tensors = quantized.dequantize(tensors, scheme, _conv1d_weights(cls, config))
    model, info = from_tensors(cls, config, tensors)
    mismatched = {each if isinstance(each, str) else each[0] for each in info["mismatched_keys"]}
    missing, state = frozenset(info["missing_keys"]) | mismatched, model.state_dict()

    sources = {name: t.source for name, t in state.items() if isinstance(t, Deferred)}
    stored = {name: source.stored for name, source in sources.items()}
    if IS_TRANSFORMERS_5:
        used = {key for source in sources.values() for key in source.keys}
        unused = tensors.keys() - used - state.keys()
    else:
        stored = {name: tensors[name].dtype for name in state.keys() & tensors.keys()}
        unused = set(info["unexpected_keys"]) & tensors.keys()
    read_small_tensors(model)
    dtype = weight_files.main_dtype(tensors)
    left = {
        key: tensors[key]
        for key in sorted(unused)
        if not quantized.is_made_up(key, tensors[key], scheme)
    }
    return Loaded(model.eval(), dtype, stored, missing, tensors, left, folder)


def from_tensors(cls: Any, config: Any, tensors: Tensors) -> tuple[Any, dict[str, Any]]:
    """Let transformers rename, fuse and tie the tensors, as it does for any user."""
    torch.manual_seed(0)
    with deferred.loading(), _in_this_thread():
        model, info = cls.from_pretrained(
            None,
            config=copy.deepcopy(config),
            state_dict=dict(tensors),
            torch_dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    return model.requires_grad_(False), info


def replace_tensors(model: Any, change: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    """Replace each parameter and stored buffer, keeping tied ones tied."""
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for name, old in model.state_dict(keep_vars=True).items():
        if not isinstance(old, torch.Tensor):
            continue
        if id(old) not in done:
            new = change(name, old)
            if new is not old and isinstance(old, torch.nn.Parameter):
                new = deferred.parameter(new)
            done[id(old)] = old, new
        if done[id(old)][1] is not old:
            set_tensor(model, name, done[id(old)][1])


def set_tensor(model: Any, name: str, tensor: torch.Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    setattr(model.get_submodule(path), leaf, tensor)


def read_small_tensors(model: Any) -> None:
    """Keep only matrices deferred, since models turn buffers and vectors into Python values."""

    def change(_name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_matrix = tensor.ndim > 1 and isinstance(tensor, torch.nn.Parameter)
        return tensor if is_matrix else deferred.whole(tensor)

    replace_tensors(model, change)


def fitted(config: Any, cls: Any) -> Any:
    """Take the section of a composite config that a class for one of its towers wants."""
    wanted = cls.config_class
    if wanted is None or type(config).__name__ == wanted.__name__:
        return config
    sections = (value for value in vars(config).values() if isinstance(value, wanted))
    return next(sections, config)


def _conv1d_weights(cls: Any, config: Any) -> list[str]:
    with torch.device("meta"):
        outline = cls(copy.deepcopy(config))
    conv1d = transformers.pytorch_utils.Conv1D
    return [f"{name}.weight" for name, m in outline.named_modules() if isinstance(m, conv1d)]


@contextlib.contextmanager
def _in_this_thread() -> Iterator[None]:
    """transformers' loading threads would not see `deferred.loading`, and would read everything."""
    before = os.environ.get(_SERIAL_SWITCH)
    os.environ[_SERIAL_SWITCH] = "1"
    try:
        yield
    finally:
        del os.environ[_SERIAL_SWITCH]
        if before is not None:
            os.environ[_SERIAL_SWITCH] = before
