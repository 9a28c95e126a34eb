"""The model that was trained: the base in transformers, with each stage put on it by PEFT."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import peft
import torch

from ckpt import wording
from ckpt.verify import adapter_files, classes, deferred, folding, loading
from ckpt.verify.adapter_files import plain_name
from ckpt.verify.deferred import Deferred
from ckpt.verify.interface import Stage, reported_as, unavailable
from ckpt.verify.loading import Loaded
from ckpt.verify.weight_files import Tensors

_PREFIXES = (
    "lora_",
    "trainable_tokens_",
    *getattr(peft, "PEFT_TYPE_TO_PREFIX_MAPPING", {}).values(),
)
_ADAPTER_LEAF = re.compile(rf"\.({'|'.join(_PREFIXES)}).*")
_HEADS = ("classifier", "score", "qa_outputs", "classification_head")


class Reference:
    """Starts as the base, and changes in place as stages are added and folded in."""

    def __init__(self, base: Loaded) -> None:
        self.base, self.model = base, base.model
        self.merged: set[str] = set()  # the weights that a stage's update was added to
        self.homeless: dict[Path, Tensors] = {}  # side weights that the model has no place for

    def mark_missing(self, names: set[str]) -> None:
        """Fill parameters that the base lacks with NaN, which stays unless a stage saved them."""
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if name in names and parameter.is_floating_point():
                parameter.fill_(torch.nan)

    def add(self, stage: Stage) -> None:
        """Put a stage on the model, unmerged."""
        with reported_as(unavailable, f"--verify could not load {stage.adapter} with PEFT"):
            side, saved = adapter_files.side_tensors(stage), adapter_files.tensors(stage)
            named = {plain_name(key): tensor for key, tensor in saved.items()}
            part = self._trained_part(stage, {_ADAPTER_LEAF.sub(".weight", n) for n in named})
            everything = {k: t for tensors in (named, *side.values()) for k, t in tensors.items()}
            self._fit_vocabulary(everything)
            for file, tensors in side.items():
                if rest := self._assign(part, tensors):
                    self.homeless[file] = rest
            self._wrap(part, stage, named)

    def fold(self) -> None:
        self.merged |= folding.fold(self.model)

    def round(self, dtype_of: Callable[[str], torch.dtype]) -> None:
        loading.replace_tensors(self.model, lambda name, t: deferred.rounded(t, dtype_of(name)))

    def _wrap(self, part: Any, stage: Stage, saved: Tensors) -> None:
        folder = str(adapter_files.loaded_folder(stage))
        config = peft.PeftConfig.from_pretrained(folder)
        config.inference_mode = True
        config.megatron_config = None  # or PEFT imports the module that the config names
        init = getattr(config, "init_lora_weights", None)
        if isinstance(init, str) and (stage.base_is_residual or init not in ("pissa", "olora")):
            config.init_lora_weights = True  # or it changes the base once more, or wants data
        # A task makes PEFT demand a saved head, which transformers' own `add_adapter` never trains.
        if config.task_type not in classes.HEAD_TASKS or not _head_matrices(saved):
            config.task_type = None
        wrapped = peft.get_peft_model(part, config)
        result = wrapped.load_adapter(folder, folding.ADAPTER, torch_device="cpu")
        self.model.eval().requires_grad_(False)
        if skipped := [*result.unexpected_keys, *result.missing_keys]:
            raise unavailable(
                f"--verify compares with PEFT, and PEFT {peft.__version__} does not load all of "
                f"{stage.adapter}: it skips {wording.some(map(plain_name, skipped))}.",
                "Verify with the versions of transformers and PEFT that trained it, or merge "
                "without --verify.",
            )

    def _trained_part(self, stage: Stage, names: set[str]) -> Any:
        """Find the module that the adapter's names start from, such as a trunk or one tower."""
        recorded = classes.recorded(adapter_files.config(stage))
        parts = [m for m in self.model.modules() if hasattr(m, "base_model_prefix")]
        if self.model.base_model is self.model and self.model.base_model_prefix:
            holder = self.model  # for a bare trunk that was trained under a head
            for name in reversed(self.model.base_model_prefix.split(".")):
                inner, holder = holder, torch.nn.Module()
                holder.add_module(name, inner)
            parts.append(holder)

        def fit(part: Any) -> tuple[int, bool]:
            return len(names & part.state_dict().keys()), type(part).__name__ == recorded

        best = max(parts, key=fit)
        return best if fit(best)[0] else self.model  # PEFT translates older names itself

    def _fit_vocabulary(self, tensors: Tensors) -> None:
        """Resize the embeddings to the rows that a stage saved, as its script did."""
        layers = [embeddings(self.model), self.model.get_output_embeddings()]
        names = [n for n, m in self.model.named_modules() if any(m is each for each in layers)]
        if layers[0] is None:
            return
        for name in names:
            tail = name.rpartition(".")[2]
            for leaf, axis in (("weight", 0), ("lora_embedding_A", 1), ("lora_B.weight", 0)):
                matches = [key for key in tensors if f".{key}".endswith(f".{tail}.{leaf}")]
                key = matches[0] if len(matches) == 1 else f"{name}.{leaf}"
                if key not in tensors:
                    continue
                if tensors[key].shape[axis] != len(self.model.get_submodule(name).weight):
                    resize_vocabulary(self.model, tensors[key].shape[axis])
                    return

    def _assign(self, part: Any, tensors: Tensors) -> Tensors:
        """Put side weights in place of the base's, and return those that have no place."""
        rest = {}
        for key, tensor in tensors.items():
            places = (each.state_dict(keep_vars=True).get(key) for each in (part, self.model))
            place = next((each for each in places if each is not None), None)
            if place is not None and place.shape == tensor.shape:
                _overwrite(place, tensor)
            else:
                rest[key] = tensor
        if rest and loading.IS_TRANSFORMERS_5:  # they may have the names that the base's files use
            renamed, _ = loading.from_tensors(
                type(self.model), self.model.config, self.base.tensors | rest
            )
            state, placed = self.model.state_dict(keep_vars=True), set[str]()
            for name, tensor in renamed.state_dict().items():
                if isinstance(tensor, Deferred) and tensor.source.keys & rest.keys():
                    _overwrite(state[name], tensor)
                    placed |= tensor.source.keys
            rest = {key: tensor for key, tensor in rest.items() if key not in placed}
        return rest


