"""The signals that mean: save and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

_STOP = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]


@contextlib.contextmanager
def handled(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Call `on_signal` for each, if this is the main thread. A second Ctrl-C interrupts at once."""
    received = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        on_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    # Under nohup a closed terminal must not stop the run.
    stops = [n for n in _STOP if n.name != "SIGHUP" or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in stops if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
