"""How far a run has come, from transformers' `trainer_state.json` or from our own records."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from ckpt.formats import filenames, jsonfile, paths
from ckpt.formats.jsonfile import Json
from ckpt.store import manifest

_SHOWN = ("step", "loss", "eval_loss", "learning_rate", "grad_norm")
_LONGEST_LOG_BYTES = 100_000_000  # of a longer one, the end is read
_LONGEST_LINE_BYTES = 1 << 20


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
        run = paths.real(folder).parent
        log = [
            {key: entry[key] for key in _SHOWN if key in entry}
            for entry in map(logged_step, metrics_lines(run, _LONGEST_LOG_BYTES))
            if entry and entry["step"] < training.step
        ]
        log.append({"step": training.step, **training.metrics})
        history = cls(training.step, training.total_steps, tuple(log), None)
        evaluated = sorted(
            (loss, f"checkpoint-{step}") for step, loss in history.series("eval_loss")
        )
        return replace(history, best=next((n for _, n in evaluated if (run / n).is_dir()), None))

    def series(self, metric: str) -> list[tuple[int, float]]:
        """(step, value) in the order logged."""
        return [
            (entry["step"], _number(entry[metric]))
            for entry in self.log
            if _whole(entry.get("step")) is not None and isinstance(entry.get(metric), int | float)
        ]

    def latest(self, metric: str) -> float | None:
        series = self.series(metric)
        return series[-1][1] if series else None


def metrics_lines(run: Path, last_bytes: int | None = None) -> Iterator[bytes]:
    """The whole lines of a run's log: a kill can cut the last, and a power loss leaves zeros."""
    path = run / filenames.METRICS
    if not path.is_file():
        return
    with path.open("rb") as file:  # not pinned: a live run appends to it
        file.seek(max(0, path.stat().st_size - last_bytes) if last_bytes else 0)
        while line := file.readline(_LONGEST_LINE_BYTES):
            if line.endswith(b"\n") and b"\0" not in line:
                yield line


def logged_step(line: bytes) -> Json | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if isinstance(entry, dict) and _whole(entry.get("step")) is not None else None


def _number(value: float) -> float:
    return math.inf if abs(value) > sys.float_info.max else float(value)


def _whole(value: Any) -> int | None:
    return value if type(value) is int else None
