"""What would happen when transformers loads a model, found without loading its weights."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt import wording
from ckpt.checks import models
from ckpt.checks.finding import Finding, finding
from ckpt.checks.subject import Subject
from ckpt.formats import values
from ckpt.lora import architecture, layout, ties
from ckpt.store import modelconfig


def fits_its_class(subject: Subject) -> Iterator[Finding]:
    """Costs seconds, so it leaves the uniform decoders to `models.completeness`."""
    config, tensors = subject.checkpoint.config or {}, subject.model_tensors
    name = modelconfig.architecture(config)
    if (
        not name
        or "auto_map" in config
        or models.is_uniform(config)
        or models.is_quantized(tensors)
    ):
        return
    described = architecture.describe(name, config, {key: t.shape for key, t in tensors.items()})
    if described is None:
        return
    faults = described.faults()
    if absent := [name for name, shape in faults.items() if shape is None]:
        yield models.missing(subject, absent)
    elif misshapen := [(name, shape) for name, shape in faults.items() if shape]:
        name, shape = misshapen[0]
        yield finding(
            "model-config-mismatch",
            f"The config of {subject.name} does not fit {wording.count(len(misshapen), 'tensor')}: "
            f"{name} is {wording.shape(shape)}, not {wording.shape(described.expected[name])}. "
            "Loading fails with a size mismatch.",
            "Copy the config that was saved with these weights.",
        )


def tied_weights_equal(subject: Subject) -> Iterator[Finding]:
    config, tensors = subject.checkpoint.config or {}, subject.model_tensors
    if modelconfig.lookup(config, "tie_word_embeddings") is not True:
        return
    embeddings = layout.input_embeddings({key: t.shape for key, t in tensors.items()})
    heads = [key for key in tensors if layout.is_head(key)]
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
