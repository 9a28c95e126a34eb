from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options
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
    ranks = sorted(Counter(result.ranks.values()).items(), reverse=True)
    screen.field("ranks", ", ".join(f"{rank} on {wording.count(n, 'module')}" for rank, n in ranks))
    if len(ranks) > 1:
        screen.field("", f"All are stored at rank {ranks[0][0]}, so that loaders scale alike.")
    if not result.errors:
        screen.field("error", "none beyond fp32 rounding")
    else:
        mean = sum(result.errors.values()) / len(result.errors)
        screen.field(
            "error",
            f"{mean:.1%} of a module's update on average, {max(result.errors.values()):.1%} at "
            "most",
        )
        screen.line()
        modules = sorted(result.errors, key=wording.natural_order)
        screen.table(
            ("module", "error"), ((name, f"{result.errors[name]:.1%}") for name in modules), "<>"
        )
    screen.notes(result.notes)
    screen.findings(result.findings)
    if result.dry_run:
        ledger.render(screen, result.ledger)
