"""`ckpt inspect` on ZeRO-3 checkpoints of more ranks than it may open files.

python -m benchmarks.consolidate [--scratch FOLDER]

`benchmarks.merge` has the speed of `ckpt consolidate`.
"""

import argparse
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()

    print(harness.prepare())
    print("| Ranks | ckpt inspect, with 128 descriptors |\n|---|---|")
    for ranks in (64, 128, 256):
        with harness.scratch(options.scratch) as folder:
            save = folder / "save"
            harness.run_once(harness.python("benchmarks.zero_save", ranks, save))
            limited = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", CKPT, "inspect", save]
            (timing,) = harness.alternate({"": limited}, 3, folder).values()
            print(f"| {ranks} | {timing} |", flush=True)


if __name__ == "__main__":
    main()
