"""The grammar of tensor names in adapters, and in models saved with LoRA inside."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection
from dataclasses import dataclass

PREFIX = "base_model.model."

_WRAPPERS = frozenset(["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"])
_ANY_WRAPPER = _WRAPPERS | {"module"}  # which can also be the name of a real submodule
_STARTS_WRAPPED = re.compile(rf"(?:(?:{'|'.join(_WRAPPERS)})\.)*module\.")
# What models call their trunk or head. `module.` before one of these is a wrapper's.
_ROOTS = frozenset(
    """
    base_model model transformer language_model gpt_neox bert roberta encoder decoder lm_head
    score classifier visual vision_model vision_tower
    """.split()
)
_TOWERS = ("language_model", "llm", "vision_model", "vision_tower", "visual", "text_model")


class Role(enum.Enum):
    """The value is how PEFT ends the key in an adapter file."""

    A = "lora_A.weight"
    B = "lora_B.weight"
    B_BIAS = "lora_B.bias"
    EMBEDDING_A = "lora_embedding_A"
    EMBEDDING_B = "lora_embedding_B"
    MAGNITUDE = "lora_magnitude_vector"
    TOKENS = "token_adapter.trainable_tokens_delta"
    WHOLE = "whole"  # a tensor of the model itself
    TRAINED_COPY = "trained copy"  # under `modules_to_save.<adapter>`
    ORIGINAL = "original"  # the frozen twin of a trained copy, or of trained tokens
    UNKNOWN = "unknown"  # some other method's


FIRST_FACTORS = (Role.A, Role.EMBEDDING_A)
FACTORS = (*FIRST_FACTORS, Role.B, Role.EMBEDDING_B)
_NAME = r"(?:\.(?P<adapter>[^.]+))??"
_LEAVES = [
    (re.compile(rf"(?P<stem>.+)\.{pattern}"), role)
    for pattern, role in (
        (rf"lora_A{_NAME}(?:\.weight)", Role.A),
        (rf"lora_B{_NAME}(?:\.weight)", Role.B),
        (rf"lora_B{_NAME}\.bias", Role.B_BIAS),
        (rf"lora_embedding_A{_NAME}", Role.EMBEDDING_A),
        (rf"lora_embedding_B{_NAME}", Role.EMBEDDING_B),
        (rf"lora_magnitude_vector{_NAME}(?:\.weight)?", Role.MAGNITUDE),
        (rf"token_adapter\.trainable_tokens_delta{_NAME}", Role.TOKENS),
        (rf"token_adapter\.trainable_tokens_original{_NAME}", Role.ORIGINAL),
    )
]
_TRAINED_COPY = re.compile(
    r"(?P<module>.+?)\.modules_to_save(?:\.(?P<adapter>[^.]+)(?=\.))?(?P<rest>\..+)"
)
_NOT_PLAIN = re.compile("module|_orig_mod|base_model|lora_|token_adapter")
_FOREIGN = re.compile(r"\.lora_(?:[ABE]|diag|velora_\w+|monteclora_\w+|arrow)(?:\.|$)")


@dataclass(frozen=True)
class Key:
    role: Role
    # For a LoRA leaf, what precedes it; otherwise the whole name. Without wrappers, prefixes or
    # adapter names, but with `base_layer`, whose depth tells stacked parameters apart.
    stem: str
    adapter: str | None = None
    wrappers: tuple[str, ...] = ()
    prefixes: int = 1  # how often `base_model.model.` occurs
    prefix_leads: bool = True
    saved_module: str | None = None  # the module that `modules_to_save` copied
    tower: str = ""  # the submodel that PEFT wrapped, if not the whole model

    @property
    def target(self) -> str:
        """The name in the unwrapped model: of a module for a LoRA leaf, else of a tensor."""
        if "base_layer" not in self.stem and "token_adapter" not in self.stem:
            return self.stem
        parts = self.stem.split(".")
        return ".".join(part for part in parts if part not in ("base_layer", "token_adapter"))

    @property
    def is_leaf(self) -> bool:
        return self.role not in (Role.WHOLE, Role.TRAINED_COPY, Role.ORIGINAL, Role.UNKNOWN)

    @property
    def is_as_peft_writes(self) -> bool:
        return self.prefixes == 1 and self.prefix_leads and not self.wrappers

    @property
    def canonical(self) -> str:
        """The key as PEFT writes it in an adapter file."""
        return PREFIX + (f"{self.stem}.{self.role.value}" if self.is_leaf else self.stem)


def parse(names: Collection[str], base_names: Collection[str] = ()) -> dict[str, Key]:
    """Parse all of a file's keys, since only together do they show what `module.` is."""
    is_real = any(name.startswith("module.") for name in base_names)
    all_wrapped = all(map(_STARTS_WRAPPED.match, names))
    holder = _holder(names, base_names)
    return {
        name: _parse(name, all_wrapped, is_real, holder)
        if _NOT_PLAIN.search(name)
        else Key(Role.WHOLE, name, prefixes=0, prefix_leads=False)
        for name in names
    }


