"""From what the user typed to a checkpoint or a run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, hub, paths, weights
from ckpt.formats.paths import PathLike
from ckpt.formats.ranks import holders, lightning, shard_folders
from ckpt.store import watch
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import Run, is_ours, named_adapters, open_folder

_SEARCH_DEPTH = 4  # ms-swift 2 nests a run three deep
_NEVER_SEARCHED = ("node_modules", "site-packages", "venv", "__pycache__", "wandb", "parents")
_POINTERS = (shard_folders.LATEST, shard_folders.LATEST_UNIVERSAL, shard_folders.VERL_TRACKER)


@dataclass(frozen=True)
class Several:
    """A folder with more than one run or checkpoint below it."""

    folder: Path
    found: tuple[Checkpoint | Run, ...]


def survey(
    spec: PathLike | None, *, adapter: str | None = None, headers_only: bool = False
) -> Checkpoint | Run | Several:
    """What is at `spec`: a file, a folder, a Hub id, or None for the current folder."""
    text = "." if spec is None else os.fspath(spec)
    path = paths.typed(text)
    if path.is_dir():
        return _survey_folder(path, adapter)
    if path.exists():
        if path.suffix == ".json" and not weights.is_index(path):
            return _survey_folder(path.parent, adapter)
        return _survey_file(path)
    if path.is_symlink():
        message = f"{text} is a link that leads nowhere, or back to itself."
        raise CkptError("not-found", message, "Check where it points.")
    hub_id = _as_hub_id(text)
    if hub_id is None:
        raise _not_found(text)
    snapshot = hub.fetch(hub_id, subfolder=adapter or "", headers_only=headers_only)
    return _from_snapshot(hub_id, snapshot, adapter)


def checkpoint(
    spec: PathLike | None, verb: str, *, adapter: str | None = None, prefer_adapter: bool = False
) -> Checkpoint:
    """The one checkpoint that `spec` stands for. `verb` is the command, for messages."""
    found = survey(spec, adapter=adapter)
    if isinstance(found, Several):
        picks = [_one(item) for item in found.found]
        adapters = [pick for pick in picks if pick.kind == "adapter"]
        if not (prefer_adapter and len(adapters) == 1):
            listed = adapters if prefer_adapter and adapters else picks
            commands = "".join(f"\n  {wording.command(verb, pick.name)}" for pick in listed[:20])
            message = f"There are {len(listed)} checkpoints below {paths.real(found.folder)}."
            raise CkptError("ambiguous", message, f"Name one:{commands}")
        found = _noted(adapters[0], f"Using {adapters[0].name}, the only adapter there.")
    chosen = _watched(_one(found))
    if prefer_adapter and chosen.weights and chosen.weights.name in weights.MODEL_FILES:
        beside = weights.standard(chosen.folder, weights.ADAPTER_FILES)
        return replace(chosen, weights=beside) if beside else chosen
    return chosen


def sharded(specs: Sequence[PathLike]) -> Checkpoint:
    """The save whose rank files are at these paths, which are those of one node or of several."""
    nodes = list(map(_with_shards, specs)) or [_with_shards(None)]
    # Only the first node has the config and the log.
    nodes.sort(key=lambda node: -sum(1 for _ in node.home.glob("*.json")))
    folders = tuple(dict.fromkeys(folder for node in nodes for folder in node.shard_folders))
    first = replace(nodes[0], named_shards=folders) if len(nodes) > 1 else nodes[0]
    return first.as_sharded()


def _with_shards(spec: PathLike | None) -> Checkpoint:
    if spec is not None and (file := paths.typed(spec)).is_file():
        if shard_folders.is_rank_file(file) or file.name in _POINTERS or file.suffix == ".json":
            spec = file.parent  # it means nothing without the others
        else:
            return _whole_save(checkpoint(spec, "consolidate"))
    found = survey(spec)
    if isinstance(found, Run) and (newest := found.newest_with_shards):
        return _noted(
            _watched(newest), f"Using {newest.name}, the run's newest checkpoint with shards."
        )
    chosen = checkpoint(spec, "consolidate")
    if not chosen.shard_folders:
        if chosen.weights is None:
            _ = chosen.tensors  # which says what is there instead
        elif chosen.weights.suffix == lightning.SUFFIX:
            return _whole_save(chosen)
        raise _not_sharded(chosen)
    return chosen


def _whole_save(named: Checkpoint) -> Checkpoint:
    """A file such as Lightning's, as the save of a single rank."""
    file = named.weights
    assert file is not None
    is_loadable = file.name in (*weights.MODEL_FILES, *weights.ADAPTER_FILES)
    if is_loadable or file.suffix == ".safetensors":
        raise _not_sharded(named)
    return replace(named, named_shards=(file,))


