"""An image's bytes, and the picture that a viewer shows for them."""

from __future__ import annotations

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ckpt.errors import CkptError
from ckpt.formats.checksums import new_hash
from ckpt_trainer.data.cells import BadSample

Size = tuple[int, int]  # width and height
Origin = str | bytes  # a path as the row gives it, or the content itself

_PATH_FIX = "Paths start at the data file's folder, or at image_folder if the config sets that."


@dataclass(frozen=True)
class Picture:
    """An image that has been read once, and is known to decode."""

    origin: Origin
    hash: str
    size: Size


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError as error:
        message = f"The data has images, and pillow does not import: {error}."
        fix = "Install ckpt with its `vision` extra: in its folder, pip install '.[vision]'"
        raise CkptError("config-invalid", message, fix) from error
    return PIL


def examine(origin: Origin, folder: Path) -> Picture:
    data = content(origin, folder)
    return Picture(origin, hash_of(data), decode(data, describe(origin, folder)).size)


def describe(origin: Origin, folder: Path) -> str:
    return "an image in it" if isinstance(origin, bytes) else f"the image {_path(origin, folder)}"


def content(origin: Origin, folder: Path) -> bytes:
    if isinstance(origin, bytes):
        return origin
    try:
        if not (path := _path(origin, folder)).is_file():
            raise BadSample(f"the image {path} does not exist", _PATH_FIX)
        return path.read_bytes()
    except OSError as error:
        raise BadSample(f"the image {origin:.200} cannot be read ({error.strerror})") from error


def hash_of(data: bytes) -> str:
    return new_hash(data).hexdigest()


def decode(data: bytes, what: str) -> Any:
    library = pillow().Image
    library.init()
    formats = [name for name in library.ID if name != "EPS"]  # which is a program
    try:
        return as_shown(library.open(io.BytesIO(data), formats=formats))
    except MemoryError:
        raise
    except Exception as error:  # each of pillow's decoders raises its own kinds
        is_unknown = isinstance(error, library.UnidentifiedImageError)
        reason = "it is in no format that pillow knows" if is_unknown else error
        fix = "Replace that image, or remove the row."
        raise BadSample(f"{what} does not open ({reason})", fix) from error


def as_shown(image: Any) -> Any:
    """Give the image in RGB, upright, and on white where it is transparent."""
    library = pillow()
    image.load()
    library.ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floats, which have no fixed white")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = library.Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = library.Image.new("RGBA", image.size, "white")
        image = library.Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def blank(size: Size) -> Any:
    return pillow().Image.new("RGB", size)


def _path(name: str, folder: Path) -> Path:
    path = folder / name
    return path if "\\" not in name or path.exists() else folder / name.replace("\\", "/")
