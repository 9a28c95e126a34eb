"""A small sample of a model's stored values, which tells one set of weights from another.

It survives resharding, another file format and a cast. It does not survive a merged LoRA.
"""

import base64
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from ckpt.formats import values
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor, Tensors

Verdict = Literal["same", "different", "not-comparable"]

# A stored format: changing any of this needs a new version.
VERSION = 1
_MATRICES = 256
_RUNS = 3
_RUN_LENGTH = 8
_CODE_BYTES = 24

_CONNECTIONS = 16
_NARROW_FORMATS = ((8, -125), (11, -13))  # bf16, fp16: significant bits, and where subnormals start
_TOLERATED_SHARE = 0.002
_GROWABLE_MATRICES = 2  # an embedding and a head, after a resized vocabulary


def take(tensors: Tensors) -> Json:
    eligible = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) >= 2 and tensor.dtype.is_plain_float and tensor.elements >= _RUN_LENGTH
        if f"{name}.absmax" not in tensors  # 4-bit codes, which may be packed into floats
    ]
    picked = sorted(sorted(eligible, key=_number)[:_MATRICES])
    is_remote = any(extent.is_remote for name in picked for extent in tensors[name].extents)
    with ThreadPoolExecutor(_CONNECTIONS) as pool:  # each sample is then a round trip
        each = pool.map if is_remote else map
        samples = dict(zip(picked, each(lambda n: _sample(n, tensors[n]), picked), strict=True))
        codes = dict(each(lambda n: _codes(n, tensors), _quantized(tensors)))
    return {"version": VERSION, "samples": samples} | ({"codes": codes} if codes else {})


def compare(first: Json | None, second: Json | None) -> Verdict:
    if not first or not second or {first["version"], second["version"]} != {VERSION}:
        return "not-comparable"
    codes, other_codes = first.get("codes", {}), second.get("codes", {})
    if any(codes[key] != other_codes[key] for key in codes.keys() & other_codes.keys()):
        return "different"
    ours, theirs = first["samples"], second["samples"]
    shared = ours.keys() & theirs.keys()
    if not shared or 2 * len(shared) < max(len(ours), len(theirs)):
        return "not-comparable"  # renamed, or quantized
    disagreement, reshaped = [], 0
    for name in shared:
        (shape, sample), (other_shape, other) = ours[name].split(), theirs[name].split()
        if shape == other_shape:
            disagreement.append(1 - agree(_decode(sample), _decode(other)).mean())
        else:
            reshaped += 1
    if reshaped > _GROWABLE_MATRICES or not disagreement:
        return "different"
    changed = max(disagreement) > 0.25 or sum(disagreement) / len(disagreement) > _TOLERATED_SHARE
    return "different" if changed else "same"


def _quantized(tensors: Tensors) -> list[str]:
    eligible = [
        name
        for name, tensor in tensors.items()
        if len(tensor.shape) >= 2 and tensor.size_bytes >= _CODE_BYTES
        if name.endswith(("weight", "_packed", "_blocks"))
        if not tensor.dtype.is_plain_float or f"{name}.absmax" in tensors
    ]
    return sorted(sorted(eligible, key=_number)[:_MATRICES])


def _codes(name: str, tensors: Tensors) -> tuple[str, str]:
    """A few bytes of a quantized matrix, under a key that only the same layout has."""
    tensor = tensors[name]
    kind = "fp4" if f"{name}.quant_state.bitsandbytes__fp4" in tensors else tensor.dtype.code
    sample = tensor.read(_number(name) % (tensor.size_bytes - _CODE_BYTES + 1), _CODE_BYTES)
    return f"{name} {kind} {'x'.join(map(str, tensor.shape))}", base64.b64encode(sample).decode()


def _number(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace"))


def _sample(name: str, tensor: LazyTensor) -> str:
    places = tensor.elements - _RUN_LENGTH + 1
    starts = [_number(f"{name}/{run}") % places for run in range(_RUNS)]
    sample = np.concatenate([values.floats(tensor, start, _RUN_LENGTH) for start in starts])
    encoded = base64.b64encode(sample.astype("<f4").tobytes()).decode()
    return f"{'x'.join(map(str, tensor.shape))} {encoded}"


def _decode(encoded: str) -> values.Floats:
    return np.frombuffer(base64.b64decode(encoded), "<f4")


def agree(first: values.Floats, second: values.Floats) -> NDArray[np.bool_]:
    """Which values are equal, or no further apart than a cast to 16 bits would leave them.

    Going by the values and not the stored dtype, an fp32 copy of bf16 weights counts as bf16.
    """
    close: NDArray[np.bool_] = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(all="ignore"):
        for sample in (first, second):
            for bits, least_exponent in _NARROW_FORMATS:
                step = np.ldexp(1.0, np.maximum(np.frexp(sample)[1], least_exponent) - bits)
                step[sample == 0] = np.ldexp(1.0, least_exponent - bits)
                if not (sample % step).any():  # so every value fits that format
                    # Half a step, and a little more for a bf16 and an fp16 cast of one original.
                    close |= np.abs(first - second) <= 0.57 * step
    return close
