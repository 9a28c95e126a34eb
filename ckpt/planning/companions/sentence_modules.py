"""The steps that sentence-transformers runs after the model, such as pooling and a Dense layer."""

from __future__ import annotations

import json
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError, damaged
from ckpt.formats import jsonfile, weights
from ckpt.formats.checksums import same_bytes
from ckpt.formats.source import Source, read_text
from ckpt.model import settings
from ckpt.planning.companions.folder import SAME, OutputFolder

MODULES = "modules.json"
_SETTINGS = ("config_sentence_transformers.json", "sentence_bert_config.json")
_WITHOUT_FILES = ("Normalize",)  # older versions leave its folder empty, and Git drops that


def owned(output: OutputFolder) -> list[str]:
    """List the output's files that belong to sentence-transformers."""
    folders = tuple(f"{path}/" for path in _current_subfolders(output))
    return [n for n in output.files if n in (MODULES, *_SETTINGS) or n.startswith(folders)]


def take(output: OutputFolder, folder: Path) -> None:
    """Take the stage's modules as a set if any differs: they only work as the chain they were."""
    names, current = _files_in(folder), owned(output)
    differing = [name for name in names if not _is_same(output, folder, name)]
    if not differing:
        for name in names:
            output.ledger.record(folder, name, "same", SAME)
        return
    if MODULES in names:
        output.drop((name for name in current if name not in _SETTINGS), folder)
    for name in names:
        output.copy(folder, name)
    output.note(
        f"The sentence-transformers modules come from {folder}, for {wording.some(differing, 4)}."
    )


def _files_in(folder: Path) -> list[str]:
    names = [name for name in (MODULES, *_SETTINGS) if (folder / name).is_file()]
    listed = _subfolders(folder / MODULES, read_text(folder / MODULES)) if MODULES in names else {}
    for path, kind in listed.items():
        files = sorted(file for file in (folder / path).rglob("*") if file.is_file())
        has_weights = weights.standard(folder / path, weights.MODEL_FILES)
        if (not files and kind not in _WITHOUT_FILES) or (kind == "Dense" and not has_weights):
            raise CkptError(
                "saved-module-missing",
                f"{folder / MODULES} lists a {kind} module in {path}, whose files are not there. "
                "The embeddings would not be the trained ones.",
                f"Copy {path} from the run as well.",
            )
        names += [file.relative_to(folder).as_posix() for file in files]
    return names


def _subfolders(where: object, text: str) -> dict[str, str]:
    """Map the folder of each module but the model itself to the name of its class."""
    try:
        found = {m["path"]: m["type"].rpartition(".")[2] for m in json.loads(text) if m["path"]}
        if all(map(weights.stays_inside, found)):
            return found
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise damaged(where, "it is not a list of modules that lie in its folder")


def _is_same(output: OutputFolder, folder: Path, name: str) -> bool:
    content = output.files.get(name)
    if name == MODULES and content is not None:
        theirs = _subfolders(folder / name, read_text(folder / name))
        return list(_current_subfolders(output).items()) == list(theirs.items())
    if name.endswith(".json") and name != MODULES:
        saved = jsonfile.read(folder / name)
        differences = settings.compare(name, saved, output.read(name), lambda _: False)
        return not output.enter(folder, name, differences) and content is not None
    return isinstance(content, Source) and same_bytes(content.path, folder / name)


def _current_subfolders(output: OutputFolder) -> dict[str, str]:
    content = output.files.get(MODULES, b"[]")
    if isinstance(content, bytes):
        return _subfolders(MODULES, content.decode())
    return _subfolders(content.path, read_text(content.path))
