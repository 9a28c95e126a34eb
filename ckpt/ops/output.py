"""Where an output goes, and the one way in which it is written."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from ckpt.adapters import adapter
from ckpt.checks import integrity
from ckpt.checks.guard import Guard
from ckpt.engine import executor
from ckpt.engine.devices import Device
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.planning.options import OutputOptions
from ckpt.store import manifest, ownership, runs, watch
from ckpt.store.checkpoint import Checkpoint


def choose(options: OutputOptions, label: str, inputs: Iterable[Checkpoint | None]) -> Path:
    """The folder to write, once nothing there would be lost. By default beside the first input."""
    sources = [each for each in inputs if each]
    target = _beside(sources[0], label) if options.path is None else paths.typed(options.path)
    real = paths.real(target)
    for source in sources:
        if _is_read_through(source.folder, real):
            message = f"Writing {target} would replace the input {source.folder}, or files of it."
            raise CkptError("output-exists", message, ownership.ELSEWHERE)
    if _belongs_to_a_run(real):
        message = f"{target} is a checkpoint of a run, or a name that the run needs."
        raise CkptError("output-exists", message, ownership.ELSEWHERE)
    ownership.check_replaceable(target, force=options.force)
    return target


@contextlib.contextmanager
def writing(
    plan: Plan, target: Path, guard: Guard, options: OutputOptions, device: Device | None = None
) -> Iterator[executor.Written]:
    """Write a plan. It is committed after the block, unless an input changed or is damaged."""
    inputs = watch.current()
    with (
        inputs.holding(),
        integrity.during_reads(guard.models) as damage,
        executor.writing(
            plan, target, force=options.force, device=device, progress=options.progress
        ) as written,
    ):
        guard.raise_if_blocking(damage())
        guard.report.found += written.staging.notes
        yield written
        plan.manifest = replace(plan.manifest, lineage=plan.manifest.lineage.without_folders())
    inputs.folders.clear()  # whatever happens to them now


def read_back(written: executor.Written, target: Path) -> adapter.Adapter:
    """Open the adapter that was just written, for its id and for a check of where it fits."""
    staged = replace(Checkpoint.at(written.staging.path), name=str(target))
    return adapter.read(staged, with_sides=False)


def _is_read_through(folder: Path, target: Path) -> bool:
    if paths.real(folder).is_relative_to(target):
        return True
    links = paths.links_below(folder) if target.exists() else {}
    return any(target in leads_to.parents for leads_to in links.values())


def _belongs_to_a_run(folder: Path) -> bool:
    recorded = manifest.read_if_intact(folder) if folder.is_dir() else None
    if recorded and recorded.training:
        return True
    reserved = (filenames.PARENTS, filenames.TOKENIZED)
    if folder.name in reserved or filenames.checkpoint_number(folder.name) is not None:
        return runs.is_ours(folder.parent)
    return folder.parent.name in reserved and runs.is_ours(folder.parent.parent)


def _beside(source: Checkpoint, label: str) -> Path:
    if source.snapshot:
        return Path(f"{source.lasting_name.rpartition('/')[2]}-{label}")
    home = source.home
    if source.weights in home.parents:  # verl keeps the config in a subfolder of the shards
        home = home.parent
    home = home if home.name not in ("", "..") else paths.real(home)
    if home.name.startswith("checkpoint-"):
        # Trainer takes anything named checkpoint-N* for its own, and rotates it away.
        return home.with_name(f"{label}-{home.name}")
    return home.parent / f"{home.name}-{label}"
