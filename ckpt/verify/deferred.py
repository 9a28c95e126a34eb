"""Tensors that stay on disk until an operation needs them, and are forgotten after it.

transformers and PEFT take them for ordinary parameters, so a model runs one weight at a time.
accelerate's offloading would write every fused or dequantized weight to disk again, and it misses
a weight that is used outside its own module.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

ALL = slice(None)
_CPU = torch.device("cpu")
_BLOCK_ELEMENTS = 2**22
_REARRANGEMENTS = frozenset(
    """
    _to_copy _unsafe_view cat clone expand permute select slice split split_with_sizes squeeze stack
    t transpose unbind unsqueeze view
    """.split()
)
_is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)


@dataclass
class Source:
    """Where a tensor's values come from. Aliases share one, so each sees the others' writes."""

    read: Callable[[slice], torch.Tensor]  # gives these rows, in memory that the caller may change
    stored: torch.dtype
    keys: frozenset[str] = frozenset()  # the tensors in the files that it is made of
    by_rows: bool = False  # whether reading a part costs less than reading the whole


class Deferred(torch.Tensor):
    source: Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, source: Source) -> Deferred:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        tensor.source = source
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        copy = Deferred(self.shape, self.dtype, replace(self.source))
        return parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self) -> int:
        """Libraries find tied weights by this."""
        return id(self.source)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if isinstance(new, Deferred):
            self.source = new.source
        else:
            self._keep(new.detach())

    def _keep(self, value: torch.Tensor) -> None:
        self.source.read = lambda rows: take(value, rows).clone()
        self.source.by_rows = True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        first = args[0] if args else None
        if name in ("detach", "alias") and isinstance(first, Deferred):
            return Deferred(first.shape, first.dtype, first.source)
        if _is_loading.get() and name in _REARRANGEMENTS:
            if name in ("_to_copy", "clone") and isinstance(first, Deferred):
                return cast(first, kwargs.get("dtype") or first.dtype)
            return _postponed(func, args, kwargs)
        if name == "select" and isinstance(first, Deferred) and args[1] == 0:  # one expert
            index = args[2] % len(first)
            return first.source.read(slice(index, index + 1))[0].to(first.dtype)
        real_args, real_kwargs = tree_map_only(Deferred, whole, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if isinstance(first, Deferred) and name.endswith("_"):
            first._keep(real_args[0])
            return first
        return result


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Postpone the casting, stacking and splitting that transformers does as it loads."""
    token = _is_loading.set(True)
    try:
        yield
    finally:
        _is_loading.reset(token)


def computed(
    shape: Sequence[int],
    dtype: torch.dtype,
    compute: Callable[[], torch.Tensor],
    keys: frozenset[str] = frozenset(),
) -> Deferred:
    """Defer a tensor that can only be made whole."""
    return Deferred(shape, dtype, Source(lambda rows: take(compute(), rows), dtype, keys))


def cast(tensor: Deferred, dtype: torch.dtype) -> Deferred:
    read, before = tensor.source.read, tensor.dtype
    source = replace(tensor.source, read=lambda rows: read(rows).to(before).to(dtype))
    return Deferred(tensor.shape, dtype, source)


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Give the values that `dtype` can hold, in the tensor's own dtype."""
    if not tensor.is_floating_point():
        return tensor
    if isinstance(tensor, Deferred):
        return cast(cast(tensor, dtype), tensor.dtype)
    return tensor.to(dtype).to(tensor.dtype)


def parameter(tensor: torch.Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


def take(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor if rows == ALL else tensor[rows]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Read a tensor into memory, without holding it in two dtypes at once."""
    if not isinstance(tensor, Deferred):
        return tensor
    if not has_blocks(tensor):
        return tensor.source.read(ALL).to(tensor.dtype).contiguous()
    result = torch.empty(tensor.shape, dtype=tensor.dtype)
    for rows in _spans(tensor.shape):
        result[rows] = tensor.source.read(rows)
    return result


def has_blocks(value: object) -> bool:
    """Say whether this is a large deferred tensor that can be read a few rows at a time."""
    return isinstance(value, Deferred) and value.source.by_rows and value.numel() > _BLOCK_ELEMENTS


def blocks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Read a tensor in blocks of rows, which depend only on its shape."""
    if isinstance(tensor, Deferred) and tensor.source.by_rows:
        return (tensor.source.read(rows).to(tensor.dtype) for rows in _spans(tensor.shape))
    value = whole(tensor)
    return (take(value, rows) for rows in _spans(tensor.shape))


def _spans(shape: Sequence[int]) -> list[slice]:
    if math.prod(shape) <= _BLOCK_ELEMENTS:
        return [ALL]
    step = max(1, _BLOCK_ELEMENTS // math.prod(shape[1:]))
    return [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def _postponed(func: Any, args: Any, kwargs: Any) -> Any:
    """Work out the shapes of an operation's results now, and their values when they are read."""
    sources = [leaf.source for leaf in tree_leaves(args) if isinstance(leaf, Deferred)]
    keys = frozenset[str]().union(*(source.keys for source in sources))
    outlines = tree_map_only(
        torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), args
    )

    def compute(index: int | None) -> torch.Tensor:
        result = func(*tree_map_only(Deferred, whole, args), **kwargs)
        value: torch.Tensor = result if index is None else result[index]
        return value

    def defer(outline: torch.Tensor, index: int | None) -> Deferred:
        tensor = computed(outline.shape, outline.dtype, functools.partial(compute, index), keys)
        tensor.source.stored = sources[0].stored
        return tensor

    results = func(*outlines, **kwargs)
    if isinstance(results, torch.Tensor):
        return defer(results, None)
    return [defer(outline, index) for index, outline in enumerate(results)]
