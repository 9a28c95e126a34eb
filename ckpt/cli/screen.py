"""Printing. Whatever came from a file is shown as text, never as markup or escape codes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from ckpt.checks.finding import Finding

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
_LABEL_WIDTH = 14


class Screen:
    """Lines are never wrapped, so that commands can be pasted.

    It prints through click: importing rich's console would take a fifth of `inspect`'s time.
    """

    def __init__(self, *, stderr: bool = False) -> None:
        self._stderr = stderr

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Print a line. Each part is text, or text and a style such as "bold red"."""
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        click.echo(
            "".join(_styled(_printable(text), style) for text, style in styled), err=self._stderr
        )

    def field(self, label: str, value: str | None, style: str = "") -> None:
        if value:
            self.line((f"  {label:<{_LABEL_WIDTH}}", "dim"), (value, style))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
        """Print a table. `align` has "<" or ">" for each column."""
        from rich.cells import cell_len

        cells = [header, *([_printable(cell) for cell in row] for row in rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        lines = []
        for row in cells:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            padded = zip(row, gaps, align, strict=True)
            lines.append(
                "  " + "  ".join(c + g if a == "<" else g + c for c, g, a in padded).rstrip()
            )
        self.line((lines[0], "dim"))
        if lines[1:]:
            click.echo("\n".join(lines[1:]), err=self._stderr)

    def notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            self.line(("  - ", "dim"), note)

    def problem(self, severity: str, code: str, message: str, fix: str) -> None:
        self.line((severity, _SEVERITY_STYLES[severity]), (f" [{code}] ", "dim"), message)
        for number, step in enumerate(fix.split("\n")):
            self.line(("  next: " if number == 0 else "        ", "dim"), (step.strip(), "cyan"))

    def findings(self, findings: Iterable[Finding]) -> None:
        for each in findings:
            self.line()
            self.problem(each.severity, each.code, each.message, each.fix)

    def bar(self, share: float, width: int = 40) -> str:
        return ("█" if _has_unicode() else "#") * round(share * width)

    def sparkline(self, values: Sequence[float], width: int = 40) -> str:
        levels = "▁▂▃▄▅▆▇█" if _has_unicode() else "_.-=*#"
        buckets = min(width, len(values))
        edges = [len(values) * index // buckets for index in range(buckets + 1)]
        means = [sum(values[a:b]) / (b - a) for a, b in itertools.pairwise(edges)]
        low, span = min(means), (max(means) - min(means)) or 1
        return "".join(levels[round((mean - low) / span * (len(levels) - 1))] for mean in means)


def print_json(result: Any) -> None:
    document = result if isinstance(result, dict) else dataclasses.asdict(result)
    print(json.dumps(_finite(document), indent=2))


@contextlib.contextmanager
def progress_bar(label: str, then: str = "") -> Iterator[Callable[[int, int], None] | None]:
    """A callback for bytes done and in all. None unless a person is watching.

    `then` names what goes on once all bytes are done.
    """
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(label, total=None)

    def update(done: int, total: int) -> None:
        description = then if then and done >= total else label
        bar.update(task, completed=done, total=total, description=description)
        bar.start()  # not before, so that a download can show its own bar

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _has_unicode() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()


def _styled(text: str, style: str) -> str:
    words = style.split()
    if not words or os.environ.get("NO_COLOR"):
        return text
    colour = None if words[-1] in ("bold", "dim") else words[-1]
    return click.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None)


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
