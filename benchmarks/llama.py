"""Builds a Llama-shaped bf16 base and a rank-16 LoRA on all of its linear layers.

python -m benchmarks.llama SIZE FOLDER [--text]

With --text, the base gets a tokenizer of bytes, with a chat template.
"""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft import LoraConfig
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from fixtures import tiny

# hidden, intermediate, layers, heads, tied: Llama 3.2 1B and 3B, and Llama 3.1 8B.
SIZES = {
    "1B": (2048, 8192, 16, 32, True),
    "3B": (3072, 8192, 28, 24, True),
    "8B": (4096, 14336, 32, 32, False),
}
RANK = 16


def config_of(size: str) -> LlamaConfig:
    hidden, intermediate, layers, heads, tied = SIZES[size]
    return LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=128_256,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=tied,
        dtype="bfloat16",
    )


def outline_of(size: str) -> dict[str, torch.Tensor]:
    """The model's parameters, without their values."""
    with torch.device("meta"):
        return dict(LlamaForCausalLM(config_of(size)).bfloat16().named_parameters())


def save_weights(outline: dict[str, torch.Tensor], folder: Path) -> None:
    torch.manual_seed(0)
    pool = (0.02 * torch.randn(10_000_019)).bfloat16()  # drawing billions would take minutes

    def filled(like: torch.Tensor) -> torch.Tensor:
        rolled = pool.roll(int(torch.randint(len(pool), ())))
        return rolled.repeat(-(-like.numel() // len(pool)))[: like.numel()].view(like.shape)

    split = split_torch_state_dict_into_shards(
        outline, filename_pattern="model{suffix}.safetensors", max_shard_size="5GB"
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: filled(outline[name]) for name in names}, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def save_adapter(size: str, folder: Path, base: Path, seed: int = 0, dora: bool = False) -> None:
    factors, outline = {}, outline_of(size)
    torch.manual_seed(seed)
    for name, weight in outline.items():
        if name.endswith("_proj.weight"):
            stem, (outputs, inputs) = (
                "base_model.model." + name.removesuffix(".weight"),
                weight.shape,
            )
            factors[f"{stem}.lora_A.weight"] = 0.02 * torch.randn(RANK, inputs)
            factors[f"{stem}.lora_B.weight"] = 0.01 * torch.randn(outputs, RANK)
            if dora:
                lengths = 0.02 * inputs**0.5 * (1 + 0.01 * torch.randn(outputs))
                factors[f"{stem}.lora_magnitude_vector"] = lengths
    LoraConfig(
        r=RANK,
        lora_alpha=2 * RANK,
        target_modules=sorted({name.split(".")[-2] for name in outline if "_proj" in name}),
        use_dora=dora,
        task_type="CAUSAL_LM",
        base_model_name_or_path=str(base),
    ).save_pretrained(str(folder))
    save_file(factors, folder / "adapter_model.safetensors", {"format": "pt"})


def build(size: str, folder: Path) -> None:
    config_of(size).save_pretrained(folder / "base")
    save_weights(outline_of(size), folder / "base")
    save_adapter(size, folder / "adapter", folder / "base")


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
    if "--text" in sys.argv[3:]:
        tiny.tokenizer().save_pretrained(Path(sys.argv[2], "base"))
