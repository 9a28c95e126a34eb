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
    """Print the verdict, the flags and the command."""
    text, style = _VERDICTS[serving.verdict]
    screen.line()
    screen.line((text.format(serving.target), style), f" (by the source of {serving.version})")
    screen.field("needs", shlex.join(serving.flags))
    screen.field("serve with", serving.command, "cyan")
