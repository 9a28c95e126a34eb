"""The rules by which a run's rows become tokens, and the samples that it trains on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpt import wording
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model import libraries
from ckpt.store.manifest import Training
from ckpt_trainer.config import model_parts
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data import hub_datasets, preview
from ckpt_trainer.data.encoding import Encoding
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.store import Dataset, Preparation
from ckpt_trainer.data.tasks import ImageTask, Task
from ckpt_trainer.data.tokenizing import TokenRules
from ckpt_trainer.job import Note
from ckpt_trainer.setup import model, older_runs, vocabulary
from ckpt_trainer.setup.vocabulary import Vocabulary


@dataclass(frozen=True)
class Samples:
    train: Dataset
    eval: Dataset | None
    vocabulary: Vocabulary


def with_pinned_data(config: TrainConfig, saved: Training | None) -> TrainConfig:
    """Give each dataset on the Hub its commit, which a run keeps once it has started."""
    before = saved.config if saved else {}
    return replace(
        config,
        train_file=hub_datasets.pinned(config.train_file, before.get("train_file", ())),
        eval_file=hub_datasets.pinned(config.eval_file, before.get("eval_file", ())),
    )


def rules_for(
    config: TrainConfig,
    saved: Training | None,
    homes: Sequence[Path],
    task: Task,
    settings: Json,
    adapter: Json,
    trust_remote_code: bool,
) -> tuple[TokenRules, Vocabulary]:
    """Load the tokenizer from the first of `homes`. The rest is as for `vocabulary.extend`."""
    encoding = Encoding.of(saved.data) if saved else Encoding.newest()
    with libraries.quiet():
        tokenizer = model.load_tokenizer(homes[0], config, trust_remote_code)
        if task.takes_images and not config.chat_template:
            tokenizer.chat_template = _processor_template(homes[0]) or tokenizer.chat_template
        tokens = vocabulary.extend(tokenizer, config, homes, settings, adapter)
    stops = tokenizer.convert_ids_to_tokens([*tokens.known_stop_ids, *tokens.stop_ids])
    longest = config.longest_sample(settings)
    return TokenRules(config, tokenizer, longest, tokens.rows, stops, encoding, task), tokens


def task_for(config: TrainConfig, homes: Sequence[Path], settings: Json) -> Task:
    if model.is_multimodal(config, settings):
        return ImageTask(homes, config.processor_kwargs, settings)
    for_images = {
        "image_folder": config.image_folder,
        "processor_kwargs": config.processor_kwargs,
        "train_parts": set(config.train_parts) - {model_parts.LANGUAGE_MODEL},
        "columns.images": config.columns.get("images"),
    }
    if key := next((key for key, value in for_images.items() if value), None):
        message = f"The config sets {key}, and {config.model_name_or_path} takes only text here."
        fix = "Leave that out, or use a model whose images transformers' own classes take."
        raise CkptError("config-invalid", message, fix)
    return Task()


def _processor_template(folder: Path) -> Any:
    """At inference it is the processor that renders a prompt, and it may have its own template."""
    return (jsonfile.read_optional(folder / "chat_template.json") or {}).get("chat_template")


def check_images_reach_parts(config: TrainConfig, has_images: bool) -> None:
    idle = [part for part in config.train_parts if part != model_parts.LANGUAGE_MODEL]
    if idle and not has_images:
        message = f"train_parts has {idle[0]}, and no training sample has an image."
        raise CkptError("nothing-to-train", message, "Leave it out, or check the data's columns.")


def prepare(
    rules: TokenRules, tokens: Vocabulary, expected: str | None, note: Note, warn: Note
) -> Samples:
    """Tokenize into the run folder. `expected` is the identity that a resume needs."""
    config, preparation = rules.config, Preparation(rules, note, warn)
    folder = Path(config.output_dir, filenames.TOKENIZED)
    if rules.encoding.version == 1:
        train = older_runs.prepare(preparation, folder / "train", expected)
        older_runs.warn_once(rules, warn)
    else:
        train = preparation.prepare(Selection(config), folder / "train", expected)
    check_images_reach_parts(config, train.images is not None)
    held_out = None
    if config.evaluates:
        held_out = preparation.prepare(Selection(config, is_eval=True), folder / "eval")
    for text in warnings(rules, tokens, train.stop_ids):
        warn(text)
    stop_ids = tuple(dict.fromkeys([*tokens.stop_ids, *train.stop_ids]))
    return Samples(train, held_out, replace(tokens, stop_ids=stop_ids))


def warnings(rules: TokenRules, tokens: Vocabulary, stop_ids: Sequence[int]) -> Iterator[str]:
    """Yield the warnings about the data that no single row is the cause of."""
    config = rules.config
    yield from vocabulary.stop_warnings(tokens, stop_ids, rules.tokenizer, config)
    if len(config.train_file) > 1 and (suspects := Selection(config).named_as_held_out):
        yield (
            f"train_file includes {wording.some(suspects)}, which will be trained on. If that is "
            "for evaluation, name the training files alone."
        )
    source = str(rules.tokenizer.chat_template or "")
    if unread := [key for key in config.chat_template_kwargs if key not in source]:
        yield f"The chat template does not read {wording.some(unread)} of chat_template_kwargs."


def show_first(data: Dataset, rules: TokenRules, note: Note) -> None:
    note(f"The first sample, from {data.describe(0)}:")
    for line in preview.lines(preview.spans(data.tokens(0), rules.tokenizer), width=240, most=6):
        note(line)
