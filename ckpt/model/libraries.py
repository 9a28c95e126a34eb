"""Keeping transformers and PEFT quiet, and off the network, while we use them."""

import contextlib
import os
import warnings
from collections.abc import Iterator

_KERNELS_SWITCH = "USE_HUB_KERNELS"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep the remarks and progress bars of transformers and PEFT out of our output."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def hub_kernels(*, allowed: bool) -> Iterator[None]:
    """Keep transformers from downloading and running the Hub's kernels, unless `allowed`."""
    before = os.environ.get(_KERNELS_SWITCH)
    if not allowed:
        os.environ[_KERNELS_SWITCH] = "NO"
    try:
        yield
    finally:
        os.environ.pop(_KERNELS_SWITCH, None)
        if before is not None:
            os.environ[_KERNELS_SWITCH] = before
