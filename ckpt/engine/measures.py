"""How large an update was, and how much of it rounding took."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass
class Measures:
    """Sums of squares over the tensors that a LoRA changed."""

    weight: float = 0.0
    update: float = 0.0
    rounding: float = 0.0

    def __add__(self, other: Measures) -> Measures:
        return Measures(
            self.weight + other.weight, self.update + other.update, self.rounding + other.rounding
        )

    def times(self, factor: float) -> Measures:
        return Measures(self.weight * factor, self.update * factor, self.rounding * factor)

    @property
    def relative_update(self) -> float | None:
        return math.sqrt(self.update / self.weight) if self.weight else None

    @property
    def survived(self) -> float | None:
        """One minus the norm of the rounding error over the norm of the update."""
        return max(0.0, 1 - math.sqrt(self.rounding / self.update)) if self.update else None
