"""Walking an input, so that each of its files ends in the ledger."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path

from ckpt import wording
from ckpt.checks import models
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile, paths, weights
from ckpt.formats.ranks import lightning, shard_folders
from ckpt.formats.tensor import Tensors
from ckpt.model import quantization
from ckpt.planning.companions.folder import OutputFolder
from ckpt.store.checkpoint import Checkpoint

_ANOTHER = "it is another checkpoint"


def enter_weights(output: OutputFolder, source: Checkpoint) -> None:
    """Enter the files that the tensors and the lineage were read from."""
    read = [source.weights, *source.weight_files, source.folder / filenames.MANIFEST]
    if source.kind == "adapter":
        read.append(source.folder / filenames.ADAPTER_CONFIG)
    remote = source.snapshot.remote_files if source.snapshot else {}
    shards = source.shards if source.is_sharded else None
    for path in (*read, *(shards.settings_files if shards else ())):
        if path and (path.is_file() or path in remote):
            enter_file(output, source.home, path, "the output is made from it")
    if shards and source.weights and source.weights in source.home.parents:
        _enter_around(output, source.weights, source.home)
    elif source.weights and source.weights.suffix == lightning.SUFFIX:
        _enter_other_saves(output, source.weights)


def _enter_around(output: OutputFolder, folder: Path, home: Path) -> None:
    """Enter what lies beside rank files whose companion files are in a subfolder, as in verl."""
    for path, name in _walk(output, folder, lambda _: True):
        if path != home:
            output.ledger.record(folder, name, "unused", "ckpt does not know it")


def _enter_other_saves(output: OutputFolder, save: Path) -> None:
    """Lightning keeps all of a run's saves in one folder."""
    for path in save.parent.glob(f"*{save.suffix}"):
        if path != save:
            name = path.name + ("/" if path.is_dir() else "")
            output.ledger.record(save.parent, name, "unused", _ANOTHER)


def enter_file(output: OutputFolder, home: Path, path: Path, reason: str) -> None:
    folder = home if path.is_relative_to(home) else path.parent
    output.ledger.record(folder, path.relative_to(folder).as_posix(), "used", reason)


def enter_all_but_weights(output: OutputFolder, source: Checkpoint, reason: str) -> None:
    enter_weights(output, source)
    for _, name in _walk(output, source.home, lambda _: True):
        output.ledger.record(source.home, name, "unused", reason)


def model_files(output: OutputFolder, model: Checkpoint, *, is_quiet: bool) -> list[str]:
    """List the files that belong with a model's weights, and enter the others."""
    enter_weights(output, model)
    home, belonging, copies, notes = model.home, [], [], []
    for path, name in _walk(output, home, lambda folder: _is_export(folder, model)):
        if filenames.is_adapter_file(path.name):
            output.ledger.record(home, name, "unused", "it belongs to an adapter")
        elif name in quantization.FILES and models.is_quantized(model.tensors):
            output.ledger.record(home, name, "unused", "it describes the quantization")
        elif path.is_dir() and (path / filenames.ADAPTER_CONFIG).exists():
            output.ledger.record(home, name, "unused", _ANOTHER)
        elif path.is_dir() or filenames.is_model_weights(name) or _is_copy(path, model.tensors):
            output.ledger.record(home, name, "unused", "it is another copy of the weights")
            copies.append(name)
        else:
            belonging.append(name)
            if path.is_symlink() and not (home / filenames.CONFIG).is_symlink():
                notes.append(f"{name} was a link, and is a copy of {paths.real(path)}.")
    if copies:
        notes.append(f"Left out, as other copies of the weights: {wording.some(copies, 5)}.")
    if not is_quiet:
        output.guard.report.changed += notes
    return belonging


