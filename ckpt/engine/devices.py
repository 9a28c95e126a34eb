"""Where the arithmetic runs. Nothing else knows the difference between a CPU and a GPU."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError

DEVICE_NAME = re.compile(r"cpu|cuda(:[0-9]{1,4})?")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Cpu:
    name = "cpu"
    block_bytes = 4 << 20  # read, changed and written as one
    tile_elements = 1 << 18  # computed as one: in fp32 it stays in the cache between passes

    @property
    def workers(self) -> int:
        return min(usable_cores(), 8)  # eight outrun the one thread that writes

    def allocate(self, size_bytes: int) -> memoryview:
        return memoryview(bytearray(size_bytes))

    def stream(self) -> contextlib.AbstractContextManager[None]:
        """Work queued inside this block is finished when it ends."""
        return contextlib.nullcontext()

    def peak_bytes(self) -> int | None:
        return None


class Cuda:
    """Each worker has a stream of its own, so one block is copied while another is computed."""

    block_bytes = 16 << 20
    tile_elements = 1 << 23
    workers = 4

    def __init__(self, name: str) -> None:
        import torch

        available = torch.cuda.device_count() if torch.cuda.is_available() else 0
        index = int(name.partition(":")[2] or 0)
        if index >= available:
            reason = f"torch sees {available} GPU{'' if available == 1 else 's'}"
            if not torch.backends.cuda.is_built():
                reason = f"this torch ({torch.__version__}) was built without CUDA"
            fix = "Leave --device out to use the CPU, which keeps up with most disks."
            raise CkptError("device-unavailable", f"There is no device {name}: {reason}.", fix)
        self.name = f"cuda:{index if ':' in name else torch.cuda.current_device()}"
        self._threads = threading.local()

    def allocate(self, size_bytes: int) -> memoryview:
        import torch

        with torch.cuda.device(self.name):  # or pinning would start a context on GPU 0
            try:
                return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True).numpy().data
            except RuntimeError as error:
                message = f"The host cannot pin memory for {self.name} ({wording.cause(error)})."
                fix = "Leave --device out to use the CPU."
                raise CkptError("device-unavailable", message, fix) from None

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        import torch

        if not hasattr(self._threads, "stream"):
            self._threads.stream = torch.cuda.Stream(self.name)
        try:
            with torch.cuda.device(self.name), torch.cuda.stream(self._threads.stream):
                yield
            self._threads.stream.synchronize()
        except torch.cuda.OutOfMemoryError:
            message = f"{self.name} has no room left for a block of the merge."
            fix = "Free the GPU, or leave --device out to use the CPU."
            raise CkptError("device-unavailable", message, fix) from None

    def peak_bytes(self) -> int | None:
        import torch

        return torch.cuda.max_memory_allocated(self.name)


Device = Cpu | Cuda


def open_device(name: str) -> Device:
    if not DEVICE_NAME.fullmatch(name):
        raise ValueError(f"device must be cpu, cuda or cuda:N, not {name!r}")
    return Cpu() if name == "cpu" else Cuda(name)


def peak_memory_bytes() -> int:
    """The most resident memory that this process has had."""
    if sys.platform == "linux":  # where getrusage also counts the process that started us
        status = Path("/proc/self/status")
        if status.exists() and (match := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
            return int(match[1]) * 1024
    if sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
