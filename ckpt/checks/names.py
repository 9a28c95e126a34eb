"""Tensor names that loaders do not recognise. Most of these load with only a warning."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt import wording
from ckpt.adapters.methods import table
from ckpt.checks.finding import Finding, finding
from ckpt.checks.subject import Subject
from ckpt.formats import weights
from ckpt.formats.keys import PREFIX, has_lora_inside
from ckpt.model import modelconfig


def _consequence(subject: Subject) -> str:
    if subject.checkpoint.kind == "adapter":
        return "PEFT matches none of them, and gives the base model's answers."
    return (
        "transformers matches none of them, and leaves those weights random or on the meta device."
    )


def _some(names: list[str], subject: Subject) -> str:
    return f"{wording.count(len(names), 'name')} in {subject.name}, such as {names[0]},"


def wrappers(subject: Subject) -> Iterator[Finding]:
    is_adapter = subject.checkpoint.kind == "adapter"
    has_lora = is_adapter or any(key.is_leaf for key in subject.keys.values())
    found = {
        name: key.wrappers if has_lora or not key.prefixes else (*key.wrappers, PREFIX[:-1])
        for name, key in subject.keys.items()
    }
    if names := [name for name, each in found.items() if each]:
        kinds = ", ".join(sorted({f"`{wrapper}.`" for each in found.values() for wrapper in each}))
        yield finding(
            "key-wrapper",
            f"{_some(names, subject)} hold {kinds}: they were saved through a wrapper. "
            + _consequence(subject),
            subject.recover_command,
        )


def double_wrap(subject: Subject) -> Iterator[Finding]:
    if names := [name for name, key in subject.keys.items() if key.prefixes > 1]:
        yield finding(
            "key-double-wrap",
            f"{_some(names, subject)} hold `{PREFIX}` more than once: a model that PEFT had "
            f"wrapped was wrapped again. {_consequence(subject)}",
            subject.recover_command,
        )


def adapter_keys(subject: Subject) -> Iterator[Finding]:
    if dialect := subject.checkpoint.dialect:
        if not dialect.refusal:
            message = f"{subject.name} is {dialect.name}, which PEFT cannot load."
            yield finding("adapter-dialect", message, subject.recover_command)
        return
    config = subject.config
    if config and (config.flag("swift_type") or config.method not in (table.LORA, *table.MERGED)):
        return  # ms-swift 2 and the prompt methods have spellings of their own
    # Some methods keep what their layers share beside the model.
    keys = [
        (name, key)
        for name, key in subject.keys.items()
        if subject.is_lora or key.prefixes or not name.startswith("base_model.")
    ]
    if names := [name for name, key in keys if key.prefixes < 2 and not key.prefix_leads]:
        yield finding(
            "key-prefix-missing",
            f"{_some(names, subject)} do not start with `{PREFIX}`: they were saved from an inner "
            f"or outer model. {_consequence(subject)}",
            subject.recover_command,
        )
    if names := [name for name, key in keys if key.adapter]:
        yield finding(
            "key-adapter-name",
            f"{_some(names, subject)} still hold the adapter's name. Many versions of PEFT skip "
            "such names, and give the base model's answers.",
            subject.recover_command,
        )
    if has_lora_inside(subject.checkpoint.tensors):
        yield finding(
            "lora-embedded",
            f"The adapter file in {subject.name} holds a whole state dict, the frozen base "
            "included. Loading it overwrites the base's weights.",
            subject.recover_command,
        )
    file = subject.checkpoint.weights
    if file and file.name not in weights.PEFT_FILES:
        yield finding(
            "adapter-misnamed",
            f"{file} holds an adapter, under a file name that PEFT does not look for.",
            subject.recover_command,
        )


def lora_inside_model(subject: Subject) -> Iterator[Finding]:
    layers = {key.stem for key in subject.keys.values() if key.is_leaf}
    if not layers:
        return
    rewraps = modelconfig.lora_keys(subject.checkpoint.config or {})
    consequence = (
        "Its config wraps the model again on loading, but other tools cannot use it as it is."
        if rewraps
        else "transformers does not know those names, and leaves the layers random."
    )
    yield finding(
        "lora-embedded",
        f"{subject.name} is a whole model with an unmerged LoRA inside, on "
        f"{wording.count(len(layers), 'layer')}. {consequence}",
        subject.recover_command,
        "warning" if rewraps else "error",
    )
