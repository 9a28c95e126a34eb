"""PEFT's own merge, of one layer in an otherwise empty model. It imports torch and PEFT."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from ckpt import wording
from ckpt.adapters.adapter import Adapter
from ckpt.adapters.methods.outline import Outline
from ckpt.errors import CkptError
from ckpt.formats import keys, values
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.formats.jsonfile import Json
from ckpt.formats.tensor import LazyTensor
from ckpt.model.libraries import quiet

# They concern the model around the layer, or would make PEFT import a module that they name.
_LEFT_OUT = ("task_type", "modules_to_save", "auto_mapping", "megatron_config", "megatron_core")
_PROBE_ROWS = 4
_TOLERANCE = 1e-3  # of the layer's outputs: far above fp32's noise, and below a wrong merge
_ONE_AT_A_TIME = threading.Lock()  # warnings, the random state and PEFT's globals are shared


def rehearse(adapter: Adapter, outline: Outline, largest: Sequence[Outline]) -> None:
    """Raise unless PEFT builds this layer, loads exactly its tensors, and leaves none to chance."""

    def run(seed: int) -> torch.Tensor:
        weights = outline.read()
        with _in_peft(adapter, outline):
            torch.default_generator.manual_seed(seed)
            layer = _load(adapter, outline, weights, largest)
            result: torch.Tensor = layer(_probe(layer.get_base_layer()))
            return result

    if not torch.allclose(run(0), run(1), rtol=0, atol=0, equal_nan=True):
        raise CkptError(
            "adapter-unsupported",
            f"With its settings, {adapter.name} depends on random numbers that were not saved: "
            f"{outline.layer.module} computes something else each time it is loaded.",
            "Merge it in the process that trained it.",
        )


def merge(
    adapter: Adapter, outline: Outline, largest: Sequence[Outline]
) -> dict[str, values.Floats]:
    """Give the layer's merged parameters, once they have computed what the unmerged layer does."""
    weights = outline.read()
    with _in_peft(adapter, outline):
        layer = _load(adapter, outline, weights, largest)
        probe = _probe(layer.get_base_layer())
        wanted = layer(probe)
        layer.merge()
        plain = layer.get_base_layer()
        found = plain(probe)
    if not wanted.isfinite().all():
        message = f"With {adapter.name}, {outline.layer.module} gives NaN or infinity."
        raise CkptError("tensor-nonfinite", message, "Check the adapter and the base.")
    merged = {name: each.detach().contiguous().numpy() for name, each in plain.named_parameters()}
    is_close = (found - wanted).norm() <= _TOLERANCE * wanted.norm()
    if not is_close or merged.keys() != weights.keys():
        raise CkptError(
            "adapter-unsupported",
            f"PEFT's merge of {outline.layer.module} in {adapter.name} does not compute what that "
            f"layer does unmerged. {adapter.method.name} cannot be merged with these settings.",
            "Load it on top of the base with PEFT instead.",
        )
    return merged


def unknown_settings(adapter: Adapter) -> list[str]:
    """The settings that the installed PEFT would ignore."""
    known = {field.name for field in dataclasses.fields(_config_class(adapter))}
    raw = adapter.config.raw
    return [key for key in raw if raw[key] and key not in (*known, "peft_version", "bias")]


@contextlib.contextmanager
def _in_peft(adapter: Adapter, outline: Outline) -> Iterator[None]:
    with _ONE_AT_A_TIME, quiet(), torch.no_grad(), torch.random.fork_rng([]):
        try:
            with _without_compiling():
                yield
        except CkptError:
            raise
        except Exception as error:  # PEFT raises anything for settings that do not fit
            raise CkptError(
                "adapter-config-mismatch",
                f"PEFT cannot put {adapter.name} as {adapter.method.name} on "
                f"{outline.layer.module}, which is {wording.shape(outline.shape)} in the base: "
                f"{wording.cause(error)}.",
                "Give the model that it was trained on with --base, copy the right config from "
                "the run, or install the version of PEFT that trained it.",
            ) from error


def _without_compiling() -> contextlib.AbstractContextManager[object]:
    """Stand in for BOFT's CUDA kernel, which PEFT would compile, or else drop factors without."""

    def block_diagonals(blocks: torch.Tensor) -> list[torch.Tensor]:
        return [torch.stack([torch.block_diag(*each) for each in blocks])]

    kernel = types.SimpleNamespace(forward=block_diagonals)
    return mock.patch("peft.tuners.boft.layer._FBD_CUDA", kernel)


