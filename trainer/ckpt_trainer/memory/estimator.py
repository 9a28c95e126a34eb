"""One model's memory under any config: traced if it can be, and by formula if not."""

from __future__ import annotations

from pathlib import Path

import transformers

from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.model import modelconfig
from ckpt_trainer.config import deepspeed_config
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.memory import rules
from ckpt_trainer.memory.footprint import Footprint, MemorySplit, ParameterCounts
from ckpt_trainer.memory.formula import Formula
from ckpt_trainer.memory.traced import Traced
from ckpt_trainer.setup import model

_NO_PASSES = Footprint(MemorySplit(), MemorySplit())


class MemoryEstimator:
    def __init__(self, folder: Path, config: TrainConfig, ranks: int, longest: int | None) -> None:
        """`longest` is the length of the longest sample, where the data has been tokenized."""
        self.ranks, self._longest = ranks, longest
        self.settings = jsonfile.read(folder / filenames.CONFIG)
        modelconfig.check_sizes(self.settings, folder / filenames.CONFIG)
        self.untraceable: str | None = None  # the reason
        self._counts: dict[object, ParameterCounts] = {}
        self._footprints: dict[object, Footprint] = {}
        if config.lora is not None:
            model.lora_config(config)  # the formula needs sound options too
        if config.stage:
            deepspeed_config.resolve(config, ranks, self.settings)
        self._method: Traced | Formula
        try:
            if self.settings.get("model_type") not in transformers.CONFIG_MAPPING:
                raise LookupError("it has code of its own, which was not run")
            self._method = Traced(folder)
            self.on_device(config)
        except CkptError:
            raise  # the config is wrong, and would be in training too
        except Exception as error:  # a model can do anything that fake tensors cannot
            Traced(folder).check_model_kwargs(config, error)
            self.untraceable = " ".join(str(error).split())[:160] or type(error).__name__
            self._method = Formula(folder, self.settings)
            self._counts.clear()

    def length(self, config: TrainConfig) -> int:
        limit = config.longest_sample(self.settings)
        return min(limit, self._longest or limit)

    def counts(self, config: TrainConfig) -> ParameterCounts:
        key = (config.is_lora, config.bytes_per_value)
        if key not in self._counts:
            self._counts[key] = self._method.counts(config)
        return self._counts[key]

    def on_device(self, config: TrainConfig, *, with_passes: bool = True) -> MemorySplit:
        """Without the passes, it is what no batch size or length changes."""
        settings = (
            deepspeed_config.resolve(config, self.ranks, self.settings) if config.stage else {}
        )
        passes = self._footprint(config) if with_passes else _NO_PASSES
        return rules.on_device(config, self.ranks, self.counts(config), passes, settings)

    def on_host(self, config: TrainConfig) -> MemorySplit:
        return rules.on_host(config, self.ranks, self.counts(config))

    def _footprint(self, config: TrainConfig) -> Footprint:
        key = (
            config.is_lora,
            config.bytes_per_value,
            (config.stage > 0, config.stage == 3),
            config.attn_implementation,
            config.gradient_checkpointing,
            config.per_device_train_batch_size,
            config.gradient_accumulation_steps > 1,
            length := self.length(config),
        )
        if key not in self._footprints:
            self._footprints[key] = self._method.footprint(config, length, self.counts(config))
        return self._footprints[key]
