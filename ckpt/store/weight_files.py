"""Which of a folder's files holds its weights."""

from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, weights
from ckpt.formats.ranks import shard_folders

_OTHER_TRAINERS_RESULTS = ("eval_results.json", "predict_results.json")
_LIGHTNING_SAVES = [f"{'*/' * depth}checkpoints/*.ckpt" for depth in range(3)]


def find(folder: Path) -> Path | None:
    """The file or index that a loader would read, or a folder of shards."""
    model = weights.standard(folder, weights.MODEL_FILES)
    adapter = weights.standard(folder, weights.ADAPTER_FILES)
    if adapter and not (folder / filenames.CONFIG).exists():
        return adapter
    if model or adapter:
        return model or adapter
    if shards := shard_folders.find(folder):
        return shards
    loose = _loose_weight_files(folder)
    # With an adapter's config, one stray file is a side file and the adapter itself is missing.
    alone = len(loose) == 1 and not (folder / filenames.ADAPTER_CONFIG).exists()
    return loose[0] if alone and "-of-" not in loose[0].name else None


def explain_absence(name: str, folder: Path, home: Path, *, is_offline: bool) -> CkptError:
    """The error for a folder in which `find` found nothing."""
    message = f"{name} holds no weight file."
    fix = "Give the folder that holds model.safetensors or adapter_model.safetensors."
    if is_offline:
        message = f"The Hub cannot be reached, and the cache lacks the weights of {name}."
        fix = "Try again with a connection, or give the path of a local copy."
    elif shards := sorted(folder.glob("*-of-[0-9]*.*")):
        message = f"{name} holds shards such as {shards[0].name}, but not their index."
        return CkptError("index-mismatch", message, "Copy the .index.json file as well.")
    elif files := _loose_weight_files(folder):
        message = f"{name} holds {len(files)} weight files, none under a standard name."
        fix = f"Name the one that you mean, such as {files[0]}."
    elif saves := [file for pattern in _LIGHTNING_SAVES for file in folder.glob(pattern)]:
        message += f" Below it, Lightning saved {wording.count(len(saves), 'checkpoint')}."
        fix = f"Name one. The newest is {max(saves, key=lambda file: file.lstat().st_mtime)}."
    elif not (home / "train_results.json").exists() and any(
        (home / file).exists() for file in _OTHER_TRAINERS_RESULTS
    ):
        message += " It has only evaluation results: the run had do_train off."
        fix = "Train with do_train on, or give the folder of the run that trained."
    elif (folder / filenames.ADAPTER_CONFIG).exists():
        message += " It has an adapter's config, so the save or the copy stopped early."
        fix = "Copy adapter_model.safetensors too, or use an earlier checkpoint."
    return CkptError("no-weights", message, fix)


def _loose_weight_files(folder: Path) -> list[Path]:
    return [
        file
        for file in sorted(folder.iterdir())
        if filenames.may_hold_tensors(file.name)
        and not (filenames.is_hidden(file.name) or filenames.is_training_state(file.name))
        and file.is_file()
    ]