def labels_of(stages: Sequence[Stage]) -> int | None:
    """Count the rows of the last task head that a stage saved."""
    rows = None
    for stage in stages:
        for tensors in (*adapter_files.side_tensors(stage).values(), adapter_files.tensors(stage)):
            # In a head of several layers, `dense` comes before the one that scores.
            if heads := _head_matrices(tensors):
                rows = len(heads[max(heads, key=lambda name: ("dense" not in name, name))])
    return rows


def embeddings(model: Any) -> Any:
    """Give the table of token embeddings, or None for a model that has none."""
    try:
        layer = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):
        return None
    return layer if isinstance(layer, torch.nn.Embedding) else None


def resize_vocabulary(model: Any, rows: int) -> None:
    head, was_tied = (
        model.get_output_embeddings(),
        getattr(model.config, "tie_word_embeddings", None),
    )
    if head is not None and head.weight is not embeddings(model).weight:
        model.config.tie_word_embeddings = False  # or it ties what an earlier stage untied
    for layer in filter(None, (embeddings(model), head)):
        old = layer.weight
        loading.replace_tensors(model, lambda _, t, old=old: deferred.whole(t) if t is old else t)  # type: ignore[misc]
    model.resize_token_embeddings(rows, mean_resizing=False)
    model.config.tie_word_embeddings = was_tied


def _head_matrices(tensors: Tensors) -> Tensors:
    return {
        name: tensor
        for name, tensor in zip(map(plain_name, tensors), tensors.values(), strict=True)
        if name.partition(".")[0] in _HEADS and tensor.ndim == 2 and not _ADAPTER_LEAF.search(name)
    }


def _overwrite(place: torch.Tensor, value: Deferred) -> None:
    if isinstance(place, Deferred):
        place.data = deferred.cast(value, place.dtype)
    else:
        place.copy_(deferred.whole(value))
