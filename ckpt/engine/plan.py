"""Everything that an output folder will hold, settled before the first byte is written."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckpt import wording
from ckpt.engine.ledger import LedgerEntry
from ckpt.engine.recipes import Recipe
from ckpt.formats import filenames, jsonfile
from ckpt.formats.dtypes import DType
from ckpt.formats.source import Source
from ckpt.store.manifest import Manifest

DEFAULT_SHARD_BYTES = 5_000_000_000


@dataclass
class Plan:
    manifest: Manifest
    weight_files: dict[str, dict[str, Recipe]] = field(default_factory=dict)  # in writing order
    other_files: dict[str, bytes | Source] = field(default_factory=dict)
    ledger: tuple[LedgerEntry, ...] = ()

    def add_weights(
        self,
        stem: str,
        recipes: Mapping[str, Recipe],
        max_shard_bytes: int | None = None,
        *,
        in_source_order: bool = False,
    ) -> None:
        """Add them as `<stem>.safetensors`, or as Hugging Face shards with an index.

        `in_source_order` lets the hash of a source be computed in the one pass that reads it.
        """
        shards: list[list[str]] = [[]]
        filled = 0
        for name in sorted(recipes, key=wording.natural_order):
            if (
                max_shard_bytes
                and shards[-1]
                and filled + recipes[name].size_bytes > max_shard_bytes
            ):
                shards.append([])
                filled = 0
            shards[-1].append(name)
            filled += recipes[name].size_bytes
        homes = {}
        for number, names in enumerate(shards, 1):
            numbering = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
            file = f"{stem}{numbering}.safetensors"
            # Wide dtypes first keeps every tensor aligned. Copies first keeps the disk busy
            # while torch is still importing.
            names.sort(key=lambda name: bool(recipes[name].updates))
            if in_source_order:
                names.sort(
                    key=lambda name: [
                        (e.path or Path(), e.offset) for e in recipes[name].source.extents
                    ]
                )
            names.sort(key=lambda name: -recipes[name].dtype.bits)
            self.weight_files[file] = {name: recipes[name] for name in names}
            homes.update(dict.fromkeys(names, file))
        if len(shards) > 1:
            total = sum(recipe.size_bytes for recipe in recipes.values())
            index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(homes.items()))}
            self.other_files[f"{stem}.safetensors.index.json"] = jsonfile.encode(index)

    @property
    def recipes(self) -> list[Recipe]:
        return [recipe for file in self.weight_files.values() for recipe in file.values()]

    @property
    def dtype(self) -> DType:
        """The dtype of the largest float tensor."""
        return max(self.recipes, key=lambda r: (r.dtype.is_plain_float, r.size_bytes)).dtype

    @property
    def file_names(self) -> tuple[str, ...]:
        return (*self.weight_files, *sorted(self.other_files), filenames.MANIFEST)

    @property
    def weight_bytes(self) -> int:
        return sum(recipe.size_bytes for recipe in self.recipes)

    @property
    def size_bytes(self) -> int:
        others = self.other_files.values()
        return self.weight_bytes + sum(
            len(content) if isinstance(content, bytes) else content.size for content in others
        )
