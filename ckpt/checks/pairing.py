"""Whether an adapter fits a base. It plans the merge, so that the two cannot disagree."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt import wording
from ckpt.checks import adapters, models, stages
from ckpt.checks.finding import Finding, finding
from ckpt.checks.stages import Given
from ckpt.checks.subject import Subject
from ckpt.lora import adapter as lora_adapter
from ckpt.lora.adapter import Adapter
from ckpt.lora.apply import apply
from ckpt.lora.draft import Draft
from ckpt.lora.layout import Layout
from ckpt.store import modelconfig
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.tokenizer import Tokenizer


def quantized(base: Checkpoint) -> Iterator[Finding]:
    config = base.config or {}
    method = modelconfig.quantization(config) or (
        config.get("quantization_bit") and "quantization_bit"
    )
    if method and models.is_quantized(base.tensors):
        yield finding(
            "quantized-base",
            f"{base.name} is quantized ({method}), and an update cannot be added to quantized "
            "weights.",
            "To merge, give the unquantized model that it was made from with --base.",
        )


def new_tokens(folder: Tokenizer, base: Tokenizer, rows: int | None) -> Iterator[Finding]:
    if rows and folder.exists and folder.size > max(rows, base.size):
        yield finding(
            "vocab-mismatch",
            f"The tokenizer in {folder.folder} has {folder.size:,} tokens, and base + adapter has "
            f"embeddings for {rows:,}. Those of the new tokens were not saved.",
            "Use the resized model that the run started from as the base, if it was saved.",
        )


def check(subject: Subject, base: Checkpoint, with_values: bool) -> Iterator[Finding]:
    if refusal := list(quantized(base)):
        yield from refusal
        return
    tensors = Subject(base).model_tensors
    adapter = lora_adapter.read(
        subject.checkpoint, name=subject.adapter_name, base_names=tensors, side_files=False
    )
    draft = Draft.of(base.name, base.config, tensors)
    # Finding its ancestors reads values, so a quick check goes by the shapes of this one alone.
    held = stages.lineage_of(base) if with_values else None
    chain = stages.with_ancestors([Given(subject.checkpoint, adapter)], held) if held else []
    for earlier in chain[:-1]:
        apply(draft, earlier.adapter)
    applied = apply(draft, adapter)
    merge = wording.command("merge", subject.name, "--base", base.name)
    yield from adapters.holes(adapter, applied.layout)
    if difference := _other_spelling(adapter, applied.layout):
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
    rows = modelconfig.vocabulary_size(draft.config)
    yield from new_tokens(Tokenizer(subject.checkpoint.home), Tokenizer(base.home), rows)
    if with_values:
        yield from stages.check(chain, base, held)


def _other_spelling(adapter: Adapter, layout: Layout) -> str | None:
    def bare(name: str) -> str:
        return (
            name.removeprefix(f"{layout.trunk}.")
            .removeprefix("transformer.")
            .removeprefix("model.")
        )

    for name in adapter.targets if layout.model_class else ():
        place = layout.find(name)
        if place is None or place.key not in (None, *layout.shapes):
            continue
        stored = place.key or next((piece.key for piece in place.pieces), name)
        if bare(stored) != bare(name):
            return f"has transformers 5's names, such as {name} for the base's {stored}"
        if bare(layout.translate(name)) != bare(name):
            return f"has transformers 4's names, such as {name} for {layout.translate(name)}"
    return None
