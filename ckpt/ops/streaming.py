"""`--no-cache`: the base is read from the Hub as the output is written."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from ckpt.checks.guard import Guard
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats import read_ahead
from ckpt.formats.tensor import Extent, Tensors
from ckpt.store.checkpoint import Checkpoint

_MOST_REREAD_BYTES = 128 << 20  # the largest matrix of a 70B model in four bits


def check_verifiable(base: Checkpoint) -> None:
    if base.snapshot and base.snapshot.remote_weights:
        raise CkptError(
            "verify-unavailable",
            f"--verify loads {base.name} in transformers, which needs its weights on this "
            "machine. --no-cache leaves them on the Hub.",
            "Leave one of the two flags out.",
        )


@contextlib.contextmanager
def reading_ahead(plan: Plan, base: Checkpoint, guard: Guard) -> Iterator[None]:
    """Fetch a base that is on the Hub in the order in which the block writes the plan."""
    if not (base.snapshot and base.snapshot.remote_weights):
        yield
        return
    extents, reread_bytes = _order_of_use(plan, base.tensors)
    with read_ahead.reading_ahead(extents, min(reread_bytes, _MOST_REREAD_BYTES)):
        yield
    guard.report.changed.append(f"Read {base.name} from the Hub, and cached none of its weights.")
    if any(source.is_copied for source in base.snapshot.remote_files.values()):
        guard.report.changed.append(
            "The server ignores ranges, so the base took room on the disk during the merge."
        )


def _order_of_use(plan: Plan, stored: Tensors) -> tuple[list[Extent], int]:
    """What the plan reads, and the most that it may pass over several times.

    A tensor that is computed, as from a quantized one, needs all that its module has stored.
    """
    by_module: dict[str, list[Extent]] = defaultdict(list)
    for name, tensor in stored.items():
        by_module[name.rpartition(".")[0]] += tensor.extents
    extents, reread_bytes = list[Extent](), 0
    for name, recipe in (item for file in plan.weight_files.values() for item in file.items()):
        parts = () if recipe.source.extents else by_module[name.rpartition(".")[0]]
        extents += recipe.source.extents or parts
        reread_bytes = max(reread_bytes, sum(part.length for part in parts))
    return extents, reread_bytes
