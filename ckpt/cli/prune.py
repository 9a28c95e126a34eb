from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING

import click

import ckpt
from ckpt import wording
from ckpt.cli import options
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.ops.prune import PruneResult


@click.command()
@click.argument("run", required=False, type=options.PATH)
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    metavar="N",
    help="Keep the last N checkpoints and the best.",
)
@click.option(
    "--strip-state", is_flag=True, help="Remove the optimizer state, except what a resume needs."
)
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@options.as_json
def prune(
    run: str | None, keep: int | None, strip_state: bool, dry_run: bool, as_json: bool
) -> None:
    """Free the space that a run's old checkpoints take.

    \b
    Example:
      ckpt prune runs/stage1 --keep 2 --strip-state
    """
    if keep is None and not strip_state:
        raise click.UsageError("Say what to prune, with --keep N or --strip-state.")
    options.finish(
        lambda: ckpt.prune(run, keep=keep, strip_state=strip_state, dry_run=dry_run),
        _render,
        as_json,
    )


def _render(screen: Screen, result: PruneResult) -> None:
    verb = "Would free" if result.dry_run else "Freed"
    screen.line((f"{verb} {wording.size(result.freed_bytes)}", "bold green"), f" in {result.path}")
    for label in ("removed", "stripped", "kept"):
        screen.field(label, ", ".join(PurePath(name).name for name in getattr(result, label)))
    screen.notes(result.notes)
