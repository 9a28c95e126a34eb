"""Resuming a run that started with an earlier encoding, which it keeps."""

from __future__ import annotations

import dataclasses
import datetime
import heapq
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.store import atomic
from ckpt.store.manifest import Training
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import rows
from ckpt_trainer.data.encoding import Encoding
from ckpt_trainer.data.pieces import TARGET, Tokens
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.store import Dataset, Preparation
from ckpt_trainer.data.tokenizing import Tokenizing, TokenRules
from ckpt_trainer.job import Note

_NEWER_SETTINGS = (
    "train_on",
    "chat_template_kwargs",
    "new_special_tokens",
    "eos_token",
    "processor_kwargs",
    "load_in_4bit",
    "train_parts",
)
_COMPARED = "compared.txt"
_MOST_DAYS = 5
Place = tuple[int, int]  # a file's number, and a line


def as_started(config: TrainConfig, saved: Training | None) -> TrainConfig:
    """Return the config under which a run goes on as it started, and refuse what it would ignore.

    A run with the first encoding loaded any model as a plain causal one, without telling parts
    apart. An empty `train_parts` stands for that.
    """
    if saved is None or Encoding.of(saved.data).version > 1:
        if not config.train_parts:
            fix = "Name any of language_model, projector and tower."
            raise CkptError("config-invalid", "In the config, train_parts is empty.", fix)
        return config
    defaults = {each.name: each.default for each in dataclasses.fields(config)}
    for key in _NEWER_SETTINGS:
        if (value := getattr(config, key)) and value != defaults[key]:
            message = f"{config.output_dir} started with an older ckpt, which had no {key}."
            fix = "Leave that out, or start a new run with continue_from."
            raise CkptError("config-invalid", message, fix)
    return replace(config, train_parts=())


def prepare(preparation: Preparation, folder: Path, expected: str | None) -> Dataset:
    """Tokenize as the run did. It did not record the date that its template may print."""
    rules = preparation.rules
    *earlier, last = _possible_days(rules)

    def on(day: datetime.date) -> Dataset:
        dated = replace(preparation, rules=replace(rules, encoding=Encoding(1, day)))
        return dated.prepare(Selection(rules.config), folder, expected)

    for day in earlier:
        try:
            return on(day)
        except CkptError as error:
            if error.code != "data-changed":
                raise
    return on(last)


def warn_once(rules: TokenRules, warn: Note) -> None:
    """Say whether a new run would have other targets. A file records that this has been done."""
    record = Path(rules.config.output_dir, filenames.TOKENIZED, _COMPARED)
    if record.exists() or not all(path.is_file() for path in Selection(rules.config).paths):
        return
    if text := difference(rules):
        warn(text)
    try:
        atomic.replace_file(record, [f"{text or 'A new run has the same targets.'}\n".encode()])
    except OSError as error:
        raise atomic.write_failure(record, error) from error


def difference(rules: TokenRules) -> str | None:
    """Describe how the newest encoding differs on the run's data, if it does."""
    selection = Selection(rules.config)
    newest = replace(rules, encoding=replace(Encoding.newest(), day=rules.encoding.day))
    try:
        differing = _differing(_by_row(rules, selection), _by_row(newest, selection))
        if (first := next(differing, None)) is None:
            return None
        count = wording.count(1 + sum(1 for _ in differing), "row")
        today = f"have other targets in {count}, first at "
        today += f"{rows.place(selection.names[first[0]], first[1])}."
    except CkptError as error:
        today = f"stop: {error.message}"
    return (
        f"This run keeps the targets that an older ckpt gave it. A new run would {today} "
        "`ckpt train CONFIG --dry-run` with another output_dir shows them."
    )


def _possible_days(rules: TokenRules) -> list[datetime.date]:
    if "strftime_now" not in str(rules.tokenizer.chat_template):
        return [rules.encoding.day]
    entries = Path(rules.config.output_dir).iterdir()
    written = sorted({datetime.date.fromtimestamp(path.lstat().st_mtime) for path in entries})
    eve = written[0] - datetime.timedelta(days=1)  # tokenizing comes before the first file
    return list(dict.fromkeys([*written[:_MOST_DAYS], eve, rules.encoding.day]))


def _by_row(rules: TokenRules, selection: Selection) -> Iterator[tuple[Place, list[bytes]]]:
    samples = Tokenizing(rules, selection).samples()
    for place, made in itertools.groupby(samples, operator.attrgetter("file", "line")):
        yield place, [_through_last_target(sample.tokens) for sample in made]


def _through_last_target(tokens: Tokens) -> bytes:
    return tokens[: np.flatnonzero(tokens >= TARGET)[-1] + 1].tobytes()


def _differing(*streams: Iterator[tuple[Place, list[bytes]]]) -> Iterator[Place]:
    """Yield the rows that only one stream has, or that have other tokens in each."""
    for place, found in itertools.groupby(heapq.merge(*streams), operator.itemgetter(0)):
        versions = [tokens for _, tokens in found]
        if len(versions) == 1 or versions[0] != versions[1]:
            yield place
