"""Importing bitsandbytes without a download or a remark."""

import importlib
import importlib.util
import logging
import sys


def import_bitsandbytes() -> None:
    """Import it before PEFT does: on some CPUs it asks the Hub for a kernel, and warns without."""
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    logger, kernels = logging.getLogger("bitsandbytes"), sys.modules.get("kernels")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    sys.modules["kernels"] = None  # type: ignore[assignment]  # importing it now fails
    try:
        importlib.import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
