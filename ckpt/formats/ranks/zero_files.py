"""The files of one DeepSpeed save, once they are known to be all there and to belong together."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import limits
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks import shards
from ckpt.formats.torch import torchfile
from ckpt.formats.torch.torchfile import TorchFile
from ckpt.formats.torch.unpickle import Inert, TensorView

_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_([0-9]{1,6})_mp_rank_00_?optim_states\.pt")
_MODEL = re.compile(r"(?:zero_pp_rank_([0-9]{1,6})_)?mp_rank_00_model_states\.pt")

_BY_THE_MODEL = "Only the model's code knows how it was split: load it there and save it whole."
_TENSOR = "a tensor-parallel checkpoint", _BY_THE_MODEL
_PIPELINE = "a pipeline-parallel checkpoint", _BY_THE_MODEL
_EXPERT = "an expert-parallel (MoE) checkpoint", _BY_THE_MODEL
_REFUSED_NAMES = {
    r"expp_rank_.*|.*expert_[0-9]+_mp_rank_.*": _EXPERT,
    r"layer_[0-9]+-model.*": _PIPELINE,
    r".*mp_rank_0*[1-9][0-9]*_.*states\.pt": _TENSOR,
    r"offloaded_tensors": (
        "a checkpoint with NVMe offload",
        "Load it in DeepSpeed and call save_16bit_model.",
    ),
}


@dataclass(frozen=True)
class RankOptimizer:
    file: TorchFile
    state: Json

    @property
    def is_stage_3(self) -> bool:
        return "fp32_flat_groups" in self.state

    @property
    def ranks(self) -> int:
        counts = self.state["partition_count"]
        if isinstance(counts, list) and len(set(counts)) > 1:
            raise shards.unsupported(self.file.path.parent, *_EXPERT)
        count = counts[0] if isinstance(counts, list) else counts
        if type(count) is not int or not 0 < count <= limits.RANKS:
            raise ValueError("impossible partition_count")
        return count

    @property
    def masters(self) -> list[TensorView]:
        key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        return list(self.state[key])

    @property
    def groups(self) -> list[tuple[Json, Json]]:
        """For each of the masters: its optimizer state, and the settings of its group."""
        saved = self.state.get("optimizer_state_dict") or self.state.get("base_optimizer_state")
        if not isinstance(saved, dict):  # elastic_checkpoint keeps no groups
            step = {"step": self.state.get("base_optimizer_state_step")}
            return [(state, step) for state in saved or ()]
        return [
            (saved["state"].get(index, {}), group)
            for group in saved["param_groups"]
            for index in group["params"]
        ]

    @property
    def step(self) -> int | None:
        """Adam's step count, which FusedAdam once kept in the group."""
        counted = (state.get("step", group.get("step")) for state, group in self.groups)
        first = next((step for step in counted if step is not None), None)
        return None if first is None else int(self.file.number(first))

    @property
    def settings(self) -> list[Json]:
        known = ("lr", "initial_lr", "betas", "eps", "weight_decay")
        return [
            {
                k: v
                for k, v in group.items()
                if k in known and isinstance(v, int | float | tuple | list)
            }
            for _, group in self.groups
        ]


@dataclass(frozen=True)
class ZeroFiles:
    models: list[TorchFile]  # one, or under ZeRO-3 one for each rank
    optimizers: list[RankOptimizer]  # none without ZeRO, or in a universal checkpoint

    @property
    def stage(self) -> int:
        if not self.optimizers:
            return 3 if _is_of_stage_3(self.models[0]) else 0
        first = self.optimizers[0]
        stage = first.state.get("zero_stage", 1)  # BF16_Optimizer leaves it out
        return int(stage.arguments[0] if isinstance(stage, Inert) else stage)


