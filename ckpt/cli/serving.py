"""Shows the verdict of `validate --for`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.checks.serving import Serving

_VERDICTS = {
    "works": ("Should work in {}", "bold green"),
    "loses": ("Runs in {}, but not as it was trained", "bold yellow"),
    "fails": ("Does not work in {}", "bold red"),
    "unknown": ("Not known to work in {}", "bold yellow"),
}


def render(screen: Screen, serving: Serving) -> None:
    """Print the verdict, the flags and the commands."""
    from ckpt.checks.serving import TARGETS  # not at the top, where every command would wait for it

    text, style = _VERDICTS[serving.verdict]
    screen.line()
    screen.line(
        (text.format(TARGETS[serving.target].title), style),
        f" (rules for version {serving.version})",
    )
    screen.field("needs", shlex.join(serving.flags))
    for number, command in enumerate(serving.commands):
        screen.field("" if number else "serve with", command, "cyan")
