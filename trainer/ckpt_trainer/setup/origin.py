"""What a run starts from: the model, and pinned copies of the earlier stages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import embedded
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import executor
from ckpt.engine.plan import DEFAULT_SHARD_BYTES
from ckpt.errors import CkptError
from ckpt.formats import filenames
from ckpt.planning import adapter_files, adapter_repair, base_model, model_files
from ckpt.planning.base_model import BaseModel
from ckpt.store import disk, fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.job import Note

CONTINUED = "continued"
MERGED = ".start.ckpt-merged"  # the model with its earlier stages, for as long as it takes to load


@dataclass(frozen=True)
class Origin:
    start: Root
    lineage: Lineage  # of the model that the new weights go on
    model: str  # what every rank loads: a folder, or a Hub id with its commit
    continued: Stage | None = None
    tokenizer_home: Path | None = None  # where the weights that go on training bring their own

    @property
    def has_stages(self) -> bool:
        return self.model.endswith(MERGED)


def prepare(
    config: TrainConfig, run: Path, recorded: Root | None, is_new: bool, guard: Guard, note: Note
) -> Origin:
    """`recorded` is the model that the run has been trained on so far."""
    name = config.model_name_or_path
    if recorded and recorded.revision and name == recorded.name:
        name = f"{name}@{recorded.revision}"
    opened = _open(locate.checkpoint(name, "train"), guard)
    base = opened.checkpoint
    start = Root(base.lasting_name, base.revision, fingerprint.take(opened.tensors))
    if recorded and fingerprint.compare(recorded.fingerprint, start.fingerprint) == "different":
        message = f"{base.name} does not hold the weights that the run was trained on."
        guard.refuse("base-mismatch", message, "Give that model with model_name_or_path=...")

    parents = run / filenames.PARENTS
    if is_new:
        _pin(config, opened, parents, guard, note)
    copies = [Checkpoint.at(folder) for folder in sorted(parents.glob("*/"))]
    for copy in copies:
        Guard(["adapter-untrained", "adapter-alters-base"]).check_adapter(copy)
    pinned = [LoadedAdapter(copy, lora_adapter.read(copy)) for copy in copies]
    continued = (
        pinned.pop().stage if pinned and pinned[-1].checkpoint.folder.name == CONTINUED else None
    )
    if len(pinned) < len(config.after) - len(opened.lineage.adapters) or bool(continued) != bool(
        config.continue_from
    ):
        message = f"{parents} no longer holds the stages that the run was trained on."
        raise CkptError("stage-missing", message, "Copy that folder together with the run.")

    model = f"{start.name}@{start.revision}" if start.revision else str(base.folder.resolve())
    if pinned:
        note(
            f"Merging the earlier stages into the model: {', '.join(e.stage.name for e in pinned)}."
        )
        plan, _ = model_files.plan_model(opened, pinned, guard, None, DEFAULT_SHARD_BYTES)
        executor.write(plan, run / MERGED)
        model = str((run / MERGED).resolve())
    return Origin(start, opened.lineage.then(*(each.stage for each in pinned)), model, continued)


def _open(base: Checkpoint, guard: Guard) -> BaseModel:
    if base.kind == "adapter":
        raise CkptError(
            "wrong-kind",
            f"model_name_or_path is {base.name}, which is an adapter.",
            "Name its base there, and the adapter in `after` for a new stage, or in "
            "`continue_from` to train it further.",
        )
    if embedded.has_lora(base):
        raise CkptError(
            "lora-embedded",
            f"{base.name} has a LoRA inside. Wrapping it again would lose that LoRA, and give a "
            "checkpoint that does not load.",
            f"Merge it first, and train on the result: {wording.command('merge', base.name)}",
        )
    opened = base_model.open_base_model(base, guard)
    if opened.is_dequantized:
        message = f"{base.name} is quantized, and ckpt train takes only plain weights."
        fix = f"Name the unquantized model, or make one: {wording.command('recover', base.name)}"
        raise CkptError("quantized-base", message, fix)
    if (base.folder / filenames.ADAPTER_CONFIG).exists():
        message = f"{base.name} also holds adapter files, which transformers would load on top."
        raise CkptError("adapter-beside-model", message, "Move them to a folder of their own.")
    if opened.tensors.keys() != base.tensors.keys():
        message = f"The names in {base.name} hold wrappers, so transformers would not load them."
        raise CkptError("key-wrapper", message, wording.command("recover", base.name))
    return opened


def _pin(config: TrainConfig, opened: BaseModel, parents: Path, guard: Guard, note: Note) -> None:
    """Copies, so that pruning or moving an earlier run breaks nothing."""
    specs = [*config.after, *filter(None, [config.continue_from])]
    sources = [locate.checkpoint(spec, "train", prefer_adapter=True) for spec in specs]
    for text in (text for source in sources for text in source.notes):
        note(text)
    loaded = opened.stages(
        [adapter_repair.usable_source(source, guard, None) for source in sources], guard, None
    )
    lineage = opened.lineage
    for number, each in enumerate(loaded, 1):
        is_continued = config.continue_from and each is loaded[-1]
        lineage = lineage.then(each.stage)
        unnamed = replace(
            each.adapter.config, raw={**each.adapter.config.raw, "base_model_name_or_path": None}
        )
        plan = adapter_files.plan_copy(replace(each.adapter, config=unnamed), lineage)
        plan.other_files.update(adapter_files.companions_of(each.checkpoint.home))
        executor.write(plan, parents / (CONTINUED if is_continued else f"{number:03}"))
        disk.sync_folder(parents.parent)
