"""The regular expressions in a LoRA's config, which can be invalid or take for ever."""

from __future__ import annotations

import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator

from ckpt.formats.jsonfile import Json

# The regular expression that PEFT makes of each option, and matches from a module name's start.
_REGEXES = {
    "target_modules": "{}",
    "exclude_modules": "{}",
    "rank_pattern": r"(.*\.)?({})$",
    "alpha_pattern": r"(.*\.)?({})$",
    "modules_to_save": r"(^|.*\.){}($|\..*)",
    "layers_pattern": r"(?:^|.*?\.){}\.(?P<idx>\d+)\.",
}
_MATCH_SECONDS = 3
_MATCH_SCRIPT = """
import json, re, sys
regex, is_whole, names = json.load(sys.stdin)
list(map(re.compile(regex).fullmatch if is_whole else re.compile(regex).match, names))
"""


def problem(config: Json, names: Iterable[str] = ()) -> str | None:
    """What is wrong with one of the expressions, on its own or when it meets these names."""
    tried = tuple(names)
    for key, pattern in _patterns(config):
        try:
            re.compile(_REGEXES[key].format(pattern))
        except (re.error, OverflowError) as error:
            return f"{key} has {pattern!r}, which is not a regular expression ({error})"
        if tried and not _matches_in_time(key, pattern, tried):
            return (
                f"{key} has the regular expression {pattern!r}, which takes over {_MATCH_SECONDS} "
                "seconds on the names of modules, as nested repeats such as (.*)* do"
            )
    return None


def _patterns(config: Json) -> Iterator[tuple[str, str]]:
    """Each option and pattern that PEFT reads as a regular expression, except plain names."""
    for key in _REGEXES:
        value = config.get(key) or []
        if isinstance(value, str):
            value = [value]
        elif key in ("target_modules", "exclude_modules"):
            continue  # a list of these is compared as text
        yield from ((key, each) for each in value if not re.fullmatch(r"[\w.-]*", each))


@functools.lru_cache(maxsize=16)  # several checks ask
def _matches_in_time(key: str, pattern: str, names: tuple[str, ...]) -> bool:
    import subprocess

    # Only a process can be stopped in the middle of a match. The `regex` package has a timeout,
    # but is fast on many patterns that hang `re`, which PEFT uses.
    job = json.dumps([_REGEXES[key].format(pattern), _REGEXES[key] == "{}", names]).encode()
    command = [sys.executable, "-I", "-S", "-c", _MATCH_SCRIPT]
    try:
        subprocess.run(command, input=job, capture_output=True, timeout=_MATCH_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True
