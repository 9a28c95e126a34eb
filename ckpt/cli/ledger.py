from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt import BlendResult, ConvertResult, ExtractResult, StackResult
    from ckpt.engine.ledger import LedgerEntry


def render_ending(
    screen: Screen, result: BlendResult | ConvertResult | ExtractResult | StackResult
) -> None:
    """End a receipt: notes and findings, and after a dry run the files and the ledger."""
    screen.notes(result.notes)
    screen.findings(result.findings)
    if result.dry_run:
        screen.line()
        screen.field("files", ", ".join(result.files))
        render(screen, result.ledger)


def render(screen: Screen, entries: Sequence[LedgerEntry]) -> None:
    """Show what becomes of every file and setting, input by input."""
    for folder in dict.fromkeys(each.input for each in entries):
        rows = (
            (f"  {e.setting}" if e.setting else e.file, e.state, e.reason)
            for e in entries
            if e.input == folder
        )
        screen.line()
        screen.line((folder, "bold"))
        screen.table(("file or setting", "state", "why"), rows, "<<<")
