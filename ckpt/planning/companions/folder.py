"""The output's files in the making. Each change to them is entered in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path

from ckpt import wording
from ckpt.checks.guard import Guard
from ckpt.engine.ledger import Ledger
from ckpt.errors import CkptError
from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import Source, read_text
from ckpt.model import settings
from ckpt.model.settings import Difference
from ckpt.planning.options import Overrides

SAME = "it says what the base's does"


class OutputFolder:
    def __init__(self, guard: Guard, overrides: Overrides) -> None:
        self.files: dict[str, bytes | Source] = {}
        self.ledger = Ledger()
        self.guard = guard
        self.overrides = overrides
        self._origins: dict[str, Path] = {}  # the input that each file came from
        self._set_by: dict[tuple[str, str], Path] = {}  # the stage that changed a setting last

    def copy(self, folder: Path, name: str) -> None:
        self.drop([name], folder)
        self.files[name], self._origins[name] = _loadable(folder / name), folder
        self.ledger.record(folder, name, "used", "it is in the output")

    def drop(self, names: Iterable[str], replaced_by: Path) -> None:
        for name in list(names):
            self.files.pop(name, None)
            if origin := self._origins.pop(name, None):
                self.ledger.record(origin, name, "unused", f"the files of {replaced_by} replace it")

    def read(self, name: str) -> Json:
        content = self.files.get(name, b"{}")
        return (
            jsonfile.parse(name, content)
            if isinstance(content, bytes)
            else jsonfile.read(content.path)
        )

    def write(self, name: str, value: Json) -> None:
        if value != self.read(name):
            self.files[name] = jsonfile.encode(value)

    def write_or_copy(self, name: str, value: Json, folder: Path) -> None:
        """Write these settings, as the stage's own bytes where its file says just that."""
        if value == jsonfile.read_optional(folder / name):
            self.copy(folder, name)
        else:
            self.write(name, value)

    def note(self, text: str) -> None:
        self.guard.report.changed.append(text)

    def enter(self, folder: Path, file: str, differences: Iterable[Difference]) -> list[Difference]:
        """Enter a file and the settings in which it differs. Returns the real changes."""
        changes = []
        for each in differences:
            self.ledger.record(folder, file, each.state, each.reason, each.key)
            if each.state == "used":
                changes.append(each)
        if changes:
            self.ledger.record(folder, file, "used", "its settings are in the output")
        elif not self.ledger.has(folder, file):
            self.ledger.record(folder, file, "same", SAME)
        return changes

    def report(self, path: Path, changes: list[Difference]) -> None:
        if changes:
            self.note(f"From {path}: {spelled_changes(changes)}.")

    def was_set(self, file: str, key: str) -> bool:
        return (file, key) in self._set_by

    def is_overridden(self, file: str, key: str, is_alias: Callable[[str], bool]) -> bool:
        given = self.overrides.get(file, {})
        return any(f"{each}.".startswith(f"{key}.") or is_alias(each) for each in given)

    def claim(
        self, folder: Path, file: str, change: Difference, is_alias: Callable[[str], bool]
    ) -> None:
        """Note that a stage sets this, and stop if an earlier one set it otherwise."""
        earlier = self._set_by.get((file, change.key), folder)
        self._set_by[file, change.key] = folder
        if earlier != folder and not self.is_overridden(file, change.key, is_alias):
            self.guard.refuse(
                "setting-conflict",
                f"{earlier} was trained with {change.key} {settings.spelled(change.before)}, and "
                f"{folder} with {settings.spelled(change.after)}. A model has only one.",
                f"Choose with --set {file}:{change.key}=VALUE. Going on takes the later stage's.",
            )


def spelled_changes(changes: list[Difference]) -> str:
    spelled = (
        f"{each.key} is {settings.spelled(each.after)} (was {settings.spelled(each.before)})"
        for each in changes
    )
    return wording.some(spelled, 6)


def check_template(path: Path) -> None:
    """Refuse a template that transformers cannot decode, though we can."""
    if b"\0" in Source.at(path).read_bytes(4):
        message = f"{path} is UTF-16 and not UTF-8, so the tokenizer would fail to load."
        fix = "Save it as UTF-8. In PowerShell: Set-Content -Encoding utf8."
        raise CkptError("file-corrupt", message, fix)


def _loadable(path: Path) -> bytes | Source:
    """The file itself, unless an editor saved it in a way that loaders reject or misread."""
    if path.suffix == ".json" and jsonfile.has_byte_order_mark(path):
        return read_text(path).encode()
    if path.suffix == ".jinja":
        check_template(path)
        text = read_text(path)
        if jsonfile.has_byte_order_mark(path):  # which would open every prompt
            return text.encode()
    return Source.at(path)
