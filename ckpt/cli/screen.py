"""Printing. Whatever came from a file is shown as text, never as markup or escape codes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

if TYPE_CHECKING:
    from ckpt.checks.finding import Finding

_SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold blue"}
_LABEL_WIDTH = 14


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        # Soft wrapping leaves line breaks to the terminal, so that commands can be pasted.
        self._console = Console(stderr=stderr, soft_wrap=True, highlight=False)

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Each part is text, or text and its style."""
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        self._console.print(Text.assemble(*((_printable(text), style) for text, style in styled)))

    def field(self, label: str, value: str | None, style: str = "") -> None:
        if value:
            self.line((f"  {label:<{_LABEL_WIDTH}}", "dim"), (value, style))

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> None:
        """`align` has "<" or ">" for each column."""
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
            self._console.out("\n".join(lines[1:]))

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

    def sparkline(self, values: Sequence[float], width: int = 40) -> str:
        levels = "▁▂▃▄▅▆▇█" if self._console.encoding.startswith("utf") else "_.-=*#"
        buckets = min(width, len(values))
        edges = [len(values) * index // buckets for index in range(buckets + 1)]
        means = [sum(values[a:b]) / (b - a) for a, b in itertools.pairwise(edges)]
        low, span = min(means), (max(means) - min(means)) or 1
        return "".join(levels[round((mean - low) / span * (len(levels) - 1))] for mean in means)


def print_json(result: Any) -> None:
    document = result if isinstance(result, dict) else dataclasses.asdict(result)
    print(json.dumps(_finite(document), indent=2))


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """A callback for bytes done and in all. None unless a person is watching."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress

    columns = (
        label,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()  # not before, so that a download can show its own bar

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
