"""Which model a config names."""

from __future__ import annotations

from pathlib import Path

from ckpt import processors
from ckpt.errors import CkptError
from ckpt.formats import hub
from ckpt.formats.filenames import GENERATION_CONFIG
from ckpt.model import tokenizer
from ckpt.store import locate
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.failures import blamed_on


def of(config: TrainConfig) -> str:
    """Give the folder or Hub id, with the revision that `model_kwargs` asks for.

    ckpt fetches the model itself, so `from_pretrained` only ever sees a folder.
    """
    name, revision = config.model_name_or_path, config.model_kwargs.get("revision")
    hub_id = None if Path(name).exists() else hub.parse(name)
    if subfolder := config.model_kwargs.get("subfolder"):
        message = f"model_kwargs.subfolder would load {subfolder} while the run records {name}."
        fix = "Give that subfolder itself as model_name_or_path."
        raise CkptError(
            "config-invalid", message, hub.downloading(name, subfolder) if hub_id else fix
        )
    if hub_id is None or revision is None:
        return name
    if hub_id.revision not in (None, str(revision)):
        message = f"{name} and model_kwargs.revision={revision} name two revisions."
        raise CkptError("config-invalid", message, "Leave one out.")
    return f"{hub_id.repo}@{revision}"


def folder_without_weights(name: str) -> Path:
    """Return the model's folder. From the Hub, only its settings and tokenizer are fetched."""
    from huggingface_hub import snapshot_download

    folder = locate.model_config_folder(name)
    if not Path(name).exists() and (cached := hub.from_cache_path(str(folder))):
        patterns = [*tokenizer.SETTINGS_FILES, *tokenizer.VOCABULARY_PATTERNS, GENERATION_CONFIG]
        patterns += [*(f"{each}*" for each in tokenizer.TEMPLATE_FILES), *processors.FILES, "*.py"]
        with blamed_on("hub-unavailable", f"The tokenizer of {name} cannot be fetched", "Retry."):
            snapshot_download(cached.repo, revision=cached.revision, allow_patterns=patterns)
    return folder
