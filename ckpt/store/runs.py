"""A run folder: its checkpoints, and which of them are whole."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.history import History

_CHECKPOINT = re.compile(r"(?:tmp-)?checkpoint-([0-9]{1,18})")
RUN_CONFIG_MARK = "# ckpt train"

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
        except CkptError:
            return False


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    final: Checkpoint | None  # the weights at the top, which a finished run leaves
    saves: tuple[Save, ...]  # oldest first

    @classmethod
    def at(cls, folder: Path, adapter: str | None = None) -> Run | None:
        numbered = sorted(
            (int(match[1]), child)
            for child in folder.iterdir()
            if (match := _CHECKPOINT.fullmatch(child.name)) and child.is_dir()
        )
        if not numbered:
            return None
        if any(has_our_state(child) for _, child in numbered) or is_ours(folder):
            # The manifest is written last, and says what else belongs.
            ours = [
                Save(
                    step,
                    Checkpoint.at(child),
                    (filenames.MANIFEST,) * (not (child / filenames.MANIFEST).exists()),
                )
                for step, child in numbered
            ]
            return cls(folder, None, tuple(ours))
        parts = [parts_in(child) for _, child in numbered]
        # People delete the state of old checkpoints, so only older siblings set the standard.
        # Trainer writes its JSON last, so any sibling does for that.
        expected = set.union(*parts) & {filenames.TRAINER_STATE}
        saves = []
        for (step, child), held in zip(numbered, parts, strict=True):
            checkpoint = open_folder(child, adapter)
            lacks = [] if checkpoint.weights else ["weights"]
            lacks += [part for part in PARTS if part in expected - held]
            if child.name.startswith("tmp-"):
                lacks.append("its final name")
            saves.append(Save(step, checkpoint, tuple(lacks)))
            expected |= held
        # A stripped checkpoint between two full ones was stripped by hand, not cut off.
        for index, save in enumerate(saves[:-1]):
            finished = save.checkpoint.weights and filenames.TRAINER_STATE in parts[index]
            if finished and "its final name" not in save.lacks:
                saves[index] = replace(save, lacks=())
        top = open_folder(folder, adapter)
        standard = top.weights and top.kind in ("model", "adapter") and not top.is_sharded
        return cls(folder, top if standard else None, tuple(saves))

    @property
    def newest_whole(self) -> Save | None:
        return next((save for save in reversed(self.saves) if save.is_whole), None)

    @property
    def newest_with_shards(self) -> Checkpoint | None:
        """One that was cut off counts only if there is no other, as on a second node."""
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
            except CkptError:
                continue
            if history is not None:
                found.append(history)
                if folder != self.folder:
                    break
        return max(found, key=lambda history: history.step or 0, default=None)

    def pick(self) -> Checkpoint:
        """The one checkpoint that the run stands for: its final weights, else its newest."""
        newest = self.newest_whole
        if self.final is not None:
            chosen, notes = self.final, [f"Using the final weights at the top of {self.folder}."]
        elif newest is not None:
            chosen = newest.checkpoint
            notes = [f"Using {chosen.name}, the newest whole checkpoint of the run."]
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
        return replace(chosen, notes=(*notes, *chosen.notes))


def is_ours(folder: Path) -> bool:
    """Whether our own trainer has started a run there."""
    config = folder / filenames.RUN_CONFIG
    return config.is_file() and config.read_bytes().lstrip(b"\xef\xbb\xbf").startswith(
        RUN_CONFIG_MARK.encode()
    )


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


def open_folder(folder: Path, adapter: str | None = None) -> Checkpoint:
    """The checkpoint in `folder`, which for an adapter saved by name is one level down."""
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
