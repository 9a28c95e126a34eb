from __future__ import annotations

import json
import sys
from collections import defaultdict
from typing import TYPE_CHECKING

import click

import ckpt
from ckpt import wording
from ckpt.cli import options
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.ops.audit import Audit
    from ckpt.ops.diff import Change, Difference

_BAR_WIDTH = 24
_FAULTS_SHOWN = 30
_CONFIG_KEYS_SHOWN = 8


@click.command()
@click.argument("first", type=options.PATH, metavar="A")
@click.argument("second", type=options.PATH, metavar="B")
@click.option(
    "--with",
    "with_adapters",
    multiple=True,
    type=options.PATH,
    metavar="ADAPTER",
    help="Check that B is A with this adapter merged, and exit with 1 if not. May be repeated.",
)
@options.adapter_name
@options.as_json
def diff(
    first: str, second: str, with_adapters: tuple[str, ...], adapter_name: str | None, as_json: bool
) -> None:
    """Show how two checkpoints differ, or audit a merge.

    \b
    Examples:
      ckpt diff run/checkpoint-100 run/checkpoint-200
      ckpt diff models/llama their-merge --with my-adapter
    """
    result = options.finish(
        lambda: ckpt.diff(first, second, with_adapters=with_adapters, adapter_name=adapter_name),
        _render,
        as_json,
    )
    if result.audit and not result.audit.ok:
        sys.exit(1)


def _render(screen: Screen, result: Difference) -> None:
    if result.audit:
        _audit(screen, result, result.audit)
    else:
        _changes(screen, result)
    screen.notes(result.notes)


def _changes(screen: Screen, result: Difference) -> None:
    screen.line((result.first, "bold"), " against ", (result.second, "bold"))
    compared = wording.count(result.compared, "module" if result.kind == "adapters" else "tensor")
    if result.changed and result.total:
        screen.field(
            "changed", f"{len(result.changed):,} of {compared}, by {_amount(result.total)} in all"
        )
    elif result.compared:
        screen.field("changed", f"none of {compared}: the values are the same")
    else:
        screen.field("changed", "they have no tensor in common")
    for label in ("added", "removed", "reshaped", "retyped"):
        screen.field(label, wording.some(getattr(result, label)))
    for index, change in enumerate(result.config[:_CONFIG_KEYS_SHOWN]):
        sides = (
            json.dumps(side, ensure_ascii=False)[:80] for side in (change.first, change.second)
        )
        screen.field("" if index else "config", f"{change.key}: {' -> '.join(sides)}")
    if len(result.config) > _CONFIG_KEYS_SHOWN:
        screen.field("", f"--json lists all {len(result.config):,}")
    if result.changed:
        sizes = [
            layer.relative if layer.relative and layer.relative > 0 else 0
            for layer in result.layers
        ]
        largest = min(max(sizes), sys.float_info.max) or 1
        bars = ("#" * round(_BAR_WIDTH * min(size / largest, 1)) for size in sizes)
        screen.line()
        rows = (
            (layer.name, _amount(layer), bar)
            for layer, bar in zip(result.layers, bars, strict=True)
        )
        screen.table(("layer", "change", ""), rows, "<><")


def _amount(change: Change) -> str:
    if change.relative is None:
        return f"{change.distance:.3g} from zero" if change.distance else "0%"
    return f"{100 * change.relative:.3g}%"


def _audit(screen: Screen, result: Difference, audit: Audit) -> None:
    if audit.ok:
        screen.line(
            (result.second, "bold"),
            (" is ", "bold green"),
            f"{result.first} + adapter, within rounding",
        )
    else:
        screen.line((result.second, "bold"), (" is NOT ", "bold red"), f"{result.first} + adapter")
    screen.field(
        "checked",
        f"{wording.count(audit.tensors, 'tensor')}, of which {audit.adapted:,} are adapted",
    )
    if audit.survived_rounding is not None:
        screen.field("rounding", f"{audit.survived_rounding:.1%} of the update survived")
    by_problem = defaultdict(list)
    for fault in audit.faults:
        by_problem[fault.problem].append(fault.name)
    for problem, names in list(by_problem.items())[:_FAULTS_SHOWN]:
        screen.field("wrong", f"{wording.some(names, 2)}: {problem}")
    if len(by_problem) > _FAULTS_SHOWN:
        screen.field("", f"--json lists all {len(audit.faults):,}")
