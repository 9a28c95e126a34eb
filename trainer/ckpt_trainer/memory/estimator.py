"""One model's memory under any config: traced if it can be, and by formula if not."""

from __future__ import annotations

from pathlib import Path

import transformers

from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.model import modelconfig
from ckpt_trainer import failures
from ckpt_trainer.config import deepspeed_config
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory import rules
from ckpt_trainer.memory.flows import SetUp
from ckpt_trainer.memory.footprint import MemorySplit, ParameterCounts
from ckpt_trainer.memory.formula import Formula, UnknownSize
from ckpt_trainer.memory.images import SampleImages
from ckpt_trainer.memory.timeline import Peak
from ckpt_trainer.memory.traced import Traced
from ckpt_trainer.setup import trainable


class MemoryEstimator:
    def __init__(
        self,
        folder: Path,
        config: TrainConfig,
        ranks: int,
        longest: int | None,
        images: SampleImages | None = None,
    ) -> None:
        """`longest` is the length of the longest sample, where the data has been tokenized."""
        self.ranks, self.longest, self.images = ranks, longest, images
        self.images_untraceable: str | None = None  # the reason
        self.settings = jsonfile.read(folder / filenames.CONFIG)
        modelconfig.check_sizes(self.settings, folder / filenames.CONFIG)
        self.untraceable: str | None = None  # the reason
        self.skipped: list[str] = []  # why changes that might have helped were not estimated
        self._counts: dict[object, ParameterCounts] = {}
        self._peaks: dict[object, list[Peak]] = {}
        self.room_bytes: int | None = None  # on a device, where that is known
        if config.lora is not None:
            trainable.lora_config(config)  # the formula needs sound options too
        if config.stage:
            deepspeed_config.resolve(config, ranks, self.settings)
        self._method: Traced | Formula = Traced(folder, images)
        kind = str(self.settings.get("model_type"))
        if kind not in transformers.CONFIG_MAPPING:
            reason = f"transformers {transformers.__version__} has no model_type {kind}"
            if self.settings.get("auto_map"):
                reason = "it has code of its own, which was not run"
            self._use_formula(folder, reason, None)
            return
        error = self._try_tracing(config)
        if error and images:
            self.images, self.images_untraceable = None, failures.describe(error)
            self._method = Traced(folder)
            error = self._try_tracing(config)
        if error:
            self._method.check_model_kwargs(config, error)
            self._use_formula(folder, failures.describe(error), error)

    def _try_tracing(self, config: TrainConfig) -> Exception | None:
        try:
            self.on_device(config)
        except CkptError:
            raise  # the config is wrong, and would be in training too
        except Exception as error:  # a model can do anything that fake tensors cannot
            return error
        return None

    def _use_formula(self, folder: Path, reason: str, cause: Exception | None) -> None:
        self.untraceable = reason
        self._counts.clear()
        try:
            self._method = Formula(self.settings)
        except UnknownSize as size:
            message = (
                f"The model in {folder} could not be traced: {reason}. The formula cannot stand "
                f"in, since it finds no {size} in {filenames.CONFIG}."
            )
            if cause and failures.is_out_of_memory(cause):
                fix = "Free some memory, or lower max_length or the batch size."
                raise CkptError("out-of-memory", message, fix) from cause
            fix = "Remove that cause." if cause else "Give a model that transformers can build."
            raise CkptError("model-unloadable", message, fix) from cause

    def length(self, config: TrainConfig) -> int:
        limit = config.longest_sample(self.settings)
        return min(limit, self.longest or limit)

    def counts(self, config: TrainConfig) -> ParameterCounts:
        key = (config.is_lora, config.bytes_per_value, config.load_in_4bit)
        if key not in self._counts:
            self._counts[key] = self._method.counts(config)
        return self._counts[key]

    def on_device(self, config: TrainConfig, *, with_passes: bool = True) -> MemorySplit:
        """Return a device's peak. Without the passes, it is the part that no batch size changes."""
        settings = (
            deepspeed_config.resolve(config, self.ranks, self.settings) if config.stage else {}
        )
        set_up = SetUp(
            config, self.ranks, self.counts(config), settings.get("zero_optimization", {})
        )
        return rules.on_device(set_up, self._passes(set_up) if with_passes else [], self.room_bytes)

    def on_host(self, config: TrainConfig) -> MemorySplit:
        return rules.on_host(config, self.ranks, self.counts(config))

    def _passes(self, set_up: SetUp) -> list[Peak]:
        config = set_up.config
        key = (
            config.is_lora,
            (config.bf16, config.fp16),
            (config.stage, set_up.is_offloaded),
            config.attn_implementation,
            config.gradient_checkpointing,
            config.per_device_train_batch_size,
            config.gradient_accumulation_steps > 1,
            length := self.length(config),
        )
        if key not in self._peaks:
            self._peaks[key] = self._method.passes(set_up, length)
        return self._peaks[key]
