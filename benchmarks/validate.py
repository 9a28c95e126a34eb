"""`ckpt validate` beside `cat`: python -m benchmarks.validate [--size 3B] [--cold]"""

import argparse
import subprocess
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="3B")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache")
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()

    print(harness.prepare())
    print("| Input | ckpt validate | GB/s | cat | ckpt / cat |\n|---|---|---|---|---|")
    with harness.scratch(options.scratch) as folder:
        subprocess.run(harness.python("benchmarks.llama", options.size, folder), check=True)
        harness.run_once([CKPT, "merge", folder / "adapter", "-o", folder / "merged"])
        for name, label in (("base", "no manifest"), ("merged", "with hashes")):
            model = folder / name
            read = ["sh", "-c", 'cat "$0"/*.safetensors > /dev/null', model]
            commands = {"ckpt": [CKPT, "validate", model], "cat": read}
            timed = harness.alternate(commands, options.rounds, model, cold=options.cold)
            ours, cat = timed.values()
            speed = sum(file.stat().st_size for file in model.iterdir()) / ours.median / 1e9
            print(
                f"| {options.size}, {label} | {ours} | {speed:.1f} | {cat} | "
                f"{ours.median / cat.median:.2f} |"
            )


if __name__ == "__main__":
    main()
