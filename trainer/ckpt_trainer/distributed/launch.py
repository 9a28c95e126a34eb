"""`--nproc N`: one process for each rank on this machine, which live and die together."""

from __future__ import annotations

import multiprocessing.connection
import os
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from ckpt.engine import devices
from ckpt.errors import CkptError
from ckpt_trainer.distributed import signals
from ckpt_trainer.job import Event, Job, OnEvent, TrainResult

STORE_VARIABLE = "CKPT_RENDEZVOUS"
_GRACE_SECONDS = 10  # for the other ranks to say why they fail too, or to finish a save


def launch(job: Job, nproc: int, on_event: OnEvent) -> TrainResult:
    if "RANK" in os.environ:
        message = "The ranks have been started already, by torchrun or the like."
        raise CkptError("config-invalid", message, "Leave --nproc out.")
    if os.name != "posix":
        message = "--nproc and ZeRO start their ranks in a way that Windows lacks."
        raise CkptError("config-invalid", message, "Use WSL, or train on one device.")
    workers: dict[Connection, subprocess.Popen[bytes]] = {}

    def forward(number: int) -> None:
        for process in workers.values():
            process.send_signal(number)

    with tempfile.TemporaryDirectory() as scratch, signals.handled(forward):
        try:
            for rank in range(nproc):
                connection, process = _start_worker(rank, nproc, Path(scratch, "store"))
                workers[connection] = process
                connection.send(job)
            return _supervise(workers, on_event)
        finally:
            for connection, process in workers.items():
                connection.close()  # on which the worker exits
                process.kill()
                process.wait()


def _start_worker(rank: int, nproc: int, store: Path) -> tuple[Connection, subprocess.Popen[bytes]]:
    defaults = {"OMP_NUM_THREADS": str(max(1, devices.usable_cores() // nproc))}
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": nproc, STORE_VARIABLE: store.as_uri()}
    same_imports = f"import sys; sys.path[:] = {sys.path!a}"  # and not the working directory
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                f"{same_imports}; from ckpt_trainer.worker import work; work({theirs.fileno()})",
            ],
            env={**defaults, **os.environ, **{key: str(value) for key, value in place.items()}},
            stdout=2,  # ours may be one JSON document
            pass_fds=[theirs.fileno()],
            start_new_session=True,  # or Ctrl-C would reach it twice: directly, and through us
        )
    return Connection(ours.detach()), process


def _supervise(
    workers: dict[Connection, subprocess.Popen[bytes]], on_event: OnEvent
) -> TrainResult:
    outcomes: dict[Connection, Any] = {}
    deadline = None
    while waiting := [connection for connection in workers if connection not in outcomes]:
        timeout = None if deadline is None else max(0, deadline - time.monotonic())
        ready = multiprocessing.connection.wait(waiting, timeout)
        if not ready:
            break
        for connection in cast(list[Connection], ready):
            try:
                message = connection.recv()
            except (EOFError, OSError):
                rank, status = list(workers).index(connection), workers[connection].wait()
                cause = (
                    f"was killed by signal {-status}"
                    if status < 0
                    else f"ended with status {status}"
                )
                message = CkptError(
                    "rank-failed", f"Rank {rank} {cause}.", "Go on with `ckpt resume-train`."
                )
            if isinstance(message, Event):
                on_event(message)
                continue
            outcomes[connection] = message
            if isinstance(message, CkptError):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, CkptError)]
    if errors:  # a rank that only lost touch with another is not the cause
        raise next((error for error in errors if error.code != "rank-failed"), errors[0])
    return cast(TrainResult, outcomes[next(iter(workers))])
