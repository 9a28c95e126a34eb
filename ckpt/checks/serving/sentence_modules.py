"""The modules that sentence-transformers runs after a model, as `modules.json` lists them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpt.errors import damaged
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text

LIST = "modules.json"


@dataclass(frozen=True)
class Module:
    kind: str  # the name of its class, such as "Pooling"
    path: str
    settings: Json

    @property
    def pooling_modes(self) -> list[str]:
        """The modes that are on, in the old spelling (a key each) or the new (one key)."""
        if named := self.settings.get("pooling_mode"):
            return [str(mode) for mode in named] if isinstance(named, list) else [str(named)]
        return [
            key.removeprefix("pooling_mode_")
            for key, is_on in self.settings.items()
            if key.startswith("pooling_mode_") and is_on
        ]

    @property
    def is_plain_matrix(self) -> bool:
        """Whether a Dense module has neither a bias nor an activation, which are its defaults."""
        activation = str(self.settings.get("activation_function"))
        return not self.settings.get("bias", True) and activation.endswith("Identity")


def read(folder: Path) -> list[Module]:
    """Read the modules of a folder, which has none unless sentence-transformers saved it."""
    file = folder / LIST
    if not file.is_file():
        return []
    # The file holds a list, and the guarded parser takes only objects.
    listed = jsonfile.parse(file, f'{{"modules": {read_text(file)}}}'.encode())["modules"]
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise damaged(file, "it is no list of modules")
    modules = []
    for entry in listed:
        path = str(entry.get("path") or "")
        if Path(path).is_absolute() or ".." in Path(path).parts:
            raise damaged(file, f"the module in {path} lies outside the folder")
        settings = jsonfile.read_optional(folder / path / filenames.CONFIG) if path else None
        modules.append(Module(str(entry.get("type")).rpartition(".")[2], path, settings or {}))
    return modules
