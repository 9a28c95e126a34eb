"""`metrics.jsonl`, and TensorBoard or Weights & Biases on request."""

from __future__ import annotations

import importlib
import json
import os
from pathlib import Path
from typing import Any

from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.store import atomic, history
from ckpt_trainer.config import config_file
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.failures import blamed_on

_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def trackers(config: TrainConfig) -> dict[str, Any]:
    """Import what `report_to` names."""
    modules = {}
    for name in config.trackers:
        try:
            modules[name] = importlib.import_module(_MODULES[name])
        except ImportError:
            message = f"report_to is {name}, which is not installed."
            raise CkptError("config-invalid", message, f"pip install {name}") from None
    return modules


class MetricsLog:
    def __init__(self, config: TrainConfig, run_id: str, step: int) -> None:
        """Drop the lines from after `step`: that work was lost, and will be logged again."""
        run, modules = Path(config.output_dir), trackers(config)
        self._path = run / filenames.METRICS
        self._board: Any = None
        self._wandb = _start_wandb(modules["wandb"], config, run_id) if "wandb" in modules else None
        if board := modules.get("tensorboard"):
            self._board = board.SummaryWriter(str(run / "tensorboard"), purge_step=step + 1)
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
        if self._wandb:
            self._wandb.log({"step": step, **metrics})

    def close(self) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()


def _start_wandb(wandb: Any, config: TrainConfig, run_id: str) -> Any:
    """Start or continue the run with our id. Its project and mode come from the environment."""
    folder, fix = Path(config.output_dir), "Run `wandb login`, or set WANDB_MODE=offline."
    with blamed_on("config-invalid", "Weights & Biases does not start", fix):
        run = wandb.init(
            id=run_id,
            resume="allow",
            name=os.environ.get("WANDB_NAME", folder.name),
            dir=folder,
            config=config_file.as_json(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off"),
        )
    # Its own step cannot go back, as ours does when a resume repeats lost work.
    run.define_metric("*", step_metric="step")
    return run


def _is_ours_after(line: bytes, step: int) -> bool:
    """Whether we logged this line after `step`. Lines that somebody else added are kept."""
    entry = history.logged_step(line)
    return entry is not None and entry["step"] > step and "tokens_per_second" in entry
