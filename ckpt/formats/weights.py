"""One weight file, or an index and its shards, as a mapping from names to lazy tensors."""

import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import jsonfile, limits, safetensors, sniff
from ckpt.formats.remote import CONNECTIONS
from ckpt.formats.source import Source
from ckpt.formats.tensor import LazyTensor
from ckpt.formats.torch import torchfile
from ckpt.formats.torch.torchfile import TorchFile
from ckpt.formats.torch.unpickle import TensorView

# In the order that transformers and PEFT try them.
MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
PEFT_FILES = (
    "adapter_model.safetensors",
    "adapter_model.safetensors.index.json",
    "adapter_model.bin",
    "adapter_model.bin.index.json",
)
MLX_FILE = "adapters.safetensors"
ADAPTER_FILES = (*PEFT_FILES, MLX_FILE)
SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")

# Training scripts often save {"state_dict": ..., "epoch": ...} and the like.
_ENVELOPES = ("state_dict", "model_state_dict", "model", "module")
_TRAINING_STATE = re.compile(
    r"optim|^opt(_|$)|sched|scaler|rng|random|^loops|^callbacks|hyper_param|(^|_)ema(_|$)|loss|metric"
    r"|^args$|config",
    re.IGNORECASE,
)


def read(path: Path, remote: Mapping[Path, Source] | None = None) -> dict[str, LazyTensor]:
    """Read a file or an index. `remote` stands in for files that are not on this machine."""
    remote = remote or {}
    return _read_sharded(path, remote) if is_index(path) else _read_either(path, remote)


def standard(folder: Path, names: tuple[str, ...]) -> Path | None:
    """The first of these files that is there."""
    paths = (folder / name for name in names)
    return next((path for path in paths if path.exists() or path.is_symlink()), None)


def is_index(path: Path) -> bool:
    return path.name.endswith(".index.json")


def files_of(path: Path) -> list[Path]:
    """The files that hold the tensors: the shards of an index, or the file itself."""
    if not is_index(path):
        return [path]
    return [path.parent / name for name in sorted(set(weight_map(path).values()))]


def read_file(path: Path) -> dict[str, LazyTensor]:
    if not path.is_file():
        raise CkptError(
            "no-weights",
            f"{path} is a broken link, or not a regular file.",
            "Copy the folder again with its links resolved (`cp -rL`).",
        )
    return read_from(Source.at(path))


def _read_either(path: Path, remote: Mapping[Path, Source]) -> dict[str, LazyTensor]:
    return read_from(remote[path]) if path in remote else read_file(path)


def read_from(source: Source) -> dict[str, LazyTensor]:
    path = source.path
    found = sniff.identify_head(path, source.read_bytes(sniff.HEAD_BYTES))
    if (found == "safetensors") != (path.suffix == ".safetensors") and path.suffix in SUFFIXES:
        actual, suffix = ("safetensors", ".safetensors")
        if found != "safetensors":
            actual, suffix = ("torch", ".bin")
        raise CkptError(
            "wrong-format",
            f"{path} is a {actual} file under another format's name, so loaders fail on it.",
            f"Rename it so that it ends in {suffix}.",
        )
    if found == "safetensors":
        return safetensors.read_with_metadata(source)[0]

    saved = torchfile.read_from(source)
    return {name: saved.tensor(name, view) for name, view in state_dict_in(saved).items()}


def state_dict_in(saved: TorchFile) -> dict[str, TensorView]:
    """The weights in a file of `torch.save`, without any training state around them."""
    for key in _ENVELOPES:
        if isinstance(saved.root, dict) and isinstance(saved.root.get(key), dict):
            beside = {
                name: value
                for name, value in saved.root.items()
                if name != key and not _TRAINING_STATE.search(str(name))
            }
            inner, others = saved.views(saved.root[key]), saved.views(beside)
            # What lies beside it, such as a projector, was trained too. A scalar is a metric.
            return {name: each for name, each in others.items() if each.shape} | inner
    return saved.views(saved.root)


def weight_map(index: Path) -> dict[str, str]:
    """Which shard holds each tensor. No name in it can leave the index's folder."""
    mapping = jsonfile.read(index).get("weight_map")
    fix = "Download or copy the index again."
    if not isinstance(mapping, dict) or not all(isinstance(v, str) for v in mapping.values()):
        raise CkptError("file-corrupt", f"{index} has no weight_map of names to files.", fix)
    limits.check(index, "tensors", len(mapping), limits.TENSORS)
    for name in set(mapping.values()):
        if not stays_inside(name):
            message = f"{index} names the shard {name!r}, which is outside its folder."
            raise CkptError("file-corrupt", message, fix)
    return mapping


def stays_inside(relative: str) -> bool:
    """Whether a name stays in its folder, by spelling: in the Hub's cache all files are links."""
    path = PureWindowsPath(relative)  # which reads both kinds of separator, and drives
    return (
        bool(path.parts) and not path.anchor and ".." not in path.parts and relative.isprintable()
    )


def _read_sharded(index: Path, remote: Mapping[Path, Source]) -> dict[str, LazyTensor]:
    listed = weight_map(index)
    shards = sorted(set(listed.values()))
    files = {name: index.parent / name for name in shards}
    if absent := [name for name, path in files.items() if not (path in remote or path.exists())]:
        raise CkptError(
            "shard-missing",
            f"{index} lists {wording.count(len(shards), 'shard')}, and the folder lacks "
            f"{wording.some(absent)}.",
            "Download or copy the missing shards.",
        )
    tensors: dict[str, LazyTensor] = {}
    disputed = []
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        each = pool.map if remote else map
        headers = list(each(lambda path: _read_either(path, remote), files.values()))
    for shard, header in zip(shards, headers, strict=True):
        for name, tensor in header.items():
            if listed.get(name) == shard:
                tensors[name] = tensor
            else:
                disputed.append(f"{name} (in {shard}, listed in {listed.get(name, 'none')})")
    disputed += [
        f"{name} (not in {shard})" for name, shard in listed.items() if name not in tensors
    ]
    if disputed:
        raise CkptError(
            "index-mismatch",
            f"{index} and its shards disagree about {wording.some(disputed)}. "
            "They come from different saves.",
            "Copy the index and all of its shards again, from one save.",
        )
    return tensors
