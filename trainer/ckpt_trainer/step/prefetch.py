"""Making the pixels of the next few passes, while the present one runs."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from ckpt_trainer.data.processor import ImageInputs, Processor
from ckpt_trainer.data.store import Dataset
from ckpt_trainer.failures import blamed_on

PASSES_AHEAD = 2  # each on a thread of its own. It bounds the memory that waiting pixels take.

_Pass = tuple[Dataset, tuple[int, ...]]


class Prefetcher:
    def __init__(self, processor: Processor) -> None:
        self._processor = processor
        self._threads = ThreadPoolExecutor(PASSES_AHEAD, "ckpt-images")
        self._waiting: deque[_Pass] = deque()
        self._started: dict[_Pass, Future[ImageInputs | None]] = {}

    def expect(self, data: Dataset, passes: Iterable[Sequence[int]]) -> None:
        """Say which passes come next, in place of whatever was expected so far."""
        coming = dict.fromkeys((data, tuple(numbers)) for numbers in passes)
        first = list(coming)[:PASSES_AHEAD]
        self._started = {key: made for key, made in self._started.items() if key in first}
        self._waiting = deque(key for key in coming if key not in self._started)
        self._start_more()

    def take(self, data: Dataset, numbers: Sequence[int]) -> ImageInputs | None:
        """Give the inputs for these samples' images, expected or not. None if they have none."""
        started = self._started.pop((data, tuple(numbers)), None)
        made = started.result() if started else self._make(data, numbers)
        self._start_more()
        return made

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < PASSES_AHEAD:
            key = self._waiting.popleft()
            self._started[key] = self._threads.submit(self._make, *key)

    def _make(self, data: Dataset, numbers: Sequence[int]) -> ImageInputs | None:
        images = list(filter(None, map(data.images.load, numbers))) if data.images else []
        with blamed_on("step-failed", "The model's processor fails", "Try a batch size of 1."):
            return self._processor.inputs(images) if images else None
