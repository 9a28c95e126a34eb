"""Writes quantized copies of `benchmarks.llama`'s base, and measures how fast they decode.

python -m benchmarks.quantized_bases SCHEME FOLDER   # FOLDER/base becomes FOLDER/SCHEME
python -m benchmarks.quantized_bases                 # CPU time of each decoder

The codes are random, since decoding takes as long whatever they are.
"""

import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from ckpt.engine.devices import Cpu
from ckpt.formats import quantized, weights
from ckpt.formats.quantized.rounding import NF4, rounded_to_nf4
from ckpt.formats.tensor import LazyTensor

Parts = dict[str, torch.Tensor]
GROUP = 128


def _codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    words = torch.empty(math.prod(shape) * dtype.itemsize // 8, dtype=torch.int64)
    return words.random_(-(2**63), None).view(dtype).view(shape)


def _scales(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return (0.004 + 0.002 * torch.rand(shape)).to(dtype)


def _nf4(rows: int, columns: int) -> Parts:
    """With double quantization, as most that are published."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [rows, columns]}
    state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.05}
    described = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return {
        "weight": _codes(torch.uint8, rows * columns // 2, 1),
        "weight.absmax": _codes(torch.uint8, rows * columns // 64),
        "weight.quant_map": torch.tensor(NF4),
        "weight.nested_absmax": _scales(torch.float32, rows * columns // 64 // 256),
        "weight.nested_quant_map": torch.linspace(-1, 1, 256),
        "weight.quant_state.bitsandbytes__nf4": described,
    }


def _awq(rows: int, columns: int) -> Parts:
    return {
        "qweight": _codes(torch.int32, columns, rows // 8),
        "qzeros": _codes(torch.int32, columns // GROUP, rows // 8),
        "scales": _scales(torch.float16, columns // GROUP, rows),
    }


def _gptq(rows: int, columns: int) -> Parts:
    parts = _awq(rows, columns)
    groups = torch.arange(columns, dtype=torch.int32) // GROUP
    return parts | {"qweight": parts["qweight"].view(columns // 8, rows), "g_idx": groups}


def _gptq_act_order(rows: int, columns: int) -> Parts:
    return _gptq(rows, columns) | {"g_idx": torch.randperm(columns, dtype=torch.int32) // GROUP}


def _compressed(rows: int, columns: int) -> Parts:
    return {
        "weight_packed": _codes(torch.int32, rows, columns // 8),
        "weight_shape": torch.tensor([rows, columns]),
        "weight_scale": _scales(torch.bfloat16, rows, columns // GROUP),
    }


_FOUR_BITS = {"bits": 4, "group_size": GROUP}
_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
# The parts of a matrix, the dtype that such models usually have, and their settings.
SCHEMES: dict[str, tuple[Callable[[int, int], Parts], torch.dtype, dict[str, Any]]] = {
    "nf4": (_nf4, torch.bfloat16, {"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "gptq": (_gptq, torch.float16, {"quant_method": "gptq", **_FOUR_BITS}),
    "gptq-act-order": (
        _gptq_act_order,
        torch.float16,
        {"quant_method": "gptq", "desc_act": True, **_FOUR_BITS},
    ),
    "awq": (_awq, torch.float16, {"quant_method": "awq", "version": "gemm", **_FOUR_BITS}),
    "compressed-tensors": (
        _compressed,
        torch.bfloat16,
        {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
        },
    ),
}


def build(scheme: str, folder: Path) -> Path:
    """Write `folder/base` again as `folder/scheme`. Its merge is as large as the plain base.

    Merge with `ckpt merge FOLDER/adapter --base FOLDER/SCHEME`.
    """
    encode, dtype, settings = SCHEMES[scheme]
    base, target, stored = folder / "base", folder / scheme, {}
    torch.manual_seed(0)
    for file in sorted(base.glob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 (it is no dict)
                if name.endswith("_proj.weight"):
                    parts = encode(*opened.get_slice(name).get_shape())
                    stored.update({name.removesuffix("weight") + k: t for k, t in parts.items()})
                else:
                    stored[name] = opened.get_tensor(name).to(dtype)
    target.mkdir()
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    config |= {"quantization_config": settings, "dtype": str(dtype).removeprefix("torch.")}
    (target / "config.json").write_text(json.dumps(config))
    return target


def cpu_seconds_per_gb(matrices: list[LazyTensor]) -> float:
    """Read as the executor does. A thread's CPU time means much the same on a busy machine."""
    buffer, rounds = Cpu().allocate(Cpu.block_bytes), []
    for _ in range(3):
        started = time.thread_time()
        for matrix in matrices:
            for start in range(0, matrix.size_bytes, len(buffer)):
                matrix.read_into(buffer[: matrix.size_bytes - start], start)
        rounds.append(time.thread_time() - started)
    return min(rounds) / sum(matrix.size_bytes for matrix in matrices) * 1e9


def main() -> None:
    shapes = [(8192, 2048), (8192, 2048), (2048, 8192), (2048, 2048)]  # of a 1B model's layer
    with tempfile.TemporaryDirectory() as scratch:
        plain = {f"m{n}_proj.weight": torch.randn(s).bfloat16() for n, s in enumerate(shapes)}
        base = Path(scratch, "base")
        base.mkdir()
        save_file(plain | {"norm.weight": torch.ones(8)}, base / "model.safetensors")
        (base / "config.json").write_text("{}")
        stored = weights.read(base / "model.safetensors")
        cases = {"plain": [stored[name] for name in plain]}
        cases["rounding to NF4"] = [rounded_to_nf4(t, 64, t.dtype) for t in cases["plain"]]
        for scheme, (_, _, settings) in SCHEMES.items():
            stored = weights.read(build(scheme, Path(scratch)) / "model.safetensors")
            dense = quantized.dequantize(scheme, stored, settings).tensors
            cases[scheme] = [dense[name] for name in plain]
        print(
            "| Reading | CPU seconds for each GB of output | Against plain weights |\n|---|---|---|"
        )
        costs = {name: cpu_seconds_per_gb(matrices) for name, matrices in cases.items()}
        for name, cost in costs.items():
            print(f"| {name} | {cost:.2f} | {cost / costs['plain']:.1f} |")


if __name__ == "__main__":
    if sys.argv[1:]:
        build(sys.argv[1], Path(sys.argv[2]))
    else:
        main()
