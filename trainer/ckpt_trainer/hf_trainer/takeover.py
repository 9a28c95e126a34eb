"""Taking over a checkpoint of transformers' Trainer: the settings of the run that goes on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile, paths
from ckpt.formats.jsonfile import Json
from ckpt.formats.paths import PathLike
from ckpt.formats.torch import torchfile
from ckpt.formats.torch.unpickle import Inert
from ckpt.model import modelconfig
from ckpt.store import locate, trainers
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.runs import Run
from ckpt_trainer.config import model_parts
from ckpt_trainer.config.settings import Schedule
from ckpt_trainer.job import Takeover

# The only ones that are read: the file can also hold a token.
_CARRIED = """
    learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio weight_decay
    adam_beta1 adam_beta2 adam_epsilon max_grad_norm per_device_train_batch_size
    gradient_accumulation_steps
    """.split()
_BATCH, _PASSES = "per_device_train_batch_size", "gradient_accumulation_steps"
_ALTERNATIVES = (
    {"warmup_steps", "warmup_ratio"},
    {"max_steps", "num_train_epochs"},
    {"lr_scheduler_type", "lr_scheduler_kwargs"},
)
_OTHER_SENSES = ("vision_config", "visual", "audio_config", "mm_vision_tower", "use_backbone_lora")
_SWIFT_PARTS = {
    "freeze_llm": model_parts.LANGUAGE_MODEL,
    "freeze_aligner": model_parts.PROJECTOR,
    "freeze_vit": model_parts.TOWER,
}
_OTHER_HEADS = ("Classification", "MaskedLM", "QuestionAnswering")


def plan(spec: PathLike | None, given: Json, ranks: int) -> tuple[Takeover, Json]:
    """Return what is taken over, and the new run's settings: `given` over the Trainer's own."""
    source = _source(spec)
    history = source.history
    if history is None or history.step is None:
        message = f"{source.name} has no {filenames.TRAINER_STATE}, so its step is not known."
        fix = "To start a new run from its weights, use continue_from or model_name_or_path."
        raise CkptError("wrong-kind", message, fix)
    refuse_untrainable(source, source.config)
    theirs = _arguments(source.home) | _swift_arguments(source)
    if history.max_steps:
        theirs["max_steps"] = history.max_steps
    if theirs.get("lr_scheduler_type", "linear") not in get_args(Schedule):
        del theirs["lr_scheduler_type"]
    samples = _spread_over_ranks(theirs, source, ranks)
    overruled = set(given).union(*(keys for keys in _ALTERNATIVES if keys & given.keys()))
    kept = {key: value for key, value in theirs.items() if key not in overruled}
    notes = [*source.notes]
    if kept:
        listed = ", ".join(f"{key}={value}" for key, value in kept.items() if value != {})
        notes.append(f"From the Trainer's own settings: {listed}.")
    notes += [
        f"{key} is now {given[key]!r}, and was {value!r}."
        for key, value in theirs.items()
        if given.get(key, value) != value and key != _PASSES
    ]
    takeover = Takeover(str(paths.real(source.folder)), history.step, samples, tuple(notes))
    return takeover, {**kept, **given, **_what_is_trained(source, given)}


def refuse_untrainable(source: Checkpoint, model_config: Json | None) -> None:
    if reason := _why_untrainable(source, model_config or {}):
        trainer = trainers.identify(source) or trainers.TRANSFORMERS
        raise CkptError(
            "wrong-kind",
            f"ckpt train fine-tunes causal language models on text and images, and cannot take "
            f"over {source.name}: {reason}.",
            f"Resume it in {trainer.name}: {trainer.resume_command(source.home)}",
        )


def _why_untrainable(source: Checkpoint, config: Json) -> str | None:
    adapter, architecture = source.adapter_config or {}, modelconfig.architecture(config) or ""
    if any(key in config for key in _OTHER_SENSES) and not model_parts.takes_images(config):
        return "its model takes sound, or takes images through code of its own"
    if config.get("pre_seq_len"):
        return "it trains a prefix"
    if adapter.get("peft_type", "LORA") != "LORA":
        return f"its method is {adapter['peft_type']}"
    if adapter.get("task_type") not in (None, "CAUSAL_LM"):
        return f"its task is {adapter['task_type']}"
    if config.get("is_encoder_decoder") or architecture.endswith(_OTHER_HEADS):
        return f"its model is a {architecture}"
    return "it trains a reward model" if (source.home / "value_head.safetensors").exists() else None


def _source(spec: PathLike | None) -> Checkpoint:
    found = locate.survey(spec)
    if isinstance(found, Run):  # whose final weights have no optimizer beside them
        newest = found.newest_whole.checkpoint if found.newest_whole else found.newest_with_shards
        spec = newest.folder if newest else spec
    source = locate.checkpoint(spec, "resume-train", prefer_adapter=True)
    if source.training:
        message = f"{source.name} is a checkpoint of ckpt train, whose run has its own config."
        raise CkptError("wrong-kind", message, wording.command("resume-train", source.name))
    return source


def _spread_over_ranks(theirs: Json, source: Checkpoint, ranks: int) -> int | None:
    """Rescale the accumulation in `theirs` to our ranks, and return the samples of their step."""
    if _BATCH not in theirs or _PASSES not in theirs:
        return None
    their_ranks = (
        source.shards.ranks if source.shards else len(list(source.home.glob("rng_state_*")))
    )
    passes = theirs[_PASSES] * max(1, their_ranks)
    theirs[_PASSES] = max(1, round(passes / ranks))
    return int(theirs[_BATCH] * passes)


def _what_is_trained(source: Checkpoint, given: Mapping[str, Any]) -> Json:
    lora, saved = given.get("lora"), source.adapter_config or {}
    if given.get("continue_from") or (source.kind != "adapter" and lora not in (None, False)):
        message = (
            f"The config sets lora or continue_from, and {source.name} decides what is trained."
        )
        raise CkptError("config-invalid", message, "Leave that out.")
    if source.kind != "adapter":
        return {}
    if not isinstance(lora, dict):
        lora = {}
    for key, value in lora.items():
        ours, theirs = (
            sorted(v, key=str) if isinstance(v, list) else v for v in (value, saved.get(key))
        )
        if ours != theirs and value != "all-linear":  # which is saved as the names that it found
            message = f"The config has lora.{key}={value!r}, and {source.name} has {theirs!r}."
            raise CkptError("config-invalid", message, "Leave `lora` out: the checkpoint has it.")
    return {"lora": None, "continue_from": str(paths.real(source.folder))}


def _swift_arguments(source: Checkpoint) -> Json:
    """Read from ms-swift's args.json which parts train, and whether the base is in 4 bits."""
    saved, found = jsonfile.read_optional(source.home / "args.json") or {}, dict[str, Any]()
    if source.kind == "adapter":
        if (saved.get("quant_method"), saved.get("quant_bits")) == ("bnb", 4):
            found["load_in_4bit"] = True
    elif "freeze_vit" in saved and model_parts.takes_images(source.config or {}):
        found["train_parts"] = [part for key, part in _SWIFT_PARTS.items() if not saved.get(key)]
    return found


def _arguments(home: Path) -> Json:
    """Read the settings that carry over from training_args.bin, without running the pickle."""
    path = home / "training_args.bin"
    saved = getattr(torchfile.read(path).root, "state", None) if path.is_file() else None
    found = {key: saved.get(key) for key in _CARRIED} if isinstance(saved, dict) else {}
    if isinstance(kind := found.get("lr_scheduler_type"), Inert):  # a member of an enum
        found["lr_scheduler_type"] = str(kind.arguments[-1]).lower()
    found = {k: v for k, v in found.items() if isinstance(v, int | float | str | dict)}
    # transformers 5 takes a share of the run under either name.
    warmup = found.pop("warmup_steps", 0) or found.get("warmup_ratio", 0)
    found.pop("warmup_ratio", None)
    if warmup and found.get("lr_scheduler_type") != "constant":
        found |= {"warmup_ratio": warmup} if warmup < 1 else {"warmup_steps": math.floor(warmup)}
    return found
