"""The checkpoint under examination, with what several checks need worked out once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from ckpt import wording
from ckpt.adapters import adapter
from ckpt.adapters.config import LoraConfig
from ckpt.checks.finding import Finding
from ckpt.errors import CkptError
from ckpt.formats import keys
from ckpt.formats.keys import Key, Role
from ckpt.formats.tensor import LazyTensor
from ckpt.store.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Subject:
    checkpoint: Checkpoint
    adapter_name: str | None = None

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def recover_command(self) -> str:
        return wording.command("recover", self.name)

    @cached_property
    def is_readable(self) -> bool:
        try:
            return self.checkpoint.tensors is not None
        except (CkptError, OSError):
            return False

    @cached_property
    def keys(self) -> dict[str, Key]:
        return keys.parse(self.checkpoint.tensors)

    @cached_property
    def model_tensors(self) -> dict[str, LazyTensor]:
        """The model's own tensors under their plain names, whatever was wrapped around them."""
        tensors = self.checkpoint.tensors
        own = (Role.WHOLE, Role.TRAINED_COPY, Role.UNKNOWN)
        return {key.target: tensors[name] for name, key in self.keys.items() if key.role in own}

    @cached_property
    def config(self) -> LoraConfig | None:
        has_config = self.checkpoint.adapter_config is not None
        return adapter.config_of(self.checkpoint) if has_config else None

    @property
    def is_lora(self) -> bool:
        return self.config is None or self.config.method == "LORA"

    @cached_property
    def entries(self) -> list[adapter.Entry]:
        named = min((key.adapter for key in self.keys.values() if key.adapter), default=None)
        return adapter.entries(self.name, self.checkpoint.tensors, self.adapter_name or named)


Check = Callable[[Subject], Iterable[Finding]]