def _config_class(adapter: Adapter) -> Any:
    import_bitsandbytes()
    import peft

    found = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(adapter.config.method)
    if found is None:
        message = f"{adapter.name} is {adapter.method.name}, which PEFT {peft.__version__} lacks."
        raise CkptError("adapter-unsupported", message, "Upgrade PEFT.")
    return found


def _config(adapter: Adapter, outlines: Sequence[Outline]) -> Any:
    cls, raw = _config_class(adapter), adapter.config.raw
    known = {field.name for field in dataclasses.fields(cls) if field.init} - set(_LEFT_OUT)
    settings: Json = {key: value for key, value in raw.items() if key in known}
    if adapter.config.method == "ADALORA" and raw.get("rank_pattern"):  # it names every layer
        own = tuple(f"{each.layer.module}." for each in outlines)
        pruned = raw["rank_pattern"].items()
        settings["rank_pattern"] = {key: kept for key, kept in pruned if key.startswith(own)}
    if rotations := outlines[0].layer.tensors.get("boft_R"):
        # Without its kernel, PEFT trains one factor whatever the config says.
        settings["boft_n_butterfly_factor"] = rotations.shape[0]
    return cls(**{**settings, "inference_mode": True})


def _load(
    adapter: Adapter,
    outline: Outline,
    weights: Mapping[str, values.Floats],
    largest: Sequence[Outline],
) -> Any:
    import peft

    outlines = list(dict.fromkeys([outline, *largest]))
    model, saved = torch.nn.Module(), dict(adapter.shared)
    for each in outlines:
        _place(model, each.layer.module, _module(each, weights if each is outline else {}))
        start = f"{keys.PREFIX}{each.layer.module}."
        saved |= {start + leaf: tensor for leaf, tensor in each.layer.tensors.items()}
    wrapped = peft.get_peft_model(model, _config(adapter, outlines))
    loaded = peft.set_peft_model_state_dict(wrapped, {k: _tensor(t) for k, t in saved.items()})
    wanted = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    if loaded.unexpected_keys:
        raise ValueError(f"it has no place for {wording.some(loaded.unexpected_keys)}")
    if absent := [key for key in wanted.keys() - saved.keys() if adapter.method.prefix in key]:
        raise CkptError(
            "tensor-missing",
            f"{adapter.name} lacks {wording.some(sorted(absent))}. PEFT would fill the gap with "
            "untrained values.",
            "Use another checkpoint of the run.",
        )
    return model.get_submodule(outline.layer.module).eval()


def _place(model: torch.nn.Module, path: str, module: torch.nn.Module) -> None:
    *parents, name = path.split(".")
    for parent in parents:
        if parent not in model._modules:
            model.add_module(parent, torch.nn.Module())
        model = model.get_submodule(parent)
    model.add_module(name, module)


def _module(outline: Outline, weights: Mapping[str, values.Floats]) -> torch.nn.Module:
    """Build the base's layer. Without `weights`, its memory is never touched."""
    from transformers.pytorch_utils import Conv1D

    rows, columns, *kernel = outline.shape
    has_bias = "bias" in outline.parameters
    module: torch.nn.Module
    with torch.device("meta"):
        if outline.kind == "embedding":
            module = torch.nn.Embedding(rows, columns)
        elif outline.kind == "conv1d":
            module = Conv1D(columns, rows)
        elif kernel:
            module = getattr(torch.nn, f"Conv{len(kernel)}d")(columns, rows, kernel, bias=has_bias)
        else:
            module = torch.nn.Linear(columns, rows, bias=has_bias)
    for name, empty in list(module.named_parameters()):
        value = torch.from_numpy(weights[name]) if weights else torch.empty(empty.shape)
        setattr(module, name, torch.nn.Parameter(value, requires_grad=False))
    return module


def _tensor(stored: LazyTensor) -> torch.Tensor:
    if stored.dtype.is_plain_float or not stored.elements:
        return torch.from_numpy(values.floats(stored)).view(stored.shape)
    raw = torch.frombuffer(bytearray(stored.read()), dtype=getattr(torch, stored.dtype.name))
    return raw.view(stored.shape)


def _probe(plain: Any) -> torch.Tensor:
    generator, (rows, columns, *kernel) = torch.Generator().manual_seed(0), plain.weight.shape
    if isinstance(plain, torch.nn.Embedding):
        return torch.randint(rows, (1, _PROBE_ROWS), generator=generator)
    if kernel:
        return torch.randn(_PROBE_ROWS, columns, *kernel, generator=generator)
    inputs = columns if isinstance(plain, torch.nn.Linear) else rows
    return torch.randn(1, _PROBE_ROWS, inputs, generator=generator)
