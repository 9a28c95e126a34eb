"""The base's files, with what each stage changed laid over them in turn."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from pathlib import Path

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.checks import tokens
from ckpt.checks.finding import Finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.checksums import same_bytes
from ckpt.formats.jsonfile import Json
from ckpt.formats.source import Source
from ckpt.model import heads, settings, tokenizer, trainer_settings
from ckpt.planning.companions import (
    config,
    generation,
    inventory,
    overrides,
    processor,
    sentence_modules,
    special_tokens,
)
from ckpt.planning.companions.folder import SAME, OutputFolder
from ckpt.planning.companions.tokenizer import TokenizerChoice
from ckpt.planning.options import Overrides
from ckpt.store import trainers
from ckpt.store.checkpoint import Checkpoint

# Files that only make sense as the set that one save wrote.
_SETS: tuple[Callable[[str], bool], ...] = (
    tokenizer.is_tokenizer_file,
    generation.owns,
    processor.owns,
)


class Companions:
    """Without a base, whatever the first stage saved counts as a change."""

    def __init__(
        self,
        base: Checkpoint | None,
        guard: Guard,
        overrides: Overrides,
        *,
        of_adapter: bool = False,
    ) -> None:
        self.output = OutputFolder(guard, overrides)
        self.base = base
        if base is not None:
            for name in inventory.model_files(self.output, base, is_quiet=of_adapter):
                self.output.copy(base.home, name)
        self.config = config.ConfigChanges(self.output, (base.config if base else None) or {})
        self.tokenizer = TokenizerChoice(self.output, base.home if base else None)
        self.added_tokens: dict[str, int] = {}
        self._asked_tokens: dict[str, Path] = {}
        self._base_files = dict(self.output.files)
        self._stages: list[Path] = []

    def take_stage(self, stage: LoadedAdapter) -> None:
        source, output = stage.checkpoint, self.output
        merged = {saved.side_file for saved in stage.adapter.saved}
        for file in lora_adapter.side_files(source):
            name = file.relative_to(source.home).as_posix()
            if file in stage.kept_files:
                self._keep(source.home, name)
            elif str(file) in merged:
                output.ledger.record(source.home, name, "used", "its tensors are in the output")
            else:
                output.ledger.record(source.home, name, "unused", "it was left out")
        if labels := heads.label_count({h.target: h.tensor.shape for h in stage.adapter.head}):
            self.config.forget_labels(labels)
        self.take(source)

    def take(self, source: Checkpoint) -> None:
        """Take what was saved beside these weights."""
        output, home = self.output, source.home
        inventory.enter_weights(output, source)
        self.config.take(home)
        if (arguments := trainer_settings.read(home)) and arguments.recorded:
            if self.base is None:
                raise _needs_base(arguments.file, list(arguments.recorded))
            self.config.take_arguments(home, arguments)
            self._asked_tokens |= dict.fromkeys(arguments.new_special_tokens, arguments.file)
        self.take_tokenizer(source)
        processor.take(output, home)
        sentence_modules.take(output, home)
        self._take_namesakes(home)
        inventory.leftovers(output, source)
        self._stages.append(home)

    def take_tokenizer(self, source: Checkpoint) -> None:
        """Take a stage's tokenizer, and the generation settings that go with it."""
        home, trainer = source.home, trainers.identify(source)
        new_end = self.tokenizer.take(home, trainer.own_tokenizer_settings if trainer else ())
        is_swift_2 = (home / "sft_args.json").is_file()  # which saves its own sampling defaults
        generation.take(self.output, home, new_end, is_default=is_swift_2)

    def fill_from(self, origin: Checkpoint) -> None:
        """Take from the model that a run started from whatever the run did not save again."""
        output, taken = self.output, []
        present = [owns for owns in _SETS if any(map(owns, output.files))]
        if self.tokenizer.current is None or not self.tokenizer.current.exists:
            self.tokenizer.current = tokenizer.Tokenizer(origin.home)
            present = [owns for owns in present if owns is not tokenizer.is_tokenizer_file]
        for name in inventory.model_files(output, origin, is_quiet=True):
            if name in output.files or any(owns(name) for owns in present):
                output.ledger.record(origin.home, name, "unused", "the run saved its own")
            else:
                output.copy(origin.home, name)
                taken.append(name)
        if taken:
            output.note(f"From {origin.name}, as the run saved none: {wording.some(taken, 5)}.")

    def take_code(self, folder: Path) -> None:
        """Modules import each other, so whatever is absent is taken, named or not."""
        code = [f.name for f in folder.glob("*.py") if not filenames.is_training_state(f.name)]
        if absent := sorted(set(code) - self.output.files.keys()):
            for name in absent:
                self.output.copy(folder, name)
            self.output.note(f"Remote code comes from {folder}: {wording.some(absent)}.")

    def change_config(self, target: Json) -> None:
        """Make the stages' changes to a config, and then the user's."""
        for key, value in self.config.changes.items():
            config.assign(target, key, copy.deepcopy(value))
        overrides.apply_to_config(self.output, target)

    def finish(self, final_config: Json) -> None:
        self.output.write(filenames.CONFIG, final_config)
        self.added_tokens = special_tokens.add(
            self.output, self.tokenizer.current, self._asked_tokens
        )
        overrides.apply_to_others(self.output)

    def lost_tokens(self, rows: int | None) -> Iterator[Finding]:
        """Report tokens that training had, and that embeddings of so many rows lack."""
        current, base = self.tokenizer.current, self.base
        if rows is None or current is None or base is None:
            return
        if current.folder != base.home:
            yield from tokens.new_tokens(current, tokenizer.Tokenizer(base.home), rows)
        if beyond := [repr(token) for token, n in self.added_tokens.items() if n >= rows]:
            yield tokens.without_rows(f"new_special_tokens adds {wording.some(beyond)}", rows)
        if (recorded := self.config.vocabulary) and recorded[1] > rows:
            yield tokens.without_rows(f"{recorded[0]} has {recorded[1]:,} tokens", rows)

    def without_the_bases(self) -> None:
        """Leave what an adapter needs: the sets that differ from the base's, or that it saved."""
        output = self.output
        changed = {n for n, f in output.files.items() if f is not self._base_files.get(n)}
        modules = sentence_modules.owned(output)
        kept = set(changed)
        for owns in (*_SETS, modules.__contains__):
            saved = {home: _names_in(home, owns, modules) for home in self._stages}
            savers = [home for home, names in saved.items() if names]
            if any(map(owns, changed)):
                kept.update(filter(owns, output.files))
            elif savers:
                for name in saved[savers[-1]]:
                    output.copy(savers[-1], name)
                    kept.add(name)
        for name in output.files.keys() - kept:
            del output.files[name]
            assert self.base is not None
            output.ledger.record(self.base.home, name, "unused", "it stays with the base")

    def _keep(self, home: Path, name: str) -> None:
        output = self.output
        # Under one of these names, loaders would take it for the model.
        kept_as = f"side-{name}" if name.startswith(("model", "adapter_model")) else name
        output.files[kept_as] = Source.at(home / name)
        output.ledger.record(home, name, "used", f"it is in the output as {kept_as}")

    def _take_namesakes(self, home: Path) -> None:
        """Take the other settings files that the base has too, where training changed them."""
        output = self.output
        for name, content in list(output.files.items()):
            path = home / name
            if output.ledger.has(home, name) or not path.is_file():
                continue
            if isinstance(content, Source) and same_bytes(content.path, path):
                output.ledger.record(home, name, "same", SAME)
            elif name.endswith("config.json"):
                saved, current = jsonfile.read(path), output.read(name)
                differences = settings.compare(name, saved, current, lambda _: False)
                if changes := output.enter(home, name, differences):
                    output.write_or_copy(name, current | {c.key: c.after for c in changes}, home)
                    output.report(path, changes)


def _names_in(home: Path, owns: Callable[[str], bool], modules: list[str]) -> list[str]:
    names = {*(path.name for path in home.iterdir()), *tokenizer.Tokenizer(home).file_names()}
    return sorted(name for name in {*names, *modules} if owns(name) and (home / name).is_file())


def _needs_base(file: Path, keys: list[str]) -> CkptError:
    return CkptError(
        "base-unresolved",
        f"{file} sets {wording.some(keys, 4)}. To carry that over, ckpt needs the base's "
        "config and tokenizer, and the base is not on this machine.",
        "Give it with --base.",
    )
