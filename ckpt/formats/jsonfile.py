"""JSON files that hold one object."""

import itertools
import json
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import limits, sniff
from ckpt.formats.source import Source

Json = dict[str, Any]


def read(path: Path) -> Json:
    source = Source.at(path)
    limits.check(path, "bytes of JSON", source.size, limits.JSON_BYTES)
    data = source.read_bytes()
    sniff.reject_placeholder(path, data[: sniff.HEAD_BYTES])
    return parse(path, data)


def parse(where: object, data: bytes) -> Json:
    check_size(where, data)
    fix = "Correct it in an editor and save it as UTF-8, or copy it again."
    try:
        value = json.loads(data)  # given bytes, this takes a BOM and UTF-16 as well
    except (ValueError, RecursionError) as error:
        raise CkptError("file-corrupt", f"{where} is not valid JSON: {error}.", fix) from None
    if not isinstance(value, dict):
        raise CkptError("file-corrupt", f"{where} does not hold a JSON object.", fix)
    level: list[Any] = [value]
    for depth in itertools.count(1):
        limits.check(where, "levels of nesting", depth, limits.NESTING)
        inside = (each.values() if type(each) is dict else each for each in level)
        if not (level := [v for items in inside for v in items if type(v) in (dict, list)]):
            break
    return value


def check_size(where: object, data: bytes) -> None:
    """Refuse too many values before parsing: an empty list grows from three bytes to seventy."""
    if len(data) > limits.JSON_VALUES:
        limits.check(where, "JSON values", sum(map(data.count, b",[{")), limits.JSON_VALUES)


def read_optional(path: Path) -> Json | None:
    return read(path) if path.is_file() else None


def encode(value: Json) -> bytes:
    # ASCII only: PEFT opens its config in the locale's encoding.
    return (json.dumps(value, indent=2) + "\n").encode()


def has_byte_order_mark(path: Path) -> bool:
    """True for a file that we can read and PEFT and transformers cannot."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