def _not_sharded(chosen: Checkpoint) -> CkptError:
    message = f"{chosen.name} holds no shards of a distributed run, and no training state of ckpt."
    fix = f"Its weights are whole already: {wording.command('inspect', chosen.name)}"
    if chosen.snapshot:
        fix = "Shards are not fetched from the Hub. Download them, and give their folder."
    elif chosen.shard_folders:
        fix = f"For the shards beside it: {wording.command('consolidate', chosen.home)}"
    return CkptError("wrong-kind", message, fix)


def model_config_folder(spec: str) -> Path:
    """Where a model's config.json is. Its weights are not needed, and not downloaded."""
    folder = paths.typed(spec)
    if not folder.exists() and (hub_id := _as_hub_id(spec)):
        return hub.fetch_config(hub_id)
    if not (folder / filenames.CONFIG).is_file():
        folder = checkpoint(spec, "estimate").folder
    if not (folder / filenames.CONFIG).is_file():
        message = f"{folder} has no {filenames.CONFIG}."
        raise CkptError("wrong-kind", message, "Give a whole model. For an adapter, give its base.")
    return folder


def run_folder(spec: PathLike | None, verb: str) -> Path:
    """The run at `spec`, or the only one below it. It need not have a checkpoint yet."""
    folder = paths.typed("." if spec is None else spec)
    if not folder.is_dir():
        raise CkptError("not-found", f"{folder} is not a folder.", "Give the run's output_dir.")
    if is_ours(folder) or Run.at(folder):
        return folder
    found = [each.folder for each in _below(folder, None, _SEARCH_DEPTH) if isinstance(each, Run)]
    found = [each for each in found if is_ours(each)] or found
    if len(found) > 1:
        commands = "".join(f"\n  {wording.command(verb, each)}" for each in found[:20])
        raise CkptError(
            "ambiguous",
            f"There are {len(found)} runs below {paths.real(folder)}.",
            f"Name one:{commands}",
        )
    if not found:
        raise CkptError(
            "not-found",
            f"There is no run in or below {paths.real(folder)}.",
            "Give the run's output_dir.",
        )
    return found[0]


def recorded_base(
    recorded: str | None, near: Path, *, revision: str | None = None, download: bool = True
) -> Checkpoint | None:
    """The base that a checkpoint in `near` names. Without `download`, None unless it is here."""
    if not recorded:
        return None
    if folder := local_base(recorded, near):
        found = _watched(open_folder(folder))
        moved = folder != Path(recorded)
        return _noted(found, f"Found the base {recorded} at {folder}.") if moved else found
    hub_id = hub.from_cache_path(recorded) or hub.parse(recorded)
    if hub_id is None:
        return None
    hub_id = replace(hub_id, revision=hub_id.revision or revision)
    snapshot = hub.fetch(hub_id) if download else hub.cached(hub_id)
    found_on_hub = _from_snapshot(hub_id, snapshot, None) if snapshot else None
    # A look at a model's headers leaves its index in the cache, without the shards.
    files = found_on_hub.weight_files if found_on_hub else []
    return found_on_hub if download or (files and all(map(Path.exists, files))) else None


def local_base(recorded: str, near: Path) -> Path | None:
    """Find a recorded base here. A relative one is tried from each folder above the run too."""
    spelled = PureWindowsPath(recorded)
    path = Path(recorded) if spelled.anchor else Path(*spelled.parts)
    starts = [Path(), *(() if spelled.anchor else paths.real(near).parents)]
    try:
        folders = [start / path for start in starts if (start / path).is_dir()]
    except (OSError, ValueError):  # not a possible path on this system
        return None
    return next((f for f in folders if weights.standard(f, weights.MODEL_FILES)), None)


def after_move(name: str, old_run: str, run: Path) -> str:
    """Find an input that is gone from its absolute path, if it moved together with the run."""
    if not Path(name).is_absolute() or Path(name).exists():
        return name
    with contextlib.suppress(ValueError):  # on another drive
        moved = Path(os.path.normpath(paths.real(run) / os.path.relpath(name, old_run)))
        if moved.exists():
            return str(moved)
    return name


