"""What a run starts from: the model, and pinned copies of the earlier stages."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.adapters import embedded
from ckpt.checks import integrity, stages
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import executor
from ckpt.errors import CkptError
from ckpt.formats import filenames, paths
from ckpt.ops.output import writing
from ckpt.planning import adapter_files, adapter_repair, base_model, model_files, qlora
from ckpt.planning.base_model import BaseModel
from ckpt.planning.options import OutputOptions, ReadOptions
from ckpt.store import disk, fingerprint, locate
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Root, Stage
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.job import Note
from ckpt_trainer.setup import four_bits, model_name
from ckpt_trainer.setup.run_folder import Claim

CONTINUED = "continued"
MERGED = "start"


@dataclass(frozen=True)
class Origin:
    start: Root
    lineage: Lineage  # of the model that the new weights go on
    model: str  # what every rank loads: a folder, or a Hub id with its commit
    continued: Stage | None = None
    tokenizer_home: Path | None = None  # where the weights that go on training bring their own
    has_stages: bool = False  # then `model` is their merge, in the run's scratch folder
    processor_home: Path | None = None  # like `tokenizer_home`, for the settings of images
    is_in_4_bits: bool = False  # as the config asks, or as the base is stored

    def processor_homes(self, model_folder: Path) -> list[Path]:
        return [*filter(None, [self.processor_home]), model_folder]


def prepare(
    config: TrainConfig, claim: Claim, recorded: Root | None, guard: Guard, note: Note
) -> Origin:
    """Open the model and the earlier stages. `recorded` is the model that the run had so far."""
    name, run = model_name.of(config), Path(config.output_dir)
    if recorded and recorded.revision and config.model_name_or_path == recorded.name:
        name = f"{recorded.name}@{recorded.revision}"
    opened = _open(locate.checkpoint(name, "train"), guard)
    base = opened.checkpoint
    config = four_bits.for_base(config, base.config or {})
    four_bits.check_installed(config)
    start = Root(base.lasting_name, base.revision, fingerprint.take(opened.tensors))
    if recorded and fingerprint.compare(recorded.fingerprint, start.fingerprint) == "different":
        message = f"{base.name} does not hold the weights that the run was trained on."
        guard.refuse("base-mismatch", message, "Give that model with model_name_or_path=...")

    parents = run / filenames.PARENTS
    if claim.is_new:
        _pin(config, opened, parents, guard, note)
    copies = [Checkpoint.at(folder) for folder in stages.copied_stages(run)]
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

    if config.load_in_4bit and claim.is_new and (pinned or not opened.is_dequantized):
        guard.warn(qlora.erased_by_rounding(opened, pinned))
    model = f"{start.name}@{start.revision}" if start.revision else str(paths.real(base.folder))
    if pinned:
        note(
            f"Merging the earlier stages into the model: {', '.join(e.stage.name for e in pinned)}."
        )
        plan, _ = model_files.plan_model(opened, pinned, guard, OutputOptions())
        model = str(paths.real(claim.scratch / MERGED))
        with writing(plan, Path(model), guard, OutputOptions()):
            pass
    elif base.manifest:  # or a damaged model would come out of training with clean hashes
        with integrity.during_reads([base]) as damage:
            guard.raise_if_blocking(damage())
    lineage = opened.lineage.then(*(each.stage for each in pinned))
    return Origin(
        start, lineage, model, continued, has_stages=bool(pinned), is_in_4_bits=config.load_in_4bit
    )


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
    opened = base_model.open_base_model(base, ReadOptions(guard))
    if opened.is_dequantized and not four_bits.is_stored_so(base.config or {}):
        message = (
            f"{base.name} is quantized, and ckpt train takes only plain weights or bitsandbytes' "
            "4 bits."
        )
        fix = f"Name the unquantized model, or make one: {wording.command('recover', base.name)}"
        raise CkptError("quantized-base", message, fix)
    if (base.folder / filenames.ADAPTER_CONFIG).exists():
        message = f"{base.name} also holds adapter files, which transformers would load on top."
        raise CkptError("adapter-beside-model", message, "Move them to a folder of their own.")
    if not opened.tensors.keys() <= base.tensors.keys():
        message = f"The names in {base.name} hold wrappers, so transformers would not load them."
        raise CkptError("key-wrapper", message, wording.command("recover", base.name))
    return opened


def _pin(config: TrainConfig, opened: BaseModel, parents: Path, guard: Guard, note: Note) -> None:
    """Copy the earlier stages into the run, so that pruning or moving them breaks nothing."""
    specs = [*config.after, *filter(None, [config.continue_from])]
    # Weights that were rounded once would round back to the same values, and lose the stage.
    read = ReadOptions(guard, rounds_base=not config.load_in_4bit)
    sources = adapter_repair.open_adapters(specs, "train", read)
    for source in sources:
        for text in source.notes:
            note(text)
    loaded = opened.stages([adapter_repair.usable_source(each, read) for each in sources], read)
    for each in loaded[: len(loaded) - bool(config.continue_from)]:
        if each.is_unrounded and config.load_in_4bit:
            note(f"{each.stage.name} goes on the plain weights, and the sum is rounded to 4 bits.")
    lineage, merged_in = opened.lineage, dict[str, object]()
    for number, each in enumerate(loaded, 1):
        is_continued = config.continue_from and each is loaded[-1]
        lineage = lineage.then(each.stage)
        unnamed = each.adapter.reconfigured(base_model_name_or_path=None)
        plan = adapter_files.plan_copy(unnamed, lineage)
        taken = adapter_files.add_companions(plan, loaded[:number], opened.checkpoint, guard, {})
        own = [key for key, value in taken.config.changes.items() if merged_in.get(key) != value]
        merged_in = taken.config.changes
        if is_continued and own:
            note(
                f"Warning: {each.checkpoint.name} was trained with its own {wording.some(own)}, "
                "and goes on with the model's. To keep that, name it in `after`."
            )
        executor.write(plan, parents / (CONTINUED if is_continued else f"{number:03}"))
        disk.sync_folder(parents.parent)
