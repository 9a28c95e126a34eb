"""What would happen when transformers loads a model, found without loading its weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ckpt.checks import fit, layer_stacks, models, quantized
from ckpt.checks.finding import Finding, finding
from ckpt.checks.subject import Subject
from ckpt.formats import values
from ckpt.model import modelconfig, parameter_map, ties


def fits_its_class(subject: Subject) -> Iterator[Finding]:
    """Hold the tensors against their class. That costs seconds, so uniform decoders skip it."""
    config, tensors = subject.checkpoint.config or {}, subject.model_tensors
    if models.is_quantized(tensors):
        dense, refusal = quantized.dequantized(subject.checkpoint, tensors)
        if refusal:
            fix = "Nothing, if its own library loads it."
            yield replace(refusal, message=f"{refusal.message} So it was not checked.", fix=fix)
        if dense is None:
            return
        tensors = dense.tensors
        yield from quantized.faults(subject.checkpoint, dense)
    by_names = models.is_uniform(config) and "model.layers" in layer_stacks.stacks(tensors)
    if by_names:
        return
    failures: list[str] = []
    found = fit.of(config, {key: t.shape for key, t in tensors.items()}, failures.append)
    if found and found.absent:
        yield models.missing(subject, found.absent)
    elif found:
        yield from fit.misshapen(subject.name, found)
    elif failures:
        message = (
            f"{failures[0]} So the tensors of {subject.name} were not held against its config."
        )
        yield finding("model-unloadable", message, "Try the version that saved it.", "warning")


def tied_weights_equal(subject: Subject) -> Iterator[Finding]:
    config, tensors = subject.checkpoint.config or {}, subject.model_tensors
    if modelconfig.lookup(config, "tie_word_embeddings") is not True:
        return
    embeddings = parameter_map.input_embeddings({key: t.shape for key, t in tensors.items()})
    heads = [key for key in tensors if parameter_map.is_head(key)]
    if (
        len(embeddings) != 1
        or len(heads) != 1
        or config.get("model_type") in ties.FLAG_SCALES_OUTPUT
    ):
        return
    if not values.same_values(tensors[embeddings[0]], tensors[heads[0]]):
        yield finding(
            "tie-conflict",
            f"The config of {subject.name} ties {heads[0]} to {embeddings[0]}, and their values "
            "differ. Most loaders would throw the head away.",
            "Set tie_word_embeddings to false in config.json.",
        )
