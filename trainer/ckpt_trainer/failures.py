"""Turning what torch, transformers, PEFT, DeepSpeed or a model's code raises into our errors."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

import torch

from ckpt.errors import CkptError

_NO_MEMORY = re.compile("DefaultCPUAllocator|std::bad_alloc|out of memory|_STATUS_ALLOC_FAILED")
_NO_CONNECTION = re.compile("gloo/transport|Connection (closed|reset) by|NCCL (error|communicator)")


class BatchTooLarge(Exception):
    """A pass ran out of memory, and cannot be split."""

    def __init__(self, samples: list[str], longest: int) -> None:
        super().__init__(samples, longest)
        self.samples, self.longest = samples, longest


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
    )


def connection_lost(error: Exception) -> CkptError:
    message = f"The connection to another rank was lost ({str(error).splitlines()[0][:200]})."
    return CkptError("rank-failed", message, "Go on with `ckpt resume-train`.")


@contextlib.contextmanager
def blamed_on(code: str, what: str, fix: str = "Check it with `ckpt validate`.") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, CkptError) or is_out_of_memory(error):
            raise
        if _NO_CONNECTION.search(str(error)):
            raise connection_lost(error) from error
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if "trust_remote_code" in str(error):
            reason = "it needs the code in its folder"
            fix = "If you trust that code, add --trust-remote-code."
        elif "out of meta tensor" in str(error):
            reason = (
                'its code builds it on the meta device, without values ("Cannot copy out of meta '
                'tensor"), and ZeRO-3 must split each parameter as it is made'
            )
            fix = "Switch that off. For ChatGLM and GLM-4, add model_kwargs.empty_init=false"
        raise CkptError(code, f"{what}: {reason}.", fix) from error
