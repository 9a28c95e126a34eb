"""Steering glibc's allocator, which is not made for tensors of many megabytes."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's mallopt parameters


def trim() -> None:
    """Give freed pages back to the system. Each thread's heap would keep its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def retained() -> Iterator[None]:
    """Keep freed pages, as CUDA's allocator does. They are slow to fault in again on each step."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    if _is_capped():  # where the holes in a heap would count against the cap
        libc.mallopt(_MMAP_THRESHOLD, 1 << 20)
    else:
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # The values that glibc's own tuning reaches in a process that handles large tensors.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        trim()


def _is_capped() -> bool:
    import resource

    limits = map(resource.getrlimit, (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    return any(soft != resource.RLIM_INFINITY for soft, _ in limits)
