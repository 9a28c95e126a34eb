"""Tokenized samples on disk: written once as a stream, and read by number in constant time."""

from __future__ import annotations

import itertools
import os
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import rows, samples
from ckpt_trainer.data.encoding import TARGET, Encoder, Rendered, Tokens
from ckpt_trainer.data.samples import BadSample
from ckpt_trainer.job import Note

# Where a sample's tokens start, how many there are, how many are targets; its file and line.
_RECORD = struct.Struct("<QIIIQ")
_BATCH = 512


@dataclass(frozen=True)
class Dataset:
    folder: Path
    size: int
    identity: str  # a hash of the samples, whatever file format or line endings they came in
    files: tuple[str, ...]
    longest: int  # the number of that sample
    targets: int

    def tokens(self, number: int) -> Tokens:
        start, length, *_ = self._record(number)
        return np.fromfile(self.folder / "tokens.bin", "<u4", length, offset=4 * start)

    def measure(self, numbers: Sequence[int]) -> tuple[int, int]:
        """Count the tokens and the targets of these samples."""
        records = [self._record(number) for number in numbers]
        return sum(record[1] for record in records), sum(record[2] for record in records)

    def describe(self, number: int) -> str:
        _, length, _, file, line = self._record(number)
        return f"{rows.place(Path(self.files[file]), line)} ({wording.count(length, 'token')})"

    def _record(self, number: int) -> tuple[int, ...]:
        with (self.folder / "index.bin").open("rb", buffering=0) as file:
            file.seek(number * _RECORD.size)
            return _RECORD.unpack(file.read(_RECORD.size))


