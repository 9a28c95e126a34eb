from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options, verification
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.merge import MergeResult


def _device(_context: click.Context, _option: click.Parameter, name: str) -> str:
    from ckpt.engine.devices import DEVICE_NAME

    if not DEVICE_NAME.fullmatch(name):
        raise click.BadParameter(f"{name!r} is not cpu, cuda or cuda:N.")
    return name


@click.command()
@click.argument("adapters", nargs=-1, type=options.PATH, metavar="[ADAPTER]...")
@options.base("The model to merge into. By default the one that the first adapter names.")
@options.writes_folder("merged")
@click.option(
    "--device",
    default="cpu",
    show_default=True,
    metavar="cpu|cuda[:N]",
    callback=_device,
    help="Where to do the arithmetic.",
)
@options.dtype
@options.max_shard_size
@click.option("--verify", is_flag=True, help="Check the result against base + adapter under PEFT.")
@click.option(
    "--prompt",
    "prompts",
    multiple=True,
    metavar="TEXT",
    help="Verify on this text too. Repeatable, and implies --verify.",
)
@click.option("--trust-remote-code", is_flag=True, help="Let --verify run the model's own code.")
@click.option(
    "--unrounded-base",
    is_flag=True,
    help="Merge a QLoRA into the original weights, not the 4-bit ones that it was trained on.",
)
@click.option(
    "--no-cache", is_flag=True, help="Read a base on the Hub piece by piece, and keep none of it."
)
@options.set_values
@options.keep_side_weights
@options.adapter_name
@options.allow
@options.as_json
def merge(adapters: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Merge adapters into their base, in order.

    \b
    Examples:
      ckpt merge runs/my-lora -o merged --verify
      ckpt merge stage1 stage2 --base HuggingFaceTB/SmolLM2-135M-Instruct
    """

    def job() -> MergeResult:
        verifies = settings["verify"] or settings["prompts"]
        with progress_bar(
            "merging", "verifying, which can take minutes" if verifies else ""
        ) as progress:
            return ckpt.merge(*adapters, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: MergeResult) -> None:
    verb = "Would merge" if result.dry_run else "Merged"
    merged = [
        f"the LoRA inside {name}" if name == result.base else name for name in result.adapters
    ]
    screen.line((f"{verb} ", "bold green"), ", then ".join(merged))
    screen.field("base", result.base)
    screen.field(
        "output", f"{result.output} ({wording.size(result.size_bytes)}, {result.dtype})", "bold"
    )
    screen.field("changed", f"{len(result.changed):,} of {wording.count(result.tensors, 'tensor')}")
    if result.dry_run:
        for pattern, number in Counter(
            re.sub(r"\.[0-9]+\.", ".*.", n) for n in result.changed
        ).items():
            screen.field("", f"{number:>5} x {pattern}")
        screen.field("files", ", ".join(result.files))
    else:
        _measurements(screen, result)
    if result.verification:
        verification.render(screen, result.verification)
    screen.notes(result.notes)
    screen.findings(result.findings)
    if result.dry_run:
        ledger.render(screen, result.ledger)


def _measurements(screen: Screen, result: MergeResult) -> None:
    if result.relative_update is not None:
        screen.field(
            "update", f"{100 * result.relative_update:.3g}% of the norm of the adapted weights"
        )
    if result.survived_rounding is not None:
        screen.field(
            "rounding", f"{result.survived_rounding:.1%} of the update survived in {result.dtype}"
        )
    speed = wording.size(result.size_bytes / result.seconds)
    screen.field("speed", f"{result.seconds:.1f} s on {result.device}, {speed}/s")
    on_device = (
        f", and {wording.size(result.peak_device_bytes)} on the GPU"
        if result.peak_device_bytes
        else ""
    )
    screen.field("peak memory", wording.size(result.peak_memory_bytes) + on_device)
