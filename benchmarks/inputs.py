"""Builds the inputs of `benchmarks.merge`, each in a folder of its name, unless it is there.

python -m benchmarks.inputs FOLDER NAME...
"""

import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks import llama


def base(folder: Path, size: str = "1B") -> None:
    llama.config_of(size).save_pretrained(folder)
    llama.save_weights(llama.outline_of(size), folder)


def adapter(folder: Path, size: str = "1B", **settings: int) -> None:
    llama.save_adapter(size, folder, folder.with_name(size), **settings)


def weights_of_1b(folder: Path) -> dict[str, torch.Tensor]:
    """Start a folder from the 1B base: copy its config, and load its weights."""
    start = built(folder.parent, "1B")
    folder.mkdir()
    shutil.copy(start / "config.json", folder)
    return load_file(start / "model.safetensors")


def tuned(folder: Path) -> None:
    """A full fine-tune. As in real ones, a change's singular values fall slowly and never end."""
    tensors = weights_of_1b(folder)
    torch.manual_seed(0)
    noise = 5e-4 * torch.randn(8192 * 2048)
    for name, weight in tensors.items():
        if "_proj" in name:
            left = torch.randn(len(weight), 256) * 5e-4 * torch.arange(1, 257) ** -0.5
            change = noise[: weight.numel()].view(weight.shape)
            change = change.addmm(left, torch.randn(256, weight.shape[1]))
            tensors[name] = (weight + change).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def widened(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.float().mul_(1.001) for name, tensor in weights_of_1b(folder).items()}


def fp32(folder: Path) -> None:
    save_file(widened(folder), folder / "model.safetensors", {"format": "pt"})


def zero(folder: Path) -> None:
    """ZeRO-3's files for two ranks, with fp32 masters and without Adam's moments."""
    tensors = widened(folder)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    # One process could not hold the model thrice, as `sharded.synthetic` would have it.
    model = {
        "module": dict.fromkeys(shapes, torch.zeros(0, dtype=torch.bfloat16)),
        "param_shapes": [shapes],
        "buffer_names": [],
        "shared_params": {"lm_head.weight": "model.embed_tokens.weight"},
    }
    (folder / "global_step1").mkdir()
    (folder / "latest").write_text("global_step1")
    for rank in range(2):
        flat = torch.cat([tensor.view(2, -1)[rank] for tensor in tensors.values()])
        state = {"zero_stage": 3, "partition_count": 2, "fp32_flat_groups": [flat]}
        state["optimizer_state_dict"] = {"state": {}, "param_groups": []}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        torch.save({"optimizer_state_dict": state}, folder / f"global_step1/bf16_{stem}_optim_states.pt")
        torch.save(model, folder / f"global_step1/{stem}_model_states.pt")
        del flat, state


def weightless_moe() -> transformers.PreTrainedModel:
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=128_256,
        num_hidden_layers=6,
        num_experts=32,
        tie_word_embeddings=True,
        dtype="bfloat16",
    )
    with torch.device("meta"):
        return transformers.Qwen3MoeForCausalLM(config).bfloat16()


def moe(folder: Path) -> None:
    """A Qwen3 mixture of 1.2B, with one tensor for each expert's projection, as on the Hub."""
    model = weightless_moe()
    model.config.save_pretrained(folder)
    live = {name: parameter.detach() for name, parameter in model.named_parameters()}
    llama.save_weights(transformers.modeling_utils.revert_weight_conversion(model, live), folder)


def moe_adapter(folder: Path) -> None:
    config = peft.LoraConfig(
        r=llama.RANK,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    outline = peft.get_peft_model_state_dict(peft.get_peft_model(weightless_moe(), config))
    torch.manual_seed(0)
    config.base_model_name_or_path = str(folder.with_name("moe"))
    config.save_pretrained(str(folder))
    factors = {name: 0.02 * torch.randn(like.shape) for name, like in outline.items()}
    save_file(factors, folder / "adapter_model.safetensors", {"format": "pt"})


BUILDERS = {
    "1B": base,
    "3B": lambda folder: base(folder, "3B"),
    "8B": lambda folder: base(folder, "8B"),
    "lora": adapter,
    "lora-3B": lambda folder: adapter(folder, "3B"),
    "lora-8B": lambda folder: adapter(folder, "8B"),
    "stage2": lambda folder: adapter(folder, seed=2),
    "stage3": lambda folder: adapter(folder, seed=3),
    "dora": lambda folder: adapter(folder, dora=True),
    "moe": moe,
    "lora-moe": moe_adapter,
    "tuned": tuned,
    "fp32": fp32,
    "zero": zero,
}


def built(parent: Path, name: str) -> Path:
    folder, unfinished = parent / name, parent / f"{name}.unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        BUILDERS[name](unfinished)
        unfinished.rename(folder)
    return folder


if __name__ == "__main__":
    for each in sys.argv[2:]:
        built(Path(sys.argv[1]).resolve(), each)
