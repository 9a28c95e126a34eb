"""The footprint of the trainer's own forward and backward pass, run on fake tensors."""

from __future__ import annotations

import contextlib
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from ckpt.formats.jsonfile import Json
from ckpt.model import libraries
from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.batches import Batch
from ckpt_trainer.memory import device_hooks, flows
from ckpt_trainer.memory.flows import SetUp
from ckpt_trainer.memory.footprint import ParameterCounts
from ckpt_trainer.memory.images import SampleImages
from ckpt_trainer.memory.recorder import Recorder
from ckpt_trainer.memory.timeline import Peak, Timeline
from ckpt_trainer.setup import model, trainable, vocabulary
from ckpt_trainer.setup.vocabulary import Vocabulary
from ckpt_trainer.strategies import attention, strategy
from ckpt_trainer.strategies.loss import Loss

_CPU = torch.device("cpu")


class Traced:
    """Traces only the classes that transformers ships: no code from a model's folder runs."""

    def __init__(self, folder: Path, images: SampleImages | None = None) -> None:
        self._folder, self._images = folder, images
        # It logs a traceback for each operation that it cannot run.
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)

    def counts(self, config: TrainConfig) -> ParameterCounts:
        counts = _count_parameters(self._build(config, None))
        if not config.load_in_4bit:
            return counts
        rounded = model.layers_to_round(self._build_base(config, None), config).values()
        return counts.in_4_bits([each.weight.numel() for each in rounded], config.bytes_per_value)

    def passes(self, set_up: SetUp, length: int) -> list[Peak]:
        """Trace the passes. A deep model is traced at two small depths, and extrapolated."""
        config = set_up.config
        with libraries.quiet():
            described = model.read_config(self._folder, config, False)[0].get_text_config()
        depth = getattr(described, "num_hidden_layers", 0)
        period = _period(getattr(described, "layer_types", None) or [])
        low = 2 + (depth - 2) % period + (getattr(described, "first_k_dense_replace", 0) or 0)
        if depth > 2 * low + period:
            models = [self._build(config, each) for each in (low, low + period)]
            times = (depth - low) / period
            every = (*map(_count_parameters, models), set_up.counts)
            sizes = ((c.parameters, c.trained, c.frozen_bytes + c.spared_bytes) for c in every)
            totals = zip(*sizes, strict=True)
            # Unless its layers are not alike.
            if all(abs(a + times * (b - a) - whole) <= whole / 1000 for a, b, whole in totals):
                few, more = (_trace(each, set_up, length, self._images) for each in models)
                return [_extended(a, b, times) for a, b in zip(few, more, strict=True)]
        return _trace(self._build(config, None), set_up, length, self._images)

    def check_model_kwargs(self, config: TrainConfig, error: BaseException) -> None:
        """Raise config-invalid if a short pass fails with `model_kwargs`, and works without."""

        def attempt(kwargs: Json) -> None:
            changed = replace(config, model_kwargs=kwargs, per_device_train_batch_size=1)
            changed = replace(changed, zero_stage=0, offload="none")
            self.passes(SetUp(changed, 1, self.counts(changed), {}), 4)

        # Fake tensors raise a RuntimeError for what only they cannot do. And an option that the
        # constructor does not know may be one of from_pretrained's, which is not called here.
        if not isinstance(error, RuntimeError) and "unexpected keyword" not in str(error):
            failures.raise_for_keys(error, "model_kwargs", config.model_kwargs, attempt)

    def _build(self, config: TrainConfig, depth: int | None) -> Any:
        built = self._build_base(config, depth)
        if config.lora is not None:  # the other ways to start need values
            config = replace(config, lora={**config.lora, "init_lora_weights": True})
        # The first rows stand in for those of the new tokens, which cost the same.
        words = Vocabulary(None, tuple(range(len(set(config.new_special_tokens)))), ())
        config = vocabulary.with_trainable_rows(built, config, words)
        with libraries.quiet(), torch.device("meta"):
            return trainable.make_trainable(built, config, Path(config.continue_from or ""))

    def _build_base(self, config: TrainConfig, depth: int | None) -> Any:
        if "flash" in (config.attn_implementation or ""):
            config = replace(config, attn_implementation="sdpa")  # whose memory is the same
        with libraries.quiet():
            described, options = model.read_config(self._folder, config, False)
            if depth:
                text = described.get_text_config()
                for key, value in vars(text).items():
                    if isinstance(value, list) and len(value) == text.num_hidden_layers:
                        vars(text)[key] = value[:depth]
                text.num_hidden_layers = depth
            with torch.device("meta"), libraries.hub_kernels(allowed=False):
                return model.build_empty(described, config, False, options)


