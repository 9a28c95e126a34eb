"""Steering glibc's allocator, which is not made for tensors of many megabytes."""

import ctypes
import platform


def trim() -> None:
    """Give freed pages back to the system. Each thread's heap would keep its own."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
