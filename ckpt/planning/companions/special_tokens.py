"""Adding special tokens to the output's tokenizer, in the layout that its files have."""

from __future__ import annotations

from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats.jsonfile import Json
from ckpt.model import as_loaded, tokenizer
from ckpt.model.tokenizer import Tokenizer
from ckpt.planning.companions.folder import OutputFolder

_KEY = "new_special_tokens"
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def add(output: OutputFolder, current: Tokenizer | None, asked: dict[str, Path]) -> dict[str, int]:
    """Add the tokens that these argument files name. Returns the ids of those that are new."""
    if not asked:
        return {}
    known = _vocabulary(current, next(iter(asked.values())))
    size = max(known.values(), default=-1) + 1
    ids = {token: size + n for n, token in enumerate(t for t in asked if t not in known)}
    for file in dict.fromkeys(asked.values()):
        if new := [token for token in ids if asked[token] == file]:
            listed = wording.some((f"{token!r} ({ids[token]})" for token in new), 6)
            output.note(f"From {file}: new_special_tokens adds {listed} to the tokenizer.")
            output.ledger.record(file.parent, file.name, "used", "its settings are in the output")
        reason = "they are in the tokenizer" if new else "the tokenizer has them"
        output.ledger.record(file.parent, file.name, "used" if new else "same", reason, _KEY)
    if ids:
        stored, is_complete = current.vocabulary if current else ({}, False)
        # Written out too, or they would take other ids at the next load.
        defaults = {t: n for t, n in known.items() if is_complete and t not in stored}
        _write(output, dict(sorted((defaults | ids).items(), key=lambda item: item[1])))
    return ids


def _vocabulary(current: Tokenizer | None, file: Path) -> dict[str, int]:
    """Give the tokens as the trainer had them, with the defaults that the class adds."""
    stored, is_complete = current.vocabulary if current else ({}, False)
    loaded = as_loaded.tokenizer(current.folder) if current and current.vocabulary_files() else None
    if loaded is None and not is_complete:
        raise CkptError(
            "companion-missing",
            f"{file} adds new_special_tokens, and there is no tokenizer here that ckpt can add "
            "them to.",
            "Save the tokenizer with those tokens beside the adapter.",
        )
    return stored if loaded is None else dict(loaded.get_vocab())


def _write(output: OutputFolder, ids: dict[str, int]) -> None:
    entries: dict[int, Json] = {
        n: {"content": t, **_FLAGS, "special": True} for t, n in ids.items()
    }
    config = output.read(tokenizer.CONFIG)
    if fast := output.read(tokenizer.FAST):
        added = [*(fast.get("added_tokens") or ()), *({"id": n, **e} for n, e in entries.items())]
        output.write(tokenizer.FAST, {**fast, "added_tokens": added})
    if "added_tokens_decoder" in config:
        config["added_tokens_decoder"] |= {str(n): entry for n, entry in entries.items()}
    if tokenizer.ADDED in output.files or not (fast or "added_tokens_decoder" in config):
        output.write(tokenizer.ADDED, output.read(tokenizer.ADDED) | ids)
    output.write(tokenizer.CONFIG, _listing(config, ids))
    if tokenizer.SPECIAL_MAP in output.files:
        output.write(tokenizer.SPECIAL_MAP, _listing(output.read(tokenizer.SPECIAL_MAP), ids))


def _listing(config: Json, ids: dict[str, int]) -> Json:
    lists = (key for key in tokenizer.SPECIAL_LISTS if isinstance(config.get(key), list))
    key = next(lists, tokenizer.SPECIAL_LISTS[0])
    return {**config, key: [*(config.get(key) or ()), *ids]}
