"""The types in which a target's rules are written down."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Generic, Literal, TypeVar

from ckpt.checks.catalog import Severity
from ckpt.checks.serving.adapter_traits import AdapterTraits
from ckpt.checks.serving.model_traits import ModelTraits

Traits = TypeVar("Traits", ModelTraits, AdapterTraits)
Effect = Literal["fails", "loses", "unknown"]
# The flags that are needed, each with its value or None.
Chosen = Mapping[str, str | None]


@dataclass(frozen=True)
class Rule(Generic[Traits]):
    """Something that a target refuses, drops in silence, or may not support."""

    effect: Effect
    has: str  # completes "The checkpoint has ..."
    evidence: Callable[[Traits], Sequence[str]]  # the names that show it; empty if none do
    outcome: str  # completes "vLLM ..." or "llama.cpp ..."
    fix: str  # {merge}, {stack}, {recover} and {consolidate} stand for those commands
    source: str  # the target's file that it was read from
    severity: Severity | None = None  # where it is not the usual one of its finding


@dataclass(frozen=True)
class Flag(Generic[Traits]):
    """A flag that a target needs for some checkpoints."""

    name: str
    needed_for: str  # completes "The checkpoint has ..."
    value: Callable[[Traits], str | bool]  # True for a flag without a value, False to leave it out
    source: str
    is_silent: bool = False  # whether the target runs without it, and computes something else


@dataclass(frozen=True)
class Requirements(Generic[Traits]):
    """What a target asks of one kind of checkpoint."""

    rules: tuple[Rule[Traits], ...]
    flags: tuple[Flag[Traits], ...]
    commands: Callable[[Traits, Chosen], list[list[str]]]


@dataclass(frozen=True)
class Target:
    title: str
    version: str
    model: Requirements[ModelTraits]
    adapter: Requirements[AdapterTraits]  # whose base must meet those of a model


def arguments(flags: Chosen) -> list[str]:
    """Spell the flags as the words of a command line."""
    return [word for pair in flags.items() for word in pair if word is not None]


@cache
def architectures(package: str) -> dict[str, list[str]]:
    """Read a target's list, which has one architecture on each line, followed by its tags."""
    file = resources.files(f"ckpt.checks.serving.{package}") / "architectures.txt"
    text = file.read_text(encoding="utf-8")
    rows = (line.split() for line in text.splitlines() if line and not line.startswith("#"))
    return {name: tags for name, *tags in rows}
