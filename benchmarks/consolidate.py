"""`ckpt consolidate` beside DeepSpeed's own scripts, on real ZeRO-3 checkpoints.

python -m benchmarks.consolidate [--layers 15 76] [--rounds 5] [--cold] [--scratch FOLDER]
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="*", type=int, default=[15, 76], help="15 make 258M")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache")
    parser.add_argument("--scratch", type=Path, help="needs 20 GB free")
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"

    print(harness.prepare())
    print(
        "| Layers | Output | ckpt consolidate | DeepSpeed's script | Ratio | Copying as many "
        "bytes |"
    )
    print("|---|---|---|---|---|---|")
    for layers in options.layers:
        with harness.scratch(options.scratch) as folder:
            save, output = folder / "save", folder / "output"
            subprocess.run(
                harness.python("benchmarks.zero_save", "real", layers, save),
                check=True,
                stdout=subprocess.DEVNULL,
            )
            scripts = {
                "float32": [save / "zero_to_fp32.py"],
                "bfloat16": [save / "zero_to_torch.py", "--dtype", "bfloat16"],
            }
            for dtype, script in scripts.items():
                commands = {
                    "ckpt": [CKPT, "consolidate", save, "--dtype", dtype, "-o", output],
                    "peer": [sys.executable, *script, save, output, "--safe_serialization"],
                }
                # The floor: as many bytes, copied and synced.
                size = json.loads(
                    subprocess.check_output([*commands["ckpt"], "--dry-run", "--json"])
                )["size_bytes"]
                commands["copy"] = harness.python("benchmarks.copy_bytes", save, output, size)
                timed = harness.alternate(commands, options.rounds, save, output, options.cold)
                ours, peer, copy = timed.values()
                ratio = peer.median / ours.median
                print(
                    f"| {layers} | {dtype} | {ours} | {peer} | {ratio:.1f} | {copy} |", flush=True
                )

    print("\n| Ranks | ckpt inspect, with 128 descriptors |\n|---|---|")
    for ranks in (64, 128, 256):
        with harness.scratch(options.scratch) as folder:
            subprocess.run(
                harness.python("benchmarks.zero_save", "synthetic", ranks, folder / "save"),
                check=True,
            )
            limited = [
                "sh",
                "-c",
                'ulimit -n 128; exec "$@"',
                "sh",
                CKPT,
                "inspect",
                folder / "save",
            ]
            (timing,) = harness.alternate({"": limited}, 3, folder).values()
            print(f"| {ranks} | {timing} |", flush=True)


if __name__ == "__main__":
    main()
