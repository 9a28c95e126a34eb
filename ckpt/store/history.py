"""How far a run has come, from transformers' `trainer_state.json` or from our own records."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.store import manifest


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
            recorded = manifest.read(folder)
            return (
                cls._of_our_run(folder, recorded.training)
                if recorded and recorded.training
                else None
            )
        entries, best = state.get("log_history"), state.get("best_model_checkpoint")
        return cls(
            _whole(state.get("global_step")),
            _whole(state.get("max_steps")),
            tuple(e for e in entries if isinstance(e, dict)) if isinstance(entries, list) else (),
            PureWindowsPath(best).name if isinstance(best, str) else None,
        )

    @classmethod
    def _of_our_run(cls, folder: Path, training: manifest.Training) -> History:
        run = folder.resolve().parent
        log = [entry for entry in read_metrics(run) if entry["step"] < training.step]
        log.append({"step": training.step, **training.metrics})
        evaluated = [(e["eval_loss"], f"checkpoint-{e['step']}") for e in log if "eval_loss" in e]
        best = min((each for each in evaluated if (run / each[1]).is_dir()), default=(None, None))
        return cls(training.step, training.total_steps, tuple(log), best[1])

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


def read_metrics(run: Path) -> Iterator[Json]:
    """A kill can cut the last line short, and a power loss can leave any bytes."""
    path = run / filenames.METRICS
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError):
            entry = json.loads(line)
            if isinstance(entry, dict) and _whole(entry.get("step")) is not None:
                yield entry


def _whole(value: Any) -> int | None:
    return value if type(value) is int else None
