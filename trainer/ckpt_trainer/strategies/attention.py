"""Keeping grouped-query attention off torch's math kernel, whose memory is quadratic in the length.

Without a mask, transformers passes the few key and value heads to torch as they are. On a GPU only
the flash kernel takes that, and it needs 16 bits and Ampere. Repeated to one for each query head,
they go to the memory-efficient kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from transformers.integrations import sdpa_attention

from ckpt_trainer.config.settings import TrainConfig

_CHOICE = "use_gqa_in_sdpa"  # a transformers without it always repeats


def has_flash(config: TrainConfig, device: torch.device) -> bool:
    is_built = getattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    is_ampere = torch.cuda.get_device_capability(device)[0] >= 8
    return config.bytes_per_value == 2 and is_ampere and bool(is_built())


@contextlib.contextmanager
def repeating_keys(is_needed: bool) -> Iterator[None]:
    own = getattr(sdpa_attention, _CHOICE, None)
    if is_needed and own:
        setattr(sdpa_attention, _CHOICE, lambda *_args, **_options: False)
    try:
        yield
    finally:
        if own:
            setattr(sdpa_attention, _CHOICE, own)
