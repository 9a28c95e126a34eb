"""What became of each file of the inputs, and of each setting that differs from the base's."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

# "same" is as the base by meaning, and "noise" is known to be no part of a model.
State = Literal["used", "same", "noise", "unused"]


@dataclass(frozen=True)
class LedgerEntry:
    input: str  # a folder
    file: str  # in that folder. A name that ends in "/" stands for all that is below it.
    setting: str | None  # a key in that file, with dots between sections
    state: State
    reason: str


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[tuple[Path, str, str], LedgerEntry] = {}
        self._entered_subfolders: set[tuple[Path, str]] = set()

    def record(
        self, folder: Path, file: str, state: State, reason: str, setting: str | None = None
    ) -> None:
        """Enter a file or a setting. This replaces an earlier entry for it."""
        entry = LedgerEntry(str(folder), file, setting, state, reason)
        self._entries[folder, file, setting or ""] = entry
        self._entered_subfolders.update((folder, f"{up}/") for up in PurePosixPath(file).parents)

    def overrule(self, file: str, setting: str, reason: str) -> None:
        """Mark a setting as unused in every input that had changed it."""
        for key, entry in self._entries.items():
            if key[1:] == (file, setting) and entry.state == "used":
                self._entries[key] = replace(entry, state="unused", reason=reason)

    def has(self, folder: Path, file: str) -> bool:
        return (folder, file, "") in self._entries

    def has_below(self, folder: Path, subfolder: str) -> bool:
        return (folder, subfolder) in self._entered_subfolders

    @property
    def entries(self) -> tuple[LedgerEntry, ...]:
        return tuple(self._entries[key] for key in sorted(self._entries))
