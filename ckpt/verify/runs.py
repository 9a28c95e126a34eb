"""Whether the adapter at the top of a Trainer's run is left over from before the run went on."""

from __future__ import annotations

import filecmp
from collections.abc import Iterator
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.verify import adapter_files, settings
from ckpt.verify.interface import Stage

_LOG = "trainer_state.json"  # which Trainer writes last, so a folder that has it is whole


def differences(stage: Stage) -> Iterator[str]:
    """Report a newer checkpoint, where a log or identical weights prove it. Times prove nothing."""
    top = adapter_files.weights_file(stage.adapter)
    if top is None or not stage.stands_for_run:
        return
    saves = {
        step: file
        for folder in stage.adapter.glob("checkpoint-*")
        if (file := adapter_files.weights_file(folder)) and (step := _step(folder))
    }
    if not saves:
        return
    newest = saves[max(saves)].parent
    equal = [step for step, file in saves.items() if filecmp.cmp(top, file, shallow=False)]
    best = Path(settings.read(newest / _LOG).get("best_model_checkpoint") or "").name
    if any(saves[step].parent.name == best for step in equal):
        return  # Trainer loads the best one at the end, if asked
    step = _step(stage.adapter) or max(equal, default=None)
    if step and step < max(saves):
        yield f"{top} is from step {step:,}, and the run went on to {newest.name}"


def _step(folder: Path) -> int | None:
    try:
        step = settings.read(folder / _LOG).get("global_step")
    except CkptError:  # a log that was cut short proves nothing
        return None
    return step if isinstance(step, int) else None
