"""The entry point of each process that `--nproc` starts."""

import contextlib
import os
import signal
import threading
from multiprocessing.connection import Connection

from ckpt import streams
from ckpt.errors import CkptError, plain_errors


def work(descriptor: int) -> None:
    """The life of one rank."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the loop handles it: no traceback
    streams.make_unfailing()
    connection = Connection(descriptor)
    job = connection.recv()

    def exit_with_the_launcher() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv()
        os._exit(1)

    threading.Thread(target=exit_with_the_launcher, daemon=True).start()
    from ckpt_trainer import session

    try:
        with plain_errors():
            connection.send(session.run(job, connection.send))
    except CkptError as error:
        connection.send(error)
