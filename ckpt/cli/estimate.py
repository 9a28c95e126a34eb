from __future__ import annotations

import dataclasses
import shlex
from typing import TYPE_CHECKING

import click

from ckpt import wording
from ckpt.cli import options
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt_trainer import Estimate
    from ckpt_trainer.memory.footprint import MemorySplit

_VERDICTS = {
    "fits": ("Fits", "bold green"),
    "tight": ("Tight", "bold yellow"),
    "does-not-fit": ("Does not fit", "bold red"),
}


@click.command()
@click.argument("source", type=options.PATH, metavar="MODEL|CONFIG.yaml|RUN")
@options.overrides
@click.option(
    "--gpus", metavar="NxSIZE", help="Such as 4x24GB: say whether it fits, and what would."
)
@options.as_json
def estimate(source: str, overrides: tuple[str, ...], gpus: str | None, as_json: bool) -> None:
    """Say how much memory and disk a run needs. It reads no weights, and needs no GPU.

    \b
    Examples:
      ckpt estimate Qwen/Qwen2.5-7B lora.r=16 bf16=true --gpus 24GB
      ckpt estimate sft.yaml zero_stage=2 --gpus 4x24GB
    """
    from ckpt_trainer.memory import estimating

    try:
        _ = gpus and estimating.parse_gpus(gpus)
    except ValueError as error:
        raise click.BadParameter(f"{error}.", param_hint="--gpus") from None
    options.finish(lambda: estimating.estimate(source, *overrides, gpus=gpus), _render, as_json)


def _render(screen: Screen, result: Estimate) -> None:
    screen.line((result.model, "bold"))
    screen.field("parameters", f"{result.parameters:,}, and {result.trained_parameters:,} train")
    screen.field("set-up", f"{result.strategy}, {result.precision}")
    screen.field("one pass", f"{result.batch_size} x {result.length:,} tokens")
    disk = f"{wording.size(result.checkpoint_bytes)} for a checkpoint"
    if result.run_bytes:
        disk += f", up to {wording.size(result.run_bytes)} for the run"
    screen.field("disk", disk)
    _chart(screen, "Each GPU", result.gpu)
    _chart(screen, "Host, for all ranks" if result.gpus > 1 else "Host", result.host)
    if result.host.buffers:
        screen.line(("  Those buffers hold the copy of the state that a save writes from.", "dim"))
    screen.line()
    if result.verdict and result.capacity_bytes:
        cards = f"{result.gpus} x {wording.memory(result.capacity_bytes)}"
        screen.line(_VERDICTS[result.verdict], f" on {cards}. The largest term: {result.largest}.")
    for index, text in enumerate(result.assumptions):
        screen.field("" if index else "assuming", text, "yellow")
    screen.notes(result.notes)
    for each in result.suggestions:
        screen.line()
        screen.line(("This fits: ", "dim"), (shlex.join(each.overrides), "cyan"))
        sizes = (wording.memory(each.gpu_bytes), wording.memory(each.host_bytes))
        screen.field("needs", "{} on each GPU, {} on the host".format(*sizes))
        screen.field("price", "; ".join(each.costs))
    if result.verdict == "does-not-fit" and not result.suggestions:
        screen.notes(["No change of settings makes it fit: it needs more or larger GPUs."])


def _chart(screen: Screen, title: str, split: MemorySplit) -> None:
    screen.line()
    screen.line(f"{title}: ", (wording.memory(split.total), "bold"))
    for term, size in dataclasses.asdict(split).items():
        if size:
            label = f"  {term:<12}{wording.memory(size):>10}  "
            screen.line(label, (screen.bar(size / split.total), "blue"))
