"""A run folder: its checkpoints, and which of them are whole."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.formats.ranks import shard_folders
from ckpt.formats.source import Source
from ckpt.store import final_weights, manifest, watch
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.history import History
from ckpt.store.manifest import Manifest

RUN_CONFIG_HEADER = "# ckpt train wrote this, and resume-train reads it. Keep this line."

# What a checkpoint can hold besides weights, and the names that trainers give each part.
PARTS = {
    "optimizer state": ("optimizer*", "global_step*", f"{filenames.STATE}/rank-*"),
    "scheduler state": ("scheduler*", "global_step*"),
    "RNG state": ("rng_state*.pth", "random_states_*.pkl"),
    filenames.TRAINER_STATE: (filenames.TRAINER_STATE,),
}


@dataclass(frozen=True)
class Save:
    step: int
    checkpoint: Checkpoint
    lacks: tuple[str, ...]  # the signs that it was cut off

    @cached_property
    def is_whole(self) -> bool:
        try:
            if self.checkpoint.training is None:
                _ = self.checkpoint.history  # which raises if the JSON was cut off
            return (
                not self.lacks
                and _has_listed_sizes(self.checkpoint)
                and bool(self.checkpoint.tensors)
            )
        except (CkptError, OSError):
            return False


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    final: Checkpoint | None  # the weights at the top, which a finished run leaves
    saves: tuple[Save, ...]  # oldest first
    notes: tuple[str, ...] = ()  # on what is named like a checkpoint of the run, and is none
    is_identified: bool = True  # False where checkpoints of several runs could each be its own

    @classmethod
    def at(cls, folder: Path, adapter: str | None = None) -> Run | None:
        numbered: list[Path] = []
        while True:  # until a trainer has rotated nothing away in between
            before, numbered = numbered, numbered_folders(folder)
            try:
                run = cls._of(folder, numbered, adapter)
                # One may have been seen before it was written, and the other as it was deleted.
                is_settled = run is None or run.newest_whole or numbered == before
                if is_settled and all(map(os.path.lexists, numbered)):
                    return run
            except (OSError, CkptError):
                if all(map(os.path.lexists, numbered)):
                    raise

    @classmethod
    def _of(cls, folder: Path, numbered: list[Path], adapter: str | None) -> Run | None:
        # A link stands in for a checkpoint only where that was moved to another disk.
        children = [c for c in numbered if c.is_dir() and paths.real(c).name == c.name]
        notes = [f"{c} is a link, and not a checkpoint." for c in numbered if c not in children]
        if not children:
            return None
        if any(map(has_our_state, children)) or is_ours(folder):
            saves, strangers, is_identified = _our_saves(folder, children)
            notes += [f"{each} is not a checkpoint of this run." for each in strangers]
            return (
                cls(folder, None, _in_order(saves), tuple(notes), is_identified) if saves else None
            )
        saves = _trainer_saves(children, adapter)
        busy = [s for s in saves if not s.is_whole and watch.is_in_flux(s.checkpoint.home)]
        if len(busy) < len(saves):
            notes += [f"{save.checkpoint.home} is being written or deleted." for save in busy]
            saves = [save for save in saves if save not in busy]
        top = open_folder(folder, adapter)
        standard = top.weights and top.kind in ("model", "adapter") and not top.is_sharded
        return cls(folder, top if standard else None, _in_order(saves), tuple(notes))

    @property
    def newest_whole(self) -> Save | None:
        return next((save for save in reversed(self.saves) if save.is_whole), None)

    @property
    def newest_with_shards(self) -> Checkpoint | None:
        """The newest save with rank files. One that was cut off counts if there is no other."""
        saves = [save for save in self.saves if save.checkpoint.shard_folders]
        saves = [save for save in saves if not save.lacks] or saves
        return saves[-1].checkpoint if saves else None

    @cached_property
    def history(self) -> History | None:
        """The longest log that can be read."""
        found = []
        for folder in (self.folder, *(save.checkpoint.home for save in reversed(self.saves))):
            try:
                history = History.read(folder)
            except (CkptError, OSError):
                continue
            if history is not None:
                found.append(history)
                if folder != self.folder:
                    break
        return max(found, key=lambda history: history.step or 0, default=None)

    def pick(self) -> Checkpoint:
        """The one checkpoint that the run stands for: its final weights, else its newest."""
        newest = self.newest_whole
        is_outdated = (
            self.final
            and newest
            and final_weights.are_outdated(
                self.final, newest.checkpoint, [s.checkpoint for s in self.saves if s.is_whole]
            )
        )
        final = None if is_outdated else self.final
        if final is None:
            # If this one is rotated away, an older one must not pass for the newest.
            watch.add(self.saves[-1].checkpoint.home)
        if final is not None:
            is_named = final.folder != final.home
            which = f"the adapter {final.folder.name}" if is_named else "the final weights"
            chosen, notes = final, [f"Using {which} at the top of {self.folder}."]
        elif newest is not None:
            chosen = newest.checkpoint
            notes = [f"Using {chosen.name}, the newest whole checkpoint of the run."]
            if self.final is not None:
                notes.append(
                    f"The run went on after it saved the weights at its top. For those, name "
                    f"{self.final.weights}."
                )
            if (training := chosen.training) and not training.is_finished:
                notes.append(
                    f"The run has only reached step {training.step:,} of {training.total_steps:,}."
                )
            notes += [
                f"Skipped {save.checkpoint.name}, which is not whole."
                for save in self.saves
                if save.step > newest.step
            ]
        else:
            return self.saves[-1].checkpoint  # whatever is wrong with it is then the error
        best = self.history.best if self.history else None
        if best and best != chosen.home.name and (self.folder / best).is_dir():
            notes.append(f"The run's best checkpoint is {self.folder / best}.")
        watch.add(chosen.home)
        return replace(chosen, notes=(*watch.current().notes, *notes, *self.notes, *chosen.notes))


def numbered_folders(folder: Path) -> list[Path]:
    """The folders and links that are named like checkpoints, by their number."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
    numbers = {name: n for name in names if (n := filenames.checkpoint_number(name)) is not None}
    return [folder / name for name in sorted(numbers, key=lambda name: (numbers[name], name))]


