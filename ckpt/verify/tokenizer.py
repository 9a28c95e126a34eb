"""The output's tokenizer against the trained one, by what each does and not by its files."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from ckpt.formats import jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.verify import settings, trainers
from ckpt.verify.interface import Overrides, Stage, failed, reported_as
from ckpt.wording import cause

TEXTS = ("Hello!", "The quick brown fox ran 12.5 km, naïvely.")
_CONFIG = "tokenizer_config.json"
_VOCABULARIES = ("tokenizer.json", "vocab*", "merges.txt", "*.model", "*.spm", "*.tiktoken")
_ADDITIONS = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_OTHERS = (_CONFIG, "*.py", "*.codes", "normalizer.json", "tekken.json", "*vocab.json")
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")


@dataclass(frozen=True)
class Tokenizers:
    output: Any  # None if there is none to run
    pad_token_id: int | None  # the trained tokenizer's
    differences: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()


def compare(
    output: Path,
    base: Path,
    stages: Sequence[Stage],
    prompts: Sequence[str],
    overrides: Overrides,
    trust_remote_code: bool,
) -> Tokenizers:
    saved = [
        stage.settings
        for stage in stages
        if _files(stage.settings, _CONFIG, *_VOCABULARIES, *_TEMPLATES)
    ]
    if not any(_has_tokenizer(folder) for folder in (base, *saved)):
        return Tokenizers(None, None)
    added = [token for stage in stages for token in trainers.new_special_tokens(stage.settings)]
    texts = [*TEXTS, *prompts, "".join(added)]

    def trained(folder: Path | None) -> Json:
        with tempfile.TemporaryDirectory() as scratch:
            _assemble(Path(scratch), base, folder, overrides)
            loaded = _load(Path(scratch), trust_remote_code)
            loaded.add_tokens(added, special_tokens=True)
            return _behaviour(loaded, texts)

    try:
        original = trained(None) if _has_tokenizer(base) else {}
        later = [trained(folder) for folder in saved]
    except Exception as error:  # a missing package, or code that we may not run
        remark = (
            f"The tokenizer was not checked: that of the inputs does not load ({cause(error)})."
        )
        return Tokenizers(None, None, remarks=(remark,))
    if not _has_tokenizer(output):
        raise failed("The merged model has no tokenizer, and its inputs have one.")
    with reported_as(failed, "The merged model's tokenizer does not load"):
        tokenizer = _load(output, trust_remote_code)
        found = _behaviour(tokenizer, texts)

    for folder, behaviour in zip(saved, later, strict=True):
        if trainers.writes_own_tokenizer_defaults(folder):
            for key in ("padding_side", "model_max_length"):
                if found[key] == original.get(key):
                    behaviour[key] = found[key]
    differences = [
        *settings.differences("the tokenizer", found, original, later),
        *_template_faults(tokenizer),
    ]
    pads = [each["pad_token_id"] for each in later if each["pad_token_id"] is not None]
    changed = [pad for pad in pads if pad != original.get("pad_token_id")]
    pad = changed[-1] if changed else original.get("pad_token_id")
    return Tokenizers(tokenizer, pad, tuple(differences))


def _template_faults(tokenizer: Any) -> Iterator[str]:
    """UTF-16 without a byte order mark loads as UTF-8, with a zero after every letter."""
    if "\0" in str(tokenizer.chat_template or ""):
        yield "the tokenizer: its chat template is not UTF-8"


def _behaviour(tokenizer: Any, texts: Sequence[str]) -> Json:
    templates = tokenizer.chat_template
    if isinstance(templates, str):
        templates = {"default": templates}
    behaviour = {
        "vocabulary": tokenizer.get_vocab(),
        "pad_token_id": tokenizer.pad_token_id,
        "padding_side": tokenizer.padding_side,
        "truncation_side": tokenizer.truncation_side,
        "model_max_length": min(tokenizer.model_max_length, 10**12),
        # Jinja ignores line endings and a final newline.
        "chat_template": {n: "\n".join(t.splitlines()) for n, t in (templates or {}).items()}
        or None,
        "the encoding of a pair": tokenizer(*TEXTS)["input_ids"],
    }
    for role in _ROLES:
        behaviour[f"{role}_token"] = getattr(tokenizer, f"{role}_token")
    for text in filter(None, texts):
        behaviour[f"the encoding of {text!r}"] = tokenizer(text)["input_ids"]
    return behaviour


def _load(folder: Path, trust_remote_code: bool) -> Any:
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _files(folder: Path, *patterns: str) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _has_tokenizer(folder: Path) -> bool:
    return bool(_files(folder, _CONFIG, *_VOCABULARIES))


def _assemble(scratch: Path, base: Path, saved: Path | None, overrides: Overrides) -> None:
    """Lay the tokenizer files of a stage over the base's, since it may have saved only some."""
    _copy(base, scratch, "config.json")
    for folder in filter(None, (base, saved)):
        stale = []
        if _files(folder, *_VOCABULARIES):
            stale += _files(scratch, *_ADDITIONS)
        if _files(folder, *_TEMPLATES) or settings.read(folder / _CONFIG).get("chat_template"):
            stale += _files(scratch, *_TEMPLATES)
        for file in stale:
            file.unlink()
        inherited = settings.read(scratch / _CONFIG).get("chat_template")
        _copy(folder, scratch, *_VOCABULARIES, *_ADDITIONS, *_TEMPLATES, *_OTHERS)
        if inherited:
            config = {"chat_template": inherited, **settings.read(scratch / _CONFIG)}
            (scratch / _CONFIG).write_bytes(jsonfile.encode(config))
    for name in (_CONFIG, *_ADDITIONS):
        if name in overrides:
            changed = settings.overridden(settings.read(scratch / name), overrides[name])
            (scratch / name).write_bytes(jsonfile.encode(changed))


def _copy(folder: Path, scratch: Path, *patterns: str) -> None:
    """Copy files, as UTF-8 where an editor saved them otherwise."""
    for file in _files(folder, *patterns):
        target = scratch / file.relative_to(folder)
        target.parent.mkdir(exist_ok=True)
        if file.suffix in (".json", ".jinja"):
            data = file.read_bytes()
            target.write_bytes(data.decode(json.detect_encoding(data)).encode())
        else:
            shutil.copyfile(file, target)