def start_of_run(saved: Checkpoint) -> str | None:
    """The model that a run of ours started from, wherever it is now."""
    training = saved.training
    if training is None or not training.start.name:
        return None
    return after_move(training.start.name, training.folder, paths.real(saved.home).parent)


def is_findable(recorded: str | None, near: Path) -> bool:
    """Whether `recorded` is a folder here or could be on the Hub. Never uses the network."""
    if not recorded:
        return False
    return bool(local_base(recorded, near) or hub.from_cache_path(recorded) or hub.parse(recorded))


def _one(found: Checkpoint | Run) -> Checkpoint:
    return found.pick() if isinstance(found, Run) else found


def _watched(found: Checkpoint) -> Checkpoint:
    watch.add(found.home)
    watch.add(found.folder)
    return found


def _noted(found: Checkpoint, note: str) -> Checkpoint:
    return replace(found, notes=(note, *found.notes))


def _as_hub_id(text: str) -> hub.HubId | None:
    """Read text as a Hub id. None for what looks more like a mistyped path."""
    first, slash, _ = text.partition("/")
    is_path = (slash and Path(first).is_dir()) or filenames.may_hold_tensors(text)
    return None if is_path else hub.parse(text)


def _not_found(text: str) -> CkptError:
    parts = text.split("/")
    repo, subfolder = "/".join(parts[:2]), "/".join(parts[2:])
    if not subfolder or _as_hub_id(repo) is None or filenames.may_hold_tensors(text):
        return CkptError("not-found", f"{text} does not exist.", "Check the path.")
    return CkptError(
        "not-found",
        f"{text} does not exist here, and a Hub id cannot name a subfolder.",
        f"Check the path. If it is a model in {repo} on the Hub: {hub.downloading(repo, subfolder)}"
        f"\nIf it is an adapter there, give {repo} with --adapter {subfolder}.",
    )


def _from_snapshot(hub_id: hub.HubId, snapshot: hub.Snapshot, adapter: str | None) -> Checkpoint:
    found = open_folder(snapshot.folder, adapter)
    if snapshot.remote_weights:
        found = replace(found, weights=snapshot.folder / snapshot.remote_weights[0])
    if snapshot.offline:
        found = _noted(
            found, f"The Hub was not asked or did not answer: using the cached {hub_id}."
        )
    return replace(found, name=str(hub_id), snapshot=snapshot)


def _survey_file(path: Path) -> Checkpoint:
    found = _watched(Checkpoint(path.parent, path, str(path), path.parent))
    with contextlib.suppress(CkptError, OSError):  # which the checks report
        if path.suffix == lightning.SUFFIX and holders.prefix_of(found.tensors):
            return _whole_save(found)  # no loader would know its names
    return found


def _survey_folder(folder: Path, adapter: str | None) -> Checkpoint | Run | Several:
    here = _in_folder(folder, adapter)
    if here is None:
        below = tuple(_below(folder, adapter, _SEARCH_DEPTH))
        if len(below) > 1:
            return Several(folder, below)
        if not below:
            return Checkpoint.at(folder)
        here = below[0]
        if isinstance(here, Checkpoint):
            here = _noted(here, f"Using {here.name}, the only checkpoint there.")
    if isinstance(here, Checkpoint):
        _watched(here)
    chosen = _one(here) if adapter not in (None, "default") else None
    if chosen is None or chosen.folder.name == adapter or chosen.kind != "adapter":
        return here
    if not any(f".{adapter}" in name for name in chosen.tensors):  # one file can hold several
        known = wording.some(["default", *(p.name for p in named_adapters(chosen.home))], 10)
        message = f"{chosen.name} holds no adapter named {adapter}."
        raise CkptError("not-found", message, f"It holds: {known}.")
    return here


def _in_folder(folder: Path, adapter: str | None) -> Checkpoint | Run | None:
    if run := Run.at(folder, adapter):
        return run
    found = open_folder(folder, adapter)
    return found if found.is_sharded or found.kind in ("model", "adapter") else None


def _below(folder: Path, adapter: str | None, depth: int) -> Iterator[Checkpoint | Run]:
    for child in sorted(folder.iterdir()):
        skipped = filenames.is_hidden(child.name) or child.name in _NEVER_SEARCHED
        if skipped or not child.is_dir() or not os.access(child, os.R_OK | os.X_OK):
            continue
        if found := _in_folder(child, adapter):
            yield found
        elif depth > 1 and not child.is_symlink():
            yield from _below(child, adapter, depth - 1)