def _holder(names: Collection[str], base_names: Collection[str]) -> list[str]:
    """What precedes PEFT's prefix, if it is the attribute of some outer object and no submodel.

    `model.base_model.model.model.layers` comes from a Lightning module that holds the PEFT model,
    while in `language_model.base_model.model.model.layers` PEFT wrapped one tower of the model.
    """
    splits = [name.partition(PREFIX) for name in names]
    if len({(outer, prefix) for outer, prefix, _ in splits}) != 1 or not splits[0][1]:
        return []
    outer = [part for part in splits[0][0].split(".") if part and part not in _ANY_WRAPPER]
    rests = (rest.replace(PREFIX, "").split(".") for _, _, rest in splits)
    inner = {next((part for part in rest if part not in _ANY_WRAPPER), "") for rest in rests}
    if outer and outer[-1] in _TOWERS:
        is_submodel = not base_names or any(f"{outer[-1]}." in name for name in base_names)
    else:
        is_submodel = len(outer) == 1 and outer[0] in _ROOTS and not inner & _ROOTS
    return [] if is_submodel else outer


def _parse(name: str, all_wrapped: bool, module_is_real: bool, holder: list[str]) -> Key:
    parts: list[str] = []
    wrappers: list[str] = []
    prefixes: list[int] = []  # where each stood
    pending, tower = name.split(".")[::-1], ""
    while pending:
        part = pending.pop()
        following = next((p for p in reversed(pending) if p not in _ANY_WRAPPER), "")
        at_front = not parts and not module_is_real
        wraps = following == "base_model" or (
            at_front and (following in _ROOTS if prefixes else all_wrapped)
        )
        if part in _WRAPPERS or (part == "module" and wraps):
            wrappers.append(part)
        elif part == "model" and parts[-1:] == ["base_model"]:
            parts.pop()
            prefixes.append(len(parts))
            if len(prefixes) == 1:
                parts = parts[len(holder) :]
                tower = ".".join(parts)
        else:
            parts.append(part)
    stem, adapter, saved_module, role = ".".join(parts), None, None, Role.WHOLE

    if "original_module" in parts:
        stem, role = stem.replace(".original_module.", "."), Role.ORIGINAL
    elif copy := _TRAINED_COPY.fullmatch(stem):
        stem, role = copy["module"] + copy["rest"], Role.TRAINED_COPY
        adapter, saved_module = copy["adapter"], copy["module"]
    if role is not Role.ORIGINAL and ("lora_" in stem or "token_adapter" in stem):
        for pattern, leaf_role in _LEAVES:
            if match := pattern.fullmatch(stem):
                stem, role, adapter = match["stem"], leaf_role, match["adapter"] or adapter
                break
        else:
            role = Role.UNKNOWN if _FOREIGN.search(stem) else role
    leads = prefixes[:1] == [0]
    return Key(role, stem, adapter, tuple(wrappers), len(prefixes), leads, saved_module, tower)


def has_lora_inside(names: Collection[str]) -> bool:
    """Whether most LoRA layers come with the frozen weight that they wrap."""
    if not any(".lora_" in name for name in names):  # spares a plain model the parsing
        return False
    keys = parse(names).values()
    whole = {key.target for key in keys if key.role is Role.WHOLE}
    # Only numbered layers count: PEFT saves the frozen embedding and head on purpose.
    modules = {key.target for key in keys if key.role in FIRST_FACTORS}
    modules = {module for module in modules if re.search(r"\.[0-9]+\.", module)}
    return 2 * sum(f"{module}.weight" in whole for module in modules) > len(modules)
