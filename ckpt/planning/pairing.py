"""Whether an adapter fits a base. It plans the merge, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters.adapter import Adapter
from ckpt.checks import adapters, quantized, stages, tokens
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import LoadedAdapter
from ckpt.checks.subject import Subject
from ckpt.formats.tensor import Tensors
from ckpt.model import modelconfig
from ckpt.model.draft import Draft
from ckpt.model.parameter_map import ParameterMap
from ckpt.model.tokenizer import Tokenizer
from ckpt.planning.apply import apply_stages
from ckpt.store.checkpoint import Checkpoint


def check(subject: Subject, base: Checkpoint, with_values: bool) -> Iterator[Finding]:
    tensors: Tensors = Subject(base).model_tensors
    dense, refusal = quantized.dequantized(base, tensors)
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
            "Nothing, if the adapter was trained on it. Otherwise give its own base with --base.",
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
