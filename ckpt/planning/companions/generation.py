"""Generation settings: those that training changed, and every token that should stop a reply."""

from __future__ import annotations

from pathlib import Path

from ckpt import wording
from ckpt.formats import jsonfile
from ckpt.formats.filenames import CONFIG, GENERATION_CONFIG
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig, settings, tokenizer
from ckpt.model.settings import Difference
from ckpt.planning.companions.folder import OutputFolder

_STOP = "eos_token_id"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_FROM_CONFIG = """
    bos_token_id decoder_start_token_id do_sample early_stopping eos_token_id forced_bos_token_id
    forced_eos_token_id min_length no_repeat_ngram_size pad_token_id
    """.split()


def owns(name: str) -> bool:
    return name == GENERATION_CONFIG


def take(output: OutputFolder, folder: Path, new_end: int | None, *, is_default: bool) -> None:
    """Take a stage's settings. `is_default` says that its trainer wrote them without using them."""
    saved = jsonfile.read_optional(folder / GENERATION_CONFIG)
    current, given = _current(output), {k: v for k, v in (saved or {}).items() if v is not None}
    stops = tokenizer.stop_ids(current, *reversed(modelconfig.text_sections(output.read(CONFIG))))
    theirs = tokenizer.stop_ids(given)
    ends = [new_end] if new_end is not None and (stops or theirs) else []
    added = [n for n in dict.fromkeys([*theirs, *ends]) if n not in stops]

    def means_the_same(key: str) -> bool:
        if key == _STOP:
            return not set(theirs) & set(added)
        is_default_value = settings.is_generation_default(key, given[key])
        return current.get(key) is None and is_default_value and not key.endswith("_id")

    differences = list(settings.compare(GENERATION_CONFIG, given, current, means_the_same))
    if is_default:
        differences = [
            Difference(each.key, each.before, each.after, "noise", "it is the trainer's default")
            if each.state == "used" and each.key != _STOP
            else each
            for each in differences
        ]
    changes = output.enter(folder, GENERATION_CONFIG, differences) if saved is not None else []
    changes = [each for each in changes if each.key != _STOP]
    if not changes and not added:
        return
    merged = current | {each.key: each.after for each in changes}
    if merged.get("do_sample") is False:  # transformers refuses to save these without sampling
        merged = {k: v for k, v in merged.items() if k not in _SAMPLING or k in given}
    if added:
        merged[_STOP] = given[_STOP] if {*theirs} == {*stops, *added} else [*stops, *added]
        output.note(f"Generation now also stops at token {wording.some(added)}.")
    # With this flag, transformers 4 would let config.json overrule the file.
    merged.pop("_from_model_config", None)
    is_theirs = saved is not None and _meaning(merged) == _meaning(saved)
    if saved and is_theirs and not saved.get("_from_model_config"):
        merged = saved
    output.write_or_copy(GENERATION_CONFIG, merged, folder)
    output.report(folder / GENERATION_CONFIG, changes)


def _current(output: OutputFolder) -> Json:
    """Read the settings so far. Without the file, transformers takes them from the config."""
    if GENERATION_CONFIG in output.files:
        return output.read(GENERATION_CONFIG)
    return derived_from(output.read(CONFIG))


def derived_from(config: Json) -> Json:
    return {
        key: value
        for section in reversed(modelconfig.text_sections(config))
        for key, value in section.items()
        if value is not None and (key in settings.GENERATION_DEFAULTS or key in _FROM_CONFIG)
    }


def _meaning(generation: Json) -> Json:
    return {
        key: value
        for key, value in generation.items()
        if not settings.noise_reason(GENERATION_CONFIG, key)
        and (key.endswith("_id") or not settings.is_generation_default(key, value))
    }
