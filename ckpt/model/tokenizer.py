"""What a folder's tokenizer files say, whichever version of transformers laid them out."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError, damaged
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text

CONFIG = "tokenizer_config.json"
FAST = "tokenizer.json"
SPECIAL_MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
SPECIAL_LISTS = ("additional_special_tokens", "extra_special_tokens")  # transformers 4 and 5
# These override one another, so they only make sense as the set that one save wrote.
SETTINGS_FILES = (CONFIG, FAST, SPECIAL_MAP, ADDED)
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
_STEPS = ("normalizer", "pre_tokenizer", "post_processor")
_TEXTS = ("Hello, World! It's 2024.", "café ﬁnds 3.14 日本語\nand a new line")


@dataclass(frozen=True, eq=False)
class Tokenizer:
    folder: Path

    @property
    def exists(self) -> bool:
        return any((self.folder / name).is_file() for name in (CONFIG, FAST))

    def file_names(self) -> list[str]:
        found = (*self.folder.glob("*"), *self.folder.glob("additional_chat_templates/*.jinja"))
        names = (file.relative_to(self.folder).as_posix() for file in found if file.is_file())
        return sorted(filter(is_tokenizer_file, names))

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
        fast = self._fast
        try:
            listed = fast.get("model", {}).get("vocab") or self._json("vocab.json")
            if isinstance(listed, list):  # Unigram: (token, score) in the order of the ids
                listed = {entry[0]: index for index, entry in enumerate(listed)}
            ids = {**listed, **self._json(ADDED)}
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
        mapped = self._json(SPECIAL_MAP).get(role)
        # transformers reads the map only for tokenizers from before added_tokens_decoder.
        first = [] if "added_tokens_decoder" in self.config else [mapped]
        for value in (*first, self.config.get(role), mapped):
            token = value.get("content") if isinstance(value, dict) else value
            if isinstance(token, str):
                return token
        return None

    @property
    def eos_id(self) -> int | None:
        return self.special_id("eos_token")

    def special_id(self, role: str) -> int | None:
        token = self.special(role)
        return self.vocabulary[0].get(token) if token else None

    @cached_property
    def settings(self) -> Json:
        """What the config says besides the vocabulary and the template, in one spelling."""
        elsewhere = ("added_tokens_decoder", "chat_template", *SPECIAL_LISTS)
        roles = [
            key for key in {**self._json(SPECIAL_MAP), **self.config} if key.endswith("_token")
        ]
        named = {role: token for role in roles if (token := self.special(role))}
        return {
            k: v for k, v in self.config.items() if k not in elsewhere and v is not None
        } | named

    @cached_property
    def pipeline(self) -> Json:
        """The steps around the vocabulary, where transformers 5 keeps `add_eos_token`."""
        return {step: self._fast.get(step) for step in _STEPS} if self._fast else {}

    def encodings(self) -> list[list[int]]:
        """Encode a few texts with `tokenizer.json`, to tell a new pipeline from a respelling."""
        import tokenizers

        try:
            loaded = tokenizers.Tokenizer.from_str(read_text(self.folder / FAST))
            loaded.no_padding()
            loaded.no_truncation()
            return [loaded.encode(*texts).ids for texts in (_TEXTS[:1], _TEXTS[1:], _TEXTS)]
        except Exception as error:  # the library raises nothing narrower
            raise damaged(self.folder / FAST, wording.cause(error)) from None

    @cached_property
    def _fast(self) -> Json:
        return self._json(FAST)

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


def is_tokenizer_file(name: str) -> bool:
    patterns = (*SETTINGS_FILES, *VOCABULARY_PATTERNS, "tokenization_*.py")
    is_at_top = "/" not in name and not filenames.may_hold_tensors(name)
    return is_template_file(name) or (is_at_top and any(fnmatchcase(name, p) for p in patterns))


def is_template_file(name: str) -> bool:
    return name.partition("/")[0] in TEMPLATE_FILES


def stop_ids(*configs: Json | None) -> list[int]:
    """The end tokens of the first of these configs that has any."""
    for config in configs:
        value = (config or {}).get("eos_token_id")
        if ids := [n for n in (value if isinstance(value, list) else [value]) if type(n) is int]:
            return ids
    return []
