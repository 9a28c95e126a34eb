"""Turning one LoRA pair into updates on the stored tensors that hold its parameter."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ckpt import wording
from ckpt.adapters.adapter import Adapter, LoraLayer
from ckpt.adapters.matching import trained_on
from ckpt.engine.recipes import Add, AddProduct, Assign, Factor, Rescale, Update
from ckpt.errors import CkptError
from ckpt.formats import values
from ckpt.formats.tensor import LazyTensor
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import CONV1D_NAMES, ParameterMap, Piece, Shape, StoredParameter


class Placement:
    def __init__(self, draft: Draft, parameters: ParameterMap, adapter: Adapter) -> None:
        self._draft, self._parameters, self._adapter = draft, parameters, adapter

    def find(self, name: str) -> StoredParameter:
        stored_as = self._parameters.find(name) or StoredParameter(name)  # a head that is new
        if stored_as.unsupported:
            raise CkptError(
                "adapter-unsupported",
                f"{self._adapter.name} changes {name}, which transformers rearranges when it loads "
                f"{self._draft.name} ({stored_as.unsupported}) in a way that ckpt cannot follow.",
                "Merge it with PEFT's merge_and_unload().",
            )
        return stored_as

    def add_layer(self, layer: LoraLayer) -> None:
        stored_as = self.find(layer.target)
        shape = self._shape(stored_as)
        is_stack = len(shape) == 3 and len(layer.a.shape) == 2
        matrix = _matrix_shape(shape, is_stack)
        product = (layer.b.shape[0], math.prod(layer.a.shape[1:]))
        flipped = self._is_flipped(layer, stored_as, is_stack)
        fits = (
            matrix == (product[::-1] if flipped else product)
            and layer.experts == (shape[0] if is_stack else 1)
            and (len(layer.a.shape) == 2 or layer.a.shape[1:] == shape[1:])
            and len(shape) == len(layer.a.shape) + is_stack
        )
        if not fits:
            whole = (
                (layer.experts, *product) if is_stack else (layer.b.shape[0], *layer.a.shape[1:])
            )
            raise self.mismatch(
                layer.target, shape, whole[::-1] if flipped and not is_stack else whole
            )
        for piece in self._pieces(stored_as, is_stack):
            # The experts' As are stacked in blocks, while their Bs are interleaved.
            start = piece.expert * layer.rank
            a = Factor.of(layer.a).take_rows(slice(start, start + layer.rank))
            b = Factor.of(layer.b).take_columns(slice(piece.expert, None, layer.experts))
            left, right = (a.T, b.T) if flipped else (b, a)
            left = left.take_rows(slice(piece.rows.start, piece.rows.stop))
            if piece.transposed:
                left, right = right.T, left.T
            rows = range(piece.offset, piece.offset + left.shape[0])
            self._add(piece.key, AddProduct(rows, left, right, layer.scale), right.shape[1])
            if layer.magnitude is not None:
                magnitudes = self._vector(layer, layer.magnitude, "magnitudes")
                if not flipped:
                    magnitudes = magnitudes.take_rows(slice(piece.rows.start, piece.rows.stop))
                elif stored_as.key is None:
                    message = f"DoRA on {layer.target} normalises across several stored tensors."
                    raise CkptError("adapter-unsupported", message, "Merge it with PEFT.")
                by_column = flipped != piece.transposed
                self._add(piece.key, Rescale(rows, magnitudes, by_column), right.shape[1])
        if layer.bias is not None and not values.is_zero(layer.bias):
            self._add_bias(layer, self._vector(layer, layer.bias, "bias"))

    def assign(self, name: str, stored_as: StoredParameter, tensor: LazyTensor) -> None:
        """Replace a parameter that is spread over stored tensors."""
        if tensor.shape != stored_as.shape:
            raise self.mismatch(name, stored_as.shape, tensor.shape)
        is_stack = any(piece.expert for piece in stored_as.pieces)
        rows, columns = _matrix_shape(stored_as.shape, is_stack)
        whole = Factor.of(tensor.reshaped(tensor.elements // columns, columns))
        for piece in stored_as.pieces:
            start = piece.expert * rows
            part = whole.take_rows(slice(start + piece.rows.start, start + piece.rows.stop))
            part = part.T if piece.transposed else part
            stored_rows = range(piece.offset, piece.offset + part.shape[0])
            self._add(piece.key, Assign(stored_rows, part), part.shape[1])

    def has(self, name: str) -> bool:
        stored_as = self._parameters.find(name)
        return stored_as is not None and self._parameters.is_present(stored_as)

    def whole_key(self, name: str) -> str:
        """The stored tensor that is this parameter, for an update that needs all of it at once."""
        key = self.find(name).key
        if key is None:
            raise CkptError(
                "adapter-unsupported",
                f"{self._adapter.name} needs all of {name} at once, and {self._draft.name} stores "
                "it in pieces.",
                "Merge it with PEFT's merge_and_unload().",
            )
        self.check_plain(key)
        return key

    def is_conv1d(self, name: str) -> bool:
        """Whether a layer's weight is (in, out), as in GPT-2's Conv1D."""
        stored_as = self.find(name)
        if stored_as.inputs_first is not None:
            return stored_as.inputs_first
        assert stored_as.key is not None
        module, shape = stored_as.key.removesuffix(".weight"), self._shape(stored_as)
        if len(shape) != 2 or f"{module}.bias" not in self._draft.recipes:
            return False  # a Conv1D always has a bias
        if shape[0] != shape[1]:
            return self._draft.recipes[f"{module}.bias"].shape == shape[1:]
        return self._is_square_conv1d(module)

    def check_matrix(self, layer: LoraLayer, is_flipped: bool) -> None:
        shape, product = self._shape(self.find(layer.target)), (layer.b.shape[0], layer.a.shape[1])
        if shape != (product[::-1] if is_flipped else product) or layer.rank > min(product):
            raise self.mismatch(layer.target, shape, product[::-1] if is_flipped else product)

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

    def _add_bias(self, layer: LoraLayer, bias: Factor) -> None:
        if not self.has(f"{layer.module}.bias"):
            raise CkptError(
                "adapter-unsupported",
                f"{self._adapter.name} adds a bias to {layer.module} (lora_bias), and that layer "
                f"of {self._draft.name} has no bias to add it to.",
                "Load it on top of the base with PEFT instead.",
            )
        stored_as = self.find(f"{layer.module}.bias")
        if self._shape(stored_as) != bias.shape[:1]:
            raise self.mismatch(f"{layer.module}.bias", self._shape(stored_as), bias.shape[:1])
        for piece in self._pieces(stored_as, is_stack=False):
            part = bias.take_rows(slice(piece.rows.start, piece.rows.stop))
            rows = range(piece.offset, piece.offset + len(piece.rows))
            self._add(piece.key, Add(rows, part, layer.scale), 1)

    def _vector(self, layer: LoraLayer, tensor: LazyTensor, what: str) -> Factor:
        if tensor.elements != layer.b.shape[0]:
            raise CkptError(
                "adapter-config-mismatch",
                f"In {self._adapter.name}, {layer.module} has {layer.b.shape[0]:,} outputs and "
                f"{tensor.elements:,} values as its {what}.",
                "Use another checkpoint of the run.",
            )
        return Factor.of(tensor.reshaped(tensor.elements, 1))

    def _shape(self, stored_as: StoredParameter) -> Shape:
        for key in stored_as.stored_keys:
            self.check_plain(key)
        return self._draft.recipes[stored_as.key].shape if stored_as.key else stored_as.shape

    def _pieces(self, stored_as: StoredParameter, is_stack: bool) -> Iterator[Piece]:
        if stored_as.key is None:
            yield from stored_as.pieces
            return
        shape = self._shape(stored_as)
        rows, _ = _matrix_shape(shape, is_stack)
        for expert in range(shape[0] if is_stack else 1):
            yield Piece(stored_as.key, expert, range(rows), expert * rows)

    def _is_flipped(self, layer: LoraLayer, stored_as: StoredParameter, is_stack: bool) -> bool:
        """Whether the parameter is (in, out), so that it takes the transpose of B @ A."""
        if layer.is_embedding or len(layer.a.shape) > 2:
            return layer.is_embedding
        if is_stack:
            return self._are_experts_flipped(layer, stored_as)
        if layer.parameter != "weight":
            return bool(stored_as.inputs_first)
        return self.is_conv1d(layer.target)

    def _is_square_conv1d(self, module: str) -> bool:
        """Tell a Conv1D by its siblings, as `fan_in_fan_out` records only PEFT's last layer."""
        parent, _, leaf = module.rpartition(".")
        recipes = self._draft.recipes
        for sibling in (f"{parent}.{name}" for name in CONV1D_NAMES):
            weight, bias = recipes.get(f"{sibling}.weight"), recipes.get(f"{sibling}.bias")
            if weight and len(set(weight.shape)) == 2:
                return bias is not None and bias.shape == weight.shape[1:]
        if (leaf in CONV1D_NAMES) != self._adapter.config.flag("fan_in_fan_out"):
            raise self._undecidable(f"{module}.weight")
        return leaf in CONV1D_NAMES

    def _are_experts_flipped(self, layer: LoraLayer, stored_as: StoredParameter) -> bool:
        # PEFT changed which way round it keeps these. A pair that is not square shows the way.
        neighbours = (p for p in self._adapter.layers if p.module == layer.module)
        for other in (layer, *neighbours):
            shape = self._shape(self.find(other.target))
            if len(shape) == 3 and shape[1] != shape[2]:
                return other.b.shape[0] != shape[1]
        if self._adapter.config.saved_before("0.19.1"):
            return True
        if stored_as.inputs_first is None:
            raise self._undecidable(layer.target)
        return stored_as.inputs_first

    def _undecidable(self, name: str) -> CkptError:
        return CkptError(
            "adapter-unsupported",
            f"{name} is square, and only the code of {self._draft.name} knows whether it is stored "
            "as (in, out) or (out, in).",
            "Merge it with PEFT's merge_and_unload().",
        )


def _matrix_shape(shape: Shape, is_stack: bool) -> tuple[int, int]:
    return (shape[1], shape[2]) if is_stack else (math.prod(shape[:1]), math.prod(shape[1:]))
