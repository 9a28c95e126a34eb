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
    with read_ahead.reading_ahead(_in_order_of_use(plan, base.tensors)):
        yield
    guard.report.changed.append(f"Read {base.name} from the Hub, and cached none of its weights.")
    if any(source.is_copied for source in base.snapshot.remote_files.values()):
        guard.report.changed.append(
            "The server ignores ranges, so the base took room on the disk during the merge."
        )


def _in_order_of_use(plan: Plan, stored: Tensors) -> Iterator[Extent]:
    """A tensor that is computed, as from a quantized one, needs what its module has stored."""
    by_module: dict[str, list[Extent]] = defaultdict(list)
    for name, tensor in stored.items():
        by_module[name.rpartition(".")[0]] += tensor.extents
    for recipes in plan.weight_files.values():
        for name, recipe in recipes.items():
            yield from recipe.source.extents or by_module[name.rpartition(".")[0]]