def read(folders: Sequence[Path]) -> ZeroFiles:
    where, files = folders[0], shards.files_by_name(folders)
    model_paths, models = _open_models(where, files)
    optimizer_paths = _by_rank(files, _OPTIMIZER)
    if not optimizer_paths:
        _check_needs_no_optimizer(where, models[0] if models else None)
        return ZeroFiles(models, [])

    opened = map(torchfile.read_weights, optimizer_paths.values())
    optimizers = [RankOptimizer(file, file.root["optimizer_state_dict"]) for file in opened]
    first = optimizers[0]
    if first.state.get("ds_zero_partition_groups"):
        raise shards.unsupported(where, *_EXPERT)
    _agree(optimizers, "the number of ranks", lambda each: each.ranks)
    _agree(optimizers, "the ZeRO stage", lambda each: ZeroFiles([], [each]).stage)
    shards.check_ranks(where, "optimizer file", optimizer_paths, first.ranks)
    if first.is_stage_3 or not models:
        shards.check_ranks(where, "model file", model_paths, first.ranks if first.is_stage_3 else 1)
    _agree(optimizers, "the optimizer's step", lambda each: each.step)
    _agree(optimizers, "the optimizer's settings", lambda each: each.settings)
    _models_agree(models)
    return ZeroFiles(models, optimizers)


def read_models(folders: Sequence[Path]) -> ZeroFiles:
    """The model files alone, which is what a universal checkpoint keeps of the ranks' files."""
    paths, models = _open_models(folders[0], shards.files_by_name(folders))
    # Only frozen weights are spread over them, and only under stage 3.
    if not models or (_is_of_stage_3(models[0]) and models[0].root.get("frozen_param_shapes")):
        shards.check_ranks(
            folders[0], "model file", paths, saving_ranks(models[0]) if models else 1
        )
    _models_agree(models)
    return ZeroFiles(models, [])


def saving_ranks(model: TorchFile) -> int:
    return min(int(model.root.get("dp_world_size", 1)), limits.RANKS)


def _open_models(where: Path, files: dict[str, Path]) -> tuple[dict[int, Path], list[TorchFile]]:
    for pattern, refusal in _REFUSED_NAMES.items():
        if any(re.fullmatch(pattern, name) for name in files):
            raise shards.unsupported(where, *refusal)
    paths = _by_rank(files, _MODEL)
    models = [torchfile.read_weights(path) for path in paths.values()]
    for model in models[:1]:
        _refuse_split_model(where, model.root)
    return paths, models


def _models_agree(models: list[TorchFile]) -> None:
    _agree(models, "the step", lambda each: each.root.get("global_steps"))
    _agree(models, "the parameters", lambda each: each.root.get("param_shapes"))


def _is_of_stage_3(model: TorchFile) -> bool:
    return model.path.name.startswith("zero_pp")


def _by_rank(files: dict[str, Path], pattern: re.Pattern[str]) -> dict[int, Path]:
    found: dict[int, Path] = {}
    for name, path in files.items():
        if (match := pattern.fullmatch(name)) and (
            first := found.setdefault(int(match[1] or 0), path)
        ) != path:
            raise shards.inconsistent(f"{first} and {path} are both one rank's")
    return dict(sorted(found.items()))


def _refuse_split_model(where: Path, model: Json) -> None:
    degrees = model.get("checkpoint_parallel_dimensions") or {}
    if model.get("ds_autoep_layers") or model.get("num_experts"):
        raise shards.unsupported(where, *_EXPERT)
    if degrees.get("pp_degree", 1) > 1 or model["module"] is None:
        raise shards.unsupported(where, *_PIPELINE)
    if max(degrees.get("tp_degree", 1), model.get("mp_world_size", 1)) > 1:
        raise shards.unsupported(where, *_TENSOR)


def _check_needs_no_optimizer(where: Path, model: TorchFile | None) -> None:
    if model is None:
        raise shards.rank_missing(where, "files", [0], 1)
    is_stage_3 = _is_of_stage_3(model)
    if is_stage_3 or model.root.get("param_shapes"):
        ranks = saving_ranks(model)
        error = shards.rank_missing(where, "optimizer file", range(ranks), ranks)
        rounded = (
            f"\nThe weights alone, as rounded for use: {wording.command('recover', model.path)}"
        )
        raise CkptError(error.code, error.message, error.fix + ("" if is_stage_3 else rounded))


def _agree(files: Sequence[Any], what: str, value: Callable[[Any], object]) -> None:
    expected = value(files[0])
    for other in files[1:]:
        if (found := value(other)) != expected:
            first, second = (getattr(each, "file", each).path for each in (files[0], other))
            values = f" ({expected} and {found})" if isinstance(found, int) else ""
            raise shards.inconsistent(f"{first} and {second} disagree about {what}{values}")
