from __future__ import annotations

import contextlib
import datetime
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from ckpt import wording
from ckpt.cli import options
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt_trainer import Event, TrainResult

_nproc = click.option(
    "--nproc", default=1, type=click.IntRange(min=1), help="Processes to start: one for each GPU."
)
_trust = click.option("--trust-remote-code", is_flag=True, help="Let the model's own code run.")


@click.command()
@click.argument("config", type=options.PATH, metavar="CONFIG.yaml")
@options.overrides
@click.option("--resume", is_flag=True, help="Resume if the run has started, and start it if not.")
@_nproc
@_trust
@options.allow
@options.as_json
def train(config: str, overrides: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Fine-tune a causal language model, with LoRA or in full.

    \b
    Examples:
      ckpt train sft.yaml learning_rate=3e-4 lora.r=16
      ckpt train sft.yaml --resume --nproc 4
    """
    import ckpt_trainer

    _run(
        lambda on_event: ckpt_trainer.train(config, *overrides, on_event=on_event, **settings),
        as_json,
    )


@click.command("resume-train")
@click.argument("arguments", nargs=-1, type=options.PATH, metavar="[RUN] [KEY=VALUE]...")
@click.option(
    "--config",
    type=options.PATH,
    metavar="CONFIG.yaml",
    help="Take over a checkpoint of transformers' Trainer, as a new run with this config.",
)
@click.option(
    "--weights-only", is_flag=True, help="Start a new optimizer, and keep the place in the data."
)
@_nproc
@_trust
@options.allow
@options.as_json
def resume_train(arguments: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Go on with a run from its newest checkpoint that verifies.

    \b
    Examples:
      ckpt resume-train runs/stage1
      ckpt resume-train per_device_train_batch_size=1 gradient_accumulation_steps=8
      ckpt resume-train their-run/checkpoint-500 --config sft.yaml
    """
    import ckpt_trainer

    has_run = bool(arguments) and ("=" not in arguments[0] or os.path.isdir(arguments[0]))  # noqa: PTH112
    run, overrides = (arguments[0], arguments[1:]) if has_run else (None, arguments)
    options.check_overrides(overrides)
    _run(
        lambda on_event: ckpt_trainer.resume(run, *overrides, on_event=on_event, **settings),
        as_json,
    )


def _run(job: Callable[[Callable[[Event], None]], TrainResult], as_json: bool) -> None:
    def watched() -> TrainResult:
        with _watcher() as on_event:
            return job(on_event)

    if os.environ.get("RANK", "0") == "0":
        options.finish(watched, _render, as_json)
    else:  # under torchrun, where the first rank speaks for all
        options.finish(watched, lambda *_: None, as_json=False)


@contextlib.contextmanager
def _watcher() -> Iterator[Callable[[Event], None]]:
    """A bar on a terminal, and lines in a log."""
    from rich import progress
    from rich.console import Console

    screen = Screen(stderr=True)
    columns = (progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False))
    bar = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    task = bar.add_task("")

    def on_event(event: Event) -> None:
        if event.kind != "step":
            if bar.live.is_started:
                bar.stop()
            screen.line(event.message)
        elif sys.stderr.isatty():
            bar.update(
                task, completed=event.step, total=event.total_steps, description=_status(event)
            )
            bar.start()
        elif event.is_logged:
            screen.line(_status(event))

    try:
        yield on_event
    finally:
        if bar.live.is_started:
            bar.stop()


def _status(event: Event) -> str:
    metrics = event.metrics
    left = datetime.timedelta(seconds=round(metrics["seconds_left"]))
    return (
        f"step {event.step:,}/{event.total_steps:,}  loss {metrics['loss']:.4f}  "
        f"{metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
    )


def _render(screen: Screen, result: TrainResult) -> None:
    state = ("Finished", "bold green") if result.finished else ("Stopped", "bold yellow")
    screen.line(state, f" at step {result.step:,} of {result.total_steps:,}")
    screen.field("checkpoint", result.checkpoint, "bold")
    for label, value in (("loss", result.loss), ("eval loss", result.eval_loss)):
        screen.field(label, None if value is None else f"{value:.4g}")
    verb = (
        "resume-train"
        if not result.finished
        else "merge"
        if result.kind == "adapter"
        else "inspect"
    )
    screen.line(("next: ", "dim"), (wording.command(verb, result.output_dir), "cyan"))
