"""Tokenized samples on disk: written once as a stream, and read by number in constant time."""

from __future__ import annotations

import contextlib
import itertools
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpt import wording
from ckpt.checks import integrity
from ckpt.errors import CkptError, changed
from ckpt.formats import jsonfile
from ckpt.formats.checksums import file_hash, new_hash
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import Source
from ckpt.store import atomic, manifest, ownership
from ckpt.store.atomic import Staging
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.data import rows
from ckpt_trainer.data.image_store import ImageWriter, StoredImages
from ckpt_trainer.data.pieces import Tokens
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.tokenizing import Tokenizing, TokenRules
from ckpt_trainer.job import Note

# Where a sample's tokens start, how many there are, how many are targets; its file and line.
_RECORD = struct.Struct("<QIIIQ")
_SAMPLES_A_WRITE = 256


@dataclass(frozen=True)
class Dataset:
    folder: Path
    size: int
    identity: str  # a hash of the samples, whatever file format or line endings they came in
    files: tuple[str, ...]
    longest: int  # the number of that sample
    targets: int
    stop_ids: tuple[int, ...] = ()  # the tokens with which its answers end
    images: StoredImages | None = None  # if any sample has one

    def tokens(self, number: int) -> Tokens:
        start, length, *_ = self._record(number)
        return np.fromfile(self.folder / "tokens.bin", "<u4", length, offset=4 * start)

    def measure(self, numbers: Sequence[int]) -> tuple[int, int]:
        """Count the tokens and the targets of these samples."""
        records = [self._record(number) for number in numbers]
        return sum(record[1] for record in records), sum(record[2] for record in records)

    def describe(self, number: int) -> str:
        _, length, _, file, line = self._record(number)
        return f"{rows.place(self.files[file], line)} ({wording.count(length, 'token')})"

    def _record(self, number: int) -> tuple[int, ...]:
        with (self.folder / "index.bin").open("rb", buffering=0) as file:
            file.seek(number * _RECORD.size)
            return _RECORD.unpack(file.read(_RECORD.size))


@dataclass(frozen=True)
class Preparation:
    rules: TokenRules
    note: Note
    warn: Note

    def prepare(self, selection: Selection, folder: Path, expected: str | None = None) -> Dataset:
        """Tokenize, unless that has been done. `expected` is the identity that a resume needs."""
        summary = self._stored(selection, folder)
        images = summary and StoredImages.at(folder, selection.image_folders, summary.get("images"))
        changed_image = images.first_changed() if images else None
        if summary is None or changed_image:
            selection.check_present()
            if os.path.lexists(folder) and not ownership.is_as_written(folder):
                self.note(ownership.set_aside(folder, folder.name))
            with atomic.staged(folder, force=True) as staging:
                summary = self._write(selection, staging)
                _check_identity(selection, summary, expected, changed_image)
                staging.commit(manifest.Manifest("data"))
        _check_identity(selection, summary, expected)
        for line in summary["report"]:
            self.note(line)
        for line in summary.get("warnings", ()):
            self.warn(line)
        return Dataset(
            folder,
            summary["samples"],
            summary["identity"],
            selection.names,
            summary["longest"]["sample"],
            summary["targets"],
            tuple(summary.get("stop_ids", ())),
            StoredImages.at(folder, selection.image_folders, summary.get("images")),
        )

    def _stored(self, selection: Selection, folder: Path) -> Json | None:
        """Return the summary of the samples in `folder`, if they are whole and still apply."""
        if not folder.is_dir() or integrity.check(Checkpoint(folder, None, str(folder), folder)):
            return None
        summary = jsonfile.read(folder / "summary.json")
        inputs, absent = summary["inputs"], [p for p in selection.paths if not p.is_file()]
        if not absent:
            return summary if inputs == self._inputs(selection) else None
        if (inputs["names"], inputs["settings"]) != (
            selection.short_names,
            self._settings(selection),
        ):
            return None
        self.note(f"{absent[0]} is gone, so the run's tokenized copy of it is used.")
        return summary

    def _settings(self, selection: Selection) -> Json:
        rules, tokenizer, config = self.rules, self.rules.tokenizer, self.rules.config
        described = repr(
            (sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.eos_token)
        )
        settings = {
            "tokenizer": new_hash(described.encode(errors="backslashreplace")).hexdigest(),
            "max_length": rules.max_length,
            "too_long": config.too_long,
            "columns": config.columns,
            **selection.settings,
        }
        if rules.encoding.version == 1:
            return settings
        return settings | {
            "encoding": rules.encoding.identity(""),
            "train_on": config.train_on,
            "chat_template_kwargs": config.chat_template_kwargs,
            **rules.task.settings,
        }

    def _inputs(self, selection: Selection) -> Json:
        return {
            "names": selection.short_names,  # that of a dataset on the Hub has its commit
            "hashes": [file_hash(Source.at(path)) for path in selection.paths],
            "settings": self._settings(selection),
        }

    def _write(self, selection: Selection, staging: Staging) -> Json:
        sources, inputs = [Source.at(path) for path in selection.paths], self._inputs(selection)
        tokenizing, digest = Tokenizing(self.rules, selection), new_hash()
        longest, start = {"sample": 0, "tokens": 0}, 0
        samples = enumerate(tokenizing.samples())
        with contextlib.ExitStack() as stack:
            token_file = stack.enter_context(staging.create("tokens.bin"))
            index_file = stack.enter_context(staging.create("index.bin"))
            images = ImageWriter(staging, stack)
            while batch := list(itertools.islice(samples, _SAMPLES_A_WRITE)):
                kept, records = [], []
                for number, sample in batch:
                    tokens, targets, file, line, *_ = sample
                    records.append(_RECORD.pack(start, len(tokens), targets, file, line))
                    if len(tokens) > longest["tokens"]:
                        longest = {"sample": number, "tokens": len(tokens)}
                    kept.append(tokens.astype("<u4").tobytes())
                    digest.update(len(tokens).to_bytes(4, "little") + kept[-1])
                    digest.update("".join(each.hash for each in sample.images).encode())
                    images.add(number, sample)
                    start += len(tokens)
                token_file.write(b"".join(kept))
                index_file.write(b"".join(records))
        for source in sources:  # or the hashes would vouch for other samples
            if not source.is_unchanged:
                raise changed(source.path)
        summary = {
            "inputs": inputs,
            "samples": tokenizing.counts["samples"],
            "targets": tokenizing.counts["targets"],
            "longest": longest,
            "identity": self.rules.encoding.identity(digest.hexdigest()),
            "report": tokenizing.report,
            "warnings": tokenizing.warnings,
            "stop_ids": tokenizing.stop_ids,
            "images": images.summary,
            "heaviest_image_sizes": tokenizing.heaviest_sizes,
        }
        staging.put("summary.json", jsonfile.encode(summary))
        return summary


def _check_identity(
    selection: Selection, summary: Json, expected: str | None, image: str | None = None
) -> None:
    if expected not in (None, summary["identity"]):
        data = "the data, an image" if summary.get("images") else "the data"
        cause = (
            f"the image {image}"
            if image
            else f"{data}, the tokenizer or a setting such as max_length"
        )
        raise CkptError(
            "data-changed",
            f"{wording.some(selection.names)} no longer gives the samples that the run was "
            f"trained on: {cause} has changed. Samples would be repeated or skipped.",
            "Restore it, or start a new run with continue_from.\nTo go on regardless, add "
            "--allow data-changed",
        )
