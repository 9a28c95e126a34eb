"""What goes into a verification, and what comes out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.wording import cause

# By file name and then by key, as in {"config.json": {"text_config.rope_theta": 1e6}}.
Overrides = Mapping[str, Mapping[str, Any]]
_SHOWN = 5


@dataclass(frozen=True)
class Rounding:
    """What the lineage says of the 4-bit load under a QLoRA."""

    matrices: frozenset[str]  # by their names in the base's files
    block_size: int
    dtype: str


@dataclass(frozen=True)
class Stage:
    """One adapter of a merge."""

    adapter: Path  # its folder, as the user has it
    settings: Path  # the folder with the tokenizer and the settings that were saved with it
    repaired: Path | None = None  # a copy to load instead, where `peft_can_read` says no
    side_weights: bool = True  # false if the user chose to leave out the weight files beside it
    base_is_residual: bool = False  # true if the user says that PiSSA's start is out of the base
    stands_for_run: bool = True  # false if the user named its file, and so wants no later one
    rounding: Rounding | None = None


@dataclass(frozen=True)
class Verification:
    """Root-mean-square differences between outputs, on the input that the adapter moves most."""

    error: float  # between the merged model and base + adapter under PEFT
    tolerance: float  # what rounding the weights to the output's dtype explains
    adapter_effect: float  # between base + adapter and the base alone
    modules_exercised: int  # adapted modules of the last stage that an input reached
    modules: int
    tensors: int = 0  # how many were compared with PEFT's own merge
    inputs: tuple[str, ...] = ()  # what both models ran on
    remarks: tuple[str, ...] = ()  # where this proves less than it usually does


def failed(message: str) -> CkptError:
    fix = (
        "Nothing was written. Use the adapter unmerged for now, and report this. If the difference "
        "is one that you want, merge without --verify."
    )
    return CkptError("verify-failed", message, fix)


def unavailable(message: str, fix: str = "Merge without --verify.") -> CkptError:
    return CkptError("verify-unavailable", message, fix)


@contextlib.contextmanager
def reported_as(kind: Callable[[str], CkptError], what: str) -> Iterator[None]:
    """Turn whatever a model, transformers or PEFT raises into `failed` or `unavailable`."""
    try:
        yield
    except CkptError:
        raise
    except Exception as error:
        raise kind(f"{what} ({cause(error)}).") from error


def raise_if_any(differences: Iterable[str]) -> None:
    if found := list(differences):
        listed = "; ".join(found[:_SHOWN])
        rest = f"; and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else ""
        raise failed(f"The merged model is not the one that was trained. {listed}{rest}.")
