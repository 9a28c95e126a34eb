"""The output's tensors against PEFT's merge, and the weights that no model class loads."""

from __future__ import annotations

import filecmp
import math
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import torch

from ckpt import wording
from ckpt.formats import filenames
from ckpt.verify import deferred, reference, sentence_modules, weight_files
from ckpt.verify.interface import reported_as, unavailable
from ckpt.verify.loading import IS_TRANSFORMERS_5, Loaded
from ckpt.verify.reference import Reference
from ckpt.verify.weight_files import Tensors

_FP32_NOISE = 1e-5  # of a tensor's norm: the order of sums differs between two merges
_FLIPPED_SHARE = 0.25  # of the rounding error: that order sends a few values the other way
# The same model for other programs, and adapters.
_NOT_THE_MODEL = """
    original/* onnx/* openvino* coreml/* metal/* *.mlpackage/* consolidated* adapter_model*
    */adapter_model* pytorch_model*.bin model.safetensors model.*.safetensors model-0*-of-*
    """.split()


def expected_dtypes(base: Loaded, output: Loaded) -> Callable[[str], torch.dtype]:
    """Give the dtype that each tensor may be rounded to.

    It is the output's own, except where transformers keeps fp32 whatever the user asks for.
    """
    patterns = list(getattr(output.model, "_keep_in_fp32_modules_strict", None) or ())
    if output.dtype == torch.float16:
        patterns += getattr(output.model, "_keep_in_fp32_modules", None) or ()
    kept = [re.compile(rf"(^|\.){each.replace('*', '.*')}($|\.)") for each in patterns]

    def dtype_of(name: str) -> torch.dtype:
        stored, before = output.dtype_of(name), base.dtype_of(name)
        if before.itemsize > stored.itemsize and any(each.search(name) for each in kept):
            return before
        return stored

    return dtype_of


def differences(
    output: Loaded, trained: Reference, dtype_of: Callable[[str], torch.dtype], stages: int
) -> Iterator[str]:
    """Describe each tensor that is not what PEFT's merge gives, once that is rounded."""
    found, seen = output.model.state_dict(keep_vars=True), set()
    for name, wanted in trained.model.state_dict(keep_vars=True).items():
        if not isinstance(wanted, torch.Tensor) or name in output.missing:
            continue
        if name not in found or found[name].shape != wanted.shape:
            shape = wording.shape(found[name].shape) if name in found else "absent"
            yield f"{name} is {shape}, and should be {wording.shape(wanted.shape)}"
            continue
        if (pair := (id(found[name]), id(wanted))) in seen:
            continue
        seen.add(pair)
        step = 0.0
        if name in trained.merged:
            dtypes = (
                [dtype_of(name), trained.base.dtype_of(name)] if stages > 1 else [dtype_of(name)]
            )
            step = max(torch.finfo(dtype).eps for dtype in dtypes)
        if fault := _fault(found[name], wanted, dtype_of(name), step):
            if name in trained.base.missing and deferred.whole(wanted).isnan().any():
                yield f"{name} is in neither the base nor an adapter: it was random in training"
            elif dtype_of(name) != output.dtype_of(name):
                short = str(output.dtype_of(name)).removeprefix("torch.")
                yield f"{name} is rounded to {short}, and transformers keeps it in fp32"
            else:
                yield f"{name} {fault}"


def false_tie(output: Loaded) -> Iterator[str]:
    """Report a tie flag over two different tensors, which only transformers 5 forgives."""
    if not IS_TRANSFORMERS_5:  # transformers 4 has tied them as it loaded, if its flag was set
        return
    model = output.model
    table, head = reference.embeddings(model), model.get_output_embeddings()
    # In an encoder-decoder the flag may also scale the output, so it has to stay.
    is_flagged = getattr(model.config, "tie_word_embeddings", False) and not getattr(
        model.config, "is_encoder_decoder", False
    )
    if not is_flagged or table is None or not isinstance(head, torch.nn.Linear):
        return
    declared = getattr(model, "_tied_weights_keys", None) or ()
    names = [f"{name}.weight" for name, module in model.named_modules() if module is head]
    is_apart = names[0] in declared and head.weight is not table.weight
    if is_apart and _fault(head.weight, table.weight, torch.float32, 0):
        yield f"config.json: tie_word_embeddings is true, and {names[0]} is not the embedding"


def lost_tensors(output: Loaded, where: object, wanted: Tensors) -> Iterator[str]:
    """Describe tensors that no class loads and that are in none of the output's weight files."""
    if not wanted:
        return
    held = [output.tensors, *map(weight_files.read, _other_weight_files(output.folder))]

    def is_kept(key: str, tensor: torch.Tensor) -> bool:
        names = (key, f"{output.model.base_model_prefix}.{key}")
        copies = (tensors[name] for tensors in held for name in names if name in tensors)
        return any(c.shape == tensor.shape and not _fault(c, tensor, c.dtype, 0) for c in copies)

    if lost := [key for key, tensor in wanted.items() if not is_kept(key, tensor)]:
        yield f"{wording.some(lost)} of {where} is missing or changed"


def lost_files(output: Loaded, base: Loaded) -> Iterator[str]:
    """Describe weight files of the base that its index does not name and the output lacks."""
    modules = sentence_modules.subfolders(base.folder)  # a stage may replace these
    for file in _other_weight_files(base.folder):
        relative = file.relative_to(base.folder)
        if relative.parts[0] in modules or _same_bytes(file, output.folder / relative):
            continue
        with reported_as(unavailable, f"--verify cannot read {file}"):
            tensors = weight_files.read(file)
        is_copy = 2 * len(tensors.keys() & base.tensors.keys()) > len(tensors)
        if not is_copy:
            yield from lost_tensors(output, file, tensors)


def _other_weight_files(folder: Path) -> list[Path]:
    own, found = weight_files.model_files(folder), []
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        is_other = filenames.is_hidden(name) or filenames.is_training_state(name)
        is_other = is_other or any(fnmatchcase(name, pattern) for pattern in _NOT_THE_MODEL)
        in_adapter = file.parent != folder and (file.parent / "adapter_config.json").exists()
        is_weights = file.suffix in weight_files.SUFFIXES and file.is_file()
        if is_weights and not (is_other or in_adapter or file in own):
            found.append(file)
    return found


def _same_bytes(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)


def _fault(
    found: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype, step: float
) -> str | None:
    """Compare block by block. `step` is the relative size of a rounding that may go either way."""
    gap = noise = norm = largest = 0.0
    for ours, theirs in zip(deferred.blocks(found), deferred.blocks(wanted), strict=True):
        target = theirs.to(dtype).to(theirs.dtype) if theirs.is_floating_point() else theirs
        if torch.equal(ours.to(target.dtype), target):
            continue
        if not theirs.is_floating_point():
            return "has other values"
        same = ours == target  # infinities too
        exact = theirs.nan_to_num(0, 0, 0)
        gap += (ours - target).masked_fill(same, 0).square().sum().item()
        noise += (target.nan_to_num(0, 0, 0) - exact).square().sum().item()
        norm += exact.square().sum().item()
        largest = max(largest, exact.abs().max().item())
    allowed = _FP32_NOISE * math.sqrt(norm)
    if step:
        allowed += _FLIPPED_SHARE * math.sqrt(noise) + step * largest
    if math.sqrt(gap) <= allowed:
        return None
    return f"is {math.sqrt(gap):.3g} from PEFT's merge, where rounding explains {allowed:.3g}"