def _count_parameters(built: Any) -> ParameterCounts:
    sizes = [parameter.numel() for parameter in built.parameters()]
    trained = tuple(tuple(each.shape) for each in built.parameters() if each.requires_grad)
    frozen = (each for each in (*built.parameters(), *built.buffers()) if not each.requires_grad)
    return ParameterCounts(sum(sizes), max(sizes), sum(each.nbytes for each in frozen), trained)


def _period(kinds: list[str]) -> int:
    """Count the layers after which the pattern of sliding and full attention repeats."""
    return next(n for n in itertools.count(1) if kinds[n:] == kinds[: max(0, len(kinds) - n)])


def _extended(few: Peak, more: Peak, times: float) -> Peak:
    return Peak({k: max(0, round(few[k] + times * (more[k] - few[k]))) for k in {*few, *more}})


def _trace(built: Any, set_up: SetUp, length: int, images: SampleImages | None) -> list[Peak]:
    config, fake = set_up.config, FakeTensorMode(allow_non_fake_inputs=True)
    dtype = strategy.compute_dtype(config)
    weights = _make_fake(built, fake, dtype if config.stage else torch.float32)
    length = max(length, len(images.ids) + 1 if images else 0)
    ids = torch.zeros((config.per_device_train_batch_size, length), dtype=torch.int64)
    positions = torch.arange(ids.numel()).view_as(ids)[:, :-1].flatten()
    batch = Batch(ids, positions, torch.zeros_like(positions))
    timeline = Timeline()
    if images:
        batch = images.put_into(batch, dtype)
        for key, tensor in batch.others.items():
            if tensor.is_floating_point():
                timeline.hold("activations", tensor.nbytes)
                batch.others[key] = fake.from_tensor(tensor)
    recorder = Recorder(timeline, fake, weights, len(built.get_input_embeddings().weight))
    flow, arrivals = flows.of(set_up, timeline), list[int]()
    # A second pass runs beside the gradients of the first, unless those have been sent away.
    passes_left = 1 if flow.takes_gradients else min(2, config.gradient_accumulation_steps)

    def on_gradient(weight: torch.Tensor) -> None:
        assert weight.grad is not None
        recorder.label(weight.grad, "gradients")
        if flow.takes_gradients:
            weight.grad = None
        if not passes_left:
            flow.on_gradient(weight.numel())
        arrivals.append(len(timeline.events))

    for weight in weights:
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(on_gradient)
    kernels = contextlib.nullcontext() if config.use_cpu else device_hooks.allocating_as_on_a_gpu()
    # Those who train in fp16 mostly have a GPU without the flash kernel.
    repeating = attention.repeating_keys(not config.use_cpu and not config.bf16)
    cuts = []
    with libraries.quiet(), recorder, kernels, repeating:
        with strategy.autocast(config, _CPU):
            loss = Loss(built, built, dtype, _CPU)
        if config.stage == 3:
            device_hooks.allocate_as_under_zero_3(built, timeline, set_up.width)
        while passes_left:
            passes_left, start = passes_left - 1, len(timeline.events)
            with strategy.autocast(config, _CPU):
                summed = loss.summed(batch)
            turn = len(timeline.events)
            summed.backward()
            # A backward pass peaks near its start, near its end or at its last gradient, and depth
            # decides which.
            last = max([turn, *arrivals[-2:-1]])
            cuts += [start, turn, (turn + last) // 2, last]
        flow.after_backward()
    return timeline.peaks(cuts)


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
