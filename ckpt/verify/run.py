"""A verification from start to end: the settings, then the tensors, then what both compute."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from ckpt import wording
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.verify import (
    adapter_files,
    classes,
    companions,
    config,
    loading,
    quantized,
    reference,
    runs,
    sentence_modules,
    settings,
    tokenizer,
    weight_files,
)
from ckpt.verify.comparison import compare_models
from ckpt.verify.interface import (
    Overrides,
    Stage,
    Verification,
    failed,
    raise_if_any,
    reported_as,
    unavailable,
)
from ckpt.verify.probes import Prober


def check_possible(base: Path, stages: Sequence[Stage], *, trust_remote_code: bool = False) -> None:
    """Raise `verify-unavailable` for what the headers and configs already rule out."""
    with reported_as(unavailable, f"--verify cannot read {base}"):
        raw, tensors = settings.read(base / config.FILE), weight_files.read_model(base)
        if not tensors or any(adapter_files.plain_name(key) != key for key in tensors):
            raise unavailable(
                f"--verify loads the base in transformers, which cannot read {base} as it is."
            )
        method = quantized.settings_of(base, tensors).get("quant_method")
        if method not in (None, *quantized.METHODS):
            raise unavailable(f"--verify cannot decode {base}, which is quantized with {method}.")
        name = next(iter(classes.acceptable(raw, stages)), None)
        classes.check_available(base, raw, name, trust_remote_code)
    if any(stage.rounding for stage in stages) and not importlib.util.find_spec("bitsandbytes"):
        raise unavailable(
            "--verify lets bitsandbytes round the base under a QLoRA, and it is not installed.",
            "pip install bitsandbytes",
        )
    if not loading.IS_TRANSFORMERS_5:
        needed = 3 * 4 * sum(tensor.numel() for tensor in tensors.values())  # three fp32 models
        if needed > (free := psutil.virtual_memory().available):
            raise unavailable(
                f"With transformers 4, --verify holds whole models in memory. That takes "
                f"{wording.size(needed)} for {base}, and {wording.size(free)} is free.",
                "Install transformers 5, with which it goes layer by layer.",
            )


def verify(
    output: Path,
    base: Path,
    stages: Sequence[Stage],
    *,
    prompts: Sequence[str] = (),
    overrides: Overrides | None = None,
    trust_remote_code: bool = False,
) -> Verification:
    """Check that the model in `output` is `base` with these stages, as they were trained.

    Raises `verify-failed` with what differs, or `verify-unavailable` if it cannot tell.
    """
    check_possible(base, stages, trust_remote_code=trust_remote_code)
    with (
        torch.no_grad(),
        torch.random.fork_rng([]),
        reported_as(unavailable, f"--verify could not run {base}"),
    ):
        import_bitsandbytes()
        return _verify(output, base, stages, prompts, overrides or {}, trust_remote_code)


def _verify(
    output: Path,
    base: Path,
    stages: Sequence[Stage],
    prompts: Sequence[str],
    overrides: Overrides,
    trust: bool,
) -> Verification:
    changes = overrides.get(config.FILE, {})
    name = classes.named(dict(changes)) or _class_name(output, base, stages)
    tokenizers = tokenizer.compare(output, base, stages, prompts, overrides, trust)
    wanted = config.expected(config.load(base, trust), stages, changes)
    base_class = classes.resolve(base, settings.read(base / config.FILE), name, trust)
    with reported_as(failed, "The merged model's config or code does not load"):
        found = config.load(output, trust)
        output_class = classes.resolve(output, settings.read(output / config.FILE), name, trust)
    wanted, found = loading.fitted(wanted, base_class), loading.fitted(found, output_class)
    config.accept_swift_length(wanted, found, stages, changes)
    _fit_head(wanted, name, stages, None if "pad_token_id" in changes else tokenizers.pad_token_id)

    differences = [
        *(difference for stage in stages for difference in runs.differences(stage)),
        *companions.encoding_faults(output),
        *config.differences(found, config.with_replicated_layers(wanted, stages)),
        *tokenizers.differences,
        *companions.processor_differences(output, base, stages, overrides),
        *sentence_modules.differences(output, base, stages, overrides),
    ]
    if base_class.can_generate():
        end = getattr(tokenizers.output, "eos_token_id", None)
        differences += companions.generation_differences(output, base, stages, overrides, end)
    if (output / "adapter_config.json").exists():
        differences.append("adapter_config.json: transformers would apply the adapter once more")
    raise_if_any(differences)

    # The base comes first: what keeps it from loading is no fault of the merge.
    original, bare = (loading.load(base, base_class, wanted) for _ in range(2))
    with reported_as(failed, "The merged model does not load"):
        merged = loading.load(output, output_class, found)
    prober = Prober(merged.model, output, tokenizers.output, trust)
    result = compare_models(merged, original, bare, stages, prober.groups(prompts))
    remarks = [*_repair_remarks(stages), *tokenizers.remarks, *prober.remarks, *result.remarks]
    remarks += quantized.remarks(quantized.settings_of(base, weight_files.read_model(base)))
    if tokenizers.output is None and prober.takes_text:
        instead = "and not on the prompts" if prompts else "and not on text"
        remarks.append(f"Without a tokenizer, the models ran on random tokens {instead}.")
    return replace(result, remarks=tuple(remarks))


def _class_name(output: Path, base: Path, stages: Sequence[Stage]) -> str:
    """Give the class that both sides load as, once the output is known to name a right one."""
    raw = settings.read(base / config.FILE)
    names, found = (
        classes.acceptable(raw, stages),
        classes.named(settings.read(output / config.FILE)),
    )
    if found is None and classes.named(raw) is None:
        return names[0] if names else ""  # the user picks an Auto class, as with the base
    if found not in names:
        raise failed(
            f"The merged model's config.json makes it a {found or 'model of no class'}, and what "
            f"was trained is a {names[0]}."
        )
    return str(found)


def _fit_head(wanted: Any, name: str, stages: Sequence[Stage], pad_token_id: int | None) -> None:
    labels = reference.labels_of(stages)
    if labels and labels != wanted.num_labels:
        wanted.num_labels = labels
    if pad_token_id is not None and classes.is_decoder_classifier(name, wanted):
        wanted.get_text_config().pad_token_id = pad_token_id


def _repair_remarks(stages: Sequence[Stage]) -> list[str]:
    return [
        f"PEFT cannot read {stage.adapter} as it is, so it loaded ckpt's repaired copy. The repair "
        "itself is not checked."
        for stage in stages
        if stage.repaired
    ]
