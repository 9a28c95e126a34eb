"""JSON files that hold one object."""

import json
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import limits, sniff

Json = dict[str, Any]


def read(path: Path) -> Json:
    limits.check(path, "a size", path.stat().st_size, limits.JSON_BYTES)
    data = path.read_bytes()
    sniff.reject_placeholder(path, data[: sniff.HEAD_BYTES])
    fix = "Correct it in an editor and save it as UTF-8, or copy it again."
    try:
        value = json.loads(data)  # given bytes, this takes a BOM and UTF-16 as well
    except (ValueError, RecursionError) as error:
        raise CkptError("file-corrupt", f"{path} is not valid JSON: {error}.", fix) from None
    if not isinstance(value, dict):
        raise CkptError("file-corrupt", f"{path} does not hold a JSON object.", fix)
    return value


def read_optional(path: Path) -> Json | None:
    return read(path) if path.is_file() else None


def encode(value: Json) -> bytes:
    # ASCII only: PEFT opens its config in the locale's encoding.
    return (json.dumps(value, indent=2) + "\n").encode()


def has_byte_order_mark(path: Path) -> bool:
    """True for a file that we can read and PEFT and transformers cannot."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"
