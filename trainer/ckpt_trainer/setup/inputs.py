"""What the first rank works out for all: the model to load, and the tokenized data."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ckpt.adapters.config import LoraConfig
from ckpt.checks import resuming
from ckpt.checks.guard import Guard
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.jsonfile import Json
from ckpt.model.tokenizer import Tokenizer
from ckpt.store import locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Training
from ckpt_trainer.config import config_file, deepspeed_config
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.data.store import Dataset
from ckpt_trainer.hf_trainer import saves, takeover
from ckpt_trainer.job import Job, Note, Takeover
from ckpt_trainer.setup import four_bits, older_runs, origin, run_folder, tokens, trainable
from ckpt_trainer.setup.origin import Origin
from ckpt_trainer.setup.run_folder import Claim
from ckpt_trainer.setup.vocabulary import Vocabulary


@dataclass(frozen=True)
class Inputs:
    config: TrainConfig
    run_id: str
    origin: Origin
    data: Dataset
    eval_data: Dataset | None
    pad_id: int
    deepspeed: Json  # its settings
    vocabulary: Vocabulary

    @property
    def has_images(self) -> bool:
        return any(each and each.images for each in (self.data, self.eval_data))


def prepare(
    job: Job, claim: Claim, checkpoint: Checkpoint | None, ranks: int, note: Note, warn: Note
) -> Inputs:
    config, folder, guard = job.config, Path(job.config.output_dir), Guard(job.allow)
    saved = checkpoint.training if checkpoint else None
    config = older_runs.as_started(tokens.with_pinned_data(config, saved), saved)
    if checkpoint and saved:
        config = run_folder.reconciled(config, saved, note)
        if not job.weights_only:
            run_folder.check_has_state(checkpoint)
    elif not claim.is_new:
        note(f"{folder} has no checkpoint yet, so it starts at step 1.")
    if job.takeover:
        _check_takeover(job.takeover, job.weights_only, guard, note)
    for text in lora_warnings(config):
        note(f"Warning: {text}")
    for text in length_warnings(config):
        warn(text)
    if checkpoint and checkpoint.manifest and saved and not config.is_lora:
        start = Origin(
            saved.start, checkpoint.manifest.lineage, str(checkpoint.folder)
        )  # it is the model
    else:
        start = origin.prepare(config, claim, saved.start if saved else None, guard, note)
        _check_same_stages(start, checkpoint)
        config = replace(config, load_in_4bit=start.is_in_4_bits)
        _check_same_rounding(config, saved, start, warn)
    home = job.takeover.checkpoint.home if job.takeover else None
    home = folder / filenames.PARENTS / origin.CONTINUED if config.continue_from else home
    if checkpoint and start.has_stages:  # whatever merging its stages would choose today
        home = checkpoint.home
    start = replace(start, processor_home=home)
    if home and (theirs := Tokenizer(home)).exists and theirs.vocabulary_files():
        start = replace(start, tokenizer_home=home)
    for each in list(guard.warnings):
        if job.takeover and each.code == "base-mismatch":  # a resume, and no move to another base
            guard.refuse(each.code, each.message, "Give that base with model_name_or_path=...")
        note(f"Warning: {each.message}")

    source = locate.checkpoint(start.model, "train")
    settings = source.config or {}
    if job.takeover:
        takeover.refuse_untrainable(job.takeover.checkpoint, settings)
    deepspeed = deepspeed_config.resolve(config, ranks, settings) if config.stage else {}
    continued = folder / filenames.PARENTS / origin.CONTINUED / filenames.ADAPTER_CONFIG
    adapter = jsonfile.read_optional(continued) or {}
    four_bits.check_lora(config, adapter)
    homes = [*filter(None, [start.tokenizer_home]), source.folder]
    task = tokens.task_for(config, start.processor_homes(source.folder), settings)
    rules, vocabulary = tokens.rules_for(
        config, saved, homes, task, settings, adapter, job.trust_remote_code
    )
    expected = saved.data if saved and "data-changed" not in guard.allow else None
    samples = tokens.prepare(rules, vocabulary, expected, note, warn)
    if not saved:
        tokens.show_first(samples.train, rules, note)
    elif samples.train.identity != saved.data:
        note("Warning: the data has changed, so samples may be repeated or skipped.")
    tokenizer = rules.tokenizer
    pad_id = next((n for n in (tokenizer.pad_token_id, tokenizer.eos_token_id) if n is not None), 0)
    pad_id = pad_id if pad_id < (rules.vocabulary or pad_id + 1) else 0
    return Inputs(
        config,
        saved.run if saved else secrets.token_hex(8),
        start,
        samples.train,
        samples.eval,
        pad_id,
        deepspeed,
        samples.vocabulary,
    )


def _check_takeover(taken: Takeover, weights_only: bool, guard: Guard, note: Note) -> None:
    source = taken.checkpoint
    source = (
        source.as_sharded() if source.shard_folders else source
    )  # its adapter may lack its values
    if fault := resuming.fault(saves.verify(source, with_state=not weights_only), guard.allow):
        guard.raise_if_blocking([fault])
    for text in taken.notes:
        note(text)


def _check_same_stages(start: Origin, checkpoint: Checkpoint | None) -> None:
    if checkpoint is None or checkpoint.manifest is None:
        return
    if start.has_stages and start.lineage.adapters != checkpoint.manifest.lineage.adapters[:-1]:
        message = (
            f"The run's copies of the earlier stages are not what {checkpoint.name} was trained on."
        )
        raise CkptError("stage-missing", message, f"Restore the run's {filenames.PARENTS} folder.")


def _check_same_rounding(
    config: TrainConfig, saved: Training | None, start: Origin, warn: Note
) -> None:
    if saved and saved.config.get("load_in_4bit", False) != config.load_in_4bit:
        message = f"A resume cannot change load_in_4bit: {config.output_dir} had another value."
        raise CkptError(
            "config-invalid", message, "Restore it, or start a new run with continue_from."
        )
    if start.continued and start.continued.quantization and not (saved or config.load_in_4bit):
        warn(
            f"{start.continued.name} was trained on a base in 4 bits, and goes on with the plain "
            "one. To keep its base, add load_in_4bit=true."
        )


def length_warnings(config: TrainConfig) -> Iterator[str]:
    if config.max_steps and config.num_train_epochs != 1:
        yield (
            f"num_train_epochs={config.num_train_epochs:g} has no effect, since "
            f"max_steps={config.max_steps} overrules it. To go by epochs, add max_steps=null."
        )


def lora_warnings(config: TrainConfig) -> Iterator[str]:
    """Yield the reasons why `ckpt merge` would refuse the adapter."""
    if config.lora is None:
        return
    trainable.lora_config(config)  # wrong options fail now, and not after the model has loaded
    described = LoraConfig(config_file.as_json(config)["lora"], "`lora` in the config")
    if (method := described.base_altering_init) and not described.has_recomputable_start:
        yield f"{method} changes the base, so `ckpt merge` will not take this adapter as it is."
    try:
        described.check_mergeable()
    except CkptError as error:
        yield error.message
