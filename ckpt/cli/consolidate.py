from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.consolidate import ConsolidateResult

_KINDS = {"model": "a model", "adapter": "an adapter", "raw": "a state dict"}


@click.command()
@click.argument("paths", nargs=-1, type=options.PATH, metavar="[PATH]...")
@options.base(
    "The model that the run started from: for frozen weights or a config that are absent."
)
@click.option(
    "--as",
    "kind",
    type=click.Choice(list(_KINDS)),
    help="What to write. By default an adapter where only LoRA was trained, else a model.",
)
@click.option(
    "--dtype",
    type=options.DTYPE,
    help="Store floats in this dtype. By default a model has the one that it was trained in.",
)
@click.option("--optimizer", is_flag=True, help="Also write Adam's state, by parameter name.")
@options.alpha
@options.writes_folder("consolidated")
@options.max_shard_size
@options.set_values
@options.keep_side_weights
@options.adapter_name
@options.allow
@options.as_json
def consolidate(paths: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Join the shards of a training run into a model or an adapter.

    It reads DeepSpeed, FSDP, verl and Lightning saves, without those libraries.
    Several paths join rank files that were left on different nodes.

    \b
    Examples:
      ckpt consolidate output/checkpoint-500 -o model
      ckpt consolidate runs/grpo/global_step_40/actor --dtype bf16
      ckpt consolidate node0/global_step9 node1/global_step9 --as raw --optimizer
    """

    def job() -> ConsolidateResult:
        with progress_bar("joining") as progress:
            return ckpt.consolidate(*paths, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: ConsolidateResult) -> None:
    verb = "Would consolidate " if result.dry_run else "Consolidated "
    screen.line((verb, "bold green"), f"{result.source} as {_KINDS[result.kind]}")
    step = "" if result.step is None else f", step {result.step:,}"
    screen.field("shards", f"{result.format}, {wording.count(result.ranks, 'rank')}{step}")
    contents = f"{wording.count(result.tensors, 'tensor')}, {result.dtype}"
    screen.field(
        "output", f"{result.output} ({wording.size(result.size_bytes)}, {contents})", "bold"
    )
    if result.dry_run:
        screen.field("files", ", ".join(result.files))
    else:
        speed = wording.size(result.size_bytes / result.seconds)
        screen.field("speed", f"{result.seconds:.1f} s, {speed}/s")
        screen.field("peak memory", wording.size(result.peak_memory_bytes))
    screen.notes(result.notes)
    screen.findings(result.findings)
    if result.dry_run:
        ledger.render(screen, result.ledger)
