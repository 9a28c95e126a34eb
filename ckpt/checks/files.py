"""Whether the right files are there, and can be read."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ckpt import wording
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile, weights
from ckpt.model import tokenizer

_SETTINGS = (
    filenames.CONFIG,
    filenames.ADAPTER_CONFIG,
    filenames.GENERATION_CONFIG,
    tokenizer.CONFIG,
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
)


def weights_readable(subject: Subject) -> Iterator[Finding]:
    if not subject.checkpoint.tensors and subject.checkpoint.kind != "adapter":
        message = f"{subject.checkpoint.weights} holds no tensors."
        yield finding("no-weights", message, "Use another checkpoint of the run.")


def settings_readable(subject: Subject) -> Iterator[Finding]:
    marked = []
    for name in _SETTINGS:
        path = subject.checkpoint.folder / name
        try:
            if jsonfile.read_optional(path) is not None and jsonfile.has_byte_order_mark(path):
                marked.append(path)
        except CkptError as error:
            yield from_error(error)
    if marked:
        yield finding(
            "json-bom",
            f"{wording.some(marked)} starts with a byte order mark. ckpt reads that, but PEFT and "
            "transformers do not.",
            "Save it as UTF-8 without a BOM.",
        )


def stale_weights(subject: Subject) -> Iterator[Finding]:
    single = subject.checkpoint.weights
    if single and (index := single.with_name(f"{single.name}.index.json")).exists():
        shards = weights.files_of(index)
        if shards != [single]:
            older = min((s.stat().st_mtime for s in shards if s.exists()), default=0)
            age = " and it is the older" if single.stat().st_mtime < older else ""
            yield finding(
                "stale-weights",
                f"{single} lies beside {index.name} and its shards. Loaders take the single "
                f"file, as ckpt does{age}.",
                "Delete whichever of the two saves is out of date.",
            )


def adapter_beside_model(subject: Subject) -> Iterator[Finding]:
    folder = subject.checkpoint.folder
    has_model = (
        weights.standard(folder, weights.MODEL_FILES) and (folder / filenames.CONFIG).exists()
    )
    if has_model and (folder / filenames.ADAPTER_CONFIG).exists():
        is_model = subject.is_readable and subject.checkpoint.kind == "model"
        if is_model and any(key.is_leaf for key in subject.keys.values()):
            return  # a model with LoRA inside, and the config of that LoRA
        yield finding(
            "adapter-beside-model",
            f"{folder} holds both a whole model and adapter files. transformers applies the "
            "adapter on top, so a model that is already merged gets it twice.",
            "Move adapter_config.json and adapter_model.* to a folder of their own.",
        )


def manifest_sizes(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    if checkpoint.manifest is None or checkpoint.snapshot or not subject.is_readable:
        return
    absent, resized = [], []
    for name, record in checkpoint.manifest.files.items():
        path = checkpoint.folder / name
        if not path.exists():
            # People delete the state of a Trainer's old checkpoints.
            if not (checkpoint.manifest.foreign and filenames.is_training_state(name)):
                absent.append(path)
        elif path.stat().st_size != record.size:
            resized.append(path)
    if lost := [path for path in absent if filenames.is_payload(path.as_posix())]:
        message = f"{filenames.MANIFEST} lists {wording.some(lost)}, which is not there."
        yield finding("save-incomplete", message, "Copy the folder again, or use an earlier one.")
    yield from changed_files([*resized, *(path for path in absent if path not in lost)])


def changed_files(paths: list[Path]) -> Iterator[Finding]:
    if damaged := [path for path in paths if filenames.is_payload(path.as_posix())]:
        yield finding(
            "file-corrupt",
            f"{wording.some(damaged)} is not what was written: it differs from the record in "
            f"{filenames.MANIFEST}. It would load without complaint, as another model.",
            "Copy it again, or use an earlier checkpoint. If you changed it on purpose, delete "
            f"{filenames.MANIFEST}.",
        )
    if edited := [path for path in paths if path not in damaged]:
        yield finding(
            "manifest-stale",
            f"{wording.some(edited)} was edited or removed after {filenames.MANIFEST} was written.",
            "Nothing, if that was meant. Otherwise copy it again.",
        )
