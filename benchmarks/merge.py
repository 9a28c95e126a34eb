"""`ckpt merge` beside PEFT's merge_and_unload and `cp -r`; and `ckpt inspect`.

python -m benchmarks.merge [--sizes 1B 3B 8B] [--rounds 5] [--device cuda] [--scratch FOLDER]
"""

import argparse
import subprocess
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=["1B", "3B", "8B"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache")
    parser.add_argument("--scratch", type=Path, help="needs 35 GB free for 8B")
    options = parser.parse_args()

    print(harness.prepare())
    print("| Base | ckpt merge | PEFT | cp -r | PEFT / ckpt | ckpt / cp | ckpt inspect |")
    print("|---|---|---|---|---|---|---|")
    for size in options.sizes:
        with harness.scratch(options.scratch) as folder:
            inputs, output = folder / "inputs", folder / "output"
            base, adapter = inputs / "base", inputs / "adapter"
            subprocess.run(harness.python("benchmarks.llama", size, inputs), check=True)
            commands = {
                "ckpt": [CKPT, "merge", adapter, "-o", output, "--device", options.device],
                "peft": harness.python("benchmarks.peft_merge", base, adapter, output),
                "cp": ["cp", "-r", base, output],
            }
            timed = harness.alternate(commands, options.rounds, inputs, output, options.cold)
            ours, peft, copy = timed.values()
            (looked,) = harness.alternate({"": [CKPT, "inspect", base]}, 9, adapter).values()
            ratios = f"{peft.median / ours.median:.2f} | {ours.median / copy.median:.2f}"
            print(f"| {size} | {ours} | {peft} | {copy} | {ratios} | {looked} |", flush=True)


if __name__ == "__main__":
    main()
