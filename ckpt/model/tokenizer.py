"""What a folder's tokenizer files say, whichever version of transformers laid them out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text

CONFIG = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
# These override one another, so they only make sense as the set that one save wrote.
SETTINGS_FILES = (CONFIG, "tokenizer.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILES = (TEMPLATE, "chat_template.json", "additional_chat_templates")
VOCABULARY_PATTERNS = (
    "tokenizer.json",
    "*vocab*",
    "merges.txt",
    "*.model",
    "*.model.v*",
    "*.spm",
    "*.tiktoken",
    "tekken.json",
    "bpe.codes",
)


@dataclass(frozen=True, eq=False)
class Tokenizer:
    folder: Path

    @property
    def exists(self) -> bool:
        return any((self.folder / name).is_file() for name in (CONFIG, "tokenizer.json"))

    def vocabulary_files(self) -> list[Path]:
        return sorted(
            {file for pattern in VOCABULARY_PATTERNS for file in self.folder.glob(pattern)}
        )

    @cached_property
    def config(self) -> Json:
        return self._json(CONFIG)

    @cached_property
    def vocabulary(self) -> tuple[dict[str, int], bool]:
        """Token ids, and whether those are all: a SentencePiece model shows only added tokens."""
        fast = self._json("tokenizer.json")
        try:
            listed = fast.get("model", {}).get("vocab") or self._json("vocab.json")
            if isinstance(listed, list):  # Unigram: (token, score) in the order of the ids
                listed = {entry[0]: index for index, entry in enumerate(listed)}
            ids = {**listed, **self._json("added_tokens.json")}
            for number, token in (self.config.get("added_tokens_decoder") or {}).items():
                ids[token["content"]] = int(number)
            ids.update({token["content"]: token["id"] for token in fast.get("added_tokens") or ()})
        except (AttributeError, KeyError, IndexError, TypeError, ValueError):
            message = f"The tokenizer files in {self.folder} do not list tokens and their ids."
            raise CkptError("file-corrupt", message, "Copy them again from the base.") from None
        return {token: n for token, n in ids.items() if type(n) is int}, bool(listed)

    @property
    def size(self) -> int:
        """The number of embedding rows that it needs."""
        ids = self.vocabulary[0]
        # Text-only Gemma 3 keeps the image placeholder of its siblings, with no row for it.
        placeholder = self.config.get("image_token")
        return max((n for token, n in ids.items() if token != placeholder), default=-1) + 1

    def special(self, role: str) -> str | None:
        """The token for a role such as "eos_token", where the files name one."""
        mapped = self._json("special_tokens_map.json").get(role)
        # transformers reads the map only for tokenizers from before added_tokens_decoder.
        first = [] if "added_tokens_decoder" in self.config else [mapped]
        for value in (*first, self.config.get(role), mapped):
            token = value.get("content") if isinstance(value, dict) else value
            if isinstance(token, str):
                return token
        return None

    @property
    def eos_id(self) -> int | None:
        token = self.special("eos_token")
        return self.vocabulary[0].get(token) if token else None

    @cached_property
    def templates(self) -> dict[str, str]:
        """Chat templates by name."""
        files = {"default": self.folder / TEMPLATE} | {
            file.stem: file for file in self.folder.glob("additional_chat_templates/*.jinja")
        }
        if files["default"].is_file():
            return {name: read_text(f) for name, f in files.items()}
        found: Any = self._json("chat_template.json").get("chat_template")
        found = found or self.config.get("chat_template")
        if isinstance(found, list):
            return {
                str(e.get("name")): str(e.get("template")) for e in found if isinstance(e, dict)
            }
        return {"default": found} if isinstance(found, str) else {}

    def _json(self, name: str) -> Json:
        return jsonfile.read_optional(self.folder / name) or {}


def stop_ids(*configs: Json | None) -> list[int]:
    """The end tokens of the first of these configs that has any."""
    for config in configs:
        value = (config or {}).get("eos_token_id")
        if ids := [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]:
            return ids
    return []
