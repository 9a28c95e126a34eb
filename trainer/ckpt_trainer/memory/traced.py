"""The footprint of the trainer's own forward and backward pass, run on fake tensors."""

from __future__ import annotations

import itertools
import logging
from collections import Counter
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

from ckpt.formats.jsonfile import Json
from ckpt.model import libraries
from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.batches import Batch
from ckpt_trainer.memory.footprint import Footprint, MemorySplit, ParameterCounts, highest
from ckpt_trainer.memory.recorder import Allocation, Recorder
from ckpt_trainer.setup import model
from ckpt_trainer.strategies import strategy
from ckpt_trainer.strategies.loss import Loss

_CPU = torch.device("cpu")
Phases = list[tuple[MemorySplit, MemorySplit]]  # the peak of each, with and without gradients


class Traced:
    """Traces only the classes that transformers ships: no code from a model's folder runs."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # It logs a traceback for each operation that it cannot run.
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)

    def counts(self, config: TrainConfig) -> ParameterCounts:
        return _count_parameters(self._build(config, None))

    def footprint(self, config: TrainConfig, length: int, counts: ParameterCounts) -> Footprint:
        """Trace the passes. A deep model is traced at two small depths, and extrapolated."""
        with libraries.quiet():
            described = model.read_config(self._folder, config, False)[0].get_text_config()
        depth = getattr(described, "num_hidden_layers", 0)
        period = _period(getattr(described, "layer_types", None) or [])
        low = 2 + (depth - 2) % period + (getattr(described, "first_k_dense_replace", 0) or 0)
        phases = None
        if depth > 2 * low + period:
            models = [self._build(config, each) for each in (low, low + period)]
            times = (depth - low) / period
            few, more = (_count_parameters(each) for each in models)
            if all(
                abs(a + times * (b - a) - whole) <= whole / 1000
                for a, b, whole in zip(astuple(few), astuple(more), astuple(counts), strict=True)
            ):  # or its layers are not alike
                first, second = (_trace(each, config, length) for each in models)
                phases = _extended(first, second, times)
        phases = phases or _trace(self._build(config, None), config, length)
        return Footprint(*(highest(list(peaks)) for peaks in zip(*phases, strict=True)))

    def check_model_kwargs(self, config: TrainConfig, error: BaseException) -> None:
        """Raise config-invalid if a short pass fails with `model_kwargs`, and works without."""

        def attempt(kwargs: Json) -> None:
            changed = replace(config, model_kwargs=kwargs, per_device_train_batch_size=1)
            self.footprint(changed, 4, self.counts(changed))

        # Fake tensors raise a RuntimeError for what only they cannot do. And an option that the
        # constructor does not know may be one of from_pretrained's, which is not called here.
        if not isinstance(error, RuntimeError) and "unexpected keyword" not in str(error):
            failures.raise_for_keys(error, "model_kwargs", config.model_kwargs, attempt)

    def _build(self, config: TrainConfig, depth: int | None) -> Any:
        if "flash" in (config.attn_implementation or ""):
            config = replace(config, attn_implementation="sdpa")  # whose memory is the same
        if config.lora is not None:  # the other ways to start need values
            config = replace(config, lora={**config.lora, "init_lora_weights": True})
        with libraries.quiet():
            described, options = model.read_config(self._folder, config, False)
            if depth:
                text = described.get_text_config()
                for key, value in vars(text).items():
                    if isinstance(value, list) and len(value) == text.num_hidden_layers:
                        vars(text)[key] = value[:depth]
                text.num_hidden_layers = depth
            with torch.device("meta"), libraries.hub_kernels(allowed=False):
                built = model.build_empty(described, config, False, options)
                return model.make_trainable(built, config, Path(config.continue_from or ""))


def _count_parameters(built: Any) -> ParameterCounts:
    sizes = [parameter.numel() for parameter in built.parameters()]
    trained = [parameter.numel() for parameter in built.parameters() if parameter.requires_grad]
    frozen = (each for each in (*built.parameters(), *built.buffers()) if not each.requires_grad)
    return ParameterCounts(
        sum(sizes), sum(trained), max(sizes), max(trained), sum(t.nbytes for t in frozen)
    )


def _period(kinds: list[str]) -> int:
    """Count the layers after which the pattern of sliding and full attention repeats."""
    return next(n for n in itertools.count(1) if kinds[n:] == kinds[: max(0, len(kinds) - n)])


def _extended(few: Phases, more: Phases, times: float) -> Phases:
    def extend(first: MemorySplit, second: MemorySplit) -> MemorySplit:
        terms = zip(astuple(first), astuple(second), strict=True)
        return MemorySplit(*(max(0, round(a + times * (b - a))) for a, b in terms))

    return [(extend(a, c), extend(b, d)) for (a, b), (c, d) in zip(few, more, strict=True)]


def _trace(built: Any, config: TrainConfig, length: int) -> Phases:
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    dtype = strategy.compute_dtype(config)
    weights = _make_fake(built, fake, dtype if config.stage else torch.float32)
    ids = torch.zeros((config.per_device_train_batch_size, length), dtype=torch.int64)
    positions = torch.arange(ids.numel()).view_as(ids)[:, :-1].flatten()
    batch = Batch(ids, positions, torch.zeros_like(positions))
    recorder = Recorder(fake, weights, len(built.get_input_embeddings().weight))
    for weight in weights:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(lambda p: recorder.label(p.grad, "gradients"))
    if not config.use_cpu:
        _as_on_a_gpu(built)
    if config.stage == 3:
        _keep_inputs_of_frozen_layers(built)
    cuts = []
    with libraries.quiet(), recorder:
        with strategy.autocast(config, _CPU):
            loss = Loss(built, built, dtype, _CPU)
        # The second pass runs beside the gradients of the first.
        for _ in range(min(2, config.gradient_accumulation_steps)):
            start = len(recorder.events)
            with strategy.autocast(config, _CPU):
                summed = loss.summed(batch)
            turn = len(recorder.events)
            summed.backward()
            # A backward pass peaks near its start or near its end, and depth decides which.
            cuts += [start, turn, (turn + len(recorder.events)) // 2]
    return _peaks(list(recorder.events), cuts)


def _make_fake(built: Any, fake: FakeTensorMode, trained_dtype: torch.dtype) -> list[torch.Tensor]:
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in built.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor not in made:
                    dtype = trained_dtype if tensor.requires_grad else tensor.dtype
                    with fake:
                        made[tensor] = torch.empty(tensor.shape, dtype=dtype)
                        if table is module._parameters:
                            made[tensor] = torch.nn.Parameter(made[tensor], tensor.requires_grad)
                table[name] = made.get(tensor)
    return list(made.values())


def _peaks(events: list[tuple[Allocation, int]], cuts: list[int]) -> Phases:
    live: Counter[str] = Counter()
    phases = []
    for start, end in itertools.pairwise([0, *cuts, len(events)]):
        best, best_without = Counter(live), Counter(live)
        for allocation, sign in events[start:end]:
            live[allocation.term] += sign * allocation.size_bytes
            if live.total() > best.total():
                best = Counter(live)
            if live.total() - live["gradients"] > best_without.total() - best_without["gradients"]:
                best_without = Counter(live)
        phases.append((MemorySplit(**best), MemorySplit(**{**best_without, "gradients": 0})))
    return phases[1:]


def _keep_inputs_of_frozen_layers(built: Any) -> None:
    """Make frozen linear layers save their inputs, as ZeRO-3's linear function does."""

    def hook(_layer: object, inputs: tuple[torch.Tensor], output: torch.Tensor) -> Any:
        return _Keeping.apply(output, inputs[0])  # type: ignore[no-untyped-call]

    for module in built.modules():
        if type(module) is torch.nn.Linear and not module.weight.requires_grad:
            module.register_forward_hook(hook)


class _Keeping(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: torch.Tensor, kept: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(kept)
        return output.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _GpuKernels(TorchFunctionMode):
    """Allocates as a GPU does: attention is fused even with dropout, whose mask is one byte."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        if func is torch.nn.functional.dropout and kwargs["training"] and kwargs["p"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return func(*args, **kwargs)


def _as_on_a_gpu(built: Any) -> None:
    """Run each layer under `_GpuKernels`. A recomputation does not inherit its caller's modes."""

    def entering(forward: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _GpuKernels():
                return forward(*args, **kwargs)

        return call

    for module in built.modules():
        if isinstance(module, torch.nn.ModuleList):
            for layer in module:
                layer.forward = entering(layer.forward)
