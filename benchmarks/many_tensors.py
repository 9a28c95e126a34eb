"""`ckpt inspect` on models of very many tensors: python -m benchmarks.many_tensors"""

import json
import sys
from pathlib import Path

from benchmarks import harness
from ckpt.formats import dtypes, safetensors

_OPEN_ALL = """
import pathlib, sys, safetensors
for path in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    with safetensors.safe_open(path, "np") as file:
        [file.get_slice(name).get_shape() for name in file.keys()]
"""


def build(folder: Path, tensors: int, shards: int) -> None:
    """Named as in a mixture of experts."""
    homes = {}
    for shard in range(shards):
        file = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        names = [
            f"model.layers.{shard}.mlp.experts.{n // 2}.{('up', 'down')[n % 2]}_proj.weight"
            for n in range(tensors // shards)
        ]
        header = safetensors.encode_header((name, dtypes.BF16, (4, 4)) for name in names)
        (folder / file).write_bytes(header + b"\x01\x3c" * 16 * len(names))
        homes.update(dict.fromkeys(names, file))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    print(harness.prepare())
    print(
        "| Tensors | Shards | ckpt inspect | Only opening them with safetensors "
        "|\n|---|---|---|---|"
    )
    for tensors, shards in ((25_000, 50), (100_000, 200), (400_000, 800)):
        with harness.scratch(None) as folder:
            build(folder, tensors, shards)
            commands = {
                "ckpt": [harness.CKPT, "inspect", folder],
                "peer": [sys.executable, "-c", _OPEN_ALL, folder],
            }
            ours, peer = harness.alternate(commands, 3, folder).values()
            print(f"| {tensors:,} | {shards} | {ours} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
