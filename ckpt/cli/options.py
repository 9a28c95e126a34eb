"""The options that several commands share, and how every command ends."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import click

from ckpt.checks import catalog
from ckpt.cli import screen
from ckpt.cli.screen import Screen
from ckpt.errors import CkptError
from ckpt.formats import dtypes

Result = TypeVar("Result")
Command = Callable[..., Any]

PATH = click.Path(readable=False)  # for completion only: it may be a Hub id

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead.")
adapter_name = click.option(
    "--adapter", "adapter_name", metavar="NAME", help="Which of several adapters in one folder."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(list(dtypes.OUTPUT_DTYPES)),
    help="Store floats in this dtype. By default each tensor keeps its own.",
)
allow = click.option(
    "--allow",
    multiple=True,
    metavar="CODE",
    type=click.Choice(catalog.ALLOWABLE),
    help="Go on despite this finding. May be repeated.",
)


def base(help_text: str) -> Callable[[Command], Command]:
    return click.option("--base", type=PATH, metavar="BASE", help=help_text)


def writes_folder(label: str) -> Callable[[Command], Command]:
    options = (
        click.option(
            "-o", "--output", type=PATH, metavar="OUT", help=f"[default: <input>-{label}]"
        ),
        click.option("--dry-run", is_flag=True, help="Check everything and show the plan only."),
        click.option("--force", is_flag=True, help="Replace an output that ckpt wrote earlier."),
    )

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def finish(
    job: Callable[[], Result], render: Callable[[Screen, Result], None], as_json: bool
) -> Result:
    """Print the job's result, or its error and exit with 1."""
    try:
        result = job()
    except CkptError as error:
        Screen(stderr=True).problem("error", error.code, error.message, error.fix)
        if as_json:
            screen.print_json(
                {"error": {"code": error.code, "message": error.message, "fix": error.fix}}
            )
        sys.exit(1)
    if as_json:
        screen.print_json(result)
    else:
        render(Screen(), result)
    return result
