"""`ckpt merge --verify` beside a script that loads both models and compares their logits.

python -m benchmarks.verify [--sizes 1B 3B 8B] [--rounds 1] [--scratch FOLDER]

It fails if verifying a model of up to 3B parameters takes more than 3 GB.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT

PROMPT = "Why is the sky blue?"
LIMIT_BYTES = {"1B": 3e9, "3B": 3e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["3B"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch", type=Path, help="needs 20 GB free for 3B")
    options = parser.parse_args()

    print(harness.prepare())
    print("| Base | ckpt merge --verify | Loading both | Memory, loading / ckpt | Time |")
    print("|---|---|---|---|---|")
    for size in options.sizes:
        with harness.scratch(options.scratch) as folder:
            inputs, output = folder / "inputs", folder / "output"
            base, adapter, merged = inputs / "base", inputs / "adapter", inputs / "merged"
            subprocess.run(harness.python("benchmarks.llama", size, inputs, "--text"), check=True)
            harness.run_once([CKPT, "merge", adapter, "-o", merged])
            commands = {
                "ckpt": [CKPT, "merge", adapter, "-o", output, "--verify", "--prompt", PROMPT],
                "peer": harness.python("benchmarks.peft_compare", base, adapter, merged, PROMPT),
            }
            ours, peer = harness.alternate(commands, options.rounds, inputs, output).values()
            ratios = f"{peer.peak_bytes / ours.peak_bytes:.1f} | {peer.median / ours.median:.2f}"
            print(f"| {size} | {ours} | {peer} | {ratios} |", flush=True)
            if ours.peak_bytes > LIMIT_BYTES.get(size, float("inf")):
                sys.exit(f"Verifying {size} took more than {LIMIT_BYTES[size] / 1e9:g} GB.")


if __name__ == "__main__":
    main()
