"""Runs torch code on tensors without memory, and records each storage that comes and goes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ckpt_trainer.memory.timeline import Allocation, Timeline

_LARGEST_REAL = 1 << 24


class Recorder(TorchDispatchMode):
    """Records allocations. Ids, positions and masks stay real, so the model branches as usual."""

    def __init__(
        self,
        timeline: Timeline,
        fake: FakeTensorMode,
        weights: Iterable[torch.Tensor],
        vocabulary: int,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.events = timeline.events
        self._sum: tuple[Allocation | None, int] = None, 0  # the last one's operand, and when
        self._fake, self._vocabulary = fake, vocabulary
        self._live = {_key(weight): Allocation("weights", 0) for weight in weights}

    def label(self, tensor: torch.Tensor, term: str) -> None:
        self._live[_key(tensor)].term = term

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func.__name__ == "_grouped_mm.default" and args[0].dtype != torch.bfloat16:
            # Its fake kernel takes only bf16, and its real one any float.
            narrow = (each.to(torch.bfloat16) for each in args[:2])
            result = func(*narrow, *args[2:], **kwargs).to(args[0].dtype)
        elif any(isinstance(each, FakeTensor) for each in tree_leaves((args, kwargs))):
            result = func(*args, **kwargs)
        else:
            result = self._without_fake_inputs(func, args, kwargs)
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor) and _key(tensor) not in self._live:
                self._allocated(tensor, self._term(func, args, tensor))
        if func is torch.ops.aten.add.Tensor and not torch.is_grad_enabled():
            self._sum = self._live.get(_key(args[0])), len(self.events)
        return result

    def _without_fake_inputs(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (func.is_view or func._schema.is_mutable):
            # It fails where the result depends on values, which are at hand.
            with contextlib.suppress(RuntimeError), self._fake:
                result = func(*args, **kwargs)
                if isinstance(result, torch.Tensor) and (
                    result.numel() > (1 if result.is_floating_point() else _LARGEST_REAL)
                ):
                    return result
        return func(*args, **kwargs)

    def _term(self, func: Any, args: Any, result: torch.Tensor) -> str:
        if result.dim() > 1 and result.shape[-1] == self._vocabulary and result.is_contiguous():
            return "logits"
        source = self._live.get(_key(args[0])) if func is torch.ops.aten._to_copy.default else None
        return "buffers" if source and source.term == "weights" else "activations"

    def _allocated(self, tensor: torch.Tensor, term: str) -> None:
        storage, key = tensor.untyped_storage(), _key(tensor)
        self._live[key] = Allocation(term, storage.nbytes())
        self.events.append((self._live[key], 1))
        weakref.finalize(storage, self._freed, key)

    def _freed(self, key: int) -> None:
        allocation, (operand, position) = self._live.pop(key), self._sum
        # autograd adds one gradient to another in place, except under a mode like this one.
        is_reused = allocation is operand and len(self.events) - position < 2
        self.events.insert(position - 1 if is_reused else len(self.events), (allocation, -1))


def _key(tensor: torch.Tensor) -> int:
    key: int = tensor.untyped_storage()._cdata
    return key
