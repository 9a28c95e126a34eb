"""`--set`: the user's last word on a setting of the output."""

from __future__ import annotations

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats.filenames import CARD, CONFIG, GENERATION_CONFIG
from ckpt.formats.jsonfile import Json
from ckpt.model import settings
from ckpt.planning.companions import config, generation
from ckpt.planning.companions.folder import OutputFolder


def apply_to_config(output: OutputFolder, target: Json) -> None:
    for key, value in output.overrides.get(CONFIG, {}).items():
        _report(output, CONFIG, key, target)
        config.assign(target, key, value)


def apply_to_others(output: OutputFolder) -> None:
    for file, changes in output.overrides.items():
        if file in (CONFIG, CARD):
            continue
        if file in output.files and file.endswith(".json"):
            target = output.read(file)
        elif file == GENERATION_CONFIG:
            target = generation.derived_from(output.read(CONFIG))
        else:
            choices = sorted({*(n for n in output.files if n.endswith("config.json")), CARD})
            message = f"--set names {file}, and the output has no settings in such a file."
            raise CkptError("not-found", message, f"Choose from {wording.some(choices, 10)}.")
        for key, value in changes.items():
            _report(output, file, key, target)
            settings.assign(target, key, value)
        if file == GENERATION_CONFIG:  # or transformers 4 would let config.json overrule it
            target.pop("_from_model_config", None)
        output.write(file, target)


def _report(output: OutputFolder, file: str, key: str, target: Json) -> None:
    value, before = output.overrides[file][key], settings.get(target, key)
    output.note(
        f"Set {key} in {file} to {settings.spelled(value)} (was {settings.spelled(before)})."
    )
    output.ledger.overrule(file, key, "--set replaces it")
