"""Time and peak memory of merging other methods into a 1B model, beside a plain LoRA's.

python -m benchmarks.methods [--scratch FOLDER] [ROW...]
"""

import argparse
from pathlib import Path

from benchmarks import harness

ATTENTION = ["q_proj", "v_proj"]
EVERY = [*ATTENTION, "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The method, and its settings. Without `target_modules`, PEFT picks its default for Llama.
ROWS = {
    "IA3": ("IA3", {}),
    "AdaLoRA": ("ADALORA", {"total_step": 10}),
    "LoHa": ("LOHA", {}),
    "LoKr": ("LOKR", {}),
    "OFT": ("OFT", {}),
    "BOFT": ("BOFT", {"boft_block_size": 32}),
    "VeRA": ("VERA", {}),
    "MiSS": ("MISS", {}),
    "HRA": ("HRA", {}),
    "FourierFT": ("FOURIERFT", {}),
    "RoAd": ("ROAD", {}),
    "SHiRA": ("SHIRA", {}),
    "LN-tuning": ("LN_TUNING", {}),
    "PiSSA": ("LORA", {"init_lora_weights": "pissa"}),
    "OLoRA": ("LORA", {"init_lora_weights": "olora"}),
    "LoHa-everywhere": ("LOHA", {"target_modules": EVERY}),
    "OFT-everywhere": ("OFT", {"target_modules": EVERY}),
}


def build(folder: Path, rows: list[str]) -> None:
    import peft
    import torch
    import transformers

    for row in rows:
        method, settings = ROWS[row]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
        wrapped = peft.get_peft_model(model, peft.PEFT_TYPE_TO_CONFIG_MAPPING[method](**settings))
        for parameter in filter(lambda each: each.requires_grad, wrapped.parameters()):
            parameter.data += 0.003 * torch.randn_like(parameter)
        wrapped.save_pretrained(folder / row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--build", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.build:
        build(arguments.build, arguments.rows)
        return
    print(harness.prepare())
    with harness.scratch(arguments.scratch) as folder:
        harness.run_once(harness.python("benchmarks.llama", "1B", folder))
        harness.run_once(harness.python("benchmarks.methods", "--build", folder, *arguments.rows))
        output = folder / "merged"
        commands = {
            row: [harness.CKPT, "merge", folder / row, "-o", output]
            for row in ("adapter", *arguments.rows)
        }
        timings = harness.alternate(commands, 1, folder / "base", output)
        for row, timing in timings.items():
            ratio = timing.median / timings["adapter"].median
            name = "LoRA" if row == "adapter" else row
            print(f"| {name} | {ratio:.1f} | {timing.peak_bytes / 1e6:,.0f} MB |")


if __name__ == "__main__":
    main()
