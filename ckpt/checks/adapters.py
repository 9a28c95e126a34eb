"""What an adapter's headers and config show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ckpt import wording
from ckpt.adapters import adapter
from ckpt.adapters.adapter import Adapter
from ckpt.checks import layer_stacks
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import weights
from ckpt.formats.keys import Key, Role
from ckpt.model.parameter_map import ParameterMap
from ckpt.store import locate

# PEFT lists every name that a task's head could have, and one of them is enough.
_HEAD_NAMES = {"classifier", "classification_head", "score", "pre_classifier", "qa_outputs"}


def structure(subject: Subject) -> Iterator[Finding]:
    """Read the adapter as a merge does, so that the two cannot disagree."""
    if not subject.checkpoint.tensors:
        raise adapter.empty(subject.name)
    dialect = subject.checkpoint.dialect
    if subject.is_lora and not (dialect and dialect.refusal):
        adapter.group_leaves(subject.name, subject.entries)
    config = adapter.config_of(subject.checkpoint)
    config.check_mergeable()
    whole = adapter.assemble(subject.name, config, subject.entries)
    if silent := [layer.module for layer in whole.layers if layer.scale == 0]:
        yield finding(
            "adapter-config-mismatch",
            f"{config.source} gives {wording.count(len(silent), 'module')} a lora_alpha of 0, "
            "which scales their update to nothing.",
            "Give the lora_alpha that the run used: "
            + wording.command("recover", subject.name, "--alpha", "ALPHA"),
        )
    yield from untargeted(whole, subject.keys.values())


def untargeted(whole: Adapter, keys: Iterable[Key]) -> Iterator[Finding]:
    """Report tensors that the config leaves out, unless a wrapper's names explain that."""
    if all(key.is_as_peft_writes for key in keys) and (skipped := whole.untargeted):
        yield finding(
            "adapter-config-mismatch",
            f"{whole.name} has a LoRA on {wording.some(skipped)}, which the target_modules, "
            "exclude_modules or layers_to_transform of its config leave out. PEFT skips those "
            "tensors without a word.",
            "Copy the right config from the run. If they were trained, this makes the config "
            f"target them: {wording.command('recover', whole.name)}",
        )


def layers_by_name(subject: Subject) -> Iterator[Finding]:
    """Missing layers, where there is no base to show which layers have the module."""
    with contextlib.suppress(CkptError):  # which `structure` reports
        if subject.checkpoint.kind == "adapter" and subject.config:
            subject.config.check_mergeable()
            yield from missing_layers(
                adapter.assemble(subject.name, subject.config, subject.entries)
            )


def missing_layers(
    whole: Adapter, base: ParameterMap | None = None, elsewhere: Iterable[str] = ()
) -> Iterator[Finding]:
    """Report layers that lost their LoRA or bias.

    The base shows which layers have a module at all. So do those adapted `elsewhere`.
    """
    config = whole.config
    if base and config.raw.get("bias") in ("lora_only", "all"):
        saved = {each.target for each in whole.saved}
        biases = (f"{module}.bias" for module in whole.modules)
        if lost := [
            b for b in biases if b not in saved and (at := base.find(b)) and base.is_present(at)
        ]:
            yield finding(
                "saved-module-missing",
                f"{whole.name} trained its layers' biases, and lacks {wording.some(lost)}, as "
                "older versions of PEFT do under bias=lora_only. The base's stand in for them.",
                "Evaluate the result: what training changed in those biases is lost.",
                "warning",
            )
    modules = whole.modules
    # Only a live model's: the files may hold further layers, as for multi-token prediction.
    live = (
        (n for n, at in base.stored_parameters.items() if at.inputs_first is not None)
        if base
        else ()
    )
    existing = [*elsewhere, *(name.removesuffix(".weight") for name in live)]
    suspects = [
        *layer_stacks.missing_from_one_layer(modules),
        *layer_stacks.in_a_lone_gap(modules),
        *layer_stacks.in_absent_layers(modules, existing),
    ]
    absent = filter(config.adapts, dict.fromkeys(suspects))
    if found := [module for module in absent if base is None or base.find(f"{module}.weight")]:
        yield finding(
            "tensor-missing",
            f"{whole.name} has no LoRA for {wording.some(found)}, which its config targets and "
            "every other layer has. PEFT would leave it untrained.",
            "Use another checkpoint of the run.",
        )


def settings(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if config is None or not subject.is_lora:
        return
    if unknown := config.unknown_keys():
        yield finding(
            "adapter-config-newer",
            f"{config.source} sets {wording.some(unknown)}, which ckpt does not know. If that "
            "changes what the adapter computes, a merge would leave it out.",
            "Upgrade ckpt, or check the merge with --verify.",
        )
    method = config.base_altering_init
    if config.has_recomputable_start:
        yield finding(
            "adapter-alters-base",
            f"{subject.name} was initialised with {method}, which changes the base before "
            "training. It looks like plain LoRA, and a tool that takes it for one gives a wrong "
            "model.",
            f"This works that change out again: {wording.command('merge', subject.name)}",
        )
    elif method:
        yield finding(
            "adapter-alters-base",
            f"{subject.name} was initialised with {method}, which changes the base before "
            "training. It looks like plain LoRA, but on the original base it gives a wrong model.",
            "Convert it to plain LoRA with PEFT's save_pretrained("
            "path_initial_model_for_weight_conversion=...), or use the changed (residual) base "
            "that the run trained on.",
        )


def saved_modules(subject: Subject) -> Iterator[Finding]:
    if subject.config is None or not subject.checkpoint.tensors:
        return
    whole = (Role.WHOLE, Role.TRAINED_COPY)
    held = [key.target for key in subject.keys.values() if key.role in whole]
    listed = set(subject.config.modules_to_save)
    absent = {module for module in listed if not any(f"{module}." in name for name in held)}
    if (listed - absent) & _HEAD_NAMES:
        absent -= _HEAD_NAMES
    if absent:
        yield finding(
            "saved-module-missing",
            f"{subject.config.source} lists {wording.some(sorted(absent))} in modules_to_save, and "
            "the adapter holds no such tensor. If it was trained, that training is lost.",
            "Use another checkpoint of the run. If the model has no such module, remove it from "
            "modules_to_save.",
        )


def side_weights(subject: Subject) -> Iterator[Finding]:
    for file in adapter.side_files(subject.checkpoint):
        try:
            tensors = weights.read_file(file)
        except CkptError as error:
            yield from_error(error)
            continue
        if tensors:
            yield finding(
                "side-weights",
                f"{file} holds {wording.count(len(tensors), 'tensor')} "
                f"({wording.some(tensors, 2)}). PEFT ignores the file, so whatever was trained "
                "there would be missing.",
                f"This applies it if it fits the base: {wording.command('merge', subject.name)}",
            )


def base_findable(subject: Subject) -> Iterator[Finding]:
    config = subject.config
    if config is None or config.flag("swift_type"):
        return
    name = locate.start_of_run(subject.checkpoint) or config.base
    if not locate.is_findable(name, subject.checkpoint.folder):
        yield unresolved_base(subject.name, name)


def unresolved_base(name: str, recorded: str | None) -> Finding:
    problem = f"names its base as {recorded}, which is not on this machine"
    return finding(
        "base-unresolved",
        f"{name} {problem if recorded else 'does not name its base'}.",
        f"Give its folder or Hub id: {wording.command('merge', name, '--base', 'BASE')}",
    )
