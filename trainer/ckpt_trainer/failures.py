"""Turning what torch, transformers, PEFT, DeepSpeed or a model's code raises into our errors."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json

_NO_HOST_MEMORY = re.compile("DefaultCPUAllocator|std::bad_alloc")
_NO_MEMORY = re.compile(f"{_NO_HOST_MEMORY.pattern}|out of memory|_STATUS_ALLOC_FAILED")
_NO_CONNECTION = re.compile("gloo/transport|Connection (closed|reset) by|NCCL (error|communicator)")
_TIMED_OUT = re.compile("Timed out waiting|collective operation timeout")


class BatchTooLarge(Exception):
    """A pass ran out of memory, and cannot be split."""

    def __init__(self, samples: list[str], longest: int) -> None:
        super().__init__(samples, longest)
        self.samples, self.longest = samples, longest


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On a CPU, torch raises a plain RuntimeError for that."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def is_out_of_host_memory(error: BaseException) -> bool:
    """Whether a failed allocation was the host's. A pinned one fails as a "CUDA error" too."""
    frames = traceback.extract_tb(error.__traceback__)
    is_pinning = any("pin_memory" in f"{frame.name} {frame.line}" for frame in frames[-1:])
    return isinstance(error, MemoryError) or is_pinning or bool(_NO_HOST_MEMORY.search(str(error)))


def connection_lost(error: Exception) -> CkptError:
    if _TIMED_OUT.search(str(error)):
        message = f"Another rank hangs: it did not answer in time ({_one_line(error)})."
        fix = "Go on with `ckpt resume-train`. If a step really takes that long, raise ddp_timeout."
        return CkptError("rank-failed", message, fix)
    message = f"The connection to another rank was lost ({str(error).splitlines()[0][:200]})."
    return CkptError("rank-failed", message, "Go on with `ckpt resume-train`.")


@contextlib.contextmanager
def blamed_on(code: str, what: str, fix: str = "Check it with `ckpt validate`.") -> Iterator[None]:
    """Turn a library's exception into a CkptError that says `what` failed, and why."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CkptError) or is_out_of_memory(error):
            raise
        if _NO_CONNECTION.search(str(error)):
            raise connection_lost(error) from error
        reason = _one_line(error)
        if "trust_remote_code" in str(error):
            reason = "it needs the code in its folder"
            fix = "If you trust that code, add --trust-remote-code."
        elif isinstance(error, ImportError):
            fix = "Install or repair the package that it needs."
        elif "out of meta tensor" in str(error):
            reason = (
                'its code builds it on the meta device, without values ("Cannot copy out of meta '
                'tensor"), and ZeRO-3 must split each parameter as it is made'
            )
            fix = "Switch that off. For ChatGLM and GLM-4, add model_kwargs.empty_init=false"
        raise CkptError(code, f"{what}: {reason}.", fix) from error


@contextlib.contextmanager
def blamed_on_keys(
    section: str, options: Json, attempt: Callable[[Json], object]
) -> Iterator[None]:
    """If the block's CkptError comes from some of these options, raise one that names them."""
    try:
        yield
    except CkptError as error:
        if error.__cause__ and error.code != "rank-failed":
            raise_for_keys(error.__cause__, section, options, attempt)
        raise


def raise_for_keys(
    error: BaseException, section: str, options: Json, attempt: Callable[[Json], object]
) -> None:
    """Raise config-invalid if `attempt` fails with these options, and works with fewer.

    A library's error seldom names the option, and this never blames one for another fault.
    """

    def works(chosen: Json) -> bool:
        try:
            attempt(chosen)
        except Exception:  # `error` is the one to report
            return False
        return True

    if not options or isinstance(error, ImportError) or is_out_of_memory(error) or works(options):
        return
    keys = [key for key in options if works({k: v for k, v in options.items() if k != key})]
    if keys or works({}):
        named = " with ".join(f"{section}.{key}={options[key]!r}" for key in keys or options)
        message = f"In the config, {named} does not work: {_one_line(error)}."
        raise CkptError("config-invalid", message, "Correct it, or leave it out.") from error


def describe(error: BaseException) -> str:
    """Say what went wrong, in a clause that tells a fault of ours or the machine's from others."""
    if isinstance(error, CkptError):
        return error.message.rstrip(".")
    cause = f"{type(error).__name__}: {_one_line(error)}"
    if is_out_of_memory(error):
        return f"this machine ran out of memory ({cause})"
    if isinstance(error, ImportError):
        return f"a package is missing or broken ({cause})"
    frames = traceback.extract_tb(error.__traceback__)
    # torch's own errors surface in the frame that called it, which may be ours.
    if frames and not isinstance(error, RuntimeError | OSError):
        path = Path(frames[-1].filename)
        if path.is_relative_to(Path(__file__).parent):
            return f"ckpt has a bug in {path.name}, line {frames[-1].lineno} ({cause})"
    return cause


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