def is_ours(folder: Path) -> bool:
    """Whether our own trainer has started a run there.

    People copy a run's config, first line and all, so something else of ours has to lie beside it.
    """
    config = folder / filenames.RUN_CONFIG
    if not config.is_file() or RUN_CONFIG_HEADER.encode() not in Source.at(config).read_bytes(100):
        return False
    written = [folder / filenames.TOKENIZED / "train", *numbered_folders(folder)]
    return (folder / filenames.RUN_LOCK).is_file() or any(map(manifest.read_if_intact, written))


def _our_saves(folder: Path, children: list[Path]) -> tuple[list[Save], list[Path], bool]:
    """The run's saves, the folders that are something else, and whether that is certain."""
    checkpoints = [Checkpoint.at(child) for child in children]
    recorded = {each: _intact_manifest(each) for each in checkpoints}
    trained = [each.training for each in recorded.values() if each and each.training]
    here = str(paths.real(folder))
    candidates = Counter(each.run for each in reversed(trained) if each.folder == here)
    candidates = candidates or Counter(each.run for each in reversed(trained))
    run_id = max(candidates, key=candidates.__getitem__, default=None)
    saves, strangers = [], []
    for checkpoint, described in recorded.items():
        if described is None:  # the manifest is written last, and says what else belongs
            has_manifest = (checkpoint.folder / filenames.MANIFEST).exists()
            lacks = () if has_manifest else (filenames.MANIFEST,)
            saves.append(Save(_number(checkpoint), checkpoint, lacks))
        elif described.training and described.training.run == run_id:
            saves.append(Save(described.training.step, checkpoint, ()))
        else:
            strangers.append(checkpoint.folder)
    return saves, strangers, len(candidates) < 2


