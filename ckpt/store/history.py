"""How far a run has come, from transformers' `trainer_state.json`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json


@dataclass(frozen=True)
class History:
    step: int | None
    max_steps: int | None
    log: tuple[Json, ...]
    best: str | None  # the name of the best checkpoint's folder

    @classmethod
    def read(cls, folder: Path) -> History | None:
        state = jsonfile.read_optional(folder / filenames.TRAINER_STATE)
        if state is None:
            return None
        entries, best = state.get("log_history"), state.get("best_model_checkpoint")
        return cls(
            _whole(state.get("global_step")),
            _whole(state.get("max_steps")),
            tuple(e for e in entries if isinstance(e, dict)) if isinstance(entries, list) else (),
            PureWindowsPath(best).name if isinstance(best, str) else None,
        )

    def series(self, metric: str) -> list[tuple[int, float]]:
        """(step, value) in the order logged."""
        return [
            (entry["step"], float(entry[metric]))
            for entry in self.log
            if _whole(entry.get("step")) is not None and isinstance(entry.get(metric), int | float)
        ]

    def latest(self, metric: str) -> float | None:
        series = self.series(metric)
        return series[-1][1] if series else None


def _whole(value: Any) -> int | None:
    return value if type(value) is int else None
