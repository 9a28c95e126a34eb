"""The peak memory of a real process does not follow the size of what it reads and writes."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckpt_trainer
from fixtures import peak_memory, sharded, tiny, training
from fixtures.processes import on_ranks

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc"),
    pytest.mark.xdist_group("flat-memory"),
]

# The small inputs already fill every buffer of one worker.
LAYERS = {"small": 1, "large": 6}
WIDTH, RANK = 1024, 256


def size_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def save_base(folder, layers):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        **tiny.MODELS["llama"][1] | sizes | {"num_key_value_heads": 4},
        architectures=["LlamaForCausalLM"],
    )
    with torch.device("meta"):
        shapes = {k: t.shape for k, t in transformers.LlamaForCausalLM(config).state_dict().items()}
    noise = 0.02 * torch.randn(WIDTH * WIDTH)
    tensors = {name: noise[: shape.numel()].view(shape).clone() for name, shape in shapes.items()}
    config.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def save_adapter(folder, base_tensors, rank, prefix="base_model.model."):
    modules = [name.removesuffix(".weight") for name in base_tensors if "_proj" in name]
    shapes = {"lora_A": (rank, WIDTH), "lora_B": (WIDTH, rank)}
    tensors = {
        f"{prefix}{module}.{factor}.weight": torch.rand(shape).sub_(0.5)
        for module in modules
        for factor, shape in shapes.items()
    }
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 1}
    config["target_modules"] = sorted({module.rpartition(".")[2] for module in modules})
    config["base_model_name_or_path"] = str(folder.with_name("base"))
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return tensors


def merge(folder, tensors):
    save_adapter(folder / "adapter", tensors, rank=4)
    return ["merge", "adapter", "-o", "out"], "out"


def stack(folder, tensors):
    for name in ("one", "two"):
        save_adapter(folder / name, tensors, RANK)
    return ["stack", "one", "two", "-o", "out"], "out"


def blend_adapters(folder, tensors):
    arguments, output = stack(folder, tensors)
    return ["blend", *arguments[1:]], output


def blend_models(folder, tensors):
    return ["blend", "base", "base", "base", "-o", "out"], "out"


def convert(folder, tensors):
    return ["convert", "base", "--max-shard-size", "20MB", "-o", "out"], "out"


def extract(folder, tensors):
    """Many narrow layers, as the SVD of wide ones takes too long."""
    layers = 12 * sum("q_proj" in name for name in tensors)
    narrow = {f"layers.{n}.up.weight": torch.rand(32, 8 * WIDTH) for n in range(layers)}
    for name, factor in (("before", 1), ("after", 2)):
        (folder / name).mkdir()
        save_file({k: factor * t for k, t in narrow.items()}, folder / name / "model.safetensors")
    return ["extract", "after", "--base", "before", "--rank", "32", "-o", "out"], "out"


def recover_a_model(folder, tensors):
    lora = save_adapter(folder / "inside", tensors, rank=4)
    frozen = {
        "base_model.model." + name.replace("_proj.", "_proj.base_layer."): tensor
        for name, tensor in tensors.items()
    }
    for name in ("adapter_model.safetensors", "adapter_config.json"):
        (folder / "inside" / name).unlink()
    shutil.copy(folder / "base/config.json", folder / "inside")
    save_file(frozen | lora, folder / "inside/model.safetensors")
    return ["recover", "inside", "--alpha", "8", "-o", "out"], "out"


def recover_an_adapter(folder, tensors):
    save_adapter(folder / "adapter", tensors, 2 * RANK, prefix="module.base_model.model.")
    return ["recover", "adapter", "-o", "out"], "out"


def consolidate(folder, tensors):
    sharded.synthetic(folder / "shards/global_step1", tensors, ranks=2, stage=3)
    return ["consolidate", "shards", "--base", "base", "-o", "out"], "out"


def strip_state(folder, tensors):
    """Only the embedding of a real run grows here: a step through wide layers takes too long."""
    rows = sum(tensor.numel() for tensor in tensors.values()) // 32 // 2
    base = tiny.save_base(folder / "narrow", vocab_size=rows, tie_word_embeddings=True)
    data = training.write_jsonl(folder / "one.jsonl", [{"text": "a"}])
    settings = {"model_name_or_path": str(base), "train_file": str(data), "max_steps": 1}
    ckpt_trainer.train(settings | {"output_dir": str(folder / "run"), "use_cpu": True})
    return ["prune", "run", "--strip-state"], "run"


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    torch.manual_seed(0)
    yield {size: (folder / size, save_base(folder / size, n)) for size, n in LAYERS.items()}
    shutil.rmtree(folder)


@pytest.mark.parametrize(
    "prepare",
    [
        merge,
        stack,
        blend_adapters,
        blend_models,
        convert,
        extract,
        recover_a_model,
        recover_an_adapter,
        consolidate,
        strip_state,
    ],
)
def test_a_larger_input_takes_no_more_memory(prepare, bases, tmp_path):
    peak, written = {}, {}
    for size, (base, tensors) in bases.items():
        folder = tmp_path / size
        folder.mkdir()
        try:
            (folder / "base").symlink_to(base)
            arguments, output = prepare(folder, tensors)
            (peak[size],) = on_ranks(1, peak_memory.of_command, arguments, folder)
            written[size] = size_bytes(folder / output)
            assert not list(folder.glob("run/*/state"))
        finally:
            shutil.rmtree(folder)
    assert written["large"] > 4 * written["small"] > 50e6
    assert peak["large"] - peak["small"] < (written["large"] - written["small"]) / 5
