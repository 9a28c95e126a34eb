"""Each command that writes a model, beside `cp -r` of what it wrote and beside its fastest peer.

python -m benchmarks.merge [ROW...] [--rounds 3] [--no-peers] [--inputs FOLDER] [--device cuda]

The usual rows need 20 GB of disk. mergekit is the peer where it can be imported.
"""

import argparse
import importlib.util
import os
import resource
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CKPT, Command, Timing


@dataclass(frozen=True)
class Row:
    title: str
    command: str  # after `ckpt`, with each input of `benchmarks.inputs` in braces
    peer: str | None  # its name, a colon, and a job of `benchmarks.peers` or a script
    target: float | None  # the most that it should take, as a multiple of the copy
    also_reads: str | None = None  # an input that the copy has to read as well


def merging(title: str, base: str, *adapters: str, target: float, has_peer: bool = True) -> Row:
    named = " ".join(f"{{{adapter}}}" for adapter in adapters)
    peer = f"PEFT: peft_merge {{output}} {{{base}}} {named}" if has_peer else None
    return Row(title, f"merge {named} --base {{{base}}}", peer, target)


KIT = "mergekit" if importlib.util.find_spec("mergekit") else "torch"
ROWS = {
    "lora-3B": merging("LoRA, 3B", "3B", "lora-3B", target=1.1),
    "lora": merging("LoRA", "1B", "lora", target=1.2),
    "dora": merging("DoRA", "1B", "dora", target=1.2),
    "nf4": merging("NF4 base", "nf4", "lora", target=1.2),
    "experts": merging("Fused experts", "moe", "lora-moe", target=1.2),
    "gptq": merging("GPTQ base", "gptq", "lora", target=1.5, has_peer=False),
    "awq": merging("AWQ base", "awq", "lora", target=1.5, has_peer=False),
    "stages": merging("Three stages", "1B", "lora", "stage2", "stage3", target=1.5),
    "consolidate": Row(
        "`consolidate` to fp32",
        "consolidate {zero} --dtype float32",
        "DeepSpeed: {zero}/zero_to_fp32.py {zero} {output} --safe_serialization",
        1.3,
    ),
    "consolidate-bf16": Row(
        "`consolidate` to bf16",
        "consolidate {zero} --dtype bfloat16",
        "DeepSpeed: {zero}/zero_to_torch.py {zero} {output} --dtype bfloat16 --safe_serialization",
        1.5,
    ),
    "convert": Row(
        "`convert` from fp32 to bf16",
        "convert {fp32} --dtype bfloat16",
        "transformers: transformers_convert {output} {fp32}",
        1.5,
    ),
    "blend": Row(
        "`blend` of two models",
        "blend {1B} {tuned}",
        f"{KIT}: {KIT}_blend {{output}} {{1B}} {{tuned}}",
        1.3,
        also_reads="tuned",
    ),
    "extract": Row(
        "`extract` of rank 64",
        "extract {tuned} --base {1B} --rank 64",
        f"{KIT}: {KIT}_extract {{output}} {{tuned}} {{1B}}",
        None,
    ),
    "lora-8B": merging("LoRA, 8B", "8B", "lora-8B", target=1.1),
}
USUAL_ROWS = [name for name in ROWS if name != "lora-8B"]


def inputs_of(row: Row) -> list[str]:
    return [word.strip("{}") for word in row.command.split() if word.startswith("{")]


def commands_of(row: Row, inputs: Path, scratch: Path, device: str) -> dict[str, Command]:
    """The commands by side. The copy's source is what ckpt wrote in the first round."""
    output, places = scratch / "output", {name: inputs / name for name in inputs_of(row)}

    def filled(line: str) -> list[str]:
        return [word.format(output=output, **places) for word in line.split()]

    on_device = ["--device", device] if row.command.startswith("merge") else []
    commands: dict[str, Command] = {"ckpt": [CKPT, *filled(row.command), *on_device, "-o", output]}
    if row.target:
        commands["cp"] = ["cp", "-r", scratch / "written", output]
    if row.also_reads:
        script = 'cat "$0"/* > /dev/null && "$@"'
        commands["cp"] = ["sh", "-c", script, inputs / row.also_reads, *commands["cp"]]
    if row.peer:
        job = filled(row.peer.partition(": ")[2])
        runner = [sys.executable] if job[0].endswith(".py") else harness.python("benchmarks.peers")
        commands["peer"] = [*runner, *job]
    return commands


def measure(row: Row, inputs: Path, scratch: Path, options: argparse.Namespace) -> str:
    commands = commands_of(row, inputs, scratch, options.device)
    output, written = scratch / "output", scratch / "written"
    # ckpt and the copy take turns, so that a slow minute of the disk hits both. A peer runs once.
    turns = ["ckpt", "cp"] * options.rounds if row.target else ["ckpt"]
    turns += ["peer"] if row.peer and options.peers else []
    runs: dict[str, list[tuple[float, int, float]]] = defaultdict(list)
    for side in turns:
        read = [written, row.also_reads] if side == "cp" else inputs_of(row)
        for name in filter(None, read):
            harness.set_cache(inputs / name, options.cold)
        before = cpu_seconds()
        runs[side].append((*harness.run_once(commands[side]), cpu_seconds() - before))
        if written.exists():
            shutil.rmtree(output)
        else:
            output.rename(written)
        os.sync()
    timed = {
        side: Timing([run[0] for run in each], max(run[1] for run in each))
        for side, each in runs.items()
    }
    ours, copy, peer = (timed.get(side) for side in ("ckpt", "cp", "peer"))
    assert ours is not None
    cells = [row.title, str(ours), f"{statistics.median(run[2] for run in runs['ckpt']):.1f} s"]
    if copy:
        cells += [str(copy).partition(",")[0], f"{ours.median / copy.median:.2f}", f"{row.target}"]
    else:
        job = harness.python("benchmarks.peers", "excess_error", written, inputs / "tuned")
        excess = float(subprocess.check_output([*job, inputs / "1B"]))
        cells += ["", f"error {excess:.2%} above the exact SVD's", "2%"]
    if row.peer and peer:
        name = row.peer.partition(":")[0]
        cells.append(f"{name}: {peer.median:.1f} s, {peer.peak_bytes / 1e9:.1f} GB")
        cells.append(f"{peer.median / ours.median:.1f}")
    else:
        cells += ["", ""]
    shutil.rmtree(written)
    return f"| {' | '.join(cells)} |"


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=USUAL_ROWS, help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cold", action="store_true", help="drop the input from the page cache")
    parser.add_argument("--scratch", type=Path, help="where to write")
    parser.add_argument("--inputs", type=Path, help="where to keep the inputs for another run")
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    rows = [ROWS[name] for name in options.rows]

    with harness.scratch(options.scratch) as scratch:
        inputs = (options.inputs or scratch).resolve()
        print(harness.prepare())
        print("| Work | ckpt | Its CPU time | `cp` | ckpt / `cp` | Target | Peer | Peer / ckpt |")
        print("|---|---|---|---|---|---|---|---|")
        for done, row in enumerate(rows, 1):
            if absent := [name for name in inputs_of(row) if not (inputs / name).exists()]:
                harness.run_once(harness.python("benchmarks.inputs", inputs, *absent))
            print(measure(row, inputs, scratch, options), flush=True)
            if not options.inputs:
                still_needed = {name for later in rows[done:] for name in inputs_of(later)}
                for name in set(inputs_of(row)) - still_needed:
                    shutil.rmtree(inputs / name)


if __name__ == "__main__":
    main()
