"""What only the values show: damage, NaNs, and weights that never trained."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from ckpt import wording
from ckpt.adapters import adapter
from ckpt.adapters.methods import table
from ckpt.checks.finding import Finding, finding
from ckpt.checks.subject import Subject
from ckpt.formats import scan, values
from ckpt.formats.keys import FACTORS, Role
from ckpt.formats.tensor import LazyTensor, Tensors

_MAY_BE_INFINITE = re.compile(r"mask|attn\.bias$|attention\.bias$|_(min|max)$|(min|max)_val$")
_STARTS_AT_ZERO = re.compile(
    "|".join(["zero_|gate$|_token$|embedding", *(each.prefix for each in table.MERGED.values())])
)
_ZERO_TAIL_BYTES = 1 << 16


def scan_findings(results: scan.Scans) -> Iterator[Finding]:
    for path, result in results.items():
        if result.damaged:
            yield finding(
                "file-corrupt",
                f"{path} is damaged: {wording.some(result.damaged)} does not match its CRC. "
                "torch.load does not check that, and would give wrong values.",
                "Download or copy it again, or use an earlier checkpoint.",
            )
    bad = [
        (path, name)
        for path, result in results.items()
        if not result.damaged
        for name, has_nan in result.nonfinite.items()
        if has_nan or not _MAY_BE_INFINITE.search(name)
    ]
    if bad:
        yield finding(
            "tensor-nonfinite",
            f"NaN or infinity in {wording.count(len(bad), 'tensor')}, such as {bad[0][1]} in "
            f"{bad[0][0]}: the run diverged or overflowed. The model's output would be garbage.",
            "Use the last checkpoint from before that, and lower the learning rate or use bf16.",
        )


def zero_body(subject: Subject) -> Iterator[Finding]:
    """Report a download that reserved its space and never filled it, from a few samples."""
    by_file: dict[Path | None, dict[str, LazyTensor]] = defaultdict(dict)
    for name, tensor in subject.checkpoint.tensors.items():
        # On the Hub, each sample would be a round trip.
        is_local = bool(tensor.extents) and not tensor.extents[0].is_remote
        if tensor.elements and is_local and not subject.checkpoint.is_sharded:
            by_file[tensor.extents[0].path][name] = tensor
    for path, tensors in by_file.items():
        if blank := _blank_stretch(tensors):
            yield finding(
                "file-corrupt",
                f"{path} holds zeros in place of {wording.some(blank)}, as an unfinished download "
                "or copy does. It would load without complaint.",
                "Download or copy it again.",
            )


def _blank_stretch(tensors: Tensors) -> list[str]:
    ordered = sorted(
        {t: n for n, t in tensors.items()}.items(), key=lambda e: e[0].extents[0].offset
    )
    for is_zero, stretch in itertools.groupby(ordered, key=lambda entry: values.is_zero(entry[0])):
        names = [name for _, name in stretch]
        matrices = [n for n in names if len(tensors[n].shape) > 1 and min(tensors[n].shape) > 1]
        # One matrix may start at zero by design. Two in a row, or a whole file, do not.
        telling = [name for name in matrices if not _STARTS_AT_ZERO.search(name)]
        if is_zero and (len(telling) > 1 or (matrices and len(names) == len(ordered))):
            return names
    last, name = ordered[-1]
    if len(last.shape) < 2 or last.size_bytes <= _ZERO_TAIL_BYTES:
        return []
    # Padding is whole rows of zeros. A download stops anywhere.
    if not any(last.read(last.size_bytes - _ZERO_TAIL_BYTES)) and _ends_mid_row(last):
        return [f"the end of {name}"]
    return []


def _ends_mid_row(tensor: LazyTensor) -> bool:
    row_bytes = tensor.size_bytes // tensor.shape[0]
    for start, length in reversed(list(values.spans(tensor.size_bytes))):
        if filled := len(tensor.read(start, length).rstrip(b"\0")):
            return -(start + filled) % row_bytes >= 64
    return False


def untrained(subject: Subject) -> Iterator[Finding]:
    modules, idle = _lora_at_start(subject) if subject.is_lora else _method_at_start(subject)
    idle = sorted(idle, key=wording.natural_order)
    history = subject.checkpoint.history if idle else None
    # A warm-up starts with a learning rate of zero.
    only_warming = history and history.step == 1 and history.latest("learning_rate") == 0
    if not idle or only_warming or (history and history.step == 0):
        return
    if len(idle) == len(modules):
        yield finding(
            "adapter-untrained",
            f"Every lora_B in {subject.name} is still zero, so the LoRA changes nothing."
            if subject.is_lora
            else f"Every layer of {subject.name} is as it started, so it changes nothing.",
            "Use a later checkpoint. If all are like this, check the learning rate, and that "
            "gradients reach the LoRA (enable_input_require_grads with gradient checkpointing).",
        )
    else:
        yield finding(
            "adapter-untrained",
            f"{len(idle):,} of the {len(modules):,} adapted modules in {subject.name} never "
            f"trained: {wording.some(idle)}.",
            "Nothing, if the training data never reached them, as with an unused vision tower.",
            "warning",
        )


def _lora_at_start(subject: Subject) -> tuple[set[str], Collection[str]]:
    """Name the adapted modules, and those of them that have no effect yet."""
    found = [(key, t) for key, t in subject.entries if key.role in FACTORS and t.elements]
    # Embeddings and some initialisations start with A at zero instead.
    return {key.stem for key, _ in found}, {key.stem for key, t in found if values.is_zero(t)}


def _method_at_start(subject: Subject) -> tuple[set[str], Collection[str]]:
    """Most methods start with a tensor of zeros, and IA3 with ones."""
    assert subject.config is not None
    if subject.config.method not in table.MERGED:
        return set(), ()
    layers = adapter.assemble(subject.name, subject.config, subject.entries).method_layers
    idle = {
        layer.module
        for layer in layers
        for leaf, tensor in layer.tensors.items()
        if tensor.elements and tensor.dtype.is_plain_float
        if ((values.floats(tensor) == 1).all() if leaf == "ia3_l" else values.is_zero(tensor))
    }
    return {layer.module for layer in layers}, idle


def partial_rows(subject: Subject) -> Iterator[Finding]:
    if not subject.is_lora:
        return
    spans = []
    for key, tensor in subject.entries:
        if (
            key.role is Role.B
            and len(tensor.shape) > 1
            and tensor.elements
            and tensor.dtype.is_plain_float
        ):
            rows = np.flatnonzero(values.floats(tensor).reshape(tensor.shape[0], -1).any(axis=1))
            if len(rows) and rows[-1] - rows[0] >= -(-tensor.shape[0] // 2):
                return  # more than one of two ranks could have held
            if len(rows) and tensor.shape[0] > 1:
                spans.append(f"rows {rows[0]} to {rows[-1]} of {tensor.shape[0]} in {key.stem}")
    if spans:
        yield finding(
            "adapter-partial-rows",
            f"Every lora_B in {subject.name} is zero outside one block of rows, such as "
            f"{spans[0]}. Only one rank's slice was saved, so most of the training is missing.",
            "Use the run's sharded checkpoint, or train again and gather the weights to save them.",
        )