@dataclass(frozen=True)
class Preparation:
    config: TrainConfig
    tokenizer: Any
    max_length: int
    vocabulary: int | None  # the rows of the model's embedding
    note: Note

    def prepare(self, files: Sequence[str], folder: Path, expected: str | None = None) -> Dataset:
        """Tokenize, unless that has been done. `expected` is the identity that a resume needs."""
        paths = [Path(file) for file in files]
        absent = [path for path in paths if not path.is_file()]
        summary = None
        if folder.is_dir() and not integrity.check(Checkpoint(folder, None, str(folder), folder)):
            summary = jsonfile.read(folder / "summary.json")
        if absent and summary and summary["inputs"]["names"] == [path.name for path in paths]:
            if summary["inputs"]["settings"] != self._settings():
                summary = None
            else:
                self.note(f"{absent[0]} is gone, so the run's tokenized copy of it is used.")
        elif absent or (summary and summary["inputs"] != self._inputs(paths)):
            summary = None
        if summary is None and absent:
            raise CkptError(
                "not-found", f"The data file {absent[0]} does not exist.", "Check the path."
            )
        if summary is None:
            if os.path.lexists(folder) and not ownership.is_as_written(folder):
                self.note(ownership.set_aside(folder, folder.name))
            with atomic.staged(folder, force=True) as staging:
                summary = self._write(paths, staging)
                _check_identity(paths, summary, expected)
                staging.commit(manifest.Manifest("data"))
        _check_identity(paths, summary, expected)
        for line in summary["report"]:
            self.note(line)
        return Dataset(
            folder,
            summary["samples"],
            summary["identity"],
            tuple(files),
            summary["longest"]["sample"],
            summary["targets"],
        )

    def _settings(self) -> Json:
        tokenizer = self.tokenizer
        described = repr(
            (sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, tokenizer.eos_token)
        )
        digest = new_hash(described.encode(errors="backslashreplace")).hexdigest()
        return {
            "tokenizer": digest,
            "max_length": self.max_length,
            "too_long": self.config.too_long,
            "columns": self.config.columns,
        }

    def _inputs(self, paths: list[Path]) -> Json:
        hashes = [file_hash(Source.at(path)) for path in paths]
        return {
            "names": [path.name for path in paths],
            "hashes": hashes,
            "settings": self._settings(),
        }

    def _write(self, paths: list[Path], staging: Staging) -> Json:
        sources, counts = [Source.at(path) for path in paths], Counter[str]()
        report: list[str] = []
        longest = {"sample": 0, "tokens": 0}
        identity, inputs, encoder = (
            new_hash(),
            self._inputs(paths),
            Encoder(self.tokenizer),
        )
        with staging.create("tokens.bin") as token_file, staging.create("index.bin") as index_file:
            for number, path in enumerate(paths):
                rendered = self._render(path, encoder, report)
                while batch := list(itertools.islice(rendered, _BATCH)):
                    kept, records = [], []
                    for (line, _), whole in zip(
                        batch, encoder.encode([each for _, each in batch]), strict=True
                    ):
                        tokens, is_long = whole[: self.max_length], len(whole) > self.max_length
                        targets = int(np.count_nonzero(tokens >= TARGET))
                        counts.update(rows=1, long=is_long)
                        if is_long and self.config.too_long == "drop":
                            continue
                        if not targets:
                            counts["idle"] += 1
                            continue
                        if (
                            self.vocabulary
                            and (highest := int((tokens & (TARGET - 1)).max())) >= self.vocabulary
                        ):
                            raise rows.bad_row(
                                path,
                                line,
                                f"its token {highest} has no row in the model's embedding",
                                "Use a model and a tokenizer that belong together.",
                            )
                        records.append(
                            _RECORD.pack(counts["tokens"], len(tokens), targets, number, line)
                        )
                        if len(tokens) > longest["tokens"]:
                            longest = {"sample": counts["samples"], "tokens": len(tokens)}
                        kept.append(tokens.astype("<u4").tobytes())
                        identity.update(len(tokens).to_bytes(4, "little") + kept[-1])
                        counts.update(samples=1, tokens=len(tokens), targets=targets)
                    token_file.write(b"".join(kept))
                    index_file.write(b"".join(records))
        for source in sources:  # or the hashes would vouch for other samples
            if not source.is_unchanged:
                raise changed(source.path)
        fate = "dropped" if self.config.too_long == "drop" else "cut"
        tally = (
            f"{wording.count(counts['rows'], 'sample')}: {counts['long']:,} longer than "
            f"{self.max_length:,} tokens ({fate}), {counts['idle']:,} left with no target "
            "(dropped)"
        )
        names = wording.some(path.name for path in paths)
        if not counts["samples"]:
            fix = "Check that the rows have answers, and that max_length leaves room for them."
            raise CkptError(
                "nothing-to-train", f"No sample of {names} has a target token. Of {tally}.", fix
            )
        report.append(
            f"{names}: {tally}. {counts['samples']:,} remain, with {counts['targets']:,} targets "
            f"in {counts['tokens']:,} tokens."
        )
        summary = {
            "inputs": inputs,
            "samples": counts["samples"],
            "targets": counts["targets"],
            "longest": longest,
            "identity": identity.hexdigest(),
            "report": report,
        }
        staging.put("summary.json", jsonfile.encode(summary))
        return summary

    def _render(
        self, path: Path, encoder: Encoder, report: list[str]
    ) -> Iterator[tuple[int, Rendered]]:
        readings: dict[tuple[str, ...], dict[str, str]] = {}
        for line, row in rows.read(path):
            try:
                if (names := tuple(row)) not in readings:
                    readings[names] = samples.recognise(names, self.config.columns)
                    reading = _describe(path, names, readings[names], encoder)
                    if reading not in report and len(report) < 20:
                        report.append(reading)
                yield line, encoder.render(samples.interpret(row, readings[names]))
            except BadSample as error:
                raise rows.bad_row(path, line, *error.args) from None


def _describe(path: Path, names: Sequence[str], parts: dict[str, str], encoder: Encoder) -> str:
    used = ", ".join(
        name if name == part else f"{name} as the {part}" for part, name in parts.items()
    )
    ignored = sorted(name for name in names if name not in parts.values())
    text = f"{path.name}: reading {used}" + (
        f"; ignoring {wording.some(ignored, 6)}" if ignored else ""
    )
    if "text" not in parts and not encoder.has_template:
        text += ". The model has no chat template, so a newline joins prompt and response"
    return text + "."


def _check_identity(paths: list[Path], summary: Json, expected: str | None) -> None:
    if expected not in (None, summary["identity"]):
        raise CkptError(
            "data-changed",
            f"{wording.some(paths)} no longer gives the samples that the run was trained on: the "
            "data, the tokenizer or a setting such as max_length has changed. Samples would be "
            "repeated or skipped.",
            "Restore it, or start a new run with continue_from.\nTo go on regardless, add "
            "--allow data-changed",
        )
