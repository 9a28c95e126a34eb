"""The values in a row, as text, lists and flags."""

from __future__ import annotations

import json
import re
from typing import Any

Row = dict[str, Any]

_MEDIUM = re.compile("image|video|audio")


class BadSample(Exception):
    """A row that cannot be trained on. Its arguments are the problem, and optionally a fix."""


def as_text(value: Any, column: str) -> str:
    if isinstance(value, list) and all(
        isinstance(p, dict) and p.get("type") == "text" for p in value
    ):
        value = "".join(as_text(part.get("text"), column) for part in value)
    for part in value if isinstance(value, list) else ():
        if isinstance(part, dict) and (medium := _MEDIUM.search(str(part.get("type")))):
            taken = "only text, and images in the prompts of a model that has a vision tower"
            raise BadSample(f"{column} has {medium[0]} content, and ckpt train takes {taken}")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            problem = f"{column} holds half of a surrogate pair, which is no character"
            raise BadSample(problem) from error
        return value
    if type(value) in (int, float):  # as a CSV file would give it
        return str(value)
    raise BadSample(f"{column} is {'missing' if value is None else 'not text'}")


def as_list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str):  # as a table holds it
        try:
            value = json.loads(value)
        except ValueError as error:
            raise BadSample(f"{column} is text, and not a list written as JSON") from error
    if not isinstance(value, list):
        raise BadSample(f"{column} is not a list")
    return value


def as_json(value: Any) -> Any:
    """Parse text that holds JSON. Anything else comes back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def as_weight(value: Any, column: str) -> float:
    """Read a flag or a number, which a table holds as text."""
    text = str(value).strip().lower()
    try:
        return float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(text, text))
    except ValueError:
        raise BadSample(f"{column} is {value!r}, not true, false or a number") from None


def without_nulls(value: Any) -> Any:
    """Drop the nulls with which Arrow gives each nested object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value
