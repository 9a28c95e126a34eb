"""A run's tokens: new special ones, their embeddings, and those that stop generation."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import peft
import torch

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import modelconfig
from ckpt.model import tokenizer as tokenizer_files
from ckpt_trainer.config.settings import TrainConfig

_INDICES = "trainable_token_indices"


@dataclass(frozen=True)
class Vocabulary:
    rows: int | None  # that the embedding needs
    new_ids: tuple[int, ...]  # of `new_special_tokens`
    known_stop_ids: tuple[int, ...]  # at which the model's generation ends already
    stop_ids: tuple[int, ...] = ()  # at which it must end after this run
    files: dict[str, bytes] = field(default_factory=dict)  # of the tokenizer, if the run changes it
    spellings: dict[int, list[int]] = field(default_factory=dict)  # of new tokens, in old ones


def extend(
    tokenizer: Any, config: TrainConfig, homes: Sequence[Path], settings: Json, adapter: Json
) -> Vocabulary:
    """Give the tokenizer the config's tokens.

    `homes` may have a generation config. `settings` are the model's, and `adapter` are those of an
    adapter that is trained further.
    """
    generation = [jsonfile.read_optional(home / filenames.GENERATION_CONFIG) for home in homes]
    known = tokenizer_files.stop_ids(*generation, *reversed(modelconfig.text_sections(settings)))
    known += [tokenizer.eos_token_id] if tokenizer.eos_token_id is not None else []
    size = len(tokenizer)
    spelled = {
        t: tokenizer(t, add_special_tokens=False).input_ids for t in config.new_special_tokens
    }
    if config.new_special_tokens:
        tokenizer.add_tokens(list(config.new_special_tokens), special_tokens=True)
    if config.continue_from and len(tokenizer) > size:
        message = f"{config.continue_from} has no embeddings for new_special_tokens to train."
        raise CkptError("config-invalid", message, "Name it in `after`, and train a new LoRA.")
    if config.eos_token:
        if config.eos_token not in tokenizer.get_vocab():
            message = f"In the config, eos_token is {config.eos_token!r}, which is no token."
            raise CkptError("config-invalid", message, "List it in new_special_tokens too.")
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    new_ids = tuple(map(tokenizer.convert_tokens_to_ids, dict.fromkeys(config.new_special_tokens)))
    rows = modelconfig.vocabulary_size(settings)
    needed = max((*new_ids, *_trained_ids(adapter)), default=-1) + 1
    _check_possible(config, grows=bool(rows and needed > rows))
    if rows and new_ids:  # a row between would be neither in the base nor in the adapter
        new_ids = tuple(sorted({*new_ids, *range(rows, needed)}))
    return Vocabulary(
        rows and max(rows, needed),
        new_ids,
        tuple(dict.fromkeys(n for n in known if 0 <= n < size)),
        (tokenizer.eos_token_id,) if config.eos_token else (),
        _saved(tokenizer) if config.new_special_tokens or config.eos_token else {},
        {tokenizer.convert_tokens_to_ids(token): ids for token, ids in spelled.items()},
    )


def stop_warnings(
    vocabulary: Vocabulary, stop_ids: Sequence[int], tokenizer: Any, config: TrainConfig
) -> Iterator[str]:
    """Warn of a stop token that the model may never have learned, and that a LoRA cannot reach."""
    lora, familiar = config.lora, {*vocabulary.known_stop_ids, *vocabulary.new_ids}
    if lora is None or lora.get(_INDICES) or "lm_head" in str(lora):
        return
    if tokens := [tokenizer.convert_ids_to_tokens(n) for n in stop_ids if n not in familiar]:
        yield (
            f"Answers end with {wording.some(map(repr, tokens))}, at which this model did not stop "
            "so far. The trained model will, but a LoRA may not learn to write a token that its "
            "base never saw. To train its embedding too, list it in new_special_tokens."
        )


def grow(model: Any, vocabulary: Vocabulary) -> None:
    """Add rows for new tokens. Each starts as the mean of the tokens that spelled it so far."""
    if not vocabulary.rows or not _needs_rows(model, vocabulary.rows):
        return
    before = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(vocabulary.rows, mean_resizing=False)
    with torch.no_grad():
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            for parameter in layer.parameters():
                parameter[before:] = parameter[:before].mean(dim=0, dtype=torch.float32)
                for number, ids in vocabulary.spellings.items():
                    if number >= before and ids and max(ids) < before:
                        parameter[number] = parameter[ids].mean(dim=0, dtype=torch.float32)


def with_trainable_rows(model: Any, config: TrainConfig, vocabulary: Vocabulary) -> TrainConfig:
    """Return the config under which PEFT also trains the rows of the new tokens, and only those."""
    if config.lora is None or not vocabulary.new_ids:
        return config
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embedding] if head.weight is embedding.weight else [embedding, head]
    whole = config.lora.get("modules_to_save") or ()
    names = [name for name, module in model.named_modules() if module in layers]
    rows = {
        name: list(vocabulary.new_ids)
        for name in names
        if not any(name.endswith(each) for each in whole)
    }
    return replace(config, lora={**config.lora, _INDICES: rows}) if rows else config


def _needs_rows(model: Any, rows: int) -> bool:
    weight = model.get_input_embeddings().weight
    return bool(getattr(weight, "ds_shape", weight.shape)[0] < rows)


def _trained_ids(adapter: Json) -> list[int]:
    indices = adapter.get(_INDICES) or []
    return [n for each in indices.values() for n in each] if isinstance(indices, dict) else indices


def _check_possible(config: TrainConfig, grows: bool) -> None:
    adds_to_lora = bool(config.new_special_tokens) and config.lora is not None
    if config.stage == 3 and (grows or adds_to_lora):
        message = "Under ZeRO-3, the embedding cannot take new_special_tokens."
        raise CkptError("config-invalid", message, "Use zero_stage=2 or lower.")
    if adds_to_lora and not hasattr(peft.LoraConfig, _INDICES):
        message = f"PEFT {peft.__version__} cannot train the embeddings of new_special_tokens."
        raise CkptError("config-invalid", message, "pip install --upgrade peft")
    if adds_to_lora and (config.lora or {}).get(_INDICES):
        message = f"In the config, new_special_tokens and lora.{_INDICES} cannot both be set."
        raise CkptError("config-invalid", message, "List all of them in new_special_tokens.")


def _saved(tokenizer: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="ckpt-tokenizer-") as name:
        tokenizer.save_pretrained(name)
        names = tokenizer_files.Tokenizer(Path(name)).file_names()
        return {each: Path(name, each).read_bytes() for each in names}
