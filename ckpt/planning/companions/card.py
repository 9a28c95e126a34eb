"""The output's model card: its base, the base's licence, and its lineage."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.formats import hub
from ckpt.formats.filenames import CARD
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import read_text
from ckpt.model import settings
from ckpt.planning.companions.folder import OutputFolder
from ckpt.store.manifest import Lineage, Stage

_LICENCE = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)


def write(
    output: OutputFolder,
    lineage: Lineage,
    base: Path | None,
    other_names: Iterable[str | None],
    *,
    is_adapter: bool,
    is_trained: bool = True,
) -> None:
    """Write the card. `other_names` are what the stages call the base, in case it is a folder."""
    if CARD in output.files and CARD not in output.overrides:  # a copy keeps its model's own
        return
    import yaml

    of_base = _metadata(output, base) if base else {}
    hub_id = next(filter(None, map(_hub_id, (lineage.base.name, *other_names))), None)
    metadata: Json = {"library_name": "peft" if is_adapter else "transformers"}
    if "modules.json" in output.files:
        metadata["library_name"] = "sentence-transformers"
    is_copy = not (is_trained or lineage.adapters)
    if lineage.base.members and not lineage.adapters:
        if all(hub_ids := [_hub_id(member.name) for member in lineage.base.members]):
            metadata |= {"base_model": hub_ids, "base_model_relation": "merge"}
    elif hub_id and not is_copy:  # the Hub refuses a card that names anything else
        metadata["base_model"] = hub_id
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    metadata |= {key: of_base[key] for key in _LICENCE if key in of_base}
    for key, value in output.overrides.get(CARD, {}).items():
        settings.assign(metadata, key, value)

    shared = lineage.without_folders()
    name = _code(hub_id or shared.base.name) if hub_id or shared.base.name else "its base"
    parts = [part for stage in shared.adapters for part in stage.parts()]
    title = f"A LoRA adapter for {name}" if is_adapter else f"A fine-tune of {name}"
    heading = f"It holds {'these stages, in order' if parts[1:] else 'one stage'}:"
    if shared.base.members and not parts:
        title, heading, parts = "A blend of models", "It is the sum of:", [*shared.base.members]
    elif is_copy:
        title = f"A copy of {name}"
    lines = ["---", yaml.safe_dump(metadata, sort_keys=False).rstrip(), "---", "", f"# {title}", ""]
    if parts:
        lines += [heading, ""]
        lines += [*(f"{n}. {_described(part)}" for n, part in enumerate(parts, 1)), ""]
    lines += ["Written by `ckpt`. `ckpt.json` has the lineage and a hash of each file.", ""]
    output.files[CARD] = "\n".join(lines).encode(errors="backslashreplace")


def _metadata(output: OutputFolder, base: Path) -> Json:
    import yaml

    path = base / CARD
    if not path.is_file():
        return {}
    try:
        header = _FRONT_MATTER.match(read_text(path))
        found = dict(yaml.safe_load(header[1]) or {}) if header else {}
    except (CkptError, yaml.YAMLError, ValueError, TypeError):
        output.note(f"The top of {path} cannot be read, so the new card names no licence.")
        return {}
    if found.keys() & _LICENCE:
        output.ledger.record(base, CARD, "used", "its licence is in the output's card")
    return found


def _hub_id(name: str | None) -> str | None:
    if not name:
        return None
    found = hub.from_cache_path(name) or (None if Path(name).exists() else hub.parse(name))
    return found.repo if found else None


def _described(stage: Stage) -> str:
    step = f", step {stage.step:,}" if stage.step is not None else ""
    weight = f"{stage.weight:g} times " if stage.weight is not None else ""
    return f"{weight}{_code(stage.name)}{step} (id {_code(stage.id[:12])})"


def _code(text: object) -> str:
    """Quote a user's text so that Markdown shows it as it is."""
    plain = " ".join(str(text).split())
    fence = "`" * (max(map(len, re.findall("`+", plain)), default=0) + 1)
    return f"{fence} {plain} {fence}" if "`" in plain else f"`{plain}`"
