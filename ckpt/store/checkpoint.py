"""One saved set of weights, with the files around it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ckpt.errors import CkptError, damaged
from ckpt.formats import dialects, filenames, hub, jsonfile, paths, weights
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks import shard_folders
from ckpt.formats.ranks.shards import Shards
from ckpt.formats.tensor import LazyTensor
from ckpt.store import kinds, manifest, weight_files
from ckpt.store.history import History
from ckpt.store.kinds import Kind
from ckpt.store.manifest import Training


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
    def at(cls, folder: Path) -> Checkpoint:
        found = weight_files.find(folder)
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
        if self.weights is None:
            return False
        return self.weights in self.named_shards or (
            self.weights.is_dir() and bool(self.shard_folders)
        )

    def as_sharded(self) -> Checkpoint:
        return self if self.is_sharded else replace(self, weights=self.shard_folders[0])

    @property
    def weight_files(self) -> list[Path]:
        if self.is_sharded and self.shards:
            return list(self.shards.files)
        return weights.files_of(self.weights) if self.weights else []

    @cached_property
    def tensors(self) -> dict[str, LazyTensor]:
        """Its tensors, with an adapter of another tool's as PEFT would have saved it."""
        return self.dialect.tensors(self._as_stored) if self.dialect else self._as_stored

    @cached_property
    def dialect(self) -> dialects.Dialect | None:
        if self.weights is None or self.is_sharded or self.weights.name in weights.MODEL_FILES:
            return None
        try:
            return dialects.identify(self._as_stored, self._adapter_config_as_stored)
        except CkptError:  # which whoever reads that file reports
            return None

    @cached_property
    def _as_stored(self) -> dict[str, LazyTensor]:
        if self.snapshot and self.snapshot.remote_weights:
            return self.snapshot.remote_weights[1]
        if self.weights is None:
            is_offline = bool(self.snapshot and self.snapshot.offline)
            raise weight_files.explain_absence(
                self.name, self.folder, self.home, is_offline=is_offline
            )
        if self.is_sharded and self.shards:
            return self._adapter_in_shards or self.shards.tensors
        if isinstance(self._stored, CkptError):
            raise self._stored
        return self._stored

    @cached_property
    def _stored(self) -> dict[str, LazyTensor] | CkptError:
        """The file's tensors or its refusal, which is cached too: a huge pickle takes seconds."""
        assert self.weights is not None
        try:
            return weights.read(self.weights)
        except CkptError as error:
            return error.with_traceback(None)

    @cached_property
    def _adapter_in_shards(self) -> dict[str, LazyTensor]:
        return kinds.adapter_in(self.shards) if self.shards and not self.with_frozen else {}

    @cached_property
    def config(self) -> Json | None:
        config = jsonfile.read_optional(self.folder / filenames.CONFIG)
        if config and isinstance(config.get("model_type"), list | dict):
            raise damaged(self.folder / filenames.CONFIG, "its model_type is no name")
        return config

    @cached_property
    def adapter_config(self) -> Json | None:
        stored = self._adapter_config_as_stored
        return self.dialect.config(self._as_stored, stored) if self.dialect else stored

    @cached_property
    def _adapter_config_as_stored(self) -> Json | None:
        own = jsonfile.read_optional(self.folder / filenames.ADAPTER_CONFIG)
        with contextlib.suppress(CkptError):  # shards that cannot be read are reported as such
            if own is None and self.is_sharded and self.shards:
                return self.shards.adapter_config
        return own

    @cached_property
    def manifest(self) -> manifest.Manifest | None:
        return manifest.read(self.folder)

    @property
    def training(self) -> Training | None:
        """Where it stands in its run, if our own trainer saved it."""
        return self.manifest.training if self.manifest else None

    @cached_property
    def history(self) -> History | None:
        return History.read(self.home)

    @cached_property
    def kind(self) -> Kind:
        if self.weights is None:
            return "empty"
        if filenames.is_adapter_file(self.weights.name) or self.dialect:
            return "adapter"
        try:
            tensors = self.tensors
        except CkptError:  # which the checks report
            tensors = None
        if not self.is_sharded:
            return kinds.of_file(self.weights, tensors)
        has_config = (self.folder / filenames.CONFIG).exists()
        is_adapter = (self.folder / filenames.ADAPTER_CONFIG).exists() and not has_config
        if (is_adapter and not self.with_frozen) or (tensors and self._adapter_in_shards):
            return "adapter"
        return "model" if has_config else "weights"

    @property
    def revision(self) -> str | None:
        return self.snapshot.folder.name if self.snapshot else None

    @property
    def lasting_name(self) -> str:
        """A name that still finds it from another working directory."""
        return self.name.partition("@")[0] if self.snapshot else str(paths.real(self.folder))
