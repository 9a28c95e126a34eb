"""`metrics.jsonl`, and TensorBoard on request."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.store import atomic, history


class MetricsLog:
    def __init__(self, run: Path, step: int, report_to: str) -> None:
        """Drop the lines from after `step`: that work was lost, and will be logged again."""
        self._path = run / filenames.METRICS
        self._board: Any = None
        if report_to == "tensorboard":
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                message = "report_to is tensorboard, which is not installed."
                raise CkptError("config-invalid", message, "pip install tensorboard") from None
            self._board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)
        if self._path.is_file():  # through a link, so that the link stays one
            kept = (line for line in history.metrics_lines(run) if not _is_ours_after(line, step))
            atomic.replace_file(paths.real(self._path), kept)

    def append(self, step: int, metrics: dict[str, float]) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
        except OSError as error:
            raise atomic.write_failure(self._path, error) from error
        if self._board:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()


def _is_ours_after(line: bytes, step: int) -> bool:
    """Whether we logged this line after `step`. Lines that somebody else added are kept."""
    entry = history.logged_step(line)
    return entry is not None and entry["step"] > step and "tokens_per_second" in entry
