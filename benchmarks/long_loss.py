"""A LoRA step on 4,096 tokens and a vocabulary of 150,000: python -m benchmarks.long_loss"""

import itertools
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness

LENGTH, STEPS = 4096, 3


def train(who: str, folder: Path) -> None:
    """In a process of its own. Prints the seconds of a step after the first, and the peak RSS."""
    import ckpt_trainer
    from benchmarks.train import LORA, their_trainer
    from ckpt.engine.devices import peak_memory_bytes

    ends, model, out = [], str(folder / "model"), folder / "out"
    shared = {"per_device_train_batch_size": 1, "max_steps": STEPS}
    if who == "ckpt":
        config = {"model_name_or_path": model, "train_file": folder / "data.jsonl", "lora": LORA}
        ckpt_trainer.train(
            {**config, "output_dir": out, "max_length": LENGTH, **shared},
            on_event=lambda event: event.kind == "step" and ends.append(time.perf_counter()),
        )
    else:
        rows = [{"input_ids": [64] * LENGTH, "labels": [64] * LENGTH}] * STEPS
        their_trainer(model, out, rows, lambda: ends.append(time.perf_counter()), **shared).train()
    shutil.rmtree(out)
    print((ends[-1] - ends[0]) / (STEPS - 1), peak_memory_bytes())


def main() -> None:
    from fixtures import tiny, training

    print(f"{harness.prepare()}\n| | Seconds a step | Peak RSS, MB |\n|---|---|---|")
    with harness.scratch(None) as folder:
        sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
        tiny.save_base(folder / "model", "qwen2", vocab_size=150_000, **sizes)
        training.write_jsonl(folder / "data.jsonl", [{"text": "a" * LENGTH}] * STEPS)
        measured = {"ckpt": [], "Trainer": []}
        for _, who in itertools.product(range(2), measured):
            printed = subprocess.check_output(harness.python("benchmarks.long_loss", who, folder))
            measured[who].append([float(each) for each in printed.split()[-2:]])
    for who, rounds in measured.items():
        seconds, peak = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {who} | {seconds:.1f} | {peak / 1e6:,.0f} |")


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2])) if sys.argv[1:] else main()
