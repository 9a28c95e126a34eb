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
    from ckpt_trainer import DryRun, Event, TrainResult

_WARNING = ("Warning: ", "bold yellow")
_nproc = click.option(
    "--nproc", default=1, type=click.IntRange(min=1), help="Processes to start: one for each GPU."
)
_trust = click.option("--trust-remote-code", is_flag=True, help="Let the model's own code run.")


class _WithConfigKeys(click.Command):
    """Takes `--learning_rate 1e-4`, as other trainers do, for `learning_rate=1e-4`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = {flag for each in self.get_params(ctx) for flag in each.opts}
        end = args.index("--") if "--" in args else len(args)
        kept, overrides, rest = [], [], args[:end]
        while rest:
            flag, equals, value = (argument := rest.pop(0)).partition("=")
            key = flag[2:].replace("-", "_")
            if flag.replace("_", "-") in flags:
                kept.append(flag.replace("_", "-") + equals + value)
            elif not flag.startswith("--") or not _may_be_key(flag):
                kept.append(argument)
            elif equals:
                overrides.append(f"{key}={value}")
            else:
                is_bare = not rest or rest[0].startswith("--")
                overrides.append(f"{key}={'true' if is_bare else rest.pop(0)}")
        return super().parse_args(ctx, [*kept, *args[end:], *overrides])


def _may_be_key(flag: str) -> bool:
    """Whether the config should judge it. A mistyped flag of our own is left to click."""
    from ckpt_trainer import TrainConfig

    name = flag.removeprefix("--")
    return "_" in name or name.partition(".")[0].replace("-", "_") in TrainConfig.__annotations__


@click.command(cls=_WithConfigKeys)
@click.argument("config", type=options.PATH, metavar="CONFIG.yaml")
@options.overrides
@click.option(
    "--dry-run", is_flag=True, help="Show the targets, the warnings and the memory, and stop."
)
@click.option("--resume", is_flag=True, help="Resume if the run has started, and start it if not.")
@_nproc
@_trust
@options.allow
@options.as_json
def train(
    config: str, overrides: tuple[str, ...], dry_run: bool, as_json: bool, **settings: Any
) -> None:
    """Fine-tune a causal language model, with LoRA or in full.

    \b
    Examples:
      ckpt train sft.yaml --dry-run
      ckpt train sft.yaml learning_rate=3e-4 lora.r=16
      ckpt train sft.yaml --resume --nproc 4
    """
    import ckpt_trainer

    if dry_run:
        options.finish(
            lambda: ckpt_trainer.train(config, *overrides, dry_run=True, **settings),
            _render_dry_run,
            as_json,
        )
        return
    _run(
        lambda on_event: ckpt_trainer.train(config, *overrides, on_event=on_event, **settings),
        as_json,
    )


@click.command("resume-train", cls=_WithConfigKeys)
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
            screen.line(_WARNING if event.kind == "warning" else "", event.message)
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


def _render_dry_run(screen: Screen, result: DryRun) -> None:
    from ckpt_trainer.data import preview

    for sample in result.shown:
        size = wording.count(sum(span.tokens for span in sample.spans), "token")
        screen.line((sample.place, "bold"), f" ({size})")
        for line in preview.lines(sample.spans, width=600, most=12):
            screen.line((line, "green" if line.startswith("  TARGET") else ""))
        screen.line()
    screen.notes(result.notes)
    screen.line()
    lengths, memory = result.lengths, result.memory
    held_out = f", and {result.eval_samples:,} to evaluate on" if result.eval_samples else ""
    screen.field("samples", f"{result.samples:,}{held_out}")
    screen.field("steps", f"{result.total_steps:,}")
    screen.field(
        "lengths",
        f"{lengths.shortest:,} to {lengths.longest:,} tokens, median {lengths.median:,}, "
        f"95% within {lengths.percentile_95:,}",
    )
    screen.field("targets", f"{result.targets / result.tokens:.0%} of {result.tokens:,} tokens")
    screen.field("stops at", " ".join(result.stop_tokens))
    screen.field("trains", f"{wording.count(result.trained_parameters, 'parameter')} in")
    for name in result.trained_modules:
        screen.field("", name)
    where = "on each GPU" if memory.device == "cuda" else "of main memory, with no GPU in use"
    sizes = f"{wording.memory(memory.needed_bytes)} of {wording.memory(memory.capacity_bytes)}"
    screen.field("memory", f"{str(memory.verdict).replace('-', ' ')}: {sizes} {where}")
    for text in result.warnings:
        screen.line()
        screen.line(_WARNING, text)
    screen.line()
    screen.line(("Dry run", "bold"), ": no weights were loaded, and nothing was written.")
    if memory.verdict != "fits":
        command = wording.command("estimate", "CONFIG.yaml", "--gpus", "1x80GB")
        screen.line(("next: ", "dim"), (command, "cyan"))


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
