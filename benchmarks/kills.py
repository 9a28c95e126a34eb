"""SIGKILL at random moments of real training: python -m benchmarks.kills [--kills 200]"""

import argparse
import sys

from benchmarks import harness
from fixtures import crashes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    tallies = []
    for name, changes in (
        ("LoRA", {}),
        ("full", {"lora": None, "model_kwargs": {"attention_dropout": 0.1}}),
    ):
        with harness.scratch(None) as folder:
            tallies.append(
                crashes.kill_and_resume(folder, options.kills // 2, options.seed, **changes)
            )
        print(name, tallies[-1], flush=True)
    sys.exit(any(tally.identical != tally.runs for tally in tallies))


if __name__ == "__main__":
    main()
