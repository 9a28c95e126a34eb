"""Whether an adapter fits a base. It plans the merge, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import embedded
from ckpt.adapters.adapter import Adapter
from ckpt.checks import adapters, models, stages, tokens
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import LoadedAdapter
from ckpt.checks.subject import Subject
from ckpt.formats import quantized
from ckpt.formats.quantized import Dense
from ckpt.formats.source import read_text
from ckpt.formats.tensor import Tensors
from ckpt.model import architecture, modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import CONV1D_NAMES, ParameterMap, plain
from ckpt.model.tokenizer import Tokenizer
from ckpt.planning.apply import apply_stages
from ckpt.store.checkpoint import Checkpoint


def dequantized(base: Checkpoint, tensors: Tensors) -> tuple[Dense | None, Finding | None]:
    """The base in plain floats if it is quantized, or else the reason why that cannot be had."""
    config = base.config or {}
    method = modelconfig.quantization(config) or (
        config.get("quantization_bit") and "quantization_bit"
    )
    if not models.is_quantized(tensors):
        return None, None
    if method in (None, 0, "bitsandbytes", "fp8") and not embedded.has_lora(base):
        dense = quantized.dequantize(base.name, tensors, modelconfig.quantization_settings(config))
        if dense.schemes and not models.has_quantized_parts(dense.tensors):
            flipped = [] if dense.schemes == ("FP8",) else _conv1d_weights(base, tensors, dense)
            if flipped is not None:
                turned = {name: quantized.transposed(dense.tensors[name]) for name in flipped}
                return replace(dense, tensors=dense.tensors | turned), None
            method = "in layers that only its own code can tell from GPT-2's Conv1D"
        method = method or (dense.schemes and "in part, in an unknown way")
    if not method:  # it may only keep some integers, and an update to those is refused later
        return None, None
    return None, finding(
        "quantized-base",
        f"{base.name} is quantized ({method}). ckpt dequantizes only a plain model in "
        "bitsandbytes' NF4, FP4 or int8, or in FP8 with a weight_scale_inv.",
        "To merge, give the unquantized model that it was made from with --base.",
    )


def _conv1d_weights(base: Checkpoint, stored: Tensors, dense: Dense) -> list[str] | None:
    """The weights that transformers transposed for bitsandbytes. None if that is unknown."""
    config, shapes = base.config or {}, {name: t.shape for name, t in dense.tensors.items()}
    unpacked = [name for name, tensor in dense.tensors.items() if tensor != stored[name]]
    if plain(config, shapes, ()):
        return []
    name = None if "auto_map" in config else modelconfig.architecture(config)
    if name and (described := architecture.describe(name, config, shapes)):
        flipped = {
            stored_as.key
            for stored_as in described.stored_parameters.values()
            if stored_as.inputs_first
        }
        return [key for key in unpacked if key in flipped]
    code = [read_text(file) for file in base.folder.glob("*.py")]
    may_have_some = not code or any("Conv1D" in each for each in code)
    named_so = any(part in CONV1D_NAMES for key in unpacked for part in key.split("."))
    return None if may_have_some and named_so else []


def check(subject: Subject, base: Checkpoint, with_values: bool) -> Iterator[Finding]:
    tensors: Tensors = Subject(base).model_tensors
    dense, refusal = dequantized(base, tensors)
    if refusal:
        yield refusal
        yield from adapters.layers_by_name(subject)
        return
    if dense:
        tensors = dense.tensors
        yield finding(
            "quantized-base",
            f"{base.name} is quantized ({', '.join(dense.schemes)}), so a merge dequantizes it, "
            f"and gives a model in {dense.dtype.name}.",
            "Nothing, if the adapter was trained on it. Otherwise give the unquantized model.",
        )
    adapter = lora_adapter.read(
        subject.checkpoint, name=subject.adapter_name, base_names=tensors, with_sides=False
    )
    draft = Draft.of(base.name, base.config, tensors)
    # Finding its ancestors reads values, so a quick check goes by the shapes of this one alone.
    held = stages.lineage_of(base) if with_values else None
    chain = (
        stages.with_ancestors([LoadedAdapter(subject.checkpoint, adapter)], held) if held else []
    )
    applied = apply_stages(draft, [*(earlier.adapter for earlier in chain[:-1]), adapter])
    merge = wording.command("merge", subject.name, "--base", base.name)
    yield from applied.findings
    if difference := _other_spelling(adapter, applied.parameters):
        yield finding(
            "key-layout",
            f"{subject.name} {difference}. Under the other major version of transformers, PEFT "
            "may skip those modules with only a warning.",
            f"This maps the names: {merge}",
        )
    if applied.untied:
        yield finding(
            "tie-conflict",
            f"{subject.name} makes {wording.some(applied.untied)} differ, which {base.name} ties. "
            "PEFT's own merge would put one side's change on both, and give a wrong model.",
            f"This unties them: {merge}",
        )
    rows = modelconfig.vocabulary_size(applied.draft.config)
    yield from tokens.new_tokens(Tokenizer(subject.checkpoint.home), Tokenizer(base.home), rows)
    if with_values:
        yield from stages.check(chain, base, held)


def _other_spelling(adapter: Adapter, parameters: ParameterMap) -> str | None:
    def bare(name: str) -> str:
        return (
            name.removeprefix(f"{parameters.trunk}.")
            .removeprefix("transformer.")
            .removeprefix("model.")
        )

    if parameters.model_class is None:
        return None
    for name in adapter.targets:
        stored_as = parameters.find(name)
        if stored_as is None or stored_as.key not in (None, *parameters.shapes):
            continue
        stored = stored_as.key or next((piece.key for piece in stored_as.pieces), name)
        if bare(stored) != bare(name):
            return f"has transformers 5's names, such as {name} for the base's {stored}"
        if bare(parameters.translate(name)) != bare(name):
            return f"has transformers 4's names, such as {name} for {parameters.translate(name)}"
    return None
