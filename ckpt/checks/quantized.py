"""A quantized model as a dense one, and whether an adapter belongs on it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.checks import fit, models
from ckpt.checks.finding import Finding, finding
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import paths, quantized, values
from ckpt.formats.jsonfile import Json
from ckpt.formats.quantized import Dense
from ckpt.formats.source import read_text
from ckpt.formats.tensor import Tensors, transposed
from ckpt.model import architecture, modelconfig, quantization
from ckpt.model.parameter_map import CONV1D_NAMES, ParameterMap, plain
from ckpt.store import fingerprint, locate
from ckpt.store.checkpoint import Checkpoint

_NAMED_AS_RESCALED = re.compile(r"awq|smoothquant|w8a8", re.IGNORECASE)


def dequantized(base: Checkpoint, tensors: Tensors) -> tuple[Dense | None, Finding | None]:
    """The base in plain floats if it is quantized, or else the reason why that cannot be had."""
    if not models.is_quantized(tensors):
        return None, None
    settings = quantization.settings(base)
    method = settings.get("quant_method")
    if layout := quantized.unreadable_layout(base.name, settings, tensors):
        return None, _refusal(base, f"with {layout}")
    if embedded.has_lora(base):
        return None, _refusal(base, f"with {method}, and has a LoRA inside") if method else None
    dense = quantized.dequantize(base.name, tensors, settings)
    if left := models.quantized_parts(dense.tensors):
        if method or dense.schemes or any(n.endswith((".qweight", "_packed")) for n in left):
            how = f"with {method}" if method else "in an unknown way"
            return None, _refusal(base, f"{how}, and nothing explains {wording.some(left)}")
        return None, None  # it may only keep some integers, and an update to those is refused later
    fitted = _fitted_to_class(base, dense)
    if fitted is None:
        return None, _refusal(base, "in layers that only its own code can tell from GPT-2's Conv1D")
    return fitted, None


def faults(base: Checkpoint, dense: Dense) -> Iterator[Finding]:
    """Report what is missing or misshapen, which the stored tensors alone do not show."""
    config, shapes = base.config or {}, {name: t.shape for name, t in dense.tensors.items()}
    yield from models.gaps(Subject(base), dense.tensors)
    sizes = {size for name in dense.decoded for size in shapes[name]}
    if not _are_usual(config, sizes) and (found := fit.of(config, shapes, lambda _: None)):
        yield from fit.misshapen(base.name, found)


def _are_usual(config: Json, sizes: set[int]) -> bool:
    """Whether the config of a well-known decoder explains these sizes, without transformers."""
    hidden, inner, heads = (
        config.get(key) for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    if not (models.is_uniform(config) and type(hidden) is type(inner) is type(heads) is int):
        return False
    head = config.get("head_dim") or hidden // max(1, heads)
    others = sizes - {hidden, inner, 2 * inner}
    return type(head) is int and head > 0 and all(size % head == 0 for size in others)


def comparable(model: Checkpoint) -> tuple[Tensors, tuple[str, ...]]:
    """A model's tensors to compare with another's, and a note if they are quantized."""
    dense, refusal = (None, None) if model.kind == "adapter" else dequantized(model, model.tensors)
    if dense:
        return dense.tensors, (f"{model.name} was decoded from {', '.join(dense.schemes)}.",)
    return model.tensors, (f"{refusal.message} Its codes are compared.",) if refusal else ()


def _refusal(base: Checkpoint, how: str) -> Finding:
    return finding(
        "quantized-base",
        f"{base.name} is quantized {how}. ckpt cannot decode that.",
        "If the adapter was trained on the unquantized model, give that with --base. If it was "
        "trained on this one, dequantize this with its own library, or serve the adapter unmerged: "
        "after AWQ, SmoothQuant or a rotation, the original does not fit such an adapter.",
    )


def _fitted_to_class(base: Checkpoint, dense: Dense) -> Dense | None:
    """Undo what swapping the model's layers for a quantizer's did. None if that is unknown."""
    config, tensors = base.config or {}, dict(dense.tensors)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    turned = [name for name, scheme in dense.decoded.items() if scheme.transposes_conv1d]
    turned = [] if plain(config, shapes, ()) else turned
    biases = [
        bias
        for name, scheme in dense.decoded.items()
        if scheme.adds_zero_biases and (bias := name.removesuffix("weight") + "bias") in tensors
        if not values.floats(tensors[bias]).any()
    ]
    name = None if "auto_map" in config else modelconfig.architecture(config)
    described: ParameterMap | None = None
    if name and (turned or biases):
        described = architecture.describe(name, config, shapes)
    if described is None:  # a bias of zeros changes nothing, so it can stay
        return None if _may_be_conv1d(base, turned) else dense
    for key in set(biases) - described.used_keys():
        del tensors[key]
    flipped = {each.key for each in described.stored_parameters.values() if each.inputs_first}
    tensors.update({key: transposed(tensors[key]) for key in turned if key in flipped})
    return replace(dense, tensors=tensors)


def _may_be_conv1d(base: Checkpoint, names: list[str]) -> bool:
    if not any(part in CONV1D_NAMES for name in names for part in name.split(".")):
        return False
    code = [read_text(file) for file in base.folder.glob("*.py")]
    return not code or any("Conv1D" in each for each in code)


def other_channels(adapter: Checkpoint, named: str | None, base: Checkpoint) -> Iterator[Finding]:
    """Report an adapter that moves between a model and a copy with rescaled channels.

    AWQ and SmoothQuant divide a norm by a factor for each channel, and multiply the next matrices
    by it. The model computes the same, but each layer's inputs, and so an adapter's, are others.
    """
    try:
        trained_on = locate.recorded_base(named, adapter.folder, download=False)
        pair = (base, trained_on) if trained_on and trained_on.tensors else ()
    except CkptError:  # it is not the base that was asked for, so its faults are not ours
        pair = ()
    fix = f"Give the model that it was trained on{f', {named},' if named else ''} with --base."
    if pair:
        if paths.real(pair[0].folder) != paths.real(pair[1].folder) and _differ_in_norms(*pair):
            message = (
                f"{adapter.name} was trained on {named}, and {base.name} has other norms. One of "
                "them is quantized: AWQ and SmoothQuant rescale channels, and an adapter fits "
                "only the copy that it was trained on."
            )
            # llm-compressor rescales too, and its recipe is often not kept.
            methods = {quantization.settings(each).get("quant_method") for each in pair}
            is_sure = bool(methods & {"awq", "compressed-tensors"})
            yield finding("base-mismatch", message, fix, "error" if is_sure else "warning")
        return
    is_named_so = bool(_NAMED_AS_RESCALED.search(named or ""))
    if (method := quantization.rescaled_by(base)) and not is_named_so:
        message = (
            f"{method} rescaled the channels of {base.name}, and nothing shows that {adapter.name} "
            "was trained on that copy. An adapter from the unquantized model is wrong on it."
        )
        yield finding("base-mismatch", message, f"Nothing, if it was. {fix}", "warning")
    elif is_named_so and not base.manifest and not models.is_quantized(base.tensors):
        message = (
            f"{adapter.name} was trained on {named}, and {base.name} is not quantized. If AWQ or "
            "SmoothQuant made that copy, its channels are rescaled, and the adapter fits no other."
        )
        yield finding("base-mismatch", message, fix, "warning")


def _differ_in_norms(first: Checkpoint, second: Checkpoint) -> bool:
    """Whether one of them is quantized, and a norm, which quantizing leaves alone, differs."""
    if not any(models.is_quantized(each.tensors) for each in (first, second)):
        return False
    pairs = ((first.tensors[n], second.tensors.get(n)) for n in quantization.norms(first.tensors))
    return any(
        not fingerprint.agree(values.floats(one), values.floats(other)).all()
        for one, other in pairs
        if other and one.shape == other.shape and len(one.shape) == 1
    )
