from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.recover import RecoverResult


@click.command()
@click.argument("path", required=False, type=options.PATH)
@options.base(
    "The model that the run started from: for its remote code, and to tell frozen from trained."
)
@options.alpha
@click.option(
    "--previous",
    type=options.PATH,
    metavar="STAGE1",
    help="Add back the LoRA that a second wrap dropped.",
)
@click.option(
    "--as",
    "kind",
    type=click.Choice(["model", "adapter"]),
    help="What to write. By default, what PATH is.",
)
@options.writes_folder("recovered")
@options.dtype
@options.set_values
@options.keep_side_weights
@options.adapter_name
@options.allow
@options.as_json
def recover(path: str | None, as_json: bool, **settings: Any) -> None:
    """Repair a broken adapter, or a model that was saved with LoRA inside.

    \b
    Examples:
      ckpt recover work_dirs/stage2 -o stage2-merged
      ckpt recover adapter-without-config --alpha 32
    """

    def job() -> RecoverResult:
        with progress_bar("writing") as progress:
            return ckpt.recover(path, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: RecoverResult) -> None:
    what = "a model" if result.kind == "model" else "an adapter"
    screen.line(
        ("Would recover " if result.dry_run else "Recovered ", "bold green"),
        f"{result.source} as {what}",
    )
    screen.field("output", f"{result.output} ({wording.size(result.size_bytes)})", "bold")
    for label, lines in (
        ("found", result.found),
        ("changed", result.changed),
        ("assumed", result.assumed),
    ):
        for index, text in enumerate(lines or ["Nothing."]):
            screen.field("" if index else label, text)
    screen.findings(result.findings)
    if result.dry_run:
        ledger.render(screen, result.ledger)
