"""Steps on images and with QLoRA, beside transformers' Trainer: python -m benchmarks.train_kinds

Each run has a process of its own, whose peak is the memory. The speed leaves out the first step.
"""

import argparse
import itertools
import json
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness

MODELS = {
    "images": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "qlora": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
SHARED = {"per_device_train_batch_size": 2, "max_steps": 4, "learning_rate": 1e-4}
LORA = {"r": 16, "lora_alpha": 32, "task_type": "CAUSAL_LM"}
ONE_TILE = {"do_image_splitting": False}
QUESTION = "What does this show?"


def answer(number: int) -> str:
    return f"Sample {number}." + " The quick brown fox jumps over the lazy dog." * 8


def write_data(folder: Path, kind: str) -> None:
    from fixtures import training, vision

    rows = []
    for number in range(SHARED["per_device_train_batch_size"] * SHARED["max_steps"]):
        rows.append({"prompt": QUESTION, "response": answer(number)})
        if kind == "images":
            vision.picture(number, (1280, 960)).save(folder / f"{number}.jpg")
            rows[-1] |= {"prompt": f"<image>{QUESTION}", "images": [f"{number}.jpg"]}
    training.write_jsonl(folder / "data.jsonl", rows)


def ours(folder: Path, kind: str, on_step: Callable[[], None]) -> None:
    import ckpt_trainer

    config = {"model_name_or_path": MODELS[kind], "train_file": folder / "data.jsonl", **SHARED}
    config |= {"processor_kwargs": ONE_TILE} if kind == "images" else {"load_in_4bit": True}
    config |= {"output_dir": folder / "out", "lora": LORA}
    ckpt_trainer.train(config, on_event=lambda event: event.kind == "step" and on_step())


def theirs(folder: Path, kind: str, on_step: Callable[[], None]) -> None:
    """The usual script: a collator that runs the processor, and labels on the answer."""
    import peft
    import torch
    import transformers
    from PIL import Image

    from ckpt.formats.bitsandbytes_import import import_bitsandbytes

    import_bitsandbytes()
    name = MODELS[kind]
    if kind == "images":
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(name, **ONE_TILE)
        tokenizer, targets = processor.tokenizer, r"model\.text_model\..*_proj"
    else:
        rounding = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, quantization_config=rounding
        )
        processor = tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        targets = "all-linear"

    def collate(rows: list[dict[str, Any]]) -> Any:
        chats = []
        for row in rows:
            said: list[Any] = [QUESTION, row["response"]]
            if kind == "images":
                said = [[{"type": "text", "text": text}] for text in said]
                said[0].insert(0, {"type": "image", "image": Image.open(folder / row["images"][0])})
            chats.append(
                [{"role": "user", "content": said[0]}, {"role": "assistant", "content": said[1]}]
            )
        batch = processor.apply_chat_template(
            chats, tokenize=True, return_dict=True, return_tensors="pt"
        )
        batch["labels"] = batch["input_ids"].clone()  # the rows are equally long
        batch["labels"][:, : -len(tokenizer(answer(0)).input_ids) - 2] = -100
        return batch

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            on_step()

    plain = {"remove_unused_columns": False, "dataloader_pin_memory": torch.cuda.is_available()}
    transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(**LORA, target_modules=targets)),
        transformers.TrainingArguments(str(folder / "out"), report_to=[], **SHARED, **plain),
        train_dataset=list(map(json.loads, (folder / "data.jsonl").read_text().splitlines())),
        data_collator=collate,
        callbacks=[Watch()],
    ).train()


def run_one(what: str, folder: Path, kind: str) -> None:
    if what == "data":
        write_data(folder, kind)
        return
    ends: list[tuple[float, float]] = []
    train = {"ours": ours, "theirs": theirs}[what]
    train(folder, kind, lambda: ends.append((time.perf_counter(), time.process_time())))
    steps = [
        (last - first) / (len(ends) - 1) for first, last in zip(ends[0], ends[-1], strict=True)
    ]
    (folder / "seconds").write_text(json.dumps(steps))


def compare(kind: str, rounds: int) -> None:
    measured: dict[str, list[list[float]]] = {"ours": [], "theirs": []}
    with harness.scratch(None) as folder:

        def start(what: str) -> int:
            command = harness.python("benchmarks.train_kinds", "--one", what, folder, kind)
            return harness.run_once(command)[1]

        start("data")
        for _, who in itertools.product(range(rounds), measured):
            megabytes = start(who) / 1e6
            measured[who].append([*json.loads((folder / "seconds").read_text()), megabytes])
            shutil.rmtree(folder / "out")
    for index, label in enumerate(("seconds a step", "CPU seconds a step", "peak memory, MB")):
        first, second = (
            statistics.median(run[index] for run in runs) for runs in measured.values()
        )
        print(
            f"| {kind}: {label} | {first:.4g} | {second:.4g} | {first / second:.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--parts", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        what, folder, kind = options.one
        run_one(what, Path(folder), kind)
        return
    print(f"{harness.prepare()}\n| | ckpt | Trainer | Ratio |\n|---|---|---|---|")
    for kind in options.parts:
        compare(kind, options.rounds)


if __name__ == "__main__":
    main()
