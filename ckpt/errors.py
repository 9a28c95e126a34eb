"""The one exception that ckpt raises on purpose."""

import contextlib
from collections.abc import Iterator


class CkptError(Exception):
    """A faulty input or a failed job.

    `message` gives the cause and the file, `fix` the next step, and `code` is a finding code.
    """

    def __init__(self, code: str, message: str, fix: str) -> None:
        super().__init__(code, message, fix)  # all three, so that it survives pickling
        self.code = code
        self.message = message
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.message} {self.fix}"


def unreadable(error: OSError) -> CkptError:
    message = f"{error.filename or 'A file'} cannot be read: {error.strerror or error}."
    return CkptError("file-unreadable", message, "Check its permissions, and the disk it is on.")


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an OSError into a CkptError, for public functions."""
    try:
        yield
    except OSError as error:
        raise unreadable(error) from error


_AGAIN = "Download or copy it again, or use an earlier checkpoint."


def damaged(path: object, reason: str) -> CkptError:
    return CkptError("file-corrupt", f"{path} is damaged: {reason}.", _AGAIN)


def truncated(path: object, evidence: str) -> CkptError:
    return CkptError("file-truncated", f"{path} {evidence}: a save or copy stopped early.", _AGAIN)


def changed(path: object) -> CkptError:
    message = f"{path} was changed, replaced or deleted while it was being read."
    return CkptError("input-changed", message, "Wait until nothing writes to it, then try again.")
