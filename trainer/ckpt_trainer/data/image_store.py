"""Which images each stored sample has. Their pixels are not stored, but made for each batch.

`images.jsonl` has a line for each sample, and `images.idx` says where that starts. An image that
the data file itself holds is copied to `images.bin`, since no row can be read from there by number.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.store.atomic import Staging
from ckpt_trainer.data import pictures
from ckpt_trainer.data.cells import BadSample
from ckpt_trainer.data.tokenizing import Tokenized

_LINES, _INDEX, _COPIES = "images.jsonl", "images.idx", "images.bin"
_OFFSET = struct.Struct("<Q")
_READERS, _LINES_A_ROUND = 8, 1024


class ImageWriter:
    """Writes nothing until a sample has an image, so that samples of text are stored as ever."""

    def __init__(self, staging: Staging, stack: contextlib.ExitStack) -> None:
        self._staging, self._stack = staging, stack
        self._files: dict[str, Any] = {}
        self._sizes = dict.fromkeys((_LINES, _INDEX, _COPIES), 0)
        self.summary: Json | None = None

    def add(self, number: int, sample: Tokenized) -> None:
        if sample.images and not self._files:
            create, enter = self._staging.create, self._stack.enter_context
            self._files = {name: enter(create(name)) for name in self._sizes}
            self._append(_LINES, b"[]\n")
            self._append(_INDEX, bytes(number * _OFFSET.size))  # the samples so far share that line
        if not self._files:
            return
        listed = [
            {"hash": each.hash, "file": sample.file, "path": each.origin}
            if isinstance(each.origin, str)
            else {"hash": each.hash, "at": [self._append(_COPIES, each.origin), len(each.origin)]}
            for each in sample.images
        ]
        self._append(_INDEX, _OFFSET.pack(self._append(_LINES, f"{json.dumps(listed)}\n".encode())))
        if sample.images:
            self._note_extremes(number, sample)

    def _append(self, name: str, data: bytes) -> int:
        start = self._sizes[name]
        self._files[name].write(data)
        self._sizes[name] += len(data)
        return start

    def _note_extremes(self, number: int, sample: Tokenized) -> None:
        own = {"sample": number, "tokens": len(sample.tokens), "image_tokens": sample.image_tokens}
        before = self.summary or {"heaviest": own, "shortest": own}
        self.summary = {
            "heaviest": max(before["heaviest"], own, key=lambda each: each["image_tokens"]),
            "shortest": min(before["shortest"], own, key=lambda each: each["tokens"]),
        }


@dataclass(frozen=True)
class StoredImages:
    folder: Path
    roots: tuple[Path, ...]  # for each data file, the folder where its paths start
    heaviest: int  # the sample with the most tokens of images
    shortest: int  # among the samples that have an image

    @classmethod
    def at(cls, folder: Path, roots: tuple[Path, ...], summary: Json | None) -> StoredImages | None:
        if summary is None:
            return None
        return cls(folder, roots, summary["heaviest"]["sample"], summary["shortest"]["sample"])

    def has_any(self, number: int) -> bool:
        return bool(self._entries(number))

    def load(self, number: int) -> list[Any]:
        """Decode a sample's images, as long as they are what was tokenized."""
        images = []
        for entry in self._entries(number):
            if (data := self._content(entry)) is None:
                message = f"{self._name(entry)} has changed or gone since the run started."
                raise CkptError("data-changed", message, "Restore it, and resume the run.")
            images.append(pictures.decode(data, self._name(entry)))
        return images

    def first_changed(self) -> str | None:
        """Read every image file again, and name one that has changed or gone."""
        with ThreadPoolExecutor(_READERS) as pool:
            for entries in self._rounds():
                is_gone = pool.map(lambda entry: self._content(entry) is None, entries)
                if changed := next(itertools.compress(entries, is_gone), None):
                    return self._name(changed)
        return None

    def _rounds(self) -> Iterator[list[Json]]:
        with (self.folder / _LINES).open("rb") as file:
            while lines := list(itertools.islice(file, _LINES_A_ROUND)):
                yield [entry for line in lines for entry in json.loads(line) if "path" in entry]

    def _entries(self, number: int) -> list[Json]:
        (start,) = _OFFSET.unpack(self._read(_INDEX, number * _OFFSET.size, _OFFSET.size))
        with (self.folder / _LINES).open("rb") as file:
            file.seek(start)
            return list(json.loads(file.readline()))

    def _content(self, entry: Json) -> bytes | None:
        try:
            if "path" in entry:
                data = pictures.content(entry["path"], self.roots[entry["file"]])
            else:
                data = self._read(_COPIES, *entry["at"])
        except BadSample:
            return None
        return data if pictures.hash_of(data) == entry["hash"] else None

    def _name(self, entry: Json) -> str:
        is_file = "path" in entry
        return str(self.roots[entry["file"]] / entry["path"] if is_file else self.folder / _COPIES)

    def _read(self, name: str, start: int, length: int) -> bytes:
        with (self.folder / name).open("rb") as file:
            file.seek(start)
            return file.read(length)
