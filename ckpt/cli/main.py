"""The `ckpt` command."""

from __future__ import annotations

import gc
import os
import signal
import sys

import click

from ckpt import streams
from ckpt.cli.blend import blend
from ckpt.cli.consolidate import consolidate
from ckpt.cli.convert import convert
from ckpt.cli.diff import diff
from ckpt.cli.estimate import estimate
from ckpt.cli.extract import extract
from ckpt.cli.inspect import inspect
from ckpt.cli.merge import merge
from ckpt.cli.prune import prune
from ckpt.cli.recover import recover
from ckpt.cli.screen import Screen
from ckpt.cli.stack import stack
from ckpt.cli.train import resume_train, train
from ckpt.cli.validate import validate

_JOBS = {
    "Look at a checkpoint": (inspect, validate, diff),
    "Make a model": (merge, consolidate, convert),
    "Combine, repair and take apart": (stack, blend, extract, recover),
    "Train": (train, resume_train, estimate, prune),
}


class _GroupedByJob(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for job, commands in _JOBS.items():
            rows = [
                (f"{each.name:<{width}}", each.get_short_help_str(limit=100)) for each in commands
            ]
            with formatter.section(job):
                formatter.write_dl(rows)


@click.group(
    cls=_GroupedByJob,
    commands=[command for commands in _JOBS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="ckpt-toolkit")
def cli() -> None:
    """Inspect, repair and merge fine-tuning checkpoints.

    A PATH is a file, a checkpoint folder, a run folder or a Hub id (org/name[@revision]).
    Left out, it is the current folder, or the only run below it.

    \b
    Example:
      ckpt inspect runs/my-lora

    \b
    Shell completion (or zsh_source, or fish_source):
      eval "$(_CKPT_COMPLETE=bash_source ckpt)"
    """


def main() -> None:
    streams.make_unfailing()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # Unwind like Ctrl-C, so that a half-written output is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # While torch imports, the threads that copy need their turn more often than every 5 ms.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(50_000)  # or a large model's records are searched for cycles again and again
    try:
        cli(prog_name="ckpt")
    finally:
        gc.freeze()  # spares the exit a collection of everything that torch allocated
        if error := streams.lost_output():
            message = f"The result could not be printed: {error.strerror}."
            Screen(stderr=True).problem("error", "write-failed", message, "Check where it goes.")
            sys.exit(1)
