"""What the serving rules ask about an adapter. A list holds the names that show a trait."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from ckpt.adapters import adapter
from ckpt.adapters.adapter import LoraLayer
from ckpt.adapters.config import LoraConfig
from ckpt.checks.serving import sentence_modules
from ckpt.checks.serving.model_traits import CLASSIFIER_HEAD, TOWER, ModelTraits
from ckpt.checks.subject import Subject
from ckpt.formats import filenames, hub
from ckpt.formats.keys import Role
from ckpt.formats.tensor import LazyTensor
from ckpt.model import parameter_map
from ckpt.model.tokenizer import Tokenizer
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Stage, ids_of


@dataclass(frozen=True, eq=False)
class AdapterTraits:
    subject: Subject
    base: ModelTraits | None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.subject.checkpoint

    @cached_property
    def config(self) -> LoraConfig:
        return adapter.config_of(self.checkpoint)

    @property
    def base_repository(self) -> str | None:
        """The base that the config names, if that can be a Hub id."""
        return self.config.base if self.config.base and hub.parse(self.config.base) else None

    def switched_on(self, *keys: str) -> list[str]:
        """List those of these keys that the config sets."""
        return [key for key in keys if self.config.flag(key)]

    @property
    def other_method(self) -> list[str]:
        return [] if self.subject.is_lora else [self.config.method]

    def layout_faults(self, *file_names: str) -> list[str]:
        """List what keeps a loader that opens one of these files from reading the adapter."""
        faults = [] if self.checkpoint.adapter_config else [f"no {filenames.ADAPTER_CONFIG}"]
        stored = self.checkpoint.weights
        if self.checkpoint.is_sharded:
            faults.append("rank shards")
        elif stored and stored.name not in file_names:
            faults.append(f"weights in {stored.name}")
        elif any(key.adapter for key in self.subject.keys.values()):
            faults.append("the adapter's name in its keys")
        return faults

    @cached_property
    def layers(self) -> tuple[LoraLayer, ...]:
        """Its LoRA layers, also for variants that ckpt does not merge."""
        if not self.subject.is_lora:
            return ()
        return adapter.assemble(self.subject.name, self.config, self.subject.entries).layers

    def modules_like(self, pattern: str) -> list[str]:
        """List the modules with a LoRA in whose names the pattern is found."""
        modules = (layer.module for layer in self.layers if re.search(pattern, layer.module))
        return list(dict.fromkeys(modules))

    @property
    def largest_rank(self) -> int:
        """The largest rank that the config mentions, whether or not a layer has it."""
        ranks = [self.config.raw.get("r"), *(self.config.raw.get("rank_pattern") or {}).values()]
        return max((rank for rank in ranks if type(rank) is int), default=0)

    @property
    def embedding_lora(self) -> list[str]:
        return [layer.module for layer in self.layers if layer.is_embedding]

    @property
    def head_lora(self) -> list[str]:
        return self.modules_like(r"(^|\.)lm_head$")

    @property
    def fused_experts(self) -> list[LoraLayer]:
        return [layer for layer in self.layers if layer.module.endswith(".experts")]

    @property
    def towers(self) -> list[str]:
        """What it changes outside the language model, by LoRA or whole."""
        targets = (key.target for key in self.subject.keys.values())
        return list(dict.fromkeys(target for target in targets if TOWER.search(target)))

    @property
    def token_rows(self) -> list[str]:
        return [key.target for key in self.subject.keys.values() if key.role is Role.TOKENS]

    @property
    def whole_tensors(self) -> list[str]:
        """The tensors of the model itself that it holds, named as in its file."""
        if not self.subject.is_lora:
            return []
        return [key.stem for key in self.subject.keys.values() if key.role is Role.WHOLE]

    @property
    def classifier_head(self) -> list[str]:
        return [name for name in self.whole_tensors if CLASSIFIER_HEAD.search(name)]

    @property
    def labels(self) -> int:
        """The rows of the classification head that it brings, or 0."""
        heads = (t for key, t in self.subject.entries if CLASSIFIER_HEAD.search(key.stem))
        return max((head.shape[0] for head in heads if head.shape), default=0)

    @cached_property
    def added_rows(self) -> list[str]:
        """The embeddings and heads that have more tokens than the base."""
        size = self.base.vocabulary_size if self.base else None
        if size is None:
            return []
        rows = {name: tensor.shape[0] for name, tensor in self._embedding_copies.items()}
        for layer in self.layers:
            if parameter_map.is_embedding_or_head(layer.target):
                rows[layer.target] = layer.a.shape[1] if layer.is_embedding else layer.b.shape[0]
        return [name for name, count in rows.items() if count > size]

    @property
    def trained_embedding_copies(self) -> list[str]:
        """The weights under a LoRA on the embedding or head that differ from the base's."""
        base = self.base
        if base is None or not base.with_values:
            return []
        from ckpt.formats.values import same_values

        differing = []
        for name, saved in self._embedding_copies.items():
            original = base.embedding
            if parameter_map.is_head(name) and base.stored_heads:
                original = base.checkpoint.tensors[base.stored_heads[0]]
            if original is None or saved.shape != original.shape:
                continue
            # A copy that was rounded for training differs without having been trained.
            is_exact = saved.dtype == original.dtype or saved.dtype.bits > original.dtype.bits
            if is_exact and not same_values(saved, original):
                differing.append(name)
        return differing

    @cached_property
    def _embedding_copies(self) -> dict[str, LazyTensor]:
        return {
            key.target: tensor
            for key, tensor in self.subject.entries
            if key.role is Role.WHOLE
            and key.stem.endswith(".base_layer.weight")
            and parameter_map.is_embedding_or_head(key.target)
            and len(tensor.shape) == 2
        }

    @property
    def absent_stages(self) -> list[str]:
        """The earlier stages that it was trained on, and that the base's lineage lacks."""
        merged = ids_of(_recorded_stages(self.base.checkpoint) if self.base else ())
        earlier = _recorded_stages(self.checkpoint)[:-1]
        return [part.name for stage in earlier for part in stage.parts() if part.id not in merged]

    @property
    def rounded_matrices(self) -> list[str]:
        """The weights that were rounded to 4 bits under it, and that the base has unrounded."""
        own = _recorded_stages(self.checkpoint)[-1:]
        if not own or not own[0].quantization or (self.base and self.base.quantization):
            return []
        return list(own[0].quantization.matrices)

    @property
    def side_files(self) -> list[str]:
        return [file.name for file in adapter.side_files(self.checkpoint)]

    @property
    def own_modules(self) -> list[str]:
        """The sentence-transformers modules beside it that the base lacks, or that hold weights."""
        inherited = self.base.modules if self.base else []
        return [
            module.path
            for module in sentence_modules.read(self.checkpoint.home)
            if module.path and (module.kind == "Dense" or module not in inherited)
        ]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.home)

    @cached_property
    def tokenizer_changes(self) -> list[str]:
        """How the tokenizer that was saved beside it differs from the base's."""
        if self.base is None or not self.base.tokenizer.exists:
            return []
        own, original = self.tokenizer, self.base.tokenizer
        changes = []
        if own.templates and own.templates != original.templates:
            changes.append("chat template")
        if own.special("eos_token") not in (None, original.special("eos_token")):
            changes.append("end token")
        known, is_complete = original.vocabulary
        if is_complete and own.vocabulary[0].keys() - known.keys():
            changes.append("new tokens")
        return changes


def _recorded_stages(checkpoint: Checkpoint) -> tuple[Stage, ...]:
    return checkpoint.manifest.lineage.adapters if checkpoint.manifest else ()
