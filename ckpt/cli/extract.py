from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options, ranks
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.extract import ExtractResult


@click.command()
@click.argument("tuned", required=False, type=options.PATH)
@options.base("The model that TUNED was trained from. By default the one that it names.")
@click.option(
    "--rank",
    type=click.IntRange(min=1),
    help="Keep this rank of each matrix. By default, all that is above the rounding noise.",
)
@options.writes_folder("adapter")
@options.set_values
@options.allow
@options.as_json
def extract(tuned: str | None, as_json: bool, **settings: Any) -> None:
    """Turn the difference between a model and its base into a LoRA adapter.

    Without --rank, it gets back a LoRA of which only the merge is left. For a full fine-tune, it
    then says what each rank would keep.

    \b
    Examples:
      ckpt extract merged --base org/model -o adapter
      ckpt extract full-fine-tune --base org/model --rank 64
    """

    def job() -> ExtractResult:
        with progress_bar("extracting") as progress:
            return ckpt.extract(tuned, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: ExtractResult) -> None:
    verb = "Would extract " if result.dry_run else "Extracted "
    screen.line((verb, "bold green"), f"an adapter from {result.source}")
    screen.field("base", result.base)
    screen.field("output", f"{result.output} ({wording.size(result.size_bytes)})", "bold")
    screen.field("kept whole", wording.some(result.kept_whole))
    ranks.render(screen, result.ranks, result.errors)
    ledger.render_ending(screen, result)
