"""Whether the weights at the top of a run are its last, or left over from before a resume."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.errors import CkptError
from ckpt.formats.checksums import same_bytes
from ckpt.store.checkpoint import Checkpoint

_ARGUMENTS = "training_args.bin"
_SAMPLE_BYTES = 256
_COPYING_SECONDS = 60  # a copy gives files new times, in any order


def are_outdated(final: Checkpoint, newest: Checkpoint, saves: Sequence[Checkpoint]) -> bool:
    """Decide by the logged steps, then by the values, and by the files' times only last."""
    try:
        return _are_outdated(final, newest, saves)
    except CkptError:
        return False  # the checks report what cannot be read


def _are_outdated(final: Checkpoint, newest: Checkpoint, saves: Sequence[Checkpoint]) -> bool:
    history = newest.history
    if history is None or history.step is None:
        return False
    if final.history and final.history.step is not None:
        return final.history.step < history.step
    if not _differ(final, newest):
        return False
    equal = [save.home.name for save in saves if not _differ(final, save)]
    if history.best in equal:  # Trainer loads the best one at the end, if asked
        return False
    if equal:
        return True
    assert final.weights is not None and newest.weights is not None
    later_by = final.weights.stat().st_mtime - newest.weights.stat().st_mtime
    is_finished = history.step == history.max_steps  # then final weights would be the newest's
    theirs = final.home / _ARGUMENTS
    was_restarted = theirs.is_file() and not same_bytes(theirs, newest.home / _ARGUMENTS)
    if is_finished and was_restarted:
        return later_by < _COPYING_SECONDS
    return later_by < (0 if is_finished or was_restarted else -_COPYING_SECONDS)


def _differ(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether the start of any tensor differs. Tensors of another dtype or shape do not count."""
    ours, theirs = first.tensors, second.tensors
    return any(
        tensor.read(0, length) != theirs[name].read(0, length)
        for name, tensor in ours.items()
        if name in theirs
        and (tensor.dtype, tensor.shape) == (theirs[name].dtype, theirs[name].shape)
        for length in [min(_SAMPLE_BYTES, tensor.size_bytes)]
    )
