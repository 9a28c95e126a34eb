"""`metrics.jsonl`, and TensorBoard on request."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.store import atomic, history


class MetricsLog:
    def __init__(self, run: Path, step: int, report_to: str) -> None:
        """Lines from after `step` belong to work that was lost, and will be written again."""
        self._path = run / filenames.METRICS
        self._board: Any = None
        if report_to == "tensorboard":
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                message = "report_to is tensorboard, which is not installed."
                raise CkptError("config-invalid", message, "pip install tensorboard") from None
            self._board = SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)
        kept = (entry for entry in history.read_metrics(run) if entry["step"] <= step)
        atomic.replace_file(
            self._path, "".join(f"{json.dumps(entry)}\n" for entry in kept).encode()
        )

    def append(self, step: int, metrics: dict[str, float]) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, **metrics}) + "\n")
        except OSError as error:
            raise atomic.write_failure(self._path, error) from error
        for name, value in metrics.items() if self._board else ():
            self._board.add_scalar(name, value, step)

    def close(self) -> None:
        if self._board:
            self._board.close()
