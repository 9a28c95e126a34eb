"""A model's own processor, asked for the tokens that stand for an image, and for its pixels.

Nothing here knows a model family. The processor is given images with no text between them, so that
the text of a sample is tokenized by the same rules as in any other run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import libraries
from ckpt.model.settings import PROCESSOR
from ckpt.processors import FILES, IMAGE_SETTINGS, without_video
from ckpt_trainer.data import pictures
from ckpt_trainer.data.cells import BadSample
from ckpt_trainer.data.pictures import Size
from ckpt_trainer.failures import blamed_on

_PROBE = (112, 112)
_REMEMBERED = 4096


@dataclass(frozen=True)
class Expansion:
    """What the processor writes in the place of one image."""

    text: str
    ids: tuple[int, ...]
    marks: tuple[int, ...]  # the special tokens among them


@dataclass(frozen=True)
class ImageInputs:
    """A model's arguments for the images of one batch."""

    tensors: dict[str, torch.Tensor]  # such as pixel_values and image_grid_thw
    by_token: dict[str, dict[int, int]]  # such as mm_token_type_ids: its value at a token, or 0


class Processor:
    def __init__(self, homes: Sequence[Path], options: Json) -> None:
        """The last of `homes` is the model. An earlier one may have other settings for images."""
        pictures.pillow()
        home = next((each for each in homes if _has_image_settings(each)), homes[-1])
        self.is_changed = bool(options) or home != homes[-1]
        fix = f"Copy the model's {' and '.join(FILES)} into it."
        what = f"The data has images, and the processor in {homes[-1]} does not load"
        with libraries.quiet(), blamed_on("model-unloadable", what, fix):
            self._processor = without_video(homes[-1]).from_pretrained(
                homes[-1], trust_remote_code=False
            )
            if self.is_changed:
                self._processor.image_processor = _image_processor(home, options)
            self._tokenizer = self._processor.tokenizer
            self._specials = set(self._tokenizer.get_added_vocab().values())
            self.placeholder = str(self._processor.image_token)
        self.expansions = functools.lru_cache(_REMEMBERED)(self._expansions)
        what = f"ckpt train cannot follow {type(self._processor).__name__}"
        with libraries.quiet():
            fix = "Check processor_kwargs." if options else "Train this model on text alone."
            with blamed_on("model-unloadable", what, fix):
                self._check_against_whole_text()

    @property
    def settings(self) -> bytes:
        """Those of the image processor, as its file has them."""
        return str(self._processor.image_processor.to_json_string()).encode()

    def inputs(self, images: Sequence[Sequence[Any]]) -> ImageInputs:
        """Process a batch: a list of images for each sample that has any."""
        import transformers

        made = self._call([self.placeholder * len(each) for each in images], images)
        ids = made.pop("input_ids")
        by_token = {key: made.pop(key) for key in list(made) if _is_by_token(made[key], ids)}
        tables = {
            key: {
                token: value
                for token, value in zip(
                    *map(itertools.chain.from_iterable, (ids, rows)), strict=True
                )
                if value and token in self._specials
            }
            for key, rows in by_token.items()
        }
        return ImageInputs(dict(transformers.BatchFeature(made, "pt")), tables)

    def _expansions(self, sizes: tuple[Size, ...]) -> tuple[Expansion, ...]:
        """Expand the images of one sample together, since their number may change each."""
        separator = self._tokenizer.eos_token
        try:
            text = separator.join([self.placeholder] * len(sizes))
            (ids,) = self._call([text], [list(map(pictures.blank, sizes))])["input_ids"]
        except (ValueError, RuntimeError, ArithmeticError) as error:
            shown = ", ".join(f"{width} x {height}" for width, height in sizes)
            problem = f"the model's processor rejects {shown} pixels ({wording.cause(error)})"
            raise BadSample(problem, "Resize that image, or remove the row.") from error
        groups = itertools.groupby(ids, lambda token: token == self._tokenizer.eos_token_id)
        return tuple(self._expansion(list(run)) for is_between, run in groups if not is_between)

    def _expansion(self, ids: list[int]) -> Expansion:
        text = self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, tuple(ids), tuple(token for token in ids if token in self._specials))

    def _call(self, texts: list[str], images: Sequence[Sequence[Any]]) -> dict[str, Any]:
        # Unpadded: a change of padding locks the tokenizer, which several threads share.
        made = self._processor(text=texts, images=images, add_special_tokens=False, padding=False)
        return {key: value for key, value in made.items() if key != "attention_mask"}

    def _check_against_whole_text(self) -> None:
        """Make sure that text and images, taken apart, give what the processor gives for both."""
        text, images = f"Zq\n{self.placeholder}\nqZ", [[pictures.blank(_PROBE)]]
        whole = self._call([text], images)
        (expansion,) = self.expansions((_PROBE,))
        expanded = text.replace(self.placeholder, expansion.text)
        ids = self._tokenizer(expanded, add_special_tokens=False).input_ids
        apart = self.inputs(images)
        ours = {key: [[table.get(n, 0) for n in ids]] for key, table in apart.by_token.items()}
        for key, value in {**apart.tensors, **ours, "input_ids": [ids]}.items():
            theirs = torch.as_tensor(whole[key]) if key not in apart.tensors else None
            is_same = theirs is None or theirs.tolist() == value
            if not is_same or _shape(whole[key]) != _shape(value):
                raise ValueError(f"its {key} depends on the text around an image")


def _shape(value: Any) -> tuple[int, ...]:
    return (
        (len(value), *_shape(value[0])) if isinstance(value, list) else getattr(value, "shape", ())
    )


def _is_by_token(value: Any, ids: list[list[int]]) -> bool:
    if not isinstance(value, list) or len(value) != len(ids):
        return False
    return all(
        isinstance(row, list) and len(row) == len(own) and isinstance(row[0], int)
        for row, own in zip(value, ids, strict=True)
    )


def _has_image_settings(folder: Path) -> bool:
    combined = jsonfile.read_optional(folder / PROCESSOR) or {}
    return "image_processor" in combined or (folder / IMAGE_SETTINGS).is_file()


def _image_processor(folder: Path, options: Json) -> Any:
    import transformers

    loaded, unused = transformers.AutoImageProcessor.from_pretrained(
        folder, return_unused_kwargs=True, trust_remote_code=False, **options
    )
    if unknown := sorted(options.keys() & unused.keys()):
        message = (
            f"{type(loaded).__name__} has no {wording.some(unknown)}, which processor_kwargs sets."
        )
        raise CkptError(
            "config-invalid", message, f"Its settings are in the model's {IMAGE_SETTINGS}."
        )
    return loaded
