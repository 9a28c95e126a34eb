"""A model in any format that we read, as the input of `convert`, `blend` or `extract`."""

from __future__ import annotations

from dataclasses import dataclass

from ckpt import wording
from ckpt.adapters import embedded
from ckpt.checks.guard import Guard
from ckpt.engine.plan import Plan
from ckpt.errors import CkptError
from ckpt.formats import filenames, jsonfile
from ckpt.formats.dtypes import DType
from ckpt.model import live_names, precision
from ckpt.model.draft import Draft
from ckpt.model.ties import Ties
from ckpt.planning import model_files, sharded_model
from ckpt.planning.base_model import BaseModel, open_base_model
from ckpt.planning.companions.collect import Companions
from ckpt.planning.options import OutputOptions, ReadOptions
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage


@dataclass(frozen=True)
class WholeModel:
    opened: BaseModel
    draft: Draft  # dense, with any LoRA inside it merged, and with tied weights once

    @property
    def checkpoint(self) -> Checkpoint:
        return self.opened.checkpoint

    @property
    def name(self) -> str:
        return self.checkpoint.name

    def companions(self, guard: Guard, output: OutputOptions) -> Companions:
        companions = Companions(self.checkpoint, guard, output.overrides)
        if self.opened.code_folder:
            companions.take_code(self.opened.code_folder)
        return companions

    def plan(self, companions: Companions, lineage: Lineage, output: OutputOptions) -> Plan:
        """Plan the files of the draft as it is now."""
        plan = model_files.plan_files(self.draft, companions, lineage, is_trained=False)
        is_hashed = self.checkpoint.manifest is not None
        plan.add_weights("model", self.draft.recipes, output.shard_bytes, in_source_order=is_hashed)
        return plan


def open_model(source: Checkpoint, guard: Guard, dtype: DType | None = None) -> WholeModel:
    """Check a model, and draft it as transformers would save it: in `dtype`, if that is given."""
    if source.kind == "adapter":
        message = f"{source.name} is an adapter and not a whole model."
        fix = f"To make a model of it: {wording.command('merge', source.name)}"
        raise CkptError("wrong-kind", message, fix)
    opened = open_base_model(source, ReadOptions(guard))
    if source.is_sharded and source.config is not None and not embedded.has_lora(source):
        return WholeModel(opened, _consolidated(source, guard, dtype))
    draft = opened.with_stages([], guard).draft
    if len({recipe.source for recipe in draft.recipes.values()}) < len(draft.recipes):
        Ties(draft, live_names.parameters_of(draft)).settle()  # a pickle names them twice
    if dtype is not None:
        precision.cast(draft, dtype)
    return WholeModel(opened, draft)


def plan_copy(source: Checkpoint, guard: Guard, output: OutputOptions) -> Plan:
    """Plan the same model, stored as `output` says."""
    model = open_model(source, guard, output.dtype)
    companions = model.companions(guard, output)
    is_same_model = not (model.opened.is_dequantized or model.opened.inside)
    if is_same_model and (source.home / filenames.CARD).is_file():
        companions.output.copy(source.home, filenames.CARD)
    return model.plan(companions, model.opened.lineage, output)


def _consolidated(source: Checkpoint, guard: Guard, dtype: DType | None) -> Draft:
    plan, _ = sharded_model.plan(source, ReadOptions(guard), OutputOptions(dtype=dtype))
    written = plan.other_files[filenames.CONFIG]
    config = jsonfile.parse(source.name, written) if isinstance(written, bytes) else source.config
    draft = Draft.of(source.name, config, {})
    draft.recipes = {name: r for file in plan.weight_files.values() for name, r in file.items()}
    draft.dtype = plan.dtype
    return draft
