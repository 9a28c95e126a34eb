"""The GPU tests and benchmarks on this machine, as a report to paste: make test-gpu"""

import platform
import subprocess
import sys
from importlib import metadata

import torch

from benchmarks.harness import python

_LIBRARIES = ("ckpt-toolkit", "torch", "transformers", "peft", "deepspeed")
_PARTS = {
    "Tests": python("pytest", "-q", "-m", "gpu", "--tb=line", "-rf", "--disable-warnings"),
    "Estimates": python("benchmarks.estimate", "--parts", "gpu"),
    "Merging": python("benchmarks.merge", "lora", "--device", "cuda"),
}
_SHOWN_LINES = 25


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU. `make test-simulated-gpu` needs none.")
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = (f"{d.name} {d.version}" for n in _LIBRARIES for d in metadata.distributions(name=n))
    print(f"# ckpt on {len(cards)} x {cards[0]}\n")
    print(f"CUDA {torch.version.cuda}, {platform.system()}, Python {platform.python_version()}")
    print(", ".join(dict.fromkeys(versions)), flush=True)
    failures = 0
    for title in sys.argv[1:] or _PARTS:
        done = subprocess.run(_PARTS[title], capture_output=True, text=True, check=False)
        failures += bool(done.returncode)
        lines = (done.stdout + (done.stderr if done.returncode else "")).strip().splitlines()
        print(f"\n## {title}: {'FAILED' if done.returncode else 'done'}\n")
        print("\n".join(lines[-_SHOWN_LINES:]), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
