"""The random state of Python, NumPy, torch and this rank's GPU, as plain tensors."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def seed(number: int, *context: int) -> None:
    """Seed every generator. Each `context`, such as a rank, gives an independent stream."""
    if context:
        number = int(np.random.SeedSequence([number, *context]).generate_state(1)[0])
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def capture(device: torch.device) -> dict[str, torch.Tensor]:
    _, words, python_gauss = random.getstate()
    legacy: Any = np.random.get_state()
    _, keys, position, has_gauss, numpy_gauss = legacy
    states = {
        "python": torch.tensor(words),
        "python_gauss": torch.tensor(
            [] if python_gauss is None else [python_gauss], dtype=torch.float64
        ),
        "numpy": torch.tensor([*keys.tolist(), position]),
        "numpy_gauss": torch.tensor([numpy_gauss] if has_gauss else [], dtype=torch.float64),
        "torch": torch.get_rng_state(),
    }
    if device.type == "cuda":
        states["cuda"] = torch.cuda.get_rng_state(device)
    return states


def restore(states: Mapping[str, torch.Tensor], device: torch.device) -> None:
    python_gauss, numpy_gauss = states["python_gauss"].tolist(), states["numpy_gauss"].tolist()
    random.setstate(
        (3, tuple(states["python"].tolist()), python_gauss[0] if python_gauss else None)
    )
    *keys, position = states["numpy"].tolist()
    np.random.set_state(
        ("MT19937", np.array(keys, np.uint32), position, len(numpy_gauss), math.fsum(numpy_gauss))
    )
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
