"""One saved set of weights, with the files around it."""

from __future__ import annotations

import contextlib
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from ckpt.errors import CkptError, damaged
from ckpt.formats import filenames, hub, jsonfile, weights
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks import shard_folders
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import LazyTensor, Tensors
from ckpt.store import manifest
from ckpt.store.history import History
from ckpt.store.manifest import Training

Kind = Literal["model", "adapter", "weights", "empty"]

_LORA_A = re.compile(r"(.+)\.lora_(?:embedding_)?A(?:\.|$)")
_PEFT_OWN = re.compile(r"\.lora_|\.modules_to_save\.|\.trainable_tokens_delta")
_OTHER_TRAINERS_RESULTS = ("eval_results.json", "predict_results.json")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Nothing is read until it is asked for, and a faulty file raises `CkptError` only then."""

    folder: Path
    weights: Path | None  # the file or index that a loader would read, or a folder of shards
    name: str  # as the user would type it
    # Where the tokenizer and training state are: above `folder` for an adapter saved by name.
    home: Path
    snapshot: hub.Snapshot | None = None
    notes: tuple[str, ...] = ()  # how it was picked, where that was not as typed
    named_shards: tuple[Path, ...] = ()  # folders of rank files, where the user chose them
    with_frozen: bool = False  # whether shards of a LoRA run stand for the whole model

    @classmethod
    def at(cls, folder: Path, *, prefer_adapter: bool = False) -> Checkpoint:
        found = _find_weights(folder, prefer_adapter)
        if found != folder:
            return cls(folder, found, str(folder), folder)
        home = shard_folders.home_of(folder)
        return cls(home, folder, str(folder), home, named_shards=(folder,))

    @cached_property
    def shard_folders(self) -> tuple[Path, ...]:
        """Rank files: in place of whole weights, or beside them."""
        found = None if self.named_shards else shard_folders.find(self.home)
        return (found,) if found else self.named_shards

    @cached_property
    def shards(self) -> Shards | None:
        return shard_folders.read(self.shard_folders) if self.shard_folders else None

    @property
    def is_sharded(self) -> bool:
        """Whether its tensors come from the rank files."""
        return self.weights is not None and self.weights.is_dir() and bool(self.shard_folders)

    def as_sharded(self) -> Checkpoint:
        return self if self.is_sharded else replace(self, weights=self.shard_folders[0])

    @property
    def weight_files(self) -> list[Path]:
        if self.is_sharded and self.shards:
            return list(self.shards.files)
        return weights.files_of(self.weights) if self.weights else []

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        if self.snapshot and self.snapshot.remote_weights:
            return self.snapshot.remote_weights[1]
        if self.weights is None:
            raise self._no_weights()
        if self.is_sharded and self.shards:
            return self._adapter_in_shards or self.shards.tensors
        if isinstance(self._stored, CkptError):
            raise self._stored
        return self._stored

    @cached_property
    def _stored(self) -> dict[str, LazyTensor] | CkptError:
        """A refusal is kept too: several checks ask, and a huge pickle takes seconds to refuse."""
        assert self.weights is not None
        try:
            return weights.read(self.weights)
        except CkptError as error:
            return error.with_traceback(None)

    @cached_property
    def _adapter_in_shards(self) -> dict[str, LazyTensor]:
        """Empty unless the run trained a LoRA and nothing that an adapter could not hold."""
        assert self.shards is not None
        tensors, trained = self.shards.tensors, self.shards.trained
        if self.with_frozen or not any(map(_LORA_A.match, trained or tensors)):
            return {}
        if not holds_lora_inside(tensors):  # the frozen weights were left out, but not buffers
            buffers = self.shards.buffers
            return {n: t for n, t in tensors.items() if n not in buffers or _PEFT_OWN.search(n)}
        if trained is None or not all(_PEFT_OWN.search(n) or n.endswith(".bias") for n in trained):
            return {}
        return {n: t for n, t in tensors.items() if n in trained or _PEFT_OWN.search(n)}

    @cached_property
    def config(self) -> Json | None:
        config = jsonfile.read_optional(self.folder / filenames.CONFIG)
        if config and isinstance(config.get("model_type"), list | dict):
            raise damaged(self.folder / filenames.CONFIG, "its model_type is no name")
        return config

    @cached_property
    def adapter_config(self) -> Json | None:
        return jsonfile.read_optional(self.folder / filenames.ADAPTER_CONFIG)

    @cached_property
    def manifest(self) -> manifest.Manifest | None:
        return manifest.read(self.folder)

    @property
    def training(self) -> Training | None:
        """For a checkpoint of our own trainer."""
        return self.manifest.training if self.manifest else None

    @cached_property
    def history(self) -> History | None:
        return History.read(self.home)

    @cached_property
    def kind(self) -> Kind:
        if self.weights is None:
            return "empty"
        if filenames.is_adapter_file(self.weights.name):
            return "adapter"
        if self.is_sharded:
            return self._kind_of_shards()
        named_as_model = self.weights.name in weights.MODEL_FILES
        has_config = (self.folder / filenames.CONFIG).exists()
        try:
            with_lora = [name for name in self.tensors if ".lora_" in name]
        except CkptError:
            return "model" if named_as_model else "weights"
        if any(map(_LORA_A.match, with_lora)):
            if not has_config and (self.folder / filenames.ADAPTER_CONFIG).exists():
                return "adapter"
            if not holds_lora_inside(self.tensors) and 2 * len(with_lora) >= len(self.tensors):
                return "adapter"
        return "model" if named_as_model or has_config else "weights"

    def _kind_of_shards(self) -> Kind:
        has_config = (self.folder / filenames.CONFIG).exists()
        is_adapter = (self.folder / filenames.ADAPTER_CONFIG).exists() and not has_config
        with contextlib.suppress(CkptError):
            is_adapter = is_adapter or bool(self._adapter_in_shards)
        if is_adapter and not self.with_frozen:
            return "adapter"
        return "model" if has_config else "weights"

    @property
    def is_remote(self) -> bool:
        """Only the headers of its weights are here."""
        return bool(self.snapshot and self.snapshot.remote_weights)

    @property
    def revision(self) -> str | None:
        return self.snapshot.folder.name if self.snapshot else None

    @property
    def lasting_name(self) -> str:
        """A name that still finds it from another working directory."""
        return self.name.partition("@")[0] if self.snapshot else str(self.folder.resolve())

    def side_files(self) -> list[Path]:
        """Files beside an adapter that may hold trained weights, and that PEFT would ignore."""
        if self.weights is None or not filenames.is_adapter_file(self.weights.name):
            return []
        folders = dict.fromkeys([self.folder, self.home, self.home / "extra_states"])
        found = [file for folder in folders if folder.is_dir() for file in sorted(folder.iterdir())]
        known = (filenames.is_hidden, filenames.is_training_state, filenames.is_model_weights)
        return [
            file
            for file in found
            if filenames.may_hold_tensors(file.name)
            and not file.is_dir()
            and not any(test(file.name) for test in known)
            and (file.parent.name == "extra_states" or not filenames.is_adapter_file(file.name))
        ]

    def _no_weights(self) -> CkptError:
        message = f"{self.name} holds no weight file."
        fix = "Give the folder that holds model.safetensors or adapter_model.safetensors."
        if self.snapshot and self.snapshot.offline:
            message = f"The Hub cannot be reached, and the cache lacks the weights of {self.name}."
            fix = "Try again with a connection, or give the path of a local copy."
        elif shards := sorted(self.folder.glob("*-of-[0-9]*.*")):
            message = f"{self.name} holds shards such as {shards[0].name}, but not their index."
            return CkptError("index-mismatch", message, "Copy the .index.json file as well.")
        elif files := _loose_weight_files(self.folder):
            message = f"{self.name} holds {len(files)} weight files, none under a standard name."
            fix = f"Name the one that you mean, such as {files[0]}."
        elif not (self.home / "train_results.json").exists() and any(
            (self.home / name).exists() for name in _OTHER_TRAINERS_RESULTS
        ):
            message += " It has only evaluation results: the run had do_train off."
            fix = "Train with do_train on, or give the folder of the run that trained."
        elif (self.folder / filenames.ADAPTER_CONFIG).exists():
            message += " It has an adapter's config, so the save or the copy stopped early."
            fix = "Copy adapter_model.safetensors too, or use an earlier checkpoint."
        return CkptError("no-weights", message, fix)


def holds_lora_inside(tensors: Tensors) -> bool:
    """Whether most LoRA layers come with the frozen weight that they wrap."""
    modules = {match[1] for name in tensors if (match := _LORA_A.match(name))}
    # Only numbered layers count: PEFT saves the frozen embedding and head on purpose.
    modules = {module for module in modules if re.search(r"\.[0-9]+\.", module)}
    wrapped = [
        module
        for module in modules
        if f"{module}.base_layer.weight" in tensors or f"{module}.weight" in tensors
    ]
    return 2 * len(wrapped) > len(modules)


def _find_weights(folder: Path, prefer_adapter: bool) -> Path | None:
    model = weights.standard(folder, weights.MODEL_FILES)
    adapter = weights.standard(folder, weights.ADAPTER_FILES)
    if adapter and (prefer_adapter or not (folder / filenames.CONFIG).exists()):
        return adapter
    if model or adapter:
        return model or adapter
    if shards := shard_folders.find(folder):
        return shards
    loose = _loose_weight_files(folder)
    # With an adapter's config, one stray file is a side file and the adapter itself is missing.
    alone = len(loose) == 1 and not (folder / filenames.ADAPTER_CONFIG).exists()
    return loose[0] if alone and "-of-" not in loose[0].name else None


def _loose_weight_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.iterdir())
        if filenames.may_hold_tensors(file.name)
        and not (filenames.is_hidden(file.name) or filenames.is_training_state(file.name))
        and file.is_file()
    ]
