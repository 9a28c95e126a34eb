"""What the passes of a step allocate and free, in order."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import dataclass

# Bytes by the name of a `MemorySplit`'s field, or by GATHERED.
Peak = Counter[str]
GATHERED = "gathered"  # ZeRO-3's whole weights, which have a limit that a shallow model never meets


@dataclass
class Allocation:
    term: str
    size_bytes: int


class Timeline:
    def __init__(self) -> None:
        self.events: list[tuple[Allocation, int]] = []  # with 1 for allocated, and -1 for freed

    def hold(self, term: str, size_bytes: int) -> Allocation:
        self.events.append((Allocation(term, size_bytes), 1))
        return self.events[-1][0]

    def free(self, allocation: Allocation | None) -> None:
        if allocation:
            self.events.append((allocation, -1))

    def hold_briefly(self, size_bytes: int) -> None:
        self.free(self.hold("buffers", size_bytes))

    def peaks(self, cuts: list[int]) -> list[Peak]:
        """Give the peak of each stretch from one cut to the next."""
        events, found, live = list(self.events), [], Peak()
        for start, end in itertools.pairwise([0, *cuts, len(events)]):
            best = Peak(live)
            for allocation, sign in events[start:end]:
                live[allocation.term] += sign * allocation.size_bytes
                if live.total() > best.total():
                    best = Peak(live)
            found.append(best)
        return found[1:]
