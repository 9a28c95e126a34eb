"""What the serving rules ask about a whole model. A list holds the names that show a trait."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from ckpt.checks.serving import sentence_modules
from ckpt.checks.serving.sentence_modules import Module
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor
from ckpt.model import modelconfig, parameter_map, tokenizer
from ckpt.model.tokenizer import Tokenizer
from ckpt.store.checkpoint import Checkpoint

# A part of a multimodal model that is not its language model.
TOWER = re.compile(
    r"visual\.|(vision|audio)[._]|projector\.|^(model\.)?(mlp1|vit|vpm|connector|resampler)\."
)
CLASSIFIER_HEAD = re.compile(r"(^|\.)(score|classifier)\.(weight|bias)$")


@dataclass(frozen=True, eq=False)
class ModelTraits:
    checkpoint: Checkpoint
    with_values: bool  # whether tensors may be read, and not only their headers

    @property
    def config(self) -> Json:
        return self.checkpoint.config or {}

    @property
    def architecture(self) -> str:
        return modelconfig.architecture(self.config) or ""

    @property
    def quantization(self) -> str | None:
        return modelconfig.quantization(self.config)

    @property
    def vocabulary_size(self) -> int | None:
        return modelconfig.vocabulary_size(self.config)

    def tensors_like(self, pattern: str | re.Pattern[str]) -> list[str]:
        """List the tensors in whose names the pattern is found."""
        return [name for name in self.checkpoint.tensors if re.search(pattern, name)]

    def lacks(self, file_name: str) -> list[str]:
        """Name the file if the folder does not have it."""
        return [] if (self.checkpoint.folder / file_name).is_file() else [file_name]

    def layout_faults(self, *patterns: str) -> list[str]:
        """List what keeps a loader that opens files of these patterns from reading the model."""
        faults = [] if self.architecture else [f"no {filenames.CONFIG} that names an architecture"]
        stored = self.checkpoint.weights
        if self.checkpoint.is_sharded:
            faults.append("rank shards")
        elif stored and not any(
            Path(stored.name.removesuffix(".index.json")).match(p) for p in patterns
        ):
            faults.append(f"weights in {stored.name}")
        return faults

    @cached_property
    def embedding(self) -> LazyTensor | None:
        tensors = self.checkpoint.tensors
        found = parameter_map.input_embeddings({name: t.shape for name, t in tensors.items()})
        return tensors[found[0]] if len(found) == 1 else None

    @cached_property
    def stored_heads(self) -> list[str]:
        return [name for name in self.checkpoint.tensors if parameter_map.is_head(name)]

    @property
    def own_heads(self) -> list[str]:
        """The output heads that are no copy of the embedding."""
        if not self.with_values or self.embedding is None:
            is_untied = modelconfig.lookup(self.config, "tie_word_embeddings") is False
            return self.stored_heads if is_untied else []
        from ckpt.formats.values import same_values

        tensors = self.checkpoint.tensors
        return [n for n in self.stored_heads if not same_values(tensors[n], self.embedding)]

    @property
    def value_head(self) -> list[str]:
        """The head that TRL puts on a language model, for which the class has no place."""
        return self.tensors_like(r"^v_head\.") if self.architecture.endswith("CausalLM") else []

    @property
    def labels(self) -> int | None:
        """The rows of its classification head, if it has one."""
        tensors = self.checkpoint.tensors
        shapes = (tensors[name].shape for name in self.tensors_like(CLASSIFIER_HEAD))
        return next((shape[0] for shape in shapes if len(shape) == 2), None)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.folder)

    @property
    def missing_tokenizer(self) -> list[str]:
        if self.vocabulary_size is None or self.tokenizer.vocabulary_files():
            return []
        return [f"no {name}" for name in self.lacks("tokenizer.json")]

    @property
    def tokens_only_in_tokenizer_json(self) -> list[str]:
        """The added tokens that no other file lists, as when transformers 5 saved them."""
        folder = self.checkpoint.folder
        ids, _ = self.tokenizer.vocabulary  # which also proves that the files are well formed
        fast = jsonfile.read_optional(folder / "tokenizer.json") or {}
        own_size = len(fast.get("model", {}).get("vocab") or ids)
        listed = set(jsonfile.read_optional(folder / "added_tokens.json") or ())
        decoder = (jsonfile.read_optional(folder / tokenizer.CONFIG) or {}).get(
            "added_tokens_decoder"
        )
        listed.update(token["content"] for token in (decoder or {}).values())
        rows = self.vocabulary_size or 0
        return [token for token, n in ids.items() if own_size <= n < rows and token not in listed]

    @property
    def needs_remote_code(self) -> bool:
        """Whether its config class is its own, and the installed transformers has none for it."""
        auto_map = self.config.get("auto_map")
        if not isinstance(auto_map, dict) or "AutoConfig" not in auto_map:
            return False
        # Looking for the package's folder saves the seconds that importing transformers takes.
        spec = find_spec("transformers")
        package = str(self.config.get("model_type")).replace("-", "_")
        return not (
            spec
            and spec.origin
            and Path(spec.origin).with_name("models").joinpath(package).is_dir()
        )

    @cached_property
    def modules(self) -> list[Module]:
        return sentence_modules.read(self.checkpoint.folder)

    @property
    def dense_modules(self) -> list[Module]:
        return [module for module in self.modules if module.kind == "Dense"]

    @property
    def unusual_modules(self) -> list[str]:
        usual = ("Transformer", "Pooling", "Dense", "Normalize")
        return [module.kind for module in self.modules if module.kind not in usual]

    @property
    def unusual_pooling(self) -> list[str]:
        """The pooling modes, unless they are just one of mean, first token and last token."""
        usual = (["mean"], ["mean_tokens"], ["cls"], ["cls_token"], ["lasttoken"])
        modes = [m for each in self.modules if each.kind == "Pooling" for m in each.pooling_modes]
        return [] if modes in usual else modes
