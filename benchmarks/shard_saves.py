"""Saves a model from `benchmarks.llama` in fp32, in one of the formats that ckpt consolidates.

python -m benchmarks.shard_saves FORMAT BASE FOLDER
"""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

from fixtures import processes, rank_files, sharded


def _weights(base: Path) -> dict[str, torch.Tensor]:
    return {n: t for file in base.glob("*.safetensors") for n, t in load_file(file).items()}


def _on_a_rank(name: str, base: Path, folder: Path) -> None:
    sharded.join_ranks()
    mesh, state = init_device_mesh("cpu", (2,)), {}
    for key, whole in _weights(base).items():
        axis = whole.dim() - 1 if name == "dcp-columns" else 0
        piece = whole.chunk(2, axis)[dist.get_rank()].float().contiguous()
        state[key] = DTensor.from_local(piece, mesh, [Shard(axis)])
    if name == "verl":
        rank_files.save_as_verl(folder, state)
    elif name == "dcp-safetensors":
        rank_files.save_as_safetensors(folder, state)
    else:
        dcp.save(state, checkpoint_id=folder)


def save(name: str, base: Path, folder: Path) -> None:
    folder.mkdir()
    shutil.copy(base / "config.json", folder)
    if name == "lightning":
        state = {f"model.{key}": tensor.float() for key, tensor in _weights(base).items()}
        state["model.lm_head.weight"] = state["model.model.embed_tokens.weight"]
        torch.save({"state_dict": state, "pytorch-lightning_version": "2"}, folder / "last.ckpt")
    elif name == "universal":
        sharded.synthetic_universal(folder, _weights(base))
    else:
        processes.on_ranks(2, _on_a_rank, name, base, folder)


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
