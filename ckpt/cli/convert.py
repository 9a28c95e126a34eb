from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import ledger, options
from ckpt.cli.screen import Screen, progress_bar

if TYPE_CHECKING:
    from ckpt.ops.convert import ConvertResult


@click.command()
@click.argument("model", required=False, type=options.PATH)
@options.dtype
@options.max_shard_size
@options.writes_folder("converted")
@options.set_values
@options.allow
@options.as_json
def convert(model: str | None, as_json: bool, **settings: Any) -> None:
    """Rewrite a model as safetensors, in another dtype or shard size.

    Pickles become safetensors, and a quantized model becomes a dense one. A value that does not
    fit the new dtype is an error.

    \b
    Examples:
      ckpt convert old-model -o model
      ckpt convert model --dtype bfloat16 --max-shard-size 2GB
    """

    def job() -> ConvertResult:
        with progress_bar("converting") as progress:
            return ckpt.convert(model, progress=progress, **settings)

    options.finish(job, _render, as_json)


def _render(screen: Screen, result: ConvertResult) -> None:
    screen.line(("Would convert " if result.dry_run else "Converted ", "bold green"), result.source)
    contents = f"{wording.count(result.tensors, 'tensor')}, {result.dtype}"
    screen.field(
        "output", f"{result.output} ({wording.size(result.size_bytes)}, {contents})", "bold"
    )
    ledger.render_ending(screen, result)
