"""Inspect, repair and merge fine-tuning checkpoints, file to file.

The names in `__all__` are the public API. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpt.checks.finding import Finding
    from ckpt.errors import CkptError
    from ckpt.ops.blend import BlendResult, blend
    from ckpt.ops.consolidate import ConsolidateResult, consolidate
    from ckpt.ops.convert import ConvertResult, convert
    from ckpt.ops.diff import Difference, diff
    from ckpt.ops.extract import ExtractResult, extract
    from ckpt.ops.inspect import Inspection, inspect
    from ckpt.ops.merge import MergeResult, merge
    from ckpt.ops.prune import PruneResult, prune
    from ckpt.ops.recover import RecoverResult, recover
    from ckpt.ops.stack import StackResult, stack
    from ckpt.ops.validate import Validation, validate

__all__ = [
    "BlendResult",
    "CkptError",
    "ConsolidateResult",
    "ConvertResult",
    "Difference",
    "ExtractResult",
    "Finding",
    "Inspection",
    "MergeResult",
    "PruneResult",
    "RecoverResult",
    "StackResult",
    "Validation",
    "blend",
    "consolidate",
    "convert",
    "diff",
    "extract",
    "inspect",
    "merge",
    "prune",
    "recover",
    "stack",
    "validate",
]

# Imported on first use, so that each command pays only for its own code.
_HOMES = {
    "errors": ("CkptError",),
    "checks.finding": ("Finding",),
    "ops.inspect": ("Inspection", "inspect"),
    "ops.merge": ("MergeResult", "merge"),
    "ops.consolidate": ("ConsolidateResult", "consolidate"),
    "ops.blend": ("BlendResult", "blend"),
    "ops.convert": ("ConvertResult", "convert"),
    "ops.extract": ("ExtractResult", "extract"),
    "ops.diff": ("Difference", "diff"),
    "ops.prune": ("PruneResult", "prune"),
    "ops.recover": ("RecoverResult", "recover"),
    "ops.stack": ("StackResult", "stack"),
    "ops.validate": ("Validation", "validate"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"ckpt.{module}"), name)
        raise AttributeError(f"module 'ckpt' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
