"""How counts, sizes, names and commands are spelled in messages."""

import re
import shlex
from collections.abc import Iterable, Sequence


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def size(size_bytes: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= scale:
            return f"{size_bytes / scale:.1f} {unit}"
    return count(int(size_bytes), "byte")


def memory(size_bytes: float) -> str:
    """Spell a size in the binary units that GPUs are sold in and that torch reports."""
    unit, scale = ("GiB", 2**30) if size_bytes >= 2**30 else ("MiB", 2**20)
    return f"{size_bytes / scale:,.1f} {unit}"


def shape(dimensions: Sequence[int]) -> str:
    return str(list(dimensions))


def some(names: Iterable[object], limit: int = 3) -> str:
    """The first few names, and how many more there are."""
    every = [str(name) for name in names]
    rest = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + rest


def cause(error: BaseException) -> str:
    """What a library's exception says, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}".rstrip(".: ")


def command(*arguments: object) -> str:
    """A ckpt command line that is safe to paste into a shell."""
    return shlex.join(["ckpt", *map(str, arguments)])


def natural_order(name: str) -> list[int | str]:
    """A sort key that puts layer 2 before layer 10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
