"""`ckpt consolidate` on a 1B model in each format, and `merge --no-cache`, beside a copy.

python -m benchmarks.shard_formats [--only NAME...] [--rounds 1] [--scratch FOLDER]
"""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT
from fixtures import stand_in_hub

FORMATS = ("verl", "dcp-columns", "dcp-safetensors", "universal", "lightning")


def size_bytes(folder: Path) -> int:
    return sum(p.stat().st_size for p in folder.rglob("*") if p.is_file() and not p.is_symlink())


def consolidate(name: str, folder: Path, rounds: int) -> None:
    base, save, output = folder / "base", folder / "save", folder / "output"
    subprocess.run(harness.python("benchmarks.shard_saves", name, base, save), check=True)
    commands = {
        "ckpt": [CKPT, "consolidate", save, "--dtype", "float32", "-o", output],
        "copy": ["cp", "-r", save / "zero" if name == "universal" else save, output],
    }
    ours, copy = harness.alternate(commands, rounds, save, output).values()
    print(f"| {name} | {ours} | {copy} | {ours.median / copy.median:.2f} |", flush=True)
    shutil.rmtree(save)


def merge_from_the_hub(name: str, folder: Path) -> None:
    """Against a Hub on loopback that answers after 50 ms, and cuts one reply in twenty."""
    base, cache, output = folder / name, folder / "cache", folder / "output"
    with stand_in_hub.serving(stand_in_hub.Hub([base], cuts_every=20, delay_seconds=0.05)) as hub:
        os.environ.update(HF_ENDPOINT=hub.endpoint, HF_HUB_CACHE=str(cache), HF_TOKEN="hf_made_up")
        os.environ["NO_PROXY"] = "127.0.0.1,localhost"
        merge = [CKPT, "merge", folder / "adapter", "--base"]
        seconds, peak = harness.run_once([*merge, stand_in_hub.REPO, "--no-cache", "-o", output])
    harness.run_once([*merge, base, "-o", folder / "local"])
    for file in output.glob("*.safetensors"):
        subprocess.run(["cmp", file, folder / "local" / file.name], check=True)
    print(
        f"\n{name}: --no-cache gave the local merge's bytes in {seconds:.1f} s and "
        f"{peak / 1e6:,.0f} MB. It moved {hub.weight_bytes / size_bytes(base):.3f} times the base "
        f"in {hub.weight_requests:,} requests, and cached {size_bytes(cache):,} bytes."
    )
    for made in (cache, output, folder / "local"):
        shutil.rmtree(made)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*FORMATS, "hub"], default=[*FORMATS, "hub"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scratch", type=Path, help="needs 15 GB free")
    options = parser.parse_args()
    print(harness.prepare())
    print("| Format | ckpt consolidate | Copying as many bytes | Ratio |\n|---|---|---|---|")
    with harness.scratch(options.scratch) as folder:
        subprocess.run(harness.python("benchmarks.llama", "1B", folder), check=True)
        for name in filter(options.only.__contains__, FORMATS):
            consolidate(name, folder, options.rounds)
        if "hub" in options.only:
            subprocess.run(harness.python("benchmarks.quantized_bases", "gptq", folder), check=True)
            for name in ("base", "gptq"):
                merge_from_the_hub(name, folder)


if __name__ == "__main__":
    main()
