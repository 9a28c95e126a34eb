"""`ckpt estimate` beside the measured peak of real runs: python -m benchmarks.estimate"""

import argparse
import functools
import itertools
import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers

import ckpt_trainer
from benchmarks import harness
from ckpt import CkptError
from fixtures import gpu_runs, memory, processes, reports, simulated_gpu, tiny, training

_SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 16000}
_LONG = {"max_position_embeddings": 2048}
MODELS = {
    "llama": _SIZES,
    "qwen2": _SIZES | {"tie_word_embeddings": True},
    "gemma3": _SIZES | {"num_hidden_layers": 12, "head_dim": 64, "sliding_window": 128},
    "gpt2": {"n_embd": 256, "n_layer": 8, "vocab_size": 16000},
    "neox": _SIZES | _LONG,
    "mixtral": _SIZES | {"num_hidden_layers": 4},
}
_LORA = {"lora": {"lora_dropout": 0.05}}
VARIANTS = [
    {"max_length": 256, "per_device_train_batch_size": 4},
    {"max_length": 1024, "gradient_checkpointing": True, "gradient_accumulation_steps": 2},
    {"max_length": 512, "attn_implementation": "eager", **_LORA},
    {"max_length": 1024, "gradient_checkpointing": True, **_LORA},
]
IN_16_BITS = [{"max_length": 128, "bf16": True}, {"max_length": 256, "bf16": True, **_LORA}]
_SHORT, _LONGER = {"max_length": 8}, {"max_length": 128}
GPU_VARIANTS = {
    "All, fp32, short": _SHORT,
    "All, bf16, short": {**_SHORT, "bf16": True},
    "All, fp16, long, 2 passes": {**_LONGER, "fp16": True, "gradient_accumulation_steps": 2},
    "LoRA, fp32, long": {**_LONGER, "lora": {}},
    "LoRA, bf16, short": {**_SHORT, "lora": {}, "bf16": True},
    "LoRA, fp16, long, checkpointing": {
        **_LONGER,
        "lora": {},
        "fp16": True,
        "gradient_checkpointing": True,
    },
}
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


def accuracy(folder: Path) -> None:
    data = training.write_jsonl(folder / "data.jsonl", [{"text": "abc " * 600}] * 16)
    models = {}
    for kind, sizes in MODELS.items():
        models[kind] = tiny.save_base(folder / kind, kind, **sizes)
        tiny.tokenizer().save_pretrained(models[kind])
    cases = [
        *itertools.product(models, VARIANTS),
        *itertools.product(["llama", "gpt2"], IN_16_BITS),
    ]
    models["SmolLM2-135M"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    cases += [("SmolLM2-135M", {"max_length": 256, **_LORA}), ("SmolLM2-135M", {"max_length": 128})]
    print("| Model | Trains | Tokens | Other settings | Estimate, MB | Measured | Error |")
    print("|---|---|---|---|---|---|---|")
    for kind, changes in cases:
        config = {"model_name_or_path": models[kind], "train_file": data, "max_steps": 2}
        config |= {"output_dir": folder / "run", "use_cpu": not torch.cuda.is_available()}
        config |= {"per_device_train_batch_size": 1, **changes}
        if kind == "mixtral" and "lora" in changes:
            config["lora"] = {}  # PEFT has no dropout for experts
        estimate = ckpt_trainer.estimate(config)
        measured = memory.peak_of_a_step(config)
        shutil.rmtree(folder / "run")
        others = {
            "checkpointing": "gradient_checkpointing" in changes,
            "2 passes": "gradient_accumulation_steps" in changes,
            "eager": "attn_implementation" in changes,
            "bf16": "bf16" in changes,
            "by formula": estimate.method == "formula",
        }
        print(
            f"| {kind} | {'LoRA' if 'lora' in changes else 'all'} | {estimate.batch_size} x "
            f"{estimate.length} | {', '.join(name for name, on in others.items() if on)} | "
            f"{estimate.gpu_bytes / 1e6:,.0f} | {measured / 1e6:,.0f} | "
            f"{estimate.gpu_bytes / measured - 1:+.1%} |",
            flush=True,
        )


def on_gpus(folder: Path, only: str = "") -> None:
    """Whole runs under each strategy. On the simulator, each is capped at its estimate + 3%."""
    is_simulated = simulated_gpu.LIBRARY in os.environ
    # On real hardware, cuBLAS's workspaces would outweigh a small model.
    sizes = {"width": 96, "layers": 2} if is_simulated else {"width": 1024, "layers": 8}
    shared = gpu_runs.measurable(folder / "gpu", **sizes)
    print(f"\n| Strategy | {' | '.join(GPU_VARIANTS)} |")
    print("|---" * (len(GPU_VARIANTS) + 1) + "|")
    for name, (ranks, settings) in gpu_runs.STRATEGIES.items():
        if only not in name:
            continue
        if ranks > torch.cuda.device_count() or (settings and not find_spec("deepspeed")):
            continue
        cells = []
        for changes in GPU_VARIANTS.values():
            config = {**shared, **settings, **changes, "output_dir": folder / "run"}
            estimate = ckpt_trainer.estimate(config, gpus=f"{ranks}x80GB").gpu_bytes
            try:
                done = processes.on_gpus(
                    ranks, gpu_runs.train, config, SIM_BYTES=int(1.03 * estimate)
                )
                peak = max(each["peak"] for each in done)
                cells.append(f"{peak / 1e6:,.1f} MB, {estimate / peak - 1:+.1%}")
            except CkptError as error:
                cells.append(error.code)
            shutil.rmtree(folder / "run", ignore_errors=True)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def reported(folder: Path) -> None:
    print(
        "\n| Model | GPUs | Settings | Ran | Verdict | GiB a GPU | Host | Assuming |\n"
        + "|---" * 8
        + "|"
    )
    models = {name: reports.save_config(folder / name, name) for name in reports.CONFIGS}
    for name, gpus, settings, ran in reports.OUTCOMES:
        found = ckpt_trainer.estimate(models[name], *settings.split(), gpus=gpus)
        sizes = f"{found.gpu_bytes / 2**30:.1f} | {found.host_bytes / 2**30:.0f}"
        verdict = f"{found.verdict} | {sizes} | {' '.join(found.assumptions)}"
        print(f"| {name} | {gpus} | {settings} | {ran} | {verdict} |")


def speed(folder: Path) -> None:
    transformers.LlamaConfig(**LLAMA_70B).save_pretrained(folder / "70b")
    estimate = [harness.CKPT, "estimate", folder / "70b", "bf16=true"]
    commands = {
        "70B": estimate,
        "70B, with advice for 8x80GB": [*estimate, "--gpus", "8x80GB"],
        "70B with a LoRA, with advice for 4x48GB": [*estimate, "lora.r=16", "--gpus", "4x48GB"],
    }
    for label, timing in harness.alternate(commands, 1, folder / "70b").items():
        print(f"{label}: {timing}")


def main() -> None:
    parts = {"speed": speed, "reported": reported, "accuracy": accuracy, "gpu": on_gpus}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("-k", default="", help="only the GPU strategies whose name holds this")
    options = parser.parse_args()
    parts["gpu"] = functools.partial(on_gpus, only=options.k)
    transformers.logging.disable_progress_bar()
    print(harness.prepare())
    with harness.scratch(None) as folder:
        for part in options.parts:
            parts[part](folder)


if __name__ == "__main__":
    main()