def leftovers(output: OutputFolder, stage: Checkpoint) -> None:
    """Enter the files of a stage that nothing has claimed. Weights among them stop the command."""
    home, unknown = stage.home, []
    kind = output.read(filenames.CONFIG).get("model_type")
    for path, name in _walk(output, home, lambda folder: _is_checkpoint(folder, kind)):
        if path.is_dir():
            output.ledger.record(home, name, "unused", _ANOTHER)
        elif filenames.is_model_weights(name) or filenames.is_adapter_file(name):
            output.ledger.record(home, name, "unused", "it is another copy of the weights")
        elif tensors := _tensors_in(path):
            output.guard.refuse(
                "side-weights",
                f"{path} holds weights that nothing in {stage.name} explains: "
                f"{wording.some(tensors)}. The output would lack them.",
                "If the model does not need them, move that file out of the folder.",
            )
            output.ledger.record(home, name, "unused", "it was left out, as allowed")
        else:
            output.ledger.record(home, name, "unused", "ckpt does not know it")
            unknown.append(name)
    if unknown:
        output.note(f"Not used, from {home}: {wording.some(unknown, 5)}.")


def _walk(
    output: OutputFolder,
    home: Path,
    is_one_thing: Callable[[Path], bool],
    folder: Path | None = None,
) -> Iterator[tuple[Path, str]]:
    """Yield what is neither entered nor noise: files, and the folders that `is_one_thing`."""
    folder = folder or home
    for path in sorted(folder.iterdir()):
        name = path.relative_to(home).as_posix() + ("/" if path.is_dir() else "")
        reason = filenames.noise_reason(name)
        if path.is_dir() and shard_folders.holds_shards(path):
            reason = filenames.IS_STATE
        if output.ledger.has(home, name):
            continue
        if path.is_dir() and output.ledger.has_below(home, name):
            yield from _walk(output, home, is_one_thing, path)
        elif reason:
            output.ledger.record(home, name, "noise", reason)
        elif path.is_file() or (path.is_dir() and is_one_thing(path)):
            yield path, name
        elif path.is_dir() and not _leads_back(path, home):
            yield from _walk(output, home, is_one_thing, path)
        else:
            output.ledger.record(home, name, "unused", "it is a broken link, a loop or no file")


def _leads_back(folder: Path, home: Path) -> bool:
    above = [parent for parent in folder.parents if parent.is_relative_to(home)]
    return any(paths.real(parent).is_relative_to(paths.real(folder)) for parent in above)


def _is_export(folder: Path, model: Checkpoint) -> bool:
    inner = weights.standard(folder, weights.MODEL_FILES)
    return (
        filenames.is_model_weights(f"{folder.relative_to(model.home).as_posix()}/")
        or (folder / filenames.ADAPTER_CONFIG).exists()
        or (inner is not None and _is_copy(inner, model.tensors))
    )


def _is_checkpoint(folder: Path, model_type: object) -> bool:
    """Whether a subfolder is a save of its own: an adapter, or a model of the base's kind."""
    if any((folder / name).exists() for name in (filenames.ADAPTER_CONFIG, filenames.MANIFEST)):
        return True
    if filenames.is_model_weights(f"{folder.name}/"):
        return True
    has_weights = weights.standard(folder, weights.MODEL_FILES)
    config = jsonfile.read_optional(folder / filenames.CONFIG) if has_weights else None
    found = (config or {}).get("model_type")
    return found is not None and model_type in (None, found)


def _is_copy(path: Path, tensors: Tensors) -> bool:
    """Whether a file holds the model's tensors again. Other weights, such as MTP heads, stay."""
    try:
        held = weights.read(path) if weights.is_index(path) else _tensors_in(path)
    except CkptError:
        return False  # it is copied on as it is
    again = [k for k, each in held.items() if k in tensors and tensors[k].shape == each.shape]
    return 2 * len(again) > len(held)


def _tensors_in(path: Path) -> Tensors:
    if not filenames.may_hold_tensors(path.name):
        return {}
    try:
        return weights.read_file(path)
    except CkptError as error:
        if path.suffix == ".safetensors" or error.code in ("pickle-unsafe", "lfs-pointer"):
            raise
        return {}  # .bin and .pth name other things too
