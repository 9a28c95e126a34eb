"""Running a command on inputs that may change, such as a run that is still training."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from ckpt.errors import CkptError, changed, plain_errors
from ckpt.formats import hub
from ckpt.store import watch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_ATTEMPTS = 3
_PATIENCE_SECONDS = 60


def watching_inputs(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Start again if a run rotates away the checkpoint being read. Any other change is an error."""

    @functools.wraps(command)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline, attempts, notes = time.monotonic() + _PATIENCE_SECONDS, 0, list[str]()
        while True:
            with watch.watching(watch.Watch(notes)) as inputs:
                try:
                    with plain_errors(), _sparing_downloads(options):
                        result = command(*arguments, **options)
                    inputs.raise_if_changed()
                    return result
                except Exception as error:  # a file that vanishes can surface as anything
                    if (change := inputs.first_change()) is None:
                        raise
                    folder, file = change
                    if not watch.rotates(folder):
                        raise changed(file) from error
            attempts += 1
            if attempts >= _ATTEMPTS and time.monotonic() > deadline:
                message = f"The run in {folder.parent} replaces checkpoints before one can be read."
                raise CkptError("input-changed", message, "Copy one out of the run, and give that.")
            notes = [f"The run went on while {folder} was being read, so ckpt looked at it again."]

    return run


def _sparing_downloads(options: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    """Leave weights on the Hub if a command's options say so. A dry run checks adapters' values."""
    is_quick = bool(options.get("quick"))
    is_preview = options.get("dry_run") and not (options.get("verify") or options.get("prompts"))
    leaves_models = bool(is_quick or is_preview or options.get("no_cache"))
    return hub.downloads(leaves_models=leaves_models, leaves_adapters=is_quick)
