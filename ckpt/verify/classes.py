"""Which class of transformers the adapters were trained in, and which the output loads as."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from ckpt.formats.jsonfile import Json
from ckpt.verify import adapter_files, sentence_modules
from ckpt.verify.interface import Stage, unavailable

# For each of PEFT's tasks: the Auto class, and transformers' table of the classes behind it.
_TASKS = {
    "CAUSAL_LM": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM"),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM"),
    "SEQ_CLS": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION"),
    "TOKEN_CLS": ("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION"),
    "QUESTION_ANS": ("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING"),
    "FEATURE_EXTRACTION": ("AutoModel", "MODEL"),
}
HEAD_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEAD_CLASSES = ("Classification", "QuestionAnswering", "MultipleChoice")


def named(config: Json) -> str | None:
    return next(iter(config.get("architectures") or ()), None)


def recorded(adapter_config: Json) -> str | None:
    """Give the class that PEFT notes in an adapter that has no task."""
    return (adapter_config.get("auto_mapping") or {}).get("base_model_class")


def has_task_head(name: str) -> bool:
    return name.endswith(_HEAD_CLASSES)


def acceptable(config: Json, stages: Sequence[Stage]) -> list[str]:
    """List the classes that a right output may have, the usual one first.

    An adapter for a task with a head decides it. Any other leaves the base's class acceptable.
    """
    own, names = named(config), []
    for stage in reversed(stages):
        adapter = adapter_files.config(stage)
        task = (
            "SEQ_CLS" if sentence_modules.classifies(stage.settings) else adapter.get("task_type")
        )
        trained = _for_task(config, task) or recorded(adapter)
        if trained and has_task_head(trained) and _exists(config, trained):
            return [trained]
        names.append(trained)
    if not own:
        names += [_for_task(config, "CAUSAL_LM"), _for_task(config, "FEATURE_EXTRACTION")]
    return [name for name in (own, *names) if name]


def resolve(folder: Path, config: Json, name: str | None, trust_remote_code: bool) -> Any:
    """Find what to call `from_pretrained` on. This runs the folder's code only if it is trusted."""
    remote = _remote_classes(config)
    if trust_remote_code and remote:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        matching = [each for each in remote.values() if each.endswith(f".{name}")]
        return get_class_from_dynamic_module((matching or list(remote.values()))[0], str(folder))
    check_available(folder, config, name, trust_remote_code)
    return getattr(transformers, str(name))


def check_available(folder: Path, config: Json, name: str | None, trust_remote_code: bool) -> None:
    remote = _remote_classes(config)
    is_known = config.get("model_type") in transformers.CONFIG_MAPPING
    if (trust_remote_code and remote) or (is_known and name and hasattr(transformers, name)):
        return
    message = f"--verify has to run {folder}, and transformers has no class {name or ''} for it."
    if remote:
        raise unavailable(message, "If you trust the code in its folder, add --trust-remote-code.")
    raise unavailable(message, "Upgrade transformers, or merge without --verify.")


def is_decoder_classifier(name: str, config: Any) -> bool:
    """Say whether it scores the last token of a row, which it finds by `pad_token_id`."""
    kind = config.get_text_config().model_type
    if kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:  # such as BERT, which can decode
        return False
    is_decoder = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_decoder = is_decoder and not getattr(config, "is_encoder_decoder", False)
    return is_decoder and name.endswith("ForSequenceClassification")


def _remote_classes(config: Json) -> dict[str, str]:
    return {k: str(v) for k, v in (config.get("auto_map") or {}).items() if "AutoModel" in k}


def _exists(config: Json, name: str) -> bool:
    remote = _remote_classes(config).values()
    return hasattr(transformers, name) or any(each.endswith(f".{name}") for each in remote)


def _for_task(config: Json, task: str | None) -> str | None:
    if task not in _TASKS:
        return None
    auto_class, table = _TASKS[task]
    found = getattr(modeling_auto, f"{table}_MAPPING_NAMES").get(config.get("model_type"))
    if not found and auto_class in _remote_classes(config):
        return _remote_classes(config)[auto_class].rpartition(".")[2]
    name: str | None = found[0] if isinstance(found, tuple) else found
    return name
