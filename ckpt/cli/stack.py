from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options, ranks
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.ops.stack import StackResult


@click.command()
@click.argument("adapters", nargs=-1, required=True, type=options.PATH, metavar="ADAPTER...")
@options.base("The first stage's base, to check against and to name in the config.")
@click.option(
    "--rank", type=click.IntRange(min=1), help="Compress each module to this rank, by SVD."
)
@options.writes_folder("stacked")
@options.set_values
@options.keep_side_weights
@options.adapter_name
@options.allow
@options.as_json
def stack(adapters: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Join sequential runs into one adapter on the original base.

    Use it when each adapter was trained on the merge of the one before. For adapters that were
    trained side by side, or for checkpoints of one run, use `ckpt blend`.

    \b
    Examples:
      ckpt stack runs/stage1 runs/stage2 -o both
      ckpt stack runs/stage1 runs/stage2 --rank 16
    """
    options.finish(lambda: ckpt.stack(*adapters, **settings), _render, as_json)


def _render(screen: Screen, result: StackResult) -> None:
    screen.line(
        ("Would stack " if result.dry_run else "Stacked ", "bold green"),
        ", then ".join(result.adapters),
    )
    screen.field("output", f"{result.output} ({wording.size(result.size_bytes)})", "bold")
    screen.field("base", result.base)
    ranks.render(screen, result.ranks, result.errors)
    ledger.render_ending(screen, result)
