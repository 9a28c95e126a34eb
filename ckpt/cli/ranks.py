from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ckpt import wording
from ckpt.cli.screen import Screen


def render(screen: Screen, ranks: Mapping[str, int], errors: Mapping[str, float]) -> None:
    """Show the ranks of an adapter's modules, and what cutting them to those ranks cost."""
    counts = sorted(Counter(ranks.values()).items(), reverse=True)
    spelled = (f"{rank} on {wording.count(n, 'module')}" for rank, n in counts)
    screen.field("ranks", ", ".join(spelled))
    if len(counts) > 1:
        screen.field("", f"All are stored at rank {counts[0][0]}, so that loaders scale alike.")
    worst = max(errors.values(), default=0)
    if worst < 1e-4:
        screen.field("error", "none beyond fp32 rounding")
        return
    mean = sum(errors.values()) / len(errors)
    screen.field("error", f"{mean:.1%} of a module's update on average, {worst:.1%} at most")
    screen.line()
    modules = sorted(errors, key=wording.natural_order)
    rows = ((name, str(ranks[name]), f"{errors[name]:.1%}") for name in modules)
    screen.table(("module", "rank", "error"), rows, "<>>")
