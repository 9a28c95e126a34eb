"""Programs rely on all of this. Lines may be added to the list, and never changed or removed."""

import dataclasses
import inspect
import pickle
import typing
from pathlib import Path

import click

import ckpt
import ckpt_trainer
from ckpt.checks.catalog import CODES
from ckpt.cli.main import cli

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = [ckpt, ckpt_trainer]


def fields(prefix, kind):
    if dataclasses.is_dataclass(kind):
        for name, inner in typing.get_type_hints(kind).items():
            yield f"{prefix}.{name}"
            yield from fields(f"{prefix}.{name}", inner)
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"{prefix} = {value}" for value in typing.get_args(kind))
    else:
        for inner in typing.get_args(kind):
            yield from fields(prefix, inner)


def surface():
    for package in PACKAGES:
        for name in package.__all__:
            value, label = getattr(package, name), f"{package.__name__}.{name}"
            yield label
            yield from fields(label, value)
            for each in (
                inspect.signature(value).parameters.values() if inspect.isfunction(value) else ()
            ):
                yield f"{label}({each.replace(annotation=each.empty)}) {each.kind.description}"
    for name, command in cli.commands.items():
        for option in command.params:
            if isinstance(option, click.Option):
                yield from (f"$ ckpt {name} {flag}" for flag in option.opts)
    yield from (f"code {code}" for code in CODES)


def test_the_public_surface_is_the_pinned_one():
    assert sorted(surface()) == PINNED.read_text().splitlines()


def test_an_error_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(ckpt.CkptError("not-found", "message", "fix")))
    assert (error.code, error.message, error.fix) == ("not-found", "message", "fix")


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(surface())) + "\n")
