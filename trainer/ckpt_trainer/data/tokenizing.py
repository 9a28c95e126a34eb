"""Rows as a stream of tokenized samples, with an account of what happened to them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckpt import wording
from ckpt.errors import CkptError
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import columns, rows
from ckpt_trainer.data.cells import BadSample, without_nulls
from ckpt_trainer.data.concerns import Concern, Concerns
from ckpt_trainer.data.encoding import Encoder, Encoding
from ckpt_trainer.data.first_encoding import FirstEncoder
from ckpt_trainer.data.pictures import Picture, Size
from ckpt_trainer.data.pieces import TARGET, Tokens
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.tasks import Encoded, Rendered, Task

_BATCH = 256
_MOST_READINGS = 20


@dataclass(frozen=True)
class TokenRules:
    """All that decides which tokens a row gives."""

    config: TrainConfig
    tokenizer: Any
    max_length: int
    vocabulary: int | None  # the rows of the model's embedding
    stops: Collection[str]  # the tokens at which its generation ends
    encoding: Encoding
    task: Task = field(default_factory=Task)


class Tokenized(NamedTuple):
    tokens: Tokens
    targets: int
    file: int
    line: int
    images: tuple[Picture, ...] = ()
    image_tokens: int = 0


class Tokenizing:
    """One pass over the rows. Its counts and warnings are complete when the pass has ended."""

    def __init__(self, rules: TokenRules, selection: Selection) -> None:
        self._rules, self._selection = rules, selection
        self._is_first = rules.encoding.version == 1
        self._encoder: Any = (
            FirstEncoder(rules.tokenizer, rules.encoding.day)
            if self._is_first
            else Encoder(rules.tokenizer, rules.config, rules.stops, rules.encoding.day)
        )
        self._concerns = Concerns()
        self._readings: list[str] = []
        self.counts = Counter[str]()
        self._heaviest: Tokenized | None = None

    def samples(self) -> Iterator[Tokenized]:
        rendered, counts = self._render(), self.counts
        while batch := list(itertools.islice(rendered, _BATCH)):
            encoded = self._rules.task.encode([each for _, each in batch], self._encoder.encode)
            for (file, each), whole in zip(batch, encoded, strict=True):
                if sample := self._kept(whole, file, each.line):
                    counts.update(images=len(sample.images), image_tokens=sample.image_tokens)
                    if sample.image_tokens > (self._heaviest.image_tokens if self._heaviest else 0):
                        self._heaviest = sample
                    counts["samples"] += 1
                    counts["tokens"] += len(sample.tokens)
                    counts["targets"] += sample.targets
                    yield sample
        if not counts["samples"]:
            message = f"No sample of {self._selection.title} has a target token. Of {self._tally}."
            fix = "Check that the rows have answers, and that max_length leaves room for them."
            raise CkptError("nothing-to-train", " ".join([message, *self.warnings]), fix)

    def is_first_example(self, sample: Tokenized) -> bool:
        place = rows.place(self._selection.names[sample.file], sample.line)
        return self._concerns.is_first_example(place)

    @property
    def heaviest_sizes(self) -> tuple[Size, ...]:
        """Those of the images in the sample that has the most tokens of images."""
        return tuple(each.size for each in self._heaviest.images) if self._heaviest else ()

    @property
    def warnings(self) -> list[str]:
        return self._concerns.warnings()

    @property
    def stop_ids(self) -> list[int]:
        """The tokens with which the answers end."""
        stops = filter(None, self._encoder.stop_tokens)
        return sorted(map(self._rules.tokenizer.convert_tokens_to_ids, stops))

    @property
    def report(self) -> list[str]:
        counts, title = self.counts, self._selection.title
        lines = list(self._readings)
        if counts["split"]:
            lines.append(
                f"{title}: the chat template rewrites earlier turns, so "
                f"{wording.count(counts['split'], 'row')} became {counts['parts']:,} samples. In "
                "each, an answer has the prompt that it would have at inference."
            )
        remain = f"{counts['samples']:,} remain, with {counts['targets']:,} targets"
        remain += f" in {counts['tokens']:,} tokens"
        if counts["images"]:
            images = wording.count(counts["images"], "image")
            remain += f", of which {counts['image_tokens']:,} stand for {images}"
        return [*lines, f"{title}: {self._tally}. {remain}."]

    @property
    def _tally(self) -> str:
        counts = self.counts
        fate = "dropped" if self._rules.config.too_long == "drop" else "cut"
        return (
            f"{wording.count(counts['made'], 'sample')}: {counts['long']:,} longer than "
            f"{self._rules.max_length:,} tokens ({fate}), {counts['idle']:,} left with no target "
            "(dropped)"
        )

    def _kept(self, encoded: Encoded, file: int, line: int) -> Tokenized | None:
        rules, kept = self._rules, self._rules.task.cut(encoded, self._rules.max_length)
        whole, tokens = encoded.tokens, kept.tokens
        if len(whole) > len(tokens):
            self.counts["long"] += 1
            if rules.config.too_long == "drop":
                self._notice(file, line, Concern.TOO_LONG, f"{rules.max_length:,}")
                return None
            if whole[len(tokens) :].max() >= TARGET:
                self._notice(file, line, Concern.CUT, f"{rules.max_length:,}")
        if not (targets := int(np.count_nonzero(tokens >= TARGET))):
            self.counts["idle"] += 1
            return None
        if rules.vocabulary and (highest := (tokens & (TARGET - 1)).max()) >= rules.vocabulary:
            raise rows.bad_row(
                self._selection.names[file],
                line,
                f"its token {highest} has no row in the model's embedding",
                "Use a model and a tokenizer that belong together.",
            )
        return Tokenized(tokens, targets, file, line, kept.images, sum(map(len, kept.spans)))

    def _notice(self, file: int, line: int, concern: Concern, detail: str = "") -> None:
        self._concerns.add(rows.place(self._selection.names[file], line), concern, detail)

    def _render(self) -> Iterator[tuple[int, Rendered]]:
        names, counts, task = self._selection.names, self.counts, self._rules.task
        has_false_nulls = [rows.is_columnar(name) and not self._is_first for name in names]
        readings: dict[tuple[object, ...], dict[str, str]] = {}
        for file, line, row in self._selection.rows():
            try:
                if (key := (file, *row)) not in readings:
                    readings[key] = self._recognise(tuple(row))
                    self._describe(file, tuple(row), readings[key])
                cells = without_nulls(row) if has_false_nulls[file] else row
                notice = functools.partial(self._notice, file, line)
                cells, origins = task.split(cells, readings[key], notice)
                made = self._encoder.render(cells, readings[key], notice, task.placeholder(origins))
            except BadSample as error:
                raise rows.bad_row(names[file], line, *error.args) from None
            counts["rows"] += 1
            counts["made"] += len(made) or 1
            counts["idle"] += not made
            if len(made) > 1:
                counts.update(split=1, parts=len(made))
            for sample in made:
                folder = self._selection.image_folders[file]
                yield file, Rendered(sample, origins, folder, names[file], line)

    def _recognise(self, present: Sequence[str]) -> dict[str, str]:
        given = self._rules.config.columns
        parts = columns.recognise(present, given)
        return (
            columns.with_images(parts, present, given) if self._rules.task.takes_images else parts
        )

    def _describe(self, file: int, names: Sequence[str], parts: dict[str, str]) -> None:
        used = (name if name == part else f"{name} as the {part}" for part, name in parts.items())
        text = f"{self._selection.short_names[file]}: reading {', '.join(used)}"
        if ignored := sorted(name for name in names if name not in parts.values()):
            text += f"; ignoring {wording.some(ignored, 6)}"
        if "text" not in parts and not self._rules.tokenizer.chat_template:
            text += ". The model has no chat template, so a newline joins prompt and response"
        if f"{text}." not in self._readings and len(self._readings) < _MOST_READINGS:
            self._readings.append(f"{text}.")
