"""Turning what transformers, PEFT or a model's own code raises into an error of ours."""

import contextlib
from collections.abc import Iterator

import torch

from ckpt.errors import CkptError


@contextlib.contextmanager
def blamed_on(code: str, what: str, fix: str = "Check it with `ckpt validate`.") -> Iterator[None]:
    try:
        yield
    except (CkptError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        if "trust_remote_code" in str(error):
            reason, fix = (
                "it needs the code in its folder",
                "If you trust that code, add --trust-remote-code.",
            )
        raise CkptError(code, f"{what}: {reason}.", fix) from error
