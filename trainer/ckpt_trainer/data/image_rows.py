"""A row's images, from the spellings of LLaMA-Factory, ms-swift, LLaVA, TRL and OpenAI to one.

That one is `<image>` in the text for each image, and a list of the images in the same order.
"""

from __future__ import annotations

import base64
import io
import os
import re
from collections.abc import Mapping
from typing import Any

from ckpt import wording
from ckpt_trainer.data import messages, pictures
from ckpt_trainer.data.cells import BadSample, Row, as_json
from ckpt_trainer.data.concerns import Concern, Notice
from ckpt_trainer.data.messages import IMAGE
from ckpt_trainer.data.pictures import Origin

_OTHER_MEDIA = ("video", "videos", "audio", "audios")
_IMAGE_TYPES = ("image", "image_url", "input_image")
_ORIGIN_KEYS = ("bytes", "image", "image_url", "url", "path")
_DATA_URL = re.compile(r"data:[^,]*;base64,")


def split(row: Row, parts: Mapping[str, str], notice: Notice) -> tuple[Row, list[Origin]]:
    """Return the row with `<image>` for each image, and the images."""
    for column in _OTHER_MEDIA:
        if row.get(column) not in (None, "", [], "[]"):
            raise BadSample(
                f"it has {column.rstrip('s')}, and ckpt train takes only text and images"
            )
    marker = _Marker()
    marked = row | {
        parts[part]: marker.cell(row.get(parts[part]), part)
        for part in ("system", "messages", "prompt", "input", "text")
        if part in parts
    }
    listed = _listed(row.get(parts.get("images", "")))
    if marker.inline and listed:
        raise BadSample(f"it has images both in its messages and under {parts['images']}")
    origins = marker.inline or listed
    if origins and not marker.count and (placed := _in_front(marked, parts, len(origins))):
        notice(Concern.IMAGE_UNPLACED)
        return placed, origins
    if marker.count != len(origins):
        raise BadSample(
            f"it has {wording.count(len(origins), 'image')}, and its prompts have {IMAGE} "
            f"{wording.count(marker.count, 'time')}",
            f"Give each {IMAGE} one image. If their column has another name than images, say so: "
            "`columns: {images: NAME}`.",
        )
    return marked, origins


class _Marker:
    """Turns typed content parts into text, and counts the images that a row's prompts ask for."""

    def __init__(self) -> None:
        self.count = 0
        self.inline: list[Origin] = []

    def cell(self, value: Any, part: str) -> Any:
        if part == "messages" or (part == "prompt" and _is_conversation(value)):
            listed = as_json(value)
            return list(map(self._message, listed)) if isinstance(listed, list) else value
        return self._content(value)

    def _message(self, given: Any) -> Any:
        key = messages.content_key(given)
        if key is None or messages.is_answer(given):
            return given
        return given | {key: self._content(given[key])}

    def _content(self, content: Any) -> Any:
        if isinstance(content, list) and any(map(_is_image, content)):
            content = [self._part(each) for each in content]
        texts = content if isinstance(content, list) else [{"text": content}]
        self.count += sum(str(p.get("text")).count(IMAGE) for p in texts if isinstance(p, dict))
        return content

    def _part(self, part: Any) -> Any:
        if not _is_image(part):
            return part
        if any(part.get(key) for key in _ORIGIN_KEYS):
            self.inline.append(_origin(part))
        return {"type": "text", "text": IMAGE}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(map(messages.content_key, value))


def _in_front(row: Row, parts: Mapping[str, str], count: int) -> Row | None:
    """Put the marks at the start of the first question. None if the row has no question."""

    def marked(content: Any) -> Any:
        rest = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
        return [{"type": "text", "text": IMAGE * count}, *rest]

    column = next(parts[part] for part in ("messages", "prompt", "text") if part in parts)
    value = row[column]
    if "messages" not in parts and not _is_conversation(value):
        return None if isinstance(value, list) else row | {column: f"{IMAGE * count}{value or ''}"}
    for number, given in enumerate(value if isinstance(value, list) else ()):
        if (key := messages.content_key(given)) and messages.role_of(given) == "user":
            changed = given | {key: marked(given[key])}
            return row | {column: [*value[:number], changed, *value[number + 1 :]]}
    return None


def _listed(cell: Any) -> list[Origin]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):  # as a table holds a list
        cell = as_json(cell)
    return [_origin(each) for each in (cell if isinstance(cell, list) else [cell]) if each]


def _origin(value: Any) -> Origin:
    if isinstance(value, dict):
        return _origin(next((value[key] for key in _ORIGIN_KEYS if value.get(key)), None))
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return _from_text(value.strip())
    if not hasattr(value, "getexif"):
        raise BadSample(f"one of its images is {value!r:.40}, and not a path or an image's bytes")
    file = io.BytesIO()  # `datasets` has decoded it already
    pictures.as_shown(value).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _from_text(text: str) -> Origin:
    if prefix := _DATA_URL.match(text):
        try:
            return base64.b64decode(text[prefix.end() :])
        except ValueError as error:
            raise BadSample("an image in it is not valid base64") from error
    if text.lower().startswith(("http://", "https://")):
        fix = "Download the images, and give their paths."
        raise BadSample(f"the image {text:.200} is an address, and none is downloaded", fix)
    return os.path.expanduser(text.removeprefix("file://"))  # noqa: PTH111
