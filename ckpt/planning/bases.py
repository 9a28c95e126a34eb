"""The model that a checkpoint says it started from."""

from __future__ import annotations

from ckpt import wording
from ckpt.checks.adapters import unresolved_base
from ckpt.errors import CkptError
from ckpt.formats import paths
from ckpt.formats.paths import PathLike
from ckpt.store import locate, trainers
from ckpt.store.checkpoint import Checkpoint


def recorded_name(checkpoint: Checkpoint) -> str | None:
    if start := locate.start_of_run(checkpoint):
        return start
    own = (checkpoint.adapter_config or {}).get("base_model_name_or_path")
    if checkpoint.kind != "adapter":
        own = own or (checkpoint.config or {}).get("_name_or_path")
    names = [
        name
        for name in (own, *trainers.swift_bases(checkpoint.home))
        if isinstance(name, str) and name
    ]
    here = (name for name in names if locate.local_base(name, checkpoint.folder))
    findable = (name for name in names if locate.is_findable(name, checkpoint.folder))
    return next(here, None) or next(findable, None) or next(iter(names), None)


def named_by(checkpoint: Checkpoint, *, download: bool) -> Checkpoint | None:
    revision = (checkpoint.adapter_config or {}).get("revision")
    if checkpoint.training:
        revision = checkpoint.training.start.revision
    return locate.recorded_base(
        recorded_name(checkpoint),
        checkpoint.folder,
        revision=revision if isinstance(revision, str) else None,
        download=download,
    )


def required(spec: PathLike | None, adapter: Checkpoint) -> Checkpoint:
    """`spec` if it is given, else the base that the adapter names."""
    if spec is not None:
        return given(spec, adapter)
    name = recorded_name(adapter)
    try:
        base = named_by(adapter, download=True)
    except CkptError as error:
        if error.code not in ("not-found", "hub-unavailable", "wrong-kind"):
            raise  # it was found, and something else is wrong
        command = wording.command("merge", adapter.name, "--base", "BASE")
        message = f"{adapter.name} names its base as {name}. {error.message}"
        raise CkptError(
            "base-unresolved", message, f"{error.fix}\nOr give the base: {command}"
        ) from None
    if base is None:
        unresolved = unresolved_base(adapter.name, name)
        raise CkptError(unresolved.code, unresolved.message, unresolved.fix)
    return base


def if_at_hand(spec: PathLike | None, source: Checkpoint) -> Checkpoint | None:
    """The base if it is given or on this machine, for work that is not worth a download."""
    if spec is not None:
        return given(spec, source)
    base = named_by(source, download=False)
    return base if base and paths.real(base.folder) != paths.real(source.folder) else None


def given(spec: PathLike, adapter: Checkpoint) -> Checkpoint:
    base = locate.checkpoint(spec, "merge")
    if base.kind == "adapter":
        raise CkptError(
            "wrong-kind",
            f"The base, {base.name}, is an adapter and not a whole model.",
            f"To merge both in order: {wording.command('merge', base.name, adapter.name)}",
        )
    return base
