"""Quantized weights as the plain floats that they stand for, decoded as they are read."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ckpt.errors import damaged
from ckpt.formats.dtypes import DType
from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import decoding
from ckpt.formats.quantized.scheme import Matrix, Scheme
from ckpt.formats.quantized.table import REFUSED, SCHEMES
from ckpt.formats.tensor import LazyTensor, Tensors, main_dtype


@dataclass(frozen=True)
class Dense:
    tensors: dict[str, LazyTensor]
    dtype: DType
    schemes: tuple[str, ...]  # such as "NF4". Empty if nothing was quantized in a known way.
    decoded: dict[str, Scheme]  # by the name of each matrix


def unreadable_layout(where: str, settings: Json, names: Collection[str]) -> str | None:
    """Name the layout that these settings describe, unless it is one that we decode."""
    method = settings.get("quant_method")
    if method and all(method != scheme.method for scheme in SCHEMES):
        return str(method)
    with _blamed_on(where, "its quantization settings"):
        known = (row for row in REFUSED if row.method == method and row.applies(settings, names))
        return next((row.name for row in known), None)


def dequantize(where: str, tensors: Tensors, settings: Json) -> Dense:
    """Decode the tensors that we recognise. `settings` is the model's `quantization_config`."""
    found: list[tuple[Scheme, Matrix]] = []
    used: set[str] = set()
    for scheme in SCHEMES:
        if scheme.needs_settings and scheme.method != settings.get("quant_method"):
            continue
        for name in tensors:
            with _blamed_on(where, f"the quantized {name}"):
                matrix = None if name in used else scheme.find(name, tensors, settings)
            if matrix:
                found.append((scheme, matrix))
                used.update(matrix.parts)
            elif name.rpartition(".")[2] in scheme.extras:
                used.add(name)
    dense = {name: tensor for name, tensor in tensors.items() if name not in used}
    dtype = main_dtype(dense)
    for _, matrix in found:
        if matrix.name in dense:
            raise damaged(where, f"it holds {matrix.name} both quantized and plain")
        dense[matrix.name] = decoding.lazy(matrix, dtype)
    labels = tuple(sorted({matrix.label for _, matrix in found}))
    return Dense(dense, dtype, labels, {matrix.name: scheme for scheme, matrix in found})


@contextlib.contextmanager
def _blamed_on(where: str, what: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise damaged(where, f"{what} cannot be read without {error!s:.200}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(where, f"{what} cannot be read ({error!s:.200})") from None
