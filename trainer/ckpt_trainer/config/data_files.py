"""What `train_file` and `eval_file` name: files, folders, patterns, or datasets on the Hub."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError

_TEXT_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "table",
    ".tsv": "table",
}
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/(?P<subset>\w[\w.-]*))?"
    r"(?:@(?P<revision>[\w./-]+))?(?::(?P<split>\w+))?",
    re.ASCII,
)


@dataclass(frozen=True)
class HubDataset:
    repo: str
    subset: str | None
    revision: str | None
    split: str | None

    def __str__(self) -> str:
        parts = zip("/@:", (self.subset, self.revision, self.split), strict=True)
        return self.repo + "".join(sign + part for sign, part in parts if part)


def format_of(path: Path | str) -> str | None:
    name = os.fspath(path).lower()
    if name.endswith(".parquet"):
        return "parquet"
    return _TEXT_FORMATS.get("." + name.removesuffix(".gz").rpartition(".")[2])


def hub_dataset(name: str) -> HubDataset | None:
    """Read `org/name[/subset][@revision][:split]`, unless it looks like a path on this machine."""
    match = _HUB_NAME.fullmatch(name)
    if not match or format_of(name):
        return None
    is_local = not match["revision"] and Path(name.partition("/")[0]).is_dir()
    return None if is_local else HubDataset(**match.groupdict())


def expanded(
    names: Iterable[str], starts: Sequence[Path], taken: Collection[str] = ()
) -> tuple[str, ...]:
    """Replace each folder and pattern with its data files, except those that are `taken`."""
    return tuple(file for name in names for file in _files(name, starts, taken))


def _files(name: str, starts: Sequence[Path], taken: Collection[str]) -> list[str]:
    path = Path(name)
    if path.is_dir():
        found, fix = list(path.iterdir()), f"For its subfolders, write '{path / '**' / '*'}'."
    elif not path.exists() and re.search(r"[*?[]", name):
        found, fix = _matches(name, starts), "Check the pattern."
        if not found and "*" not in name:  # more likely a file that is gone
            return [name]
    else:
        return [name]
    files = [
        os.path.abspath(file)  # noqa: PTH100
        for file in found
        if file.is_file() and format_of(file) and file.name not in _NOT_DATA
        if not file.name.startswith(".")
    ]
    files = [file for file in files if file not in taken]
    if not files:
        message = f"{name} has no .jsonl, .json, .csv, .tsv or .parquet file."
        raise CkptError("not-found", message, fix)
    return sorted(files, key=wording.natural_order)


def _matches(pattern: str, starts: Sequence[Path]) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # noqa: PTH111
    for start in starts:
        if found := glob.glob(pattern, root_dir=start, recursive=True):  # noqa: PTH207
            return [start / each for each in found]
    return []
