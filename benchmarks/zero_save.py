"""Builds the ZeRO-3 checkpoints that the benchmarks read: by DeepSpeed, or of many ranks.

python -m benchmarks.zero_save RANKS FOLDER
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.integrations import HfDeepSpeedConfig

from fixtures import sharded


def train_one_step(layers: int, folder: Path) -> None:
    deepspeed = sharded.start_deepspeed()
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 10**7, "sub_group_size": 10**8},
    }
    _partitions_as_it_builds = HfDeepSpeedConfig(settings)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=layers,
        num_attention_heads=16,
    )
    model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    if layers <= 20:  # Adam's moments for more would not fit in 24 GB
        ids = torch.randint(1000, (1, 2))
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint(str(folder))
    if engine.global_rank == 0:
        config.save_pretrained(folder)


if __name__ == "__main__":
    tensors = {f"p{n}": torch.randn(1000) for n in range(291)}  # as many as an 8B Llama has
    sharded.synthetic(Path(sys.argv[2]), tensors, int(sys.argv[1]), stage=3)
