from __future__ import annotations

from pathlib import PurePath
from typing import TYPE_CHECKING

import click

import ckpt
from ckpt import wording
from ckpt.cli import options
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.ops.inspect import AdapterInfo, CheckpointInfo, Inspection, TrainingInfo

_KINDS = {
    "model": "a model",
    "adapter": "an adapter",
    "weights": "a file of tensors",
    "run": "a training run",
    "folder": "a folder with several checkpoints below it",
    "empty": "a folder without weights",
}
_TABLE_ROWS = 12


@click.command()
@click.argument("path", required=False, type=options.PATH)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@options.adapter_name
@options.as_json
def inspect(path: str | None, tensors: bool, adapter_name: str | None, as_json: bool) -> None:
    """Say what a checkpoint is, from its headers alone.

    \b
    Examples:
      ckpt inspect runs/my-lora
      ckpt inspect HuggingFaceTB/SmolLM2-135M-Instruct --tensors
    """
    options.finish(
        lambda: ckpt.inspect(path, adapter_name=adapter_name, tensors=tensors), _render, as_json
    )


def _render(screen: Screen, found: Inspection) -> None:
    what, sharding = _KINDS[found.kind], found.sharding
    if sharding and sharding.path == found.weights and found.kind != "run":
        what = f"{'a state dict' if found.kind == 'weights' else what}, in shards"
    screen.line((found.path, "bold"), f" is {what}")
    screen.field("architecture", found.architecture)
    if found.adapter:
        _adapter(
            screen, found.adapter, inside=found.architecture is not None and found.kind == "model"
        )
    if found.weights and found.parameters is not None and found.dtypes is not None:
        shares = [
            name + (f" {values / found.parameters:.1%}" if len(found.dtypes) > 1 and values else "")
            for name, values in found.dtypes.items()
        ]
        shards = f", {found.shards} files" if found.shards > 1 else ""
        tensors = wording.count(found.tensor_count or 0, "tensor")
        screen.field("parameters", f"{_rounded(found.parameters)} in {tensors}")
        screen.field("dtypes", ", ".join(shares))
        screen.field("quantization", found.quantization)
        screen.field(
            "size",
            f"{wording.size(found.size_bytes or 0)} ({PurePath(found.weights).name}{shards})",
        )
    if sharding:
        step = "" if sharding.step is None else f", step {sharding.step:,}"
        ranks = wording.count(sharding.ranks, "rank")
        screen.field("shards", f"{sharding.format}, {ranks}, trained in {sharding.dtype}{step}")
    if found.training:
        _training(screen, found.training)
    for index, name in enumerate(found.lineage):
        screen.field("" if index else "lineage", f"+ {name}" if index else name)
    if found.checkpoints:
        _checkpoints(screen, found.checkpoints)
    if found.tensors:
        screen.line()
        rows = ((t.name, t.dtype, wording.shape(t.shape)) for t in found.tensors)
        screen.table(("tensor", "dtype", "shape"), rows, "<<<")
    if found.notes:
        screen.line()
        screen.notes(found.notes)
    screen.findings(found.findings)
    if found.next_commands:
        screen.line()
    for index, command in enumerate(found.next_commands):
        screen.line(("      " if index else "next: ", "dim"), (command, "cyan"))


def _adapter(screen: Screen, adapter: AdapterInfo, inside: bool) -> None:
    parts = ["LoRA" if adapter.method == "LORA" else adapter.method]
    if adapter.ranks:
        parts.append(f"rank {'/'.join(map(str, adapter.ranks))}")
    if adapter.alphas:
        parts.append(f"alpha {'/'.join(f'{alpha:g}' for alpha in adapter.alphas)}")
    screen.field("inside it" if inside else "method", ", ".join([*parts, *adapter.features]))
    if adapter.targets:
        screen.field(
            "targets",
            f"{wording.some(adapter.targets, 10)} ({wording.count(adapter.modules, 'module')})",
        )
    screen.field("saved whole", ", ".join(adapter.saved_modules))
    screen.field("task", adapter.task_type)
    screen.field("base", adapter.base)


def _training(screen: Screen, training: TrainingInfo) -> None:
    screen.field("trainer", training.trainer)
    if training.step is not None:
        screen.field(
            "step",
            f"{training.step:,}" + (f" of {training.max_steps:,}" if training.max_steps else ""),
        )
    if len(training.losses) > 1:
        screen.field(
            "loss",
            f"{training.losses[0]:.4g} {screen.sparkline(training.losses)} {_loss(training.loss)}",
        )
    else:
        screen.field("loss", _loss(training.loss))
    screen.field("eval loss", _loss(training.eval_loss))


def _checkpoints(screen: Screen, every: tuple[CheckpointInfo, ...]) -> None:
    shown = [each for n, each in enumerate(every) if each.best or n >= len(every) - _TABLE_ROWS]
    rows = []
    for each in shown:
        state = "with optimizer" if each.has_optimizer else "weights only"
        state = (state if each.whole else "NOT WHOLE") + (", best" if each.best else "")
        name = PurePath(each.path).name
        rows.append(
            (name, _loss(each.loss), _loss(each.eval_loss), wording.size(each.size_bytes), state)
        )
    screen.line()
    screen.table(("checkpoint", "loss", "eval loss", "size", "state"), rows, "<>>><")
    if hidden := len(every) - len(shown):
        screen.line((f"  and {hidden} earlier, which --json lists", "dim"))


def _loss(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}"


def _rounded(number: int) -> str:
    for suffix, scale in (("B", 1e9), ("M", 1e6)):
        if number >= scale:
            return f"{number / scale:.4g}{suffix}"
    return f"{number:,}"
