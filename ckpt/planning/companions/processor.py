"""How images, video and audio are prepared: the settings that training changed."""

from __future__ import annotations

import functools
from pathlib import Path

from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import as_loaded, settings
from ckpt.model.settings import PROCESSOR, Difference
from ckpt.planning.companions.folder import OutputFolder

# transformers 5 keeps as sections of processor_config.json what version 4 kept in these files.
_FILE_OF_SECTION = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def owns(name: str) -> bool:
    return name == PROCESSOR or name in _FILE_OF_SECTION.values()


def take(output: OutputFolder, folder: Path) -> None:
    combined = jsonfile.read_optional(folder / PROCESSOR)
    if combined is not None and not any(map(owns, output.files)):
        output.copy(folder, PROCESSOR)
        output.note(f"{PROCESSOR} comes from {folder}: the base has none.")
    for file in dict.fromkeys(_FILE_OF_SECTION.values()):
        if (saved := jsonfile.read_optional(folder / file)) is not None:
            _take_part(output, folder, file, file, saved)
    if combined is None:
        return
    sections = [name for name in _FILE_OF_SECTION if isinstance(combined.get(name), dict)]
    for name in sections:
        _take_part(output, folder, PROCESSOR, name, combined[name])
    own = {k: v for k, v in combined.items() if k not in sections and v is not None}
    current = output.read(PROCESSOR)
    changes = output.enter(
        folder, PROCESSOR, settings.compare(PROCESSOR, own, current, lambda _: False)
    )
    if changes:
        output.write(PROCESSOR, current | {each.key: each.after for each in changes})
        output.report(folder / PROCESSOR, changes)
    if PROCESSOR in output.files and output.read(PROCESSOR) == combined and changes:
        output.copy(folder, PROCESSOR)


def _take_part(output: OutputFolder, folder: Path, saved_in: str, part: str, saved: Json) -> None:
    """Take one processor's settings. `part` is its file, or its section of the combined file."""
    file, combined = _FILE_OF_SECTION.get(part, part), output.read(PROCESSOR)
    names = [part] if part != file else [k for k, f in _FILE_OF_SECTION.items() if f == file]
    sections = [name for name in names if isinstance(combined.get(name), dict)]
    current = combined[sections[0]] if sections else output.read(file)
    changes = _changes(output, folder, saved_in, "" if part == file else f"{part}.", saved, current)
    if not changes:
        return
    # A library's own save names the class and is whole. A key of the base's that it lacks, such
    # as max_pixels, could overrule one that it has.
    is_whole = not current or any(key.endswith("_type") for key in saved)
    updates = {each.key.rpartition(".")[2]: each.after for each in changes}
    # Every place that holds them changes, so that old and new loaders agree.
    if sections:
        combined[sections[0]] = saved if is_whole else current | updates
        output.write_or_copy(PROCESSOR, combined, folder)
    if file in output.files or not sections:
        before = output.read(file)
        kept = {
            key: value for key, value in before.items() if settings.noise_reason(PROCESSOR, key)
        }
        is_copied = saved_in == file and (is_whole or before.keys() <= saved.keys())
        value = saved if is_copied else kept | saved if is_whole else before | updates
        output.write_or_copy(file, value, folder)
    output.report(folder / saved_in, changes)


def _changes(
    output: OutputFolder, folder: Path, file: str, prefix: str, saved: Json, current: Json
) -> list[Difference]:
    # An old file may not name its class.
    named = {key: value for key, value in saved.items() if key.endswith("_type")}
    loaded = functools.cache(lambda: as_loaded.processor(current | named) if current else {})

    def means_the_same(dotted: str) -> bool:
        key = dotted.removeprefix(prefix)
        return saved[key] is None or bool(loaded().get(key) == saved[key])

    theirs, ours = ({prefix + k: v for k, v in each.items()} for each in (saved, current))
    return output.enter(folder, file, settings.compare(PROCESSOR, theirs, ours, means_the_same))
