"""Whether the tokenizer fits the model. `inspect` leaves these out: a tokenizer is slow to read."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterator

from ckpt.checks import models
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.model import modelconfig, tokenizer
from ckpt.model.parameter_map import GENERATIVE
from ckpt.model.tokenizer import Tokenizer
from ckpt.store.checkpoint import Checkpoint

_NEED_NO_FILES = ("ByT5", "Canine", "Perceiver", "Dia")  # they work on bytes or code points


def vocabulary_present(subject: Subject) -> Iterator[Finding]:
    home = subject.checkpoint.home
    saved = Tokenizer(home)
    if saved.vocabulary_files() or str(saved.config.get("tokenizer_class")).startswith(
        _NEED_NO_FILES
    ):
        return
    names = [tokenizer.CONFIG] if saved.exists else []
    if modelconfig.vocabulary_size(subject.checkpoint.config or {}):
        for name in ("processor_config.json", "preprocessor_config.json"):
            if "processor_class" in (jsonfile.read_optional(home / name) or {}):
                names.append(name)
    if names:
        yield finding(
            "companion-missing",
            f"{home} has {names[0]} and no vocabulary (tokenizer.json, tokenizer.model or the "
            "like), so its tokenizer fails to load or comes out empty.",
            "Copy the tokenizer's files from the model that the run started from.",
        )


def tokens_have_rows(subject: Subject) -> Iterator[Finding]:
    rows = models.embedding_rows(subject) if subject.is_readable else None
    if rows and (needed := Tokenizer(subject.checkpoint.home).size) > rows:
        yield _too_few_rows(subject.name, needed, rows)


def generation_stops(subject: Subject) -> Iterator[Finding]:
    checkpoint = subject.checkpoint
    path = checkpoint.folder / filenames.GENERATION_CONFIG
    stops, saved = tokenizer.stop_ids(jsonfile.read_optional(path)), Tokenizer(checkpoint.home)
    if checkpoint.kind == "model" and stops and saved.eos_id not in (None, *stops):
        yield finding(
            "eos-mismatch",
            f"The tokenizer of {subject.name} ends a text with {saved.special('eos_token')!r} "
            f"({saved.eos_id}), and generation stops only at {stops}, so it would run on.",
            f"Set eos_token_id to {[*stops, saved.eos_id]} in {path}.",
        )


def new_tokens(folder: Tokenizer, base: Tokenizer, rows: int | None) -> Iterator[Finding]:
    if rows and folder.exists and folder.size > max(rows, base.size):
        yield without_rows(f"The tokenizer in {folder.folder} has {folder.size:,} tokens", rows)


def carried_over(saved: Tokenizer, rows: int | None) -> Iterator[Finding]:
    """Report what is wrong with a tokenizer that goes into the output as it is."""
    try:
        needed = saved.size
    except CkptError as error:
        yield from_error(error)
        return
    if rows and needed > rows:
        yield _too_few_rows(str(saved.folder), needed, rows)


def _too_few_rows(name: str, needed: int, rows: int) -> Finding:
    return finding(
        "vocab-mismatch",
        f"The tokenizer of {name} has {needed:,} tokens, and the embedding has {rows:,} rows. The "
        "first use of a new token fails with an index error.",
        "Call resize_token_embeddings before training, or restore the base's tokenizer.",
    )


def without_rows(evidence: str, rows: int) -> Finding:
    return finding(
        "vocab-mismatch",
        f"{evidence}, and base + adapter has embeddings for {rows:,}. Those of the new tokens "
        "were not saved.",
        "Use the resized model that the run started from as the base, if it was saved.",
    )


def not_cached(base: Checkpoint, written: Collection[str]) -> Iterator[Finding]:
    """Warn of the companion files that a cached base lacks while the Hub is out of reach."""
    if base.snapshot is None or not base.snapshot.offline:
        return
    config, needed = base.config or {}, dict[str, tuple[str, ...]]()
    if modelconfig.vocabulary_size(config):
        needed["a tokenizer's vocabulary"] = tokenizer.VOCABULARY_PATTERNS
        needed[tokenizer.CONFIG] = (tokenizer.CONFIG,)
    if (modelconfig.architecture(config) or "").endswith(GENERATIVE):
        needed[filenames.GENERATION_CONFIG] = (filenames.GENERATION_CONFIG,)
    if config.keys() & {"vision_config", "audio_config", "num_channels", "num_mel_bins"}:
        needed["a processor's config"] = ("*processor_config.json",)
    if absent := [
        what for what, names in needed.items() if not any(fnmatch.filter(written, n) for n in names)
    ]:
        yield finding(
            "companion-missing",
            f"The Hub was out of reach, and the cached {base.name} lacks {', '.join(absent)}. So "
            "does the output.",
            "If the model has those, run this again with a connection, or copy them in.",
        )
