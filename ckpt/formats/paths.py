"""Paths as users type them, and where they really lead."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ckpt.errors import CkptError

PathLike = str | os.PathLike[str]


def typed(spec: PathLike) -> Path:
    """The path with `~` expanded."""
    if "\0" in os.fspath(spec):
        raise CkptError("not-found", f"{spec!r} is not a possible path.", "Check the path.")
    try:
        return Path(spec).expanduser()
    except RuntimeError:
        if os.path.lexists(Path(spec).parts[0]):  # a name that really starts with a tilde
            return Path(spec)
        message = f"{spec} starts with the home folder of a user that this machine does not have."
        raise CkptError("not-found", message, "Check the path.") from None


def real(path: Path) -> Path:
    """The absolute path without links. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


def walk(folder: Path) -> Iterator[Path]:
    """Everything below a folder. Links are listed, and not followed."""
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in sorted(folders + files))


def links_below(folder: Path) -> dict[Path, Path]:
    """Where each link below a folder leads."""
    return {path: real(path) for path in walk(folder) if path.is_symlink()}
