"""What people run in place of ckpt, for `benchmarks.merge`.

python -m benchmarks.peers JOB OUTPUT INPUT...
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

EXTRACTED_RANK = 64


def peft_merge(output: Path, base: Path, *adapters: Path) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    if getattr(model, "is_quantized", False):
        model = model.dequantize()
    for adapter in adapters:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    model.save_pretrained(output)


def transformers_convert(output: Path, model: Path) -> None:
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(output)


def mergekit_blend(output: Path, *models: Path) -> None:
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    listed = [{"model": str(model), "parameters": {"weight": 1}} for model in models]
    config = MergeConfiguration.model_validate({"merge_method": "linear", "models": listed})
    run_merge(config, str(output), MergeOptions(copy_tokenizer=False))


def torch_blend(output: Path, *models: Path) -> None:
    first, second = (load_file(model / "model.safetensors") for model in models)
    output.mkdir()
    save_file({k: t.lerp(second[k], 0.5) for k, t in first.items()}, output / "model.safetensors")


def mergekit_extract(output: Path, tuned: Path, base: Path) -> None:
    from mergekit.scripts.extract_lora import main

    paths = {"--model": tuned, "--base-model": base, "--out-path": output}
    main([f"{flag}={value}" for flag, value in (paths | {"--max-rank": EXTRACTED_RANK}).items()])


def torch_extract(output: Path, tuned: Path, base: Path) -> None:
    after, before = (load_file(model / "model.safetensors") for model in (tuned, base))
    factors, kept = {}, slice(EXTRACTED_RANK)
    for name in (name for name in after if "_proj" in name):
        u, singular, vt = torch.linalg.svd(after[name].float() - before[name], full_matrices=False)
        factors[f"{name}.B"] = (u[:, kept] * singular[kept]).contiguous()
        factors[f"{name}.A"] = vt[kept].contiguous()
    output.mkdir()
    save_file(factors, output / "adapter_model.safetensors")


def excess_error(output: Path, tuned: Path, base: Path) -> None:
    """Print the most by which an extracted adapter errs more than the exact SVD, in one layer."""
    after, before = (load_file(model / "model.safetensors") for model in (tuned, base))
    factors, ratios = load_file(output / "adapter_model.safetensors"), []
    for name in (name for name in after if ".layers.0." in name and "_proj" in name):
        stem = "base_model.model." + name.removesuffix(".weight")
        change = after[name].double() - before[name].double()
        update = factors[f"{stem}.lora_B.weight"] @ factors[f"{stem}.lora_A.weight"]
        least = torch.linalg.svdvals(change)[EXTRACTED_RANK:].norm()
        ratios.append(((change - update).norm() / least).item())
    print(json.dumps(max(ratios) - 1))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
