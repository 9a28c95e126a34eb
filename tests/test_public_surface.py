"""Programs rely on all of this. Lines may be added to the record, and never changed or removed.

`python -m tests.test_public_surface` appends what is new. The record is in the order in which it
grew, so each release is a run of its first lines, which `RELEASES` holds to a hash.
"""

import dataclasses
import hashlib
import inspect
import pickle
import typing
from pathlib import Path

import click
import pytest

import ckpt
import ckpt_trainer
from ckpt.checks.catalog import CODES
from ckpt.cli.main import cli

RECORD = Path(__file__).with_name("public_surface.txt")
PACKAGES = [ckpt, ckpt_trainer]
# The number of lines and their SHA-256. A release adds an entry; none is ever edited.
RELEASES = {
    "0.1.0": (633, "fdc981637990e122fc2fce3d9ae6790dc8a36141bbd89336a16f9f362e39f91e"),
    "0.1.0, in full": (
        889,
        "7df280ae3c4127953a06fd0807e8a8eff313396066a4acc53b4ae45aadf98d0e",
    ),
}
# Public classes also have helpers for our own use, so the members that are promised are named.
MEMBERS = {
    "ckpt.Validation": ["ok"],
    "ckpt_trainer.CheckpointCallback": ["on_save", "on_train_begin"],
}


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


def parameters(label, function):
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"{label}({each.replace(annotation=each.empty)}) {each.kind.description}"
        if each.kind <= each.VAR_POSITIONAL:
            yield f"{label} parameter {index + 1} is {each.name}"


def class_surface(label, cls):
    # Results are read and never built, so a new field may go anywhere among the others.
    if not dataclasses.is_dataclass(cls):
        yield from parameters(f"{label}.__init__", cls.__init__)
        yield from (f"{label} is a {parent.__name__}" for parent in cls.__bases__)
    for name in MEMBERS.get(label, ()):
        member = vars(cls).get(name)
        if isinstance(member, property):
            yield f"{label}.{name}"
        elif member:
            yield from parameters(f"{label}.{name}", member)


def command_surface(label, command):
    yield label
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for index, argument in enumerate(arguments):
        # One line for each freedom, so that granting another is an addition.
        yield f"{label} argument {index + 1}"
        if not argument.required:
            yield f"{label} argument {index + 1} may be left out"
        if argument.nargs == -1:
            yield f"{label} argument {index + 1} may be repeated"
    for each in command.params:
        is_option = isinstance(each, click.Option)
        names = each.opts + each.secondary_opts if is_option else []
        yield from (f"{label} {flag}" for flag in names)
        name = max(names, key=len) if is_option else f"argument {arguments.index(each) + 1}"
        if is_option and not each.is_flag:
            yield f"{label} {name} takes a value"
        if is_option and each.multiple:
            yield f"{label} {name} may be repeated"
        yield from (f"{label} {name} = {choice}" for choice in getattr(each.type, "choices", ()))


def surface():
    for package in PACKAGES:
        for name in package.__all__:
            value, label = getattr(package, name), f"{package.__name__}.{name}"
            yield label
            yield from fields(label, value)
            if inspect.isfunction(value):
                yield from parameters(label, value)
            elif inspect.isclass(value):
                yield from class_surface(label, value)
    yield from command_surface("$ ckpt", cli)
    for name, command in cli.commands.items():
        yield from command_surface(f"$ ckpt {name}", command)
    yield from (f"code {code}" for code in CODES)


def recorded(record=RECORD):
    return record.read_text(encoding="utf-8").splitlines()


def append_new_lines(record, current):
    lines = recorded(record)
    lines += sorted(set(current) - set(lines))
    record.write_text("\n".join(lines) + "\n", encoding="utf-8")


def digest(lines):
    return hashlib.sha256("".join(f"{line}\n" for line in lines).encode()).hexdigest()


def test_nothing_that_was_public_is_gone():
    gone = sorted(set(recorded()) - set(surface()))
    assert not gone, "Programs rely on these. Bring them back."


def test_everything_public_is_recorded():
    new = sorted(set(surface()) - set(recorded()))
    assert not new, "If these are meant to be public, run `python -m tests.test_public_surface`."


@pytest.mark.parametrize("release", RELEASES)
def test_the_record_still_starts_with_what_was_released(release):
    count, expected = RELEASES[release]
    assert digest(recorded()[:count]) == expected, "Restore the record: it may only grow."


def test_regenerating_keeps_a_line_that_the_code_has_lost(tmp_path):
    record = tmp_path / "record.txt"
    record.write_text("kept\nlost\n")
    append_new_lines(record, ["kept", "added"])
    assert recorded(record) == ["kept", "lost", "added"]


def test_an_error_crosses_a_process_boundary():
    error = pickle.loads(pickle.dumps(ckpt.CkptError("not-found", "message", "fix")))
    assert (error.code, error.message, error.fix) == ("not-found", "message", "fix")


if __name__ == "__main__":
    append_new_lines(RECORD, surface())
