"""Whose tokenizer the output gets.

Trainers save it again unchanged, in a layout that older loaders may not read. So the base's stays,
byte for byte, unless a stage's would do something else.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from ckpt import wording
from ckpt.formats.checksums import same_bytes
from ckpt.formats.filenames import CONFIG
from ckpt.model import as_loaded, modelconfig, settings, tokenizer
from ckpt.model.settings import Difference
from ckpt.model.tokenizer import Tokenizer
from ckpt.planning.companions.folder import SAME, OutputFolder, check_template, spelled_changes

_NO_LIMIT = int(1e30)  # as transformers writes it


class TokenizerChoice:
    def __init__(self, output: OutputFolder, base: Path | None) -> None:
        self._output = output
        self.current = Tokenizer(base) if base else None
        self._added: dict[str, int] = {}  # the tokens that stages have brought so far

    def take(self, folder: Path, trainers_own: Collection[str] = ()) -> int | None:
        """Take what a stage changed. Returns its end token if the tokenizer is now that stage's.

        `trainers_own` are settings that its trainer writes whatever the run asked for.
        """
        output, theirs = self._output, Tokenizer(folder)
        for name in theirs.file_names():
            output.ledger.record(folder, name, "same", SAME)
            if name.endswith(".jinja"):
                check_template(folder / name)
        if theirs.exists and (change := self._change(theirs, trainers_own)):
            self._replace(theirs)
            output.note(f"The tokenizer comes from {folder}: {change}.")
            return theirs.eos_id
        if theirs.templates and _trimmed(theirs) != _trimmed(self.current):
            (self._replace if theirs.exists else self._replace_templates)(theirs)
            output.note(f"The chat template comes from {folder}: it differs from the base's.")
        elif not theirs.exists:
            for name in theirs.file_names():
                if not tokenizer.is_template_file(name):
                    output.ledger.record(folder, name, "unused", "no tokenizer was saved with it")
        return None

    def _change(self, theirs: Tokenizer, trainers_own: Collection[str]) -> str | None:
        ours = self.current
        if ours is None or not (ours.exists or ours.vocabulary_files()):
            return "the base has none"
        if all(same_bytes(ours.folder / n, theirs.folder / n) for n in tokenizer.SETTINGS_FILES):
            return None
        differences = _differences(ours, theirs, trainers_own)
        changes = (
            self._output.enter(theirs.folder, tokenizer.CONFIG, differences)
            if theirs.config
            else []
        )
        if new := self._new_tokens(ours, theirs):
            return f"it has {wording.count(len(new), 'new token')}, such as {new[0]!r}"
        if changes:
            return spelled_changes(changes)
        is_comparable = ours.pipeline and theirs.pipeline and ours.pipeline != theirs.pipeline
        if is_comparable and ours.encodings() != theirs.encodings():
            return "it encodes the same text differently"
        return None

    def _new_tokens(self, ours: Tokenizer, theirs: Tokenizer) -> list[str]:
        (known, complete), (tokens, _) = ours.vocabulary, theirs.vocabulary
        rows = modelconfig.vocabulary_size(self._output.read(CONFIG)) or 0
        highest = max([rows - 1, *known.values()])
        return [
            token
            for token, number in tokens.items()
            if known.get(token) != number and (complete or token in known or number > highest)
        ]

    def _replace(self, theirs: Tokenizer) -> None:
        output, folder, ours = self._output, theirs.folder, self.current
        self._check_keeps_added(theirs)
        # Without a vocabulary of its own, it still needs the base's.
        needed = () if theirs.vocabulary_files() else (tokenizer.FAST,)
        output.drop((name for name in tokenizer.SETTINGS_FILES if name not in needed), folder)
        for name in theirs.file_names():
            output.copy(folder, name)
        if theirs.templates:
            self._replace_templates(theirs)
        elif ours and tokenizer.TEMPLATE not in output.files:
            for name, text in ours.templates.items():  # they were in the config that is replaced
                file_name = f"additional_chat_templates/{Path(name).name}.jinja"
                output.files[tokenizer.TEMPLATE if name == "default" else file_name] = text.encode()
        self.current = theirs

    def _check_keeps_added(self, theirs: Tokenizer) -> None:
        ours, tokens = self.current, theirs.vocabulary[0]
        if ours and (lost := [t for t, number in self._added.items() if tokens.get(t) != number]):
            self._output.guard.refuse(
                "setting-conflict",
                f"{ours.folder} added {wording.some(map(repr, lost))} to the tokenizer. That of "
                f"{theirs.folder} lacks it, or has it under another id.",
                "Merge only stages that were trained one on the other. Going on takes the later "
                "tokenizer.",
            )
        if ours and ours.exists:
            self._added |= {token: tokens[token] for token in self._new_tokens(ours, theirs)}

    def _replace_templates(self, theirs: Tokenizer) -> None:
        self._output.drop(filter(tokenizer.is_template_file, self._output.files), theirs.folder)
        for name in filter(tokenizer.is_template_file, theirs.file_names()):
            self._output.copy(theirs.folder, name)


def _differences(
    ours: Tokenizer, theirs: Tokenizer, trainers_own: Collection[str]
) -> Iterator[Difference]:
    loaded = functools.cache(lambda: as_loaded.tokenizer(ours.folder))

    def means_the_same(key: str) -> bool:
        value = theirs.settings[key]
        if key in trainers_own:
            return True
        if key == "model_max_length" and key not in ours.settings and value == _NO_LIMIT:
            return True
        if key in ours.settings or loaded() is None:
            return False
        default = getattr(loaded(), key, loaded().init_kwargs.get(key))
        return bool(getattr(default, "content", default) == value or not (default or value))

    for each in settings.compare(tokenizer.CONFIG, theirs.settings, ours.settings, means_the_same):
        is_trainers = each.key in trainers_own
        yield (
            replace(each, state="noise", reason="it is the trainer's own") if is_trainers else each
        )


def _trimmed(saved: Tokenizer | None) -> dict[str, str]:
    """Jinja itself ignores line endings and a final newline."""
    templates = saved.templates if saved else {}
    return {name: "\n".join(text.splitlines()) for name, text in templates.items()}
