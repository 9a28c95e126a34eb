"""Our trainer beside transformers' Trainer: python -m benchmarks.train [--rounds 3]"""

import argparse
import contextlib
import dataclasses
import itertools
import shutil
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
import transformers

import ckpt_trainer
from benchmarks import harness
from ckpt.store import manifest
from ckpt_trainer.loop import Loop
from ckpt_trainer.saving.saver import Saver
from fixtures import tiny, training

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
SHARED = {"per_device_train_batch_size": 2, "max_steps": 11, "save_steps": 7, "learning_rate": 1e-4}
LENGTH = 64


class FirstStep(Exception):
    pass


@contextlib.contextmanager
def timed(owner: Any, method: str, seconds: list[float]) -> Iterator[None]:
    real = getattr(owner, method)

    def call(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = real(*arguments, **options)
        seconds.append(time.perf_counter() - started)
        return result

    with mock.patch.object(owner, method, call):
        yield


def their_trainer(
    model: str, out: Path, rows: Any, on_step: Any, lora: bool = True, **settings: Any
) -> Any:
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    quiet = {
        "report_to": [],
        "disable_tqdm": True,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    trainer = transformers.Trainer(
        peft.get_peft_model(loaded, peft.LoraConfig(**LORA)) if lora else loaded,
        transformers.TrainingArguments(str(out), **settings, **quiet),
        train_dataset=rows,
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        data_collator=transformers.default_data_collator,
        callbacks=[Watch()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def speed(folder: Path, lora: bool, rounds: int) -> None:
    """From the end of the first step: up to the first save, and on to the last step."""
    texts = [
        f"Sample {n}. " + "The quick brown fox jumps over the lazy dog. " * 12 for n in range(32)
    ]
    data = training.write_jsonl(folder / "text.jsonl", [{"text": text} for text in texts])
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(texts).input_ids
    rows = [{"input_ids": each[:LENGTH], "labels": each[:LENGTH]} for each in ids]
    config = {
        "model_name_or_path": MODEL,
        "train_file": data,
        "output_dir": folder / "out",
        **SHARED,
    }
    config |= {"max_length": LENGTH, "lora": LORA if lora else None}
    rates: dict[str, list[float]] = {"ours": [], "theirs": []}
    with_save: dict[str, list[float]] = {"ours": [], "theirs": []}
    pauses: dict[str, list[float]] = {"ours": [], "theirs": []}
    for _, who in itertools.product(range(rounds), rates):
        ends: list[float] = []
        if who == "ours":
            starts, waits = [], []
            with timed(Saver, "start", starts), timed(Loop, "_finish_save", waits):
                ckpt_trainer.train(
                    config,
                    on_event=lambda e, t=ends: e.kind == "step" and t.append(time.perf_counter()),
                )
            # The last wait is for the end of the run, when there is nothing left to pause.
            pauses[who].append((sum(starts) + sum(waits[:-1])) / len(starts))
        else:
            saves: list[float] = []
            trainer = their_trainer(
                MODEL,
                folder / "out",
                rows,
                lambda t=ends: t.append(time.perf_counter()),
                lora,
                **SHARED,
            )
            with timed(transformers.Trainer, "_save_checkpoint", saves):
                trainer.train()
            pauses[who].append(statistics.mean(saves))
            del trainer
        for measured, steps in ((rates, SHARED["save_steps"]), (with_save, len(ends))):
            measured[who].append((steps - 1) * 2 * LENGTH / (ends[steps - 1] - ends[0]))
        shutil.rmtree(folder / "out")
    for label, measured, unit in (
        ("tokens a second", rates, 1),
        ("the same, with a save in ten steps", with_save, 1),
        ("pause for a save, ms", pauses, 1000),
    ):
        ours, theirs = (statistics.median(values) * unit for values in measured.values())
        print(
            f"| {'LoRA' if lora else 'Full'}: {label} | {ours:.0f} | {theirs:.0f} | "
            f"{ours / theirs:.2f} |",
            flush=True,
        )


def resume_time(folder: Path, rounds: int) -> None:
    """Each side's recorded position is set by hand, in place of training on a million samples."""
    count, base = 1_000_100, str(tiny.save_base(folder / "tiny"))
    data = training.write_jsonl(folder / "many.jsonl", [{"text": str(n)} for n in range(count)])
    shared = {"per_device_train_batch_size": 10, "save_steps": 1}
    config = {
        "model_name_or_path": base,
        "train_file": data,
        "output_dir": folder / "ours",
        "lora": LORA,
    }
    saved = Path(ckpt_trainer.train({**config, **shared, "max_steps": 1}).checkpoint)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * count
    their_trainer(base, folder / "theirs", rows, lambda: None, max_steps=1, **shared).train()

    def stop(event: Any = None) -> None:
        if event is None or event.kind == "step":
            raise FirstStep

    def ours() -> None:
        ckpt_trainer.resume(folder / "ours", f"max_steps={count // 10}", on_event=stop)

    def theirs() -> None:
        trainer = their_trainer(
            base, folder / "theirs", rows, stop, max_steps=count // 10, **shared
        )
        trainer.train(resume_from_checkpoint=True)

    for position in (1_000, 1_000_000):
        recorded = manifest.read(saved)
        moved = dataclasses.replace(recorded.training, samples=position, step=position // 10)
        (saved / "ckpt.json").write_bytes(dataclasses.replace(recorded, training=moved).encode())
        tiny.edit_json(
            folder / "theirs/checkpoint-1/trainer_state.json", global_step=position // 10
        )
        seconds: dict[Any, list[float]] = {ours: [], theirs: []}
        for _, resume in itertools.product(range(rounds), seconds):
            started = time.perf_counter()
            with contextlib.suppress(FirstStep):
                resume()
            seconds[resume].append(time.perf_counter() - started)
        first, second = map(statistics.median, seconds.values())
        print(
            f"| Seconds to the first step from sample {position:,} | {first:.2f} | {second:.2f} | "
            f"{first / second:.2f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=["lora", "full", "resume"])
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{harness.prepare()}\n| | ckpt | Trainer | Ratio |\n|---|---|---|---|")
    with harness.scratch(None) as folder:
        for part in options.parts:
            if part == "resume":
                resume_time(folder, options.rounds)
            else:
                speed(folder, part == "lora", options.rounds)


if __name__ == "__main__":
    main()
