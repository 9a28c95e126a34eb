"""How a row becomes a batch: as text alone, or with its images."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckpt.engine import devices
from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.processors import FILES
from ckpt_trainer.data import image_rows, pictures, rows
from ckpt_trainer.data.cells import BadSample, Row
from ckpt_trainer.data.concerns import Notice
from ckpt_trainer.data.messages import IMAGE
from ckpt_trainer.data.pictures import Origin, Picture
from ckpt_trainer.data.pieces import TARGET, Sample, Tokens
from ckpt_trainer.data.processor import Expansion, Processor

Tokenize = Callable[[Sequence[Sample]], list[Tokens]]

_IMAGE_TOKEN_KEY = re.compile(r"image_token_(id|index)")
_FRAME_TOKEN_KEY = re.compile(r"((vision|image)_(start|end)|boi|eoi)_token_(id|index)")
_MOST_THREADS = 16


class Rendered(NamedTuple):
    """A sample as text, with the images of its row."""

    sample: Sample
    origins: Sequence[Origin]
    folder: Path  # where their paths start
    file: str
    line: int


@dataclass(frozen=True)
class Encoded:
    tokens: Tokens
    images: tuple[Picture, ...] = ()
    spans: tuple[range, ...] = ()  # the tokens of each image


class Task:
    """Text alone. `ImageTask` overrides each step."""

    takes_images = False

    @property
    def settings(self) -> Json:
        """What decides a sample's tokens, besides the tokenizer and the config."""
        return {}

    def split(self, row: Row, parts: Mapping[str, str], notice: Notice) -> tuple[Row, list[Origin]]:
        """Take a row's images out of it."""
        if any(row.get(name) for name in ("image", "images")) and IMAGE in str(row):
            raise BadSample(
                "it has images, and this model takes only text here",
                "Use a model whose images transformers' own classes take, such as a -hf one.",
            )
        return row, []

    def placeholder(self, origins: Sequence[Origin]) -> str:
        """Give the token that a prompt has for each of these images."""
        return ""

    def encode(self, batch: Sequence[Rendered], tokenize: Tokenize) -> list[Encoded]:
        return list(map(Encoded, tokenize([each.sample for each in batch])))

    def cut(self, whole: Encoded, length: int) -> Encoded:
        return Encoded(whole.tokens[:length])


class ImageTask(Task):
    takes_images = True

    def __init__(self, homes: Sequence[Path], options: Json, settings: Json) -> None:
        """`homes` and `options` are for the processor, and `settings` are the model's."""
        self.homes, self._options = tuple(homes), options
        self._image_ids, self._frame_ids = (
            [value for key, value in settings.items() if rule.fullmatch(key) and value]
            for rule in (_IMAGE_TOKEN_KEY, _FRAME_TOKEN_KEY)
        )

    @functools.cached_property
    def processor(self) -> Processor:
        """Loaded with the first image, so that a run on text needs neither it nor pillow."""
        return Processor(self.homes, self._options)

    @property
    def settings(self) -> Json:
        saved = [jsonfile.read_optional(home / name) for home in self.homes for name in FILES]
        return {"processor": [*filter(None, saved), self._options]}

    def split(self, row: Row, parts: Mapping[str, str], notice: Notice) -> tuple[Row, list[Origin]]:
        return image_rows.split(row, parts, notice)

    def placeholder(self, origins: Sequence[Origin]) -> str:
        return self.processor.placeholder if origins else ""

    def encode(self, batch: Sequence[Rendered], tokenize: Tokenize) -> list[Encoded]:
        with ThreadPoolExecutor(min(_MOST_THREADS, devices.usable_cores())) as pool:
            expanded = list(pool.map(self._expanded, batch))
        tokenized = tokenize([sample for sample, _, _ in expanded])
        return [
            Encoded(tokens, images, self._masked_spans(tokens, expansions, each))
            for each, tokens, (_, images, expansions) in zip(
                batch, tokenized, expanded, strict=True
            )
        ]

    def cut(self, whole: Encoded, length: int) -> Encoded:
        """Cut before an image, and never through it."""
        kept = sum(span.stop <= length for span in whole.spans)
        if kept < len(whole.spans):
            length = min(length, whole.spans[kept].start)
            sizes, expand = tuple(each.size for each in whole.images), self.processor.expansions
            if kept and expand(sizes[:kept]) != expand(sizes)[:kept]:
                length = kept = 0  # without the later images, the earlier have other tokens
        return Encoded(whole.tokens[:length], whole.images[:kept], whole.spans[:kept])

    def _expanded(self, each: Rendered) -> tuple[Sample, tuple[Picture, ...], Sequence[Expansion]]:
        """Write out each placeholder. A sample that ends early has only its row's first images."""
        if not each.origins:
            return each.sample, (), ()
        placeholder, pieces = self.processor.placeholder, each.sample.pieces
        count = sum(piece.text.count(placeholder) for piece in pieces)
        try:
            if count > len(each.origins):
                raise BadSample(f"an answer holds {placeholder}, which stands for an image")
            images = tuple(pictures.examine(origin, each.folder) for origin in each.origins)[:count]
            sizes = tuple(image.size for image in images)
            expansions = self.processor.expansions(sizes) if sizes else ()
        except BadSample as error:
            raise rows.bad_row(each.file, each.line, *error.args) from None
        texts = (expansion.text for expansion in expansions)
        pattern = re.compile(re.escape(placeholder))
        written = [p._replace(text=pattern.sub(lambda _: next(texts), p.text)) for p in pieces]
        return each.sample._replace(pieces=written), images, expansions

    def _masked_spans(
        self, tokens: Tokens, expansions: Sequence[Expansion], each: Rendered
    ) -> tuple[range, ...]:
        """Find each image's tokens, with those that frame it, and make none of them a target."""
        ids, marks = tokens & (TARGET - 1), [n for one in expansions for n in one.marks]
        places = np.flatnonzero(np.isin(ids, [*self._image_ids, *set(marks)]))
        if ids[places].tolist() != marks:
            problem = "its text holds a token that the model keeps for images"
            raise rows.bad_row(each.file, each.line, problem, f"Write {IMAGE} for each image.")
        spans = []
        for expansion in expansions:
            own, places = np.split(places, [len(expansion.marks)])
            start, stop = int(own[0]), int(own[-1]) + 1
            start -= int(start > 0 and ids[start - 1] in self._frame_ids)
            stop += int(stop < len(ids) and ids[stop] in self._frame_ids)
            tokens[start:stop] = ids[start:stop]
            spans.append(range(start, stop))
        return tuple(spans)
