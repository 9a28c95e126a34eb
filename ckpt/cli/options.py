"""The options that several commands share, and how every command ends."""

from __future__ import annotations

import contextlib
import dataclasses
import json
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
DTYPE = click.Choice(list(dtypes.OUTPUT_DTYPES))

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead.")
adapter_name = click.option(
    "--adapter", "adapter_name", metavar="NAME", help="Which of several adapters in one folder."
)
dtype = click.option(
    "--dtype",
    type=DTYPE,
    help="Store floats in this dtype. By default each tensor keeps its own.",
)
allow = click.option(
    "--allow",
    multiple=True,
    metavar="CODE",
    type=click.Choice(catalog.codes_with(catalog.ALLOWABLE)),
    help="Go on despite this finding. May be repeated.",
)


def _size(_context: click.Context, _option: click.Parameter, text: str) -> int:
    from ckpt.planning.options import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


max_shard_size = click.option(
    "--max-shard-size",
    default="5GB",
    show_default=True,
    metavar="SIZE",
    callback=_size,
    help="Split the weights into files of at most this size.",
)


def _values(
    _context: click.Context, _option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any]:
    from ckpt.planning.options import parse_overrides

    values = {}
    for key, _, text in (each.partition("=") for each in check_overrides(given)):
        try:
            values[key] = json.loads(text)
        except ValueError:
            # Python's spellings, or JSON whose quotes the shell ate, must not pass for text.
            if text.startswith(("{", "[")) or text in ("True", "False", "None"):
                raise click.BadParameter(
                    f"{text} is not JSON. Write true, false or null, and put quotes around an "
                    """object or a list: --set 'KEY={"a": 1}'."""
                ) from None
            values[key] = text
    try:
        parse_overrides(values)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    return values


set_values = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="[FILE:]KEY=VALUE",
    callback=_values,
    help="Set a value, as JSON or text, in the output's config.json or in FILE. May be repeated.",
)
keep_side_weights = click.option(
    "--keep-side-weights",
    is_flag=True,
    help="Copy weights that the base has no place for, such as a value head, as they are.",
)


def _alpha(_context: click.Context, _option: click.Parameter, alpha: float | None) -> float | None:
    if alpha is not None and not 0 < alpha < sys.float_info.max:
        raise click.BadParameter(f"{alpha} is not a positive number.")
    return int(alpha) if alpha is not None and alpha.is_integer() else alpha


alpha = click.option(
    "--alpha", type=float, callback=_alpha, help="The run's lora_alpha, where no file has it."
)


def check_overrides(overrides: tuple[str, ...]) -> tuple[str, ...]:
    if stray := [text for text in overrides if "=" not in text]:
        raise click.UsageError(f"{stray[0]!r} is not of the form key=value.")
    return overrides


def _config_keys(_context: click.Context, _argument: click.Parameter, start: str) -> list[str]:
    from ckpt_trainer import TrainConfig

    names = (f"{field.name}=" for field in dataclasses.fields(TrainConfig))
    return [name for name in names if name.startswith(start)]


overrides = click.argument(
    "overrides",
    nargs=-1,
    metavar="[KEY=VALUE]...",
    shell_complete=_config_keys,
    callback=lambda _c, _a, v: check_overrides(v),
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
        with contextlib.redirect_stdout(sys.stderr):  # some libraries print as they are imported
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
