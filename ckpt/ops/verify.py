"""`--verify`: the merged model against base + adapter under PEFT, on the same input."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt import wording
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import executor
from ckpt.errors import CkptError
from ckpt.formats.dtypes import DType
from ckpt.formats.tensor import main_dtype
from ckpt.model import architecture, libraries, modelconfig
from ckpt.model.draft import Draft
from ckpt.planning import adapter_files
from ckpt.planning.base_model import BaseModel

if TYPE_CHECKING:
    import torch

_NOISE_MARGIN = 3.0
_NOISE_DRAWS = 4  # a few sensitive weights dominate, so one draw can come out far too low
_FP32_NOISE = 1e-4  # relative to the logits: the order of fp32 sums differs between the two
_WITHOUT = "Merge without --verify."


@dataclass(frozen=True)
class Verification:
    """Root-mean-square differences between logits."""

    error: float  # between the merged model and base + adapter under PEFT
    tolerance: float  # what rounding the changed weights to the output's dtype explains
    adapter_effect: float  # between base + adapter and the base alone
    modules_exercised: int  # adapted modules that the input reached
    modules: int


class Verifier:
    """Runs in fp32 on the CPU, one model at a time."""

    def __init__(
        self,
        base: BaseModel,
        loaded: Sequence[LoadedAdapter],
        draft: Draft,
        trust_remote_code: bool,
    ) -> None:
        import psutil

        if base.is_dequantized:
            message = f"--verify runs both models in fp32, and {base.checkpoint.name} is quantized."
            raise CkptError("verify-unavailable", message, _WITHOUT)
        if base.tensors.keys() != base.checkpoint.tensors.keys():
            message = (
                "--verify compares with the base in transformers, which cannot load "
                f"{base.checkpoint.name} as it is."
            )
            raise CkptError("verify-unavailable", message, _WITHOUT)
        self._base, self._loaded, self._config = base.checkpoint, loaded, draft.config
        stored = (recipe.dtype for recipe in draft.recipes.values() if recipe.updates)
        self._dtype = min(stored, key=lambda dtype: dtype.bits)
        self._class = self._model_class(trust_remote_code)
        self._options = {"trust_remote_code": True} if trust_remote_code else {}
        needed = 4 * sum(recipe.source.elements for recipe in draft.recipes.values())
        if needed > (available := psutil.virtual_memory().available):
            message = (
                f"--verify loads the model in fp32, which takes {wording.size(needed)}, and "
                f"{wording.size(available)} of memory is free."
            )
            raise CkptError("verify-unavailable", message, _WITHOUT)

    def run(self, merged: Path) -> Verification:
        import torch

        with (
            libraries.quiet(),
            libraries.hub_kernels(allowed=False),
            torch.no_grad(),
            torch.random.fork_rng([]),
            _as_unavailable(),
        ):
            torch.manual_seed(0)
            model, info = self._load(merged)
            inputs, vocabulary = _inputs(model), _vocabulary(model)
            got, unfilled = _logits(model, inputs), set(info["missing_keys"])
            del model
            gc.collect()
            result = self._against_peft(inputs, got, vocabulary, unfilled)
        if not result.error <= result.tolerance:
            raise CkptError(
                "verify-failed",
                f"The merged model's logits are {result.error:.3g} from those of base + adapter "
                f"under PEFT, and rounding explains only {result.tolerance:.3g}. Nothing was "
                "written.",
                "Either the merge is wrong, or this version of PEFT misreads the adapter, as it "
                "does with some from transformers 4. Compare both with the run's own outputs.",
            )
        return result

    def _against_peft(
        self, inputs: dict[str, Any], got: torch.Tensor, vocabulary: int | None, unfilled: set[str]
    ) -> Verification:
        from peft.tuners.tuners_utils import BaseTunerLayer

        labels = {"num_labels": len(self._config["id2label"])} if "id2label" in self._config else {}
        model, info = self._load(self._base.folder, ignore_mismatched_sizes=True, **labels)
        if lost := sorted(unfilled - set(info["missing_keys"])):
            message = f"transformers finds no {wording.some(lost)} in the merged model."
            raise CkptError("verify-failed", message, "Nothing was written. Please report this.")
        if vocabulary and vocabulary != _vocabulary(model):
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        bare = _logits(model, inputs)
        for each in self._loaded[:-1]:
            model = _fold(_wrap(model, each), main_dtype(self._base.tensors))
        model = _wrap(model, self._loaded[-1])

        layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        reached = set()
        for layer in layers:
            layer.register_forward_hook(lambda module, *_: reached.add(module))
        wanted = _logits(model, inputs)
        _round(model, self._dtype)
        disturbed = [wanted]
        for _ in range(_NOISE_DRAWS):
            _imitate_rounding(layers, self._dtype)
            disturbed.append(_logits(model, inputs))
        noise = max(itertools.starmap(_distance, itertools.pairwise(disturbed)))
        tolerance = _NOISE_MARGIN * noise + _FP32_NOISE * _distance(wanted, 0 * wanted)
        effect = _distance(wanted, bare)
        return Verification(_distance(got, wanted), tolerance, effect, len(reached), len(layers))

    def _load(self, folder: Path, **options: Any) -> tuple[Any, dict[str, Any]]:
        import torch

        model, info = self._class.from_pretrained(
            folder, torch_dtype=torch.float32, output_loading_info=True, **self._options, **options
        )
        return model.eval(), info

    def _model_class(self, trust_remote_code: bool) -> Any:
        import transformers

        remote, name = self._config.get("auto_map") or {}, modelconfig.architecture(self._config)
        automatic = [
            key for key in remote if key.startswith("AutoModel") and hasattr(transformers, key)
        ]
        if trust_remote_code and automatic:
            named = [key for key in automatic if str(remote[key]).endswith(f".{name}")]
            return getattr(transformers, (named or automatic)[0])
        name = name or architecture.class_for_task(
            self._config, self._loaded[-1].adapter.config.task_type
        )
        if (
            name
            and self._config.get("model_type") in transformers.CONFIG_MAPPING
            and hasattr(transformers, name)
        ):
            return getattr(transformers, name)
        message = f"--verify has to run the model, and transformers has no class {name} for it."
        fix = (
            "If you trust the code in its folder, add --trust-remote-code."
            if automatic
            else _WITHOUT
        )
        raise CkptError("verify-unavailable", message, fix)


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except CkptError:
        raise
    except Exception as error:  # whatever a model, transformers or PEFT raises
        reason = " ".join(str(error).split())[:300]
        message = f"--verify could not run the models ({type(error).__name__}: {reason})."
        raise CkptError(
            "verify-unavailable", message, f"Nothing was written. {_WITHOUT}"
        ) from error


def _wrap(model: Any, loaded: LoadedAdapter) -> Any:
    """Base + adapter, as PEFT loads it. It gets the repaired names, since it would skip others."""
    import peft

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "adapter")
        plan = adapter_files.plan_copy(loaded.adapter, base_is_final=True)
        executor.write(plan, folder)
        return peft.PeftModel.from_pretrained(model, str(folder), torch_device="cpu").eval()


def _fold(model: Any, dtype: DType) -> Any:
    """An earlier stage, merged by PEFT and rounded as it was stored."""
    import torch
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        inner = layer.get_base_layer() if isinstance(layer, LoraLayer) else None
        if isinstance(inner, torch.nn.Linear | torch.nn.Embedding):
            inner.weight = torch.nn.Parameter(inner.weight.clone())  # or PEFT changes a tied twin
    model = model.merge_and_unload()
    vars(model).pop("peft_config", None)
    _round(model, dtype)
    return model


def _round(model: Any, dtype: DType) -> None:
    import torch

    for parameter in model.parameters():
        parameter.copy_(parameter.to(getattr(torch, dtype.name)))


def _imitate_rounding(layers: list[Any], dtype: DType) -> None:
    """Disturb the adapted weights as much as rounding them does, with no help from our merge."""
    import torch

    step = torch.finfo(getattr(torch, dtype.name)).eps
    for layer in layers:
        for parameter in layer.get_base_layer().parameters(recurse=False):
            parameter.mul_(torch.empty_like(parameter).uniform_(1 - step / 2, 1 + step / 2))


def _vocabulary(model: Any) -> int | None:
    with contextlib.suppress(NotImplementedError):
        return getattr(model.get_input_embeddings(), "num_embeddings", None)
    return None


def _inputs(model: Any) -> dict[str, Any]:
    import torch

    config, main = model.config, model.main_input_name
    special = {v for k, v in vars(config).items() if "_token_i" in k and isinstance(v, int)}
    # A placeholder for an image would call for one.
    tokens = torch.tensor([n for n in range(_vocabulary(model) or 2) if n not in special])
    length = min(32, getattr(config, "max_position_embeddings", None) or 32)
    ids = tokens[torch.randint(len(tokens), (1, length))]
    inputs = {"input_ids": ids}
    if main == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
        inputs = {main: torch.randn(1, getattr(config, "num_channels", 3), *sides)}
    elif main == "input_features":
        inputs = {main: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif main == "input_values":
        inputs = {main: torch.randn(1, 16_000)}
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ids[:, :16]
    return inputs


def _logits(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    output = model(**inputs)
    logits: torch.Tensor = output["logits"] if "logits" in output else output[0]
    return logits


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    return (first - second).square().mean().sqrt().item()
