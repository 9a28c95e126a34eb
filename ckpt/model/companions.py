"""The files that go with a model's weights: the base's, except where training changed them."""

from __future__ import annotations

from pathlib import Path

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile, paths, weights
from ckpt.formats.checksums import file_hash
from ckpt.formats.jsonfile import Json
from ckpt.formats.ranks import shard_folders
from ckpt.formats.source import Source
from ckpt.model import modelconfig, tokenizer
from ckpt.model.tokenizer import Tokenizer
from ckpt.store.checkpoint import Checkpoint


class Companions:
    def __init__(self, base: Checkpoint) -> None:
        self.files: dict[str, bytes | Source] = {}
        self.notes: list[str] = []
        self._base = base
        self.tokenizer = Tokenizer(base.home)
        self._generation = jsonfile.read_optional(base.folder / filenames.GENERATION_CONFIG)
        self._stop_ids = tokenizer.stop_ids(
            self._generation, *reversed(modelconfig.text_sections(base.config or {}))
        )
        self._left_out: list[str] = []
        self._walk(base.folder)
        if self._left_out:
            self.notes.append(
                f"Left out, as other copies of the weights: {wording.some(self._left_out, 5)}."
            )

    def set_config(self, config: Json) -> None:
        if config != (self._base.config or {}):
            self.files[filenames.CONFIG] = jsonfile.encode(config)

    def take_changes_from(self, folder: Path) -> None:
        """Trainers save these files again unchanged, which is no reason to replace the base's."""
        theirs, new_end = Tokenizer(folder), None
        if theirs.exists and (change := self._token_change(theirs)):
            new_end = theirs.eos_id
            self._replace_tokenizer(theirs)
            self.notes.append(f"The tokenizer comes from {folder}: {change}.")
        elif theirs.templates and _trimmed(theirs.templates) != _trimmed(self.tokenizer.templates):
            if theirs.exists:
                self._replace_tokenizer(theirs)
            else:
                self._replace_templates(theirs)
            self.notes.append(f"The chat template comes from {folder}: it differs from the base's.")
        self._add_stop_ids(folder, new_end)

    def take_code_from(self, folder: Path) -> None:
        """Modules import each other, so whatever is absent is taken, named or not."""
        code = [f for f in sorted(folder.glob("*.py")) if not filenames.is_training_state(f.name)]
        if absent := [file for file in code if file.name not in self.files]:
            self.files.update({file.name: Source.at(file) for file in absent})
            self.notes.append(
                f"Remote code comes from {folder}: {wording.some(f.name for f in absent)}."
            )

    def _walk(self, folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(self._base.folder).as_posix()
            relative = f"{name}/" if path.is_dir() else name
            skipped = (filenames.is_hidden, filenames.is_log, filenames.is_training_state)
            if any(test(relative) for test in skipped) or path.name == filenames.MANIFEST:
                continue
            if filenames.is_adapter_file(path.name) or (path / filenames.ADAPTER_CONFIG).exists():
                continue
            if shard_folders.holds_shards(path):
                continue
            if filenames.is_model_weights(relative) or self._is_weight_copy(path):
                if path not in self._own_weights():
                    self._left_out.append(relative)
            elif path.is_dir():
                if not paths.real(folder).is_relative_to(paths.real(path)):  # a link back up
                    self._walk(path)
            elif path.is_file():
                self.files[name] = _loadable(path)
                if path.is_symlink() and not (self._base.folder / filenames.CONFIG).is_symlink():
                    self.notes.append(f"{name} was a link, and is a copy of {paths.real(path)}.")

    def _own_weights(self) -> list[Path]:
        return [*filter(None, [self._base.weights]), *self._base.weight_files]

    def _is_weight_copy(self, path: Path) -> bool:
        """Whether it holds the base's tensors again. Other weights, such as MTP heads, are kept."""
        if path.is_dir():
            inner = weights.standard(path, weights.MODEL_FILES)
            return inner is not None and self._is_weight_copy(inner)
        if not (filenames.may_hold_tensors(path.name) or weights.is_index(path)):
            return False
        if path in self._own_weights():
            return True
        try:
            names = weights.read(path).keys()
        except CkptError:
            return False
        return 2 * len(names & self._base.tensors.keys()) > len(names)

    def _token_change(self, theirs: Tokenizer) -> str | None:
        ours = self.tokenizer
        if not ours.exists:
            return "the base has none"
        if not all(
            _same_file(ours.folder / n, theirs.folder / n) for n in tokenizer.SETTINGS_FILES
        ):
            (known, complete), (tokens, _) = ours.vocabulary, theirs.vocabulary
            rows = modelconfig.vocabulary_size(self._base.config or {}) or 0
            highest = max([rows - 1, *known.values()])
            new = [
                token
                for token, number in tokens.items()
                if known.get(token) != number and (complete or token in known or number > highest)
            ]
            if new:
                return f"it has {wording.count(len(new), 'new token')}, such as {new[0]!r}"
            for role in ("eos_token", "bos_token", "pad_token"):
                old, token = ours.special(role), theirs.special(role)
                if token and token != old and (old or self._overrides_default(theirs, role)):
                    return f"its {role} is {token!r}" + (f", not {old!r}" if old else "")
        return None

    def _overrides_default(self, theirs: Tokenizer, role: str) -> bool:
        """A tokenizer that is saved again spells out the defaults of its class."""
        if role == "pad_token":
            return theirs.special(role) == theirs.special("eos_token")
        return (
            role == "eos_token"
            and bool(self._stop_ids)
            and theirs.eos_id not in (None, *self._stop_ids)
        )

    def _replace_tokenizer(self, theirs: Tokenizer) -> None:
        inherited = self.tokenizer.templates
        for name in tokenizer.SETTINGS_FILES:
            # Without a vocabulary of its own, it still needs the base's.
            if name != "tokenizer.json" or theirs.vocabulary_files():
                self.files.pop(name, None)
        settings = [theirs.folder / name for name in tokenizer.SETTINGS_FILES]
        code = theirs.folder.glob("tokenization_*.py")
        for file in (*settings, *theirs.vocabulary_files(), *code):
            if file.is_file():
                self.files[file.name] = _loadable(file)
        if theirs.templates:
            self._replace_templates(theirs)
        elif inherited and not theirs.templates and tokenizer.TEMPLATE not in self.files:
            # It was inside the tokenizer_config.json that has just been replaced.
            for name, text in inherited.items():
                file_name = f"additional_chat_templates/{Path(name).name}.jinja"
                self.files[tokenizer.TEMPLATE if name == "default" else file_name] = text.encode()
        self.tokenizer = theirs

    def _replace_templates(self, theirs: Tokenizer) -> None:
        self.files = {
            n: f for n, f in self.files.items() if not n.startswith(tokenizer.TEMPLATE_FILES)
        }
        for name in tokenizer.TEMPLATE_FILES:
            for file in (theirs.folder / name, *theirs.folder.glob(f"{name}/*.jinja")):
                if file.is_file():
                    self.files[file.relative_to(theirs.folder).as_posix()] = Source.at(file)

    def _add_stop_ids(self, folder: Path, new_end: int | None) -> None:
        path = folder / filenames.GENERATION_CONFIG
        generation = jsonfile.read_optional(path)
        theirs = tokenizer.stop_ids(generation)
        if not self._stop_ids and not theirs:
            return  # not a model that generates
        wanted = list(
            dict.fromkeys([*self._stop_ids, *theirs, *([] if new_end is None else [new_end])])
        )
        if added := wanted[len(set(self._stop_ids)) :]:
            if set(theirs) == set(wanted):
                self._generation, self.files[path.name] = generation, _loadable(path)
            else:
                config = self._base.config or {}
                start = {
                    k: v for k, v in config.items() if k.endswith("_token_id") and v is not None
                }
                self._generation = {**(self._generation or start), "eos_token_id": wanted}
                # With this flag, transformers 4 would let config.json overrule the file.
                self._generation.pop("_from_model_config", None)
                self.files[path.name] = jsonfile.encode(self._generation)
            self._stop_ids = wanted
            self.notes.append(f"Generation now also stops at token {wording.some(added)}.")


def _loadable(path: Path) -> bytes | Source:
    """The file itself, unless it is JSON that an editor saved in a way that loaders reject."""
    if path.suffix == ".json" and jsonfile.has_byte_order_mark(path):
        return jsonfile.encode(jsonfile.read(path))
    return Source.at(path)


def _same_file(first: Path, second: Path) -> bool:
    if not (first.is_file() and second.is_file()):
        return first.is_file() == second.is_file()
    return file_hash(Source.at(first)) == file_hash(Source.at(second))


def _trimmed(templates: dict[str, str]) -> dict[str, str]:
    """Jinja itself ignores line endings and a final newline."""
    return {name: "\n".join(text.splitlines()) for name, text in templates.items()}
