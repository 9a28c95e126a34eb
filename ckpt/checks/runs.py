"""What a run folder and its log show."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

from ckpt import wording
from ckpt.checks.finding import Finding, finding
from ckpt.errors import CkptError
from ckpt.store.history import History
from ckpt.store.runs import Run

_WINDOW = 10


def incomplete_saves(run: Run) -> Iterator[Finding]:
    if cut_off := [save for save in run.saves if save.lacks]:
        newest, last = run.newest_whole, cut_off[-1]
        others = [save.checkpoint.home.name for save in cut_off[:-1]]
        yield finding(
            "save-incomplete",
            f"The save of {last.checkpoint.home} was cut off, unless it is still under way: "
            f"it lacks {', '.join(last.lacks)}. Resuming from it would fail, or silently start "
            "over." + (f" The same holds for {wording.some(others)}." if others else ""),
            f"Use {newest.checkpoint.home}, the newest whole checkpoint, and move the other away."
            if newest
            else "The run has no whole checkpoint to resume from.",
        )


def log_findings(history: History, where: object) -> Iterator[Finding]:
    if reason := _stuck(history):
        yield finding(
            "loss-flat",
            f"The log of {where} shows a run that learned nothing: {reason}.",
            "Check the learning rate, that some parameters are trainable, and that the labels are "
            "not all masked.",
        )
    if jump := _step_jump(history) or _rate_jump(history) or _loss_jump(history):
        yield finding(
            "history-jump",
            f"In the log of {where}, {jump}. If the run was resumed there, it lost state.",
            "If that matters, resume again from a checkpoint before that step.",
        )


def _stuck(history: History) -> str | None:
    for metric, name in (("learning_rate", "learning rate"), ("grad_norm", "gradient norm")):
        logged = [value for _, value in history.series(metric)]
        if len(logged) > 1 and not any(logged):
            return f"the {name} is zero throughout"
    losses = [value for _, value in history.series("loss")]
    if len(losses) > 2 and max(losses) - min(losses) <= 1e-3 * abs(losses[0]):
        return f"the loss stays at {losses[0]:.4g}"
    return None


def _step_jump(history: History) -> str | None:
    for (step, _), (following, _) in itertools.pairwise(history.series("loss")):
        if following < step:
            return f"the step goes back from {step} to {following}"
    return None


def _rate_jump(history: History) -> str | None:
    rates = history.series("learning_rate")
    peak = max((rate for _, rate in rates), default=0)
    falls = (a - b for (_, a), (_, b) in itertools.pairwise(rates) if b < a)
    first_fall = next(falls, 0)
    for (_, earlier), (_, last), (step, rate), (_, later) in zip(
        rates, rates[1:], rates[2:], rates[3:], strict=False
    ):
        # A schedule with restarts comes up again too, but only after it has run down.
        rises = last < earlier and last > 0.05 * peak and rate - last > 0.2 * peak
        # So does that of an extended run. But it is past its start, or falls more slowly than then.
        fall = rate - later
        is_extended = fall >= 0 and (peak - rate > 1.1 * fall or fall < 0.85 * first_fall)
        restarted = rises and not is_extended
        warms_up_again = last - rate > 0.3 * peak and later > rate
        if restarted or warms_up_again:
            return f"the learning rate jumps from {last:.3g} to {rate:.3g} at step {step}"
    return None


def _loss_jump(history: History) -> str | None:
    series = [(step, loss) for step, loss in history.series("loss") if math.isfinite(loss)]
    losses = [loss for _, loss in series]
    for index in range(_WINDOW, len(losses) - 2):
        before, after = losses[index - _WINDOW : index], losses[index : index + 3]
        # Three in a row, so that one hard batch is no jump.
        if min(after) > 1.3 * max(before) and min(after) - max(before) > 2 * (
            max(before) - min(before)
        ):
            level = before[-1]
            return f"the loss jumps from {level:.3g} to {after[0]:.3g} at step {series[index][0]}"
    return None


def unchanged_saves(run: Run) -> Iterator[Finding]:
    from ckpt.formats import values

    same = []
    for first, second in itertools.pairwise(s.checkpoint for s in run.saves if s.is_whole):
        ours, theirs = first.tensors, second.tensors
        if ours.keys() != theirs.keys() or not any(each.elements for each in ours.values()):
            continue
        with contextlib.suppress(CkptError):  # a live run has rotated one of them away
            if all(values.same_values(tensor, theirs[name]) for name, tensor in ours.items()):
                same.append((first.home.name, second.home.name))
    if same:
        yield finding(
            "adapter-unchanged",
            f"In {run.folder}, {wording.some(f'{a} and {b}' for a, b in same)} hold the same "
            "weights: nothing was learned in between, or the trained weights are not the ones "
            "being saved.",
            "Check the learning rate, and that the optimizer holds the parameters that are saved.",
        )
