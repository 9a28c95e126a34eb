"""Which column holds which part of a sample."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckpt import wording
from ckpt_trainer.data.cells import BadSample

_USUAL_NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question", "query"),
    "response": ("response", "output", "completion", "answer", "target"),
    "system": ("system", "system_prompt"),
    "text": ("text",),
}
_EXTRAS = ("tools", "chat_template_kwargs", "label", "kto_tag")


def with_images(
    parts: dict[str, str], present: Collection[str], given: Mapping[Any, str]
) -> dict[str, str]:
    """Add the column of images, for a model that takes them."""
    names = [given["images"].strip().lower()] if "images" in given else ["images", "image"]
    found = [name for name in names if name in present]
    if len(found) > 1:
        fix = "Say which: `columns: {images: images}`."
        raise BadSample("images and image could each hold the images", fix)
    return parts | {"images": found[0]} if found else parts


def recognise(present: Collection[str], given: Mapping[Any, str]) -> dict[str, str]:
    """Map each part of a sample, such as "prompt", to its column. `given` is the user's choice."""
    parts = {str(part): name.strip().lower() for part, name in given.items() if part != "images"}
    listed = f"Its columns are {wording.some(present, 12)}."
    for part, name in parts.items():
        if name not in present and part not in ("input", "system"):
            raise BadSample(
                f"it has no column {name}", f"{listed} Correct `columns` in the config."
            )
    if "text" in parts:
        return {"text": parts["text"]}
    for part in ("system", "messages", "prompt", "response", "text"):
        if part in parts or (part != "system" and "messages" in parts):
            continue
        if part in ("messages", "text") and parts.keys() & {"prompt", "response"}:
            continue
        found = [
            name for name in _USUAL_NAMES[part] if name in present and name not in parts.values()
        ]
        if len(found) > 1:
            raise BadSample(
                f"{' and '.join(found)} could each be the {part}",
                f"Say which: `columns: {{{part}: {found[0]}}}`.",
            )
        if found:
            parts[part] = found[0]
    if "input" in present and "input" not in parts.values() and "response" in parts:
        parts.setdefault("input" if "prompt" in parts else "prompt", "input")
    if not parts.keys() & {"messages", "text"} and not {"prompt", "response"} <= parts.keys():
        example = "`columns: {prompt: NAME, response: NAME}`, or `columns: {text: NAME}`"
        raise BadSample(
            "it has no messages, no prompt with a response, and no text",
            f"{listed} Name them in the config: {example}. A table needs a header.",
        )
    if "text" in parts:
        return parts
    extras = _EXTRAS if "messages" in parts else ("history", *_EXTRAS)
    return parts | {name: name for name in extras if name in present and name not in parts.values()}
