"""Which trainer left a folder, and how that trainer resumes.

Their argument files can hold a Hub token, so only the named keys are ever read from them.
"""

from __future__ import annotations

import contextlib
import shlex
from dataclasses import dataclass
from pathlib import Path

from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import Source
from ckpt.store.checkpoint import Checkpoint


@dataclass(frozen=True)
class Trainer:
    name: str
    resume_template: str
    # What it sets on every tokenizer that it saves, whatever the run asked for.
    own_tokenizer_settings: tuple[str, ...] = ()

    def resume_command(self, folder: Path) -> str:
        step = folder.name.rpartition("-")[2]
        return self.resume_template.format(
            shell=shlex.quote(str(folder)),
            python=repr(str(folder)),
            step=step if step.isdigit() else "yes",
        )


_LLAMA_FACTORY = Trainer(
    "LLaMA-Factory",
    "llamafactory-cli train YOUR.yaml resume_from_checkpoint={shell}",
    ("model_max_length", "padding_side"),
)
_SWIFT = Trainer("ms-swift", "swift sft YOUR_ARGUMENTS --resume_from_checkpoint {shell}")
_INTERNVL = Trainer("InternVL", "YOUR_SCRIPT --resume_from_checkpoint {shell}")
_PTUNING = Trainer(
    "ChatGLM-6B ptuning", "python main.py YOUR_ARGUMENTS --resume_from_checkpoint {shell}"
)
_GLM4 = Trainer(
    "GLM-4 finetune_demo (probably)", "python finetune.py DATA MODEL CONFIG.yaml {step}"
)
OURS = Trainer("ckpt", "ckpt resume-train {shell}")
TRANSFORMERS = Trainer("transformers Trainer", "trainer.train(resume_from_checkpoint={python})")


def identify(checkpoint: Checkpoint) -> Trainer | None:
    home = checkpoint.home
    if _read(checkpoint.folder / filenames.MANIFEST).get("training"):
        return OURS
    folders = [home, home.parent] if "checkpoint" in home.name else [home]
    config, adapter = (
        _read(checkpoint.folder / filenames.CONFIG),
        _read(checkpoint.folder / filenames.ADAPTER_CONFIG),
    )
    if any(_swift_arguments(folder) for folder in folders):
        return _SWIFT
    if any((folder / "trainer_log.jsonl").exists() or _is_tagged(folder) for folder in folders):
        return _LLAMA_FACTORY
    if not any((home / name).exists() for name in (filenames.TRAINER_STATE, "training_args.bin")):
        return None
    if config.get("model_type") == "internvl_chat":
        return _INTERNVL
    if config.get("model_type") == "chatglm" and config.get("pre_seq_len"):
        return _PTUNING
    # The demo leaves no mark of its own.
    if "glm-4" in str(adapter.get("base_model_name_or_path")).lower():
        return _GLM4 if adapter.get("target_modules") == ["query_key_value"] else TRANSFORMERS
    return TRANSFORMERS


def swift_lora(home: Path) -> Json:
    """The LoRA settings among ms-swift's arguments, under PEFT's names."""
    arguments = _swift_arguments(home) or _swift_arguments(home.parent)
    names = {"lora_rank": "r", "lora_alpha": "lora_alpha", "use_rslora": "use_rslora"}
    return {ours: arguments[theirs] for theirs, ours in names.items() if theirs in arguments}


def swift_bases(home: Path) -> list[str]:
    """Where ms-swift says that the base is: its local copy, then its id."""
    arguments = _swift_arguments(home) or _swift_arguments(home.parent)
    named = (
        arguments.get(key) for key in ("model_dir", "model_cache_dir", "model", "model_id_or_path")
    )
    return [name for name in named if isinstance(name, str) and name]


def _swift_arguments(folder: Path) -> Json:
    arguments = _read(folder / "args.json")
    return arguments if "swift_version" in arguments else _read(folder / "sft_args.json")


def _is_tagged(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"- llama-factory" in Source.at(card).read_bytes(1 << 16)


def _read(path: Path) -> Json:
    with contextlib.suppress(CkptError):  # a hint that cannot be read is no hint
        return jsonfile.read_optional(path) or {}
    return {}