def _trainer_saves(children: list[Path], adapter: str | None) -> list[Save]:
    parts = [parts_in(child) for child in children]
    # People delete the state of old checkpoints, so only older siblings set the standard.
    # Trainer writes its JSON last, so any sibling does for that.
    expected = set.union(*parts) & {filenames.TRAINER_STATE}
    saves = []
    for child, held in zip(children, parts, strict=True):
        checkpoint = open_folder(child, adapter)
        lacks = [] if checkpoint.weights else ["weights"]
        lacks += [part for part in PARTS if part in expected - held]
        if child.name.startswith("tmp-"):
            lacks.append("its final name")
        elif child != children[-1] and checkpoint.weights and filenames.TRAINER_STATE in held:
            lacks = []  # before a later checkpoint, it was stripped by hand and not cut off
        step = _number(checkpoint) if lacks else _logged_step(checkpoint)
        saves.append(Save(step, checkpoint, tuple(lacks)))
        expected |= held
    return saves


def _in_order(saves: list[Save]) -> tuple[Save, ...]:
    """Sort saves by step, and a renamed copy before its original."""
    return tuple(sorted(saves, key=lambda save: (save.step, save.step == _number(save.checkpoint))))


def _number(checkpoint: Checkpoint) -> int:
    return filenames.checkpoint_number(checkpoint.home.name) or 0


def _logged_step(checkpoint: Checkpoint) -> int:
    """The step in the log, or else in the name. The checks report a damaged log."""
    with contextlib.suppress(CkptError):
        if checkpoint.history and checkpoint.history.step is not None:
            return checkpoint.history.step
    return _number(checkpoint)


def _intact_manifest(checkpoint: Checkpoint) -> Manifest | None:
    """The manifest, or None for a damaged one, which the checks report."""
    with contextlib.suppress(CkptError):
        return checkpoint.manifest
    return None


def has_our_state(folder: Path) -> bool:
    return (folder / filenames.STATE / "rank-0.safetensors").exists()


def _has_listed_sizes(checkpoint: Checkpoint) -> bool:
    recorded = checkpoint.manifest
    files = recorded.files if recorded and not recorded.foreign else {}
    paths = {
        checkpoint.folder / name: record
        for name, record in files.items()
        if filenames.is_payload(name)
    }
    return all(
        path.is_file() and path.stat().st_size == record.size for path, record in paths.items()
    )


def parts_in(folder: Path) -> set[str]:
    return {
        part
        for part, patterns in PARTS.items()
        if any(next(folder.glob(pattern), None) for pattern in patterns)
    }


def named_adapters(folder: Path) -> list[Path]:
    """The subfolders in which PEFT and ms-swift save adapters by name."""
    return [
        config.parent
        for config in sorted(folder.glob(f"*/{filenames.ADAPTER_CONFIG}"))
        if not filenames.is_hidden(config.parent.name)
        and not filenames.is_training_state(f"{config.parent.name}/")
    ]


def _verl_model(folder: Path) -> Checkpoint | None:
    """The model that a run of verl, or one of its steps, stands for: the newest policy."""
    step, notes = shard_folders.latest_tag(folder, shard_folders.VERL_TRACKER), []
    saved = folder / f"global_step_{step}" if step and step.isdecimal() else folder
    if saved != folder:
        notes.append(f"Using {saved.name}, which {shard_folders.VERL_TRACKER} names.")
    model = saved / "actor" if (saved / "actor").is_dir() else saved  # which SFT does not have
    if model == folder or not shard_folders.is_verl(model):
        return None
    if model != saved and (saved / "critic").is_dir():
        notes.append(f"Using the actor. The value model is {saved / 'critic'}.")
    return replace(Checkpoint.at(model), notes=tuple(notes))


def open_folder(folder: Path, adapter: str | None = None) -> Checkpoint:
    """The checkpoint in `folder`, which for an adapter saved by name is one level down."""
    if of_verl := _verl_model(folder):
        return of_verl
    top = Checkpoint.at(folder)
    named = {path.name: path for path in named_adapters(folder)}
    if adapter in named:
        inner = named[adapter]
    elif top.kind in ("empty", "weights") and adapter is None and list(named) == ["default"]:
        inner = named["default"]
    else:
        if named and top.kind == "adapter":
            note = f"{folder} also holds {', '.join(named)}: --adapter picks one of those."
            return replace(top, notes=(note,))
        return top
    return replace(Checkpoint.at(inner), home=folder)
