"""Turning one LoRA pair into updates on the stored tensors that hold its parameter."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.formats.tensor import LazyTensor
from ckpt.lora.adapter import Adapter, Pair
from ckpt.lora.draft import Draft
from ckpt.lora.layout import CONV1D_NAMES, Layout, Piece, Place, Shape
from ckpt.lora.matching import trained_on
from ckpt.lora.updates import Add, AddProduct, Assign, Factor, Rescale, Update


class Placement:
    def __init__(self, draft: Draft, layout: Layout, adapter: Adapter) -> None:
        self._draft, self._layout, self._adapter = draft, layout, adapter

    def find(self, name: str) -> Place:
        place = self._layout.find(name) or Place(name)  # a head that only the adapter knows
        if place.unsupported:
            raise CkptError(
                "adapter-unsupported",
                f"{self._adapter.name} changes {name}, which transformers rearranges when it loads "
                f"{self._draft.name} ({place.unsupported}) in a way that ckpt cannot follow.",
                "Merge it with PEFT's merge_and_unload().",
            )
        return place

    def add_pair(self, pair: Pair) -> None:
        place = self.find(pair.target)
        shape = self._shape(place)
        is_stack = len(shape) == 3 and len(pair.a.shape) == 2
        matrix = _matrix_shape(shape, is_stack)
        product = (pair.b.shape[0], math.prod(pair.a.shape[1:]))
        flipped = self._is_flipped(pair, place, matrix, is_stack)
        fits = (
            matrix == (product[::-1] if flipped else product)
            and pair.experts == (shape[0] if is_stack else 1)
            and (len(pair.a.shape) == 2 or pair.a.shape[1:] == shape[1:])
            and len(shape) == len(pair.a.shape) + is_stack
        )
        if not fits:
            whole = (pair.experts, *product) if is_stack else (pair.b.shape[0], *pair.a.shape[1:])
            raise self.mismatch(
                pair.target, shape, whole[::-1] if flipped and not is_stack else whole
            )
        for piece in self._pieces(place, is_stack):
            # The experts' As are stacked in blocks, while their Bs are interleaved.
            start = piece.expert * pair.rank
            a = Factor.of(pair.a).take_rows(slice(start, start + pair.rank))
            b = Factor.of(pair.b).take_columns(slice(piece.expert, None, pair.experts))
            left, right = (a.T, b.T) if flipped else (b, a)
            left = left.take_rows(slice(piece.rows.start, piece.rows.stop))
            if piece.transposed:
                left, right = right.T, left.T
            rows = range(piece.offset, piece.offset + left.shape[0])
            self._add(piece.key, AddProduct(rows, left, right, pair.scale), right.shape[1])
            if pair.magnitude is not None:
                magnitudes = self._vector(pair, pair.magnitude, "magnitudes")
                if not flipped:
                    magnitudes = magnitudes.take_rows(slice(piece.rows.start, piece.rows.stop))
                elif place.key is None:
                    message = f"DoRA on {pair.target} normalises across several stored tensors."
                    raise CkptError("adapter-unsupported", message, "Merge it with PEFT.")
                by_column = flipped != piece.transposed
                self._add(piece.key, Rescale(rows, magnitudes, by_column), right.shape[1])
        if pair.bias is not None and not values.is_zero(pair.bias):
            self._add_bias(pair, self._vector(pair, pair.bias, "bias"))

    def assign(self, name: str, place: Place, tensor: LazyTensor) -> None:
        """Replace a parameter that is spread over stored tensors."""
        if tensor.shape != place.shape:
            raise self.mismatch(name, place.shape, tensor.shape)
        is_stack = any(piece.expert for piece in place.pieces)
        rows, columns = _matrix_shape(place.shape, is_stack)
        whole = Factor.of(tensor.reshaped(tensor.elements // columns, columns))
        for piece in place.pieces:
            start = piece.expert * rows
            part = whole.take_rows(slice(start + piece.rows.start, start + piece.rows.stop))
            part = part.T if piece.transposed else part
            stored_rows = range(piece.offset, piece.offset + part.shape[0])
            self._add(piece.key, Assign(stored_rows, part), part.shape[1])

    def mismatch(self, name: str, in_base: Shape, in_adapter: Shape) -> CkptError:
        return CkptError(
            "base-mismatch",
            f"{self._adapter.name} was not trained on {self._draft.name}: it takes {name} to be "
            f"{wording.shape(in_adapter)}, and the base's is {wording.shape(in_base)}.",
            f"Give the model that it was trained on with --base{trained_on(self._adapter)}.",
        )

    def check_plain(self, key: str) -> None:
        dtype = self._draft.recipes[key].dtype
        if not dtype.is_plain_float:
            message = f"{key} in {self._draft.name} is stored as {dtype.name}: it is quantized."
            raise CkptError("quantized-base", message, "Give the unquantized model with --base.")

    def _add(self, key: str, update: Update, columns: int) -> None:
        self._draft.recipes[key] = self._draft.recipes[key].then(update, columns)

    def _add_bias(self, pair: Pair, bias: Factor) -> None:
        place = self._layout.find(f"{pair.module}.bias")
        if place is None or not self._layout.is_present(place):
            raise CkptError(
                "adapter-unsupported",
                f"{self._adapter.name} adds a bias to {pair.module} (lora_bias), and that layer of "
                f"{self._draft.name} has no bias to add it to.",
                "Load it on top of the base with PEFT instead.",
            )
        place = self.find(f"{pair.module}.bias")
        if self._shape(place) != bias.shape[:1]:
            raise self.mismatch(f"{pair.module}.bias", self._shape(place), bias.shape[:1])
        for piece in self._pieces(place, is_stack=False):
            part = bias.take_rows(slice(piece.rows.start, piece.rows.stop))
            rows = range(piece.offset, piece.offset + len(piece.rows))
            self._add(piece.key, Add(rows, part, pair.scale), 1)

    def _vector(self, pair: Pair, tensor: LazyTensor, what: str) -> Factor:
        if tensor.elements != pair.b.shape[0]:
            raise CkptError(
                "adapter-config-mismatch",
                f"In {self._adapter.name}, {pair.module} has {pair.b.shape[0]:,} outputs and "
                f"{tensor.elements:,} values as its {what}.",
                "Use another checkpoint of the run.",
            )
        return Factor.of(tensor.reshaped(tensor.elements, 1))

    def _shape(self, place: Place) -> Shape:
        for key in place.stored_keys:
            self.check_plain(key)
        return self._draft.recipes[place.key].shape if place.key else place.shape

    def _pieces(self, place: Place, is_stack: bool) -> Iterator[Piece]:
        if place.key is None:
            yield from place.pieces
            return
        shape = self._shape(place)
        rows, _ = _matrix_shape(shape, is_stack)
        for expert in range(shape[0] if is_stack else 1):
            yield Piece(place.key, expert, range(rows), expert * rows)

    def _is_flipped(
        self, pair: Pair, place: Place, matrix: tuple[int, int], is_stack: bool
    ) -> bool:
        """Whether the parameter is (in, out), so that it takes the transpose of B @ A."""
        if pair.is_embedding or len(pair.a.shape) > 2:
            return pair.is_embedding
        if is_stack:
            return self._are_experts_flipped(pair, place)
        if pair.parameter != "weight" or place.inputs_first is not None:
            return bool(place.inputs_first)
        assert place.key is not None
        module = place.key.removesuffix(".weight")
        if f"{module}.bias" not in self._draft.recipes:
            return False  # a Conv1D always has a bias
        if matrix[0] != matrix[1]:
            return self._draft.recipes[f"{module}.bias"].shape == matrix[1:]
        return self._is_square_conv1d(module)

    def _is_square_conv1d(self, module: str) -> bool:
        """`fan_in_fan_out` records only the last layer that PEFT wrapped, so it cannot decide."""
        parent, _, leaf = module.rpartition(".")
        recipes = self._draft.recipes
        for sibling in (f"{parent}.{name}" for name in CONV1D_NAMES):
            weight, bias = recipes.get(f"{sibling}.weight"), recipes.get(f"{sibling}.bias")
            if weight and len(set(weight.shape)) == 2:
                return bias is not None and bias.shape == weight.shape[1:]
        if (leaf in CONV1D_NAMES) != self._adapter.config.flag("fan_in_fan_out"):
            raise self._undecidable(f"{module}.weight")
        return leaf in CONV1D_NAMES

    def _are_experts_flipped(self, pair: Pair, place: Place) -> bool:
        # PEFT changed which way round it keeps these. A pair that is not square shows the way.
        neighbours = (p for p in self._adapter.pairs if p.module == pair.module)
        for other in (pair, *neighbours):
            shape = self._shape(self.find(other.target))
            if len(shape) == 3 and shape[1] != shape[2]:
                return other.b.shape[0] != shape[1]
        if self._adapter.config.saved_before("0.19.1"):
            return True
        if place.inputs_first is None:
            raise self._undecidable(pair.target)
        return place.inputs_first

    def _undecidable(self, name: str) -> CkptError:
        return CkptError(
            "adapter-unsupported",
            f"{name} is square, and only the code of {self._draft.name} knows whether it is stored "
            "as (in, out) or (out, in).",
            "Merge it with PEFT's merge_and_unload().",
        )


def _matrix_shape(shape: Shape, is_stack: bool) -> tuple[int, int]:
    return (shape[1], shape[2]) if is_stack else (math.prod(shape[:1]), math.prod(shape[1:]))
