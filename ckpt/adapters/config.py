"""`adapter_config.json`: what it means, and which of its settings no merge can honour."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ckpt.adapters import patterns
from ckpt.adapters.methods import table
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json

_NOT_A_WEIGHT_CHANGE = {
    "alora_invocation_tokens": "Activated LoRA (aLoRA) acts only after its invocation tokens",
    "arrow_config": "Arrow picks among adapters for each token",
    "use_qalora": "QALoRA pools its input for a quantized base",
    "use_qa_lora": "QALoRA pools its input for a quantized base",
}
_NOT_SUPPORTED = {
    "use_bdlora": "block-diagonal LoRA (BD-LoRA)",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "enable_lora": "LoRA on parts of a merged linear layer (enable_lora)",
    "use_merged_linear": "LoRA on parts of a merged linear layer (use_merged_linear)",
}
_PLAIN_INITS = frozenset(["true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"])
_BASE_ALTERING_INITS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
    "lora-ga": "LoRA-GA",
}
_RECOMPUTABLE_INITS = ("pissa", "olora")  # the others drew random numbers, or used data
_MOST_LAYERS = 10_000
# The type of each key that we act on.
_TYPES: dict[str, Any] = {
    "peft_type": str,
    "peft_version": str,
    "task_type": str,
    "base_model_name_or_path": str,
    "revision": str,
    "auto_mapping": dict,
    "r": int,
    "lora_alpha": int | float,
    "rank_pattern": dict,
    "alpha_pattern": dict,
    "use_rslora": bool,
    "use_dora": bool,
    "fan_in_fan_out": bool,
    "ensure_weight_tying": bool,
    "target_modules": str | list,
    "exclude_modules": str | list,
    "layers_to_transform": int | list,
    "layers_pattern": str | list,
    "target_parameters": list,
    "modules_to_save": list,
    "trainable_token_indices": list | dict,
    "layer_replication": list,
}
_NAME_LISTS = (
    "target_modules",
    "exclude_modules",
    "target_parameters",
    "modules_to_save",
    "layers_pattern",
)
# Keys that only steered training, or whose effect the tensors show.
_HARMLESS = frozenset(
    """
    astra_config bias corda_config eva_config inference_mode init_lora_weights
    loftq_config lora_bias lora_dropout lora_dtype
    lora_ga_config lorap_emb_lr lorap_lr_ratio megatron_config megatron_core merge_weights
    model_key_mapping modules_to_tie qalora_group_size runtime_config swift_type
    target_modules_to_tie
    """.split()
)


@dataclass(frozen=True)
class LoraConfig:
    raw: Json
    source: str  # the file, for messages

    def __post_init__(self) -> None:
        for key, kind in _TYPES.items():
            if self.raw.get(key) is not None and not isinstance(self.raw[key], kind):
                raise self._invalid(f"{key} is {self.raw[key]!r}, which is not of the right type")
        for key in _NAME_LISTS:
            if not all(isinstance(name, str) for name in self.raw.get(key) or ()):
                raise self._invalid(f"{key} must hold names")
        for span in self.raw.get("layer_replication") or ():
            is_pair = isinstance(span, list) and list(map(type, span)) == [int, int]
            if not is_pair or not 0 <= span[0] < span[1] <= _MOST_LAYERS:
                raise self._invalid(f"layer_replication has {span!r}, which is no range of layers")
        self.check_patterns(())

    def check_patterns(self, modules: Collection[str]) -> None:
        """Raise for a regular expression that hangs, which it does on a name that nearly fits."""
        if problem := patterns.problem(self.raw, (*modules, *(f"{name}.x" for name in modules))):
            raise self._invalid(problem)

    @property
    def method(self) -> str:
        return str(self.raw.get("peft_type") or self.raw.get("swift_type") or "LORA").upper()

    @property
    def base(self) -> str | None:
        return self.raw.get("base_model_name_or_path") or None

    @property
    def task_type(self) -> str | None:
        return self.raw.get("task_type")

    @property
    def model_class(self) -> str | None:
        """The class that was wrapped, which PEFT records when there is no task type."""
        name = (self.raw.get("auto_mapping") or {}).get("base_model_class")
        return name if isinstance(name, str) else None

    @property
    def modules_to_save(self) -> list[str]:
        return list(self.raw.get("modules_to_save") or ())

    def flag(self, key: str) -> bool:
        return bool(self.raw.get(key))

    def rank(self, name: str) -> int:
        rank = self._for_module("rank_pattern", "r", name)
        if type(rank) is not int or rank < 1:
            raise self._invalid(f"the rank of {name} is {rank!r}")
        return rank

    def alpha(self, name: str) -> float:
        alpha = self._for_module("alpha_pattern", "lora_alpha", name)
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise self._invalid(f"lora_alpha for {name} is {alpha!r}, not a number")
        return float(alpha)

    def scale(self, name: str) -> float:
        rank = self.rank(name)
        return self.alpha(name) / (math.sqrt(rank) if self.flag("use_rslora") else rank)

    def is_saved_module(self, tensor_name: str) -> bool:
        """Whether the tensor is inside a module that `modules_to_save` copied."""
        return any(f"{name}." in tensor_name for name in self.modules_to_save)

    def adapts(self, module: str) -> bool:
        """Whether PEFT would put a LoRA on this module. Without targets, it has its defaults."""
        targets = self.raw.get("target_modules")
        if self._names("exclude_modules", module):
            return False
        if targets == "all-linear" or not (targets or self.flag("target_parameters")):
            return True
        if not self._names("target_modules", module):
            return False
        wanted = self.raw.get("layers_to_transform")
        if isinstance(targets, str) or module in (targets or ()) or wanted in (None, []):
            return True
        stacks = self.raw.get("layers_pattern") or ["[^.]*"]
        for stack in [stacks] if isinstance(stacks, str) else stacks:
            if found := re.match(rf"(?:^|.*?\.){stack}\.(?P<layer>[0-9]+)\.", module):
                return int(found["layer"]) in (wanted if isinstance(wanted, list) else [wanted])
        return False

    def targeted_parameters(self, module: str) -> list[str]:
        """The parameters of `module` that `target_parameters` adapts, innermost wrapper first."""
        targets = [name.rpartition(".") for name in self.raw.get("target_parameters") or ()]
        found = [parameter for owner, _, parameter in targets if owner and _is_tail(owner, module)]
        # A bare name matches in any module. A router or a layer has only its weight to offer.
        if "weight" not in found and not self._names("target_modules", module):
            found += [parameter for owner, _, parameter in targets if not owner]
        return wrapping_order(found)

    def token_indices(self, module: str) -> list[int]:
        indices = self.raw.get("trainable_token_indices")
        if isinstance(indices, dict):
            indices = next((rows for name, rows in indices.items() if module.endswith(name)), None)
        if not isinstance(indices, list) or not all(type(n) is int and n >= 0 for n in indices):
            raise self._invalid(f"trainable_token_indices does not list the rows of {module}")
        return indices

    def saved_before(self, version: str) -> bool:
        """Whether an older PEFT saved it. Configs without `peft_version` predate 0.18."""
        from packaging.version import InvalidVersion, Version

        recorded = str(self.raw.get("peft_version") or "0").partition("@")[0]
        try:
            return Version(recorded) < Version(version)
        except InvalidVersion:
            raise self._invalid(f"peft_version is {recorded!r}, which is no version") from None

    @property
    def base_altering_init(self) -> str | None:
        """The name of an initialisation that moved part of the base into the adapter."""
        init = str(self.raw.get("init_lora_weights")).lower()
        return next(
            (name for key, name in _BASE_ALTERING_INITS.items() if init.startswith(key)), None
        )

    @property
    def has_recomputable_start(self) -> bool:
        """Whether what the initialisation took out of the base follows from the base alone."""
        return str(self.raw.get("init_lora_weights")).lower() in _RECOMPUTABLE_INITS

    @property
    def replicated_layers(self) -> list[int]:
        """For each layer of the trained model, the base's layer that it is a copy of."""
        spans = self.raw.get("layer_replication") or []
        return [layer for span in spans for layer in range(*span)]

    def unknown_keys(self) -> list[str]:
        known = {*_TYPES, *_HARMLESS, *_NOT_A_WEIGHT_CHANGE, *_NOT_SUPPORTED}
        return [key for key, value in self.raw.items() if value and key not in known]

    def check_mergeable(self) -> None:
        """Raise, naming the method or the variant of LoRA, unless we merge it."""
        keep = "Load it on top of the base with PEFT instead."
        use_peft = "Merge it with PEFT's merge_and_unload()."
        if reason := table.NOT_WEIGHT_CHANGES.get(self.method):
            raise self._refusal(reason, keep)
        if self.method not in (table.LORA, *table.MERGED):
            unproven = f"its method is {self.method}, which ckpt has no proven merge for"
            raise self._refusal(table.NOT_BY_LAYER.get(self.method, unproven), use_peft)
        if self.flag("use_cayley_neumann") and self.saved_before("0.18.0"):
            reason = "it is OFT from before PEFT 0.18, which computed its rotations differently"
            raise self._refusal(reason, "Merge it with the version of PEFT that trained it.")
        for key, reason in _NOT_A_WEIGHT_CHANGE.items():
            if self.flag(key):
                raise self._refusal(f"{reason}, which no weight can express", keep)
        for key, feature in _NOT_SUPPORTED.items():
            if self.flag(key):
                raise self._refusal(f"it uses {feature}, which ckpt does not merge", keep)
        init = str(self.raw.get("init_lora_weights", True)).lower()
        if init not in (*_PLAIN_INITS, "none") and not self.base_altering_init:
            reason = f"its initialisation {init!r} is unknown, and may have changed the base"
            raise self._refusal(reason, use_peft)

    def _names(self, key: str, module: str) -> bool:
        names = self.raw.get(key) or []
        if isinstance(names, str):
            return re.fullmatch(names, module) is not None
        return any(_is_tail(name, module) for name in names)

    def _pattern(self, key: str) -> Json:
        return self.raw.get(key) or {}

    def _for_module(self, pattern_key: str, default_key: str, name: str) -> Any:
        # Before PEFT 0.15, which added this key, a pattern never matched from the name's start.
        is_old = "layer_replication" in self.raw and "trainable_token_indices" not in self.raw
        for pattern, value in self._pattern(pattern_key).items():
            if pattern == name or re.match(rf"(.*\.){'' if is_old else '?'}({pattern})$", name):
                return value
        if self.raw.get(default_key) is None:
            raise self._invalid(f"{default_key} is not set")
        return self.raw[default_key]

    def _invalid(self, reason: str) -> CkptError:
        fix = "Correct it to what the run used, or copy the config from one of its checkpoints."
        return CkptError("adapter-config-mismatch", f"In {self.source}, {reason}.", fix)

    def _refusal(self, reason: str, fix: str) -> CkptError:
        message = f"The adapter that {self.source} describes cannot be merged: {reason}."
        return CkptError("adapter-unsupported", message, fix)


def wrapping_order(parameters: list[str]) -> list[str]:
    """Sort as PEFT wraps: by declaration, and experts declare the down projection last."""
    return sorted(set(parameters), key=lambda parameter: ("down" in parameter, parameter))


def _is_tail(tail: str, name: str) -> bool:
    return name == tail or name.endswith(f".{tail}")
