from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options, ranks
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.blend import BlendResult


def _numbers(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> list[float] | None:
    if text is None:
        return None
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not any(numbers) or not all(map(math.isfinite, numbers)):
        raise click.BadParameter(f"{text!r} is not a list such as 0.7,0.3, with one that is not 0.")
    return numbers


@click.command()
@click.argument("inputs", nargs=-1, type=options.PATH, metavar="[INPUT]...")
@click.option(
    "--weights",
    metavar="A,B,...",
    callback=_numbers,
    help="One number for each input, used as given. By default the mean is taken.",
)
@click.option(
    "--last",
    type=click.IntRange(min=1),
    metavar="N",
    help="Take the N newest whole checkpoints of a run, oldest first.",
)
@click.option(
    "--rank", type=click.IntRange(min=1), help="Compress blended adapters to this rank, by SVD."
)
@options.base("The adapters' base, to check against and for modules that were saved whole.")
@options.writes_folder("blended")
@options.dtype
@options.max_shard_size
@options.set_values
@options.keep_side_weights
@options.adapter_name
@options.allow
@options.as_json
def blend(inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Take the weighted sum of models, or of adapters' updates.

    Use it for inputs that share a base: checkpoints of one run, or runs side by side. For adapters
    that were each trained on the merge of the one before, use `ckpt stack`.

    \b
    Examples:
      ckpt blend runs/my-lora --last 3 -o averaged
      ckpt blend runs/my-lora --weights=0.5 -o half-strength
      ckpt blend tuned-for-code tuned-for-math base --weights=1,1,-1 -o both
    """
    weights, count = settings["weights"], (settings["last"] or 1) * max(1, len(inputs))
    if weights and len(weights) != count:
        raise click.UsageError(
            f"--weights has {wording.count(len(weights), 'number')} for "
            f"{wording.count(count, 'input')}."
        )

    def job() -> BlendResult:
        with progress_bar("blending") as progress:
            return ckpt.blend(*inputs, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: BlendResult) -> None:
    verb = "Would blend " if result.dry_run else "Blended "
    screen.line((verb, "bold green"), wording.count(len(result.inputs), result.kind))
    for name, weight in zip(result.inputs, result.weights, strict=True):
        screen.field(f"{weight:.4g} x", name)
    screen.field("base", result.base)
    screen.field(
        "output", f"{result.output} ({wording.size(result.size_bytes)}, {result.dtype})", "bold"
    )
    if result.kind == "adapter":
        ranks.render(screen, result.ranks, result.errors)
    ledger.render_ending(screen, result)
