"""Builds the inputs of `benchmarks.merge`, each in a folder of its name, unless it is there.

python -m benchmarks.inputs FOLDER NAME...
"""

import functools
import shutil
import sys
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks import llama, quantized_bases, zero_save
from fixtures import processes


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


def fp32(folder: Path) -> None:
    tensors = {name: t.float().mul_(1.001) for name, t in weights_of_1b(folder).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def quantized(folder: Path, scheme: str) -> None:
    folder.mkdir()
    (folder / "base").symlink_to(built(folder.parent, "1B"))
    written = quantized_bases.build(scheme, folder)
    for file in written.iterdir():
        file.rename(folder / file.name)
    written.rmdir()
    (folder / "base").unlink()


def zero(folder: Path) -> None:
    """What DeepSpeed itself saves of a 1B model under ZeRO-3, on two ranks."""
    processes.on_ranks(2, zero_save.train_one_step, 76, folder)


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
    **{name: functools.partial(quantized, scheme=name) for name in ("nf4", "gptq", "awq")},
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
