"""Stages that were trained on weights which bitsandbytes rounded to 4 bits as it loaded them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpt import wording
from ckpt.checks.finding import Finding, finding
from ckpt.checks.guard import Guard
from ckpt.checks.stages import LoadedAdapter, is_unrounded_in
from ckpt.engine.recipes import Recipe
from ckpt.engine.results import result_of
from ckpt.errors import CkptError
from ckpt.formats import dtypes
from ckpt.formats.quantized.rounding import rounded_to_nf4
from ckpt.formats.tensor import transposed
from ckpt.model.draft import Draft
from ckpt.store.manifest import Quantization

if TYPE_CHECKING:
    from ckpt.planning.base_model import BaseModel


def settle(
    loaded: Sequence[LoadedAdapter], guard: Guard, *, rounds_base: bool = True
) -> list[LoadedAdapter]:
    """Drop the rounding under each stage where asked to, or where a later one started without."""
    settled = []
    for index, each in enumerate(loaded):
        later = [other.ancestry for other in loaded[index + 1 :] if other.ancestry]
        is_dropped = not rounds_base or any(is_unrounded_in(line, each.stage) for line in later)
        if each.stage.quantization and is_dropped:
            reason = ", as it did when the next stage was trained" if rounds_base else ""
            guard.report.changed.append(
                f"{each.adapter.name} was trained on weights that were rounded to NF4, and goes "
                f"on the unrounded ones{reason}."
            )
        settled.append(replace(each, is_unrounded=True) if is_dropped else each)
    return settled


def round_weights(draft: Draft, rounding: Quantization, adapter_name: str) -> None:
    """Round the model so far, as it was rounded under this adapter."""
    if rounding.type != "nf4" or rounding.double_quantization:
        message = f"The base of {adapter_name} was rounded in a way that ckpt cannot repeat."
        raise CkptError("quantized-base", message, "Add --unrounded-base.")
    if absent := [name for name in rounding.matrices if name not in draft.recipes]:
        raise CkptError(
            "base-mismatch",
            f"{adapter_name} was trained with {wording.some(absent)} rounded to NF4, which "
            f"{draft.name} does not have.",
            "Give the model that it was trained on with --base, or add --unrounded-base.",
        )
    dtype = dtypes.BY_NAME[rounding.dtype]
    for name in rounding.matrices:
        recipe, is_transposed = draft.recipes[name], name in rounding.transposed
        matrix = result_of(recipe)
        matrix = transposed(matrix) if is_transposed else matrix
        matrix = rounded_to_nf4(matrix, rounding.block_size, dtype)
        matrix = transposed(matrix) if is_transposed else matrix
        draft.recipes[name] = Recipe(matrix, recipe.dtype)
    draft.note(
        f"Rounded {wording.count(len(rounding.matrices), 'matrix', 'matrices')} to NF4 first, as "
        f"they were when {adapter_name} was trained. To quantize the result or to train a QLoRA "
        "on it, merge with --unrounded-base instead: rounding these again can erase the update."
    )


def rounded_twice(base: BaseModel, loaded: Sequence[LoadedAdapter]) -> Iterator[Finding]:
    """Report a quantized base under a stage that rounded a plain one."""
    if base.schemes and loaded and loaded[0].stage.quantization:
        yield finding(
            "quantized-base",
            f"{loaded[0].adapter.name} was trained on a plain model that was rounded to NF4 as it "
            f"loaded. {base.checkpoint.name} is quantized already ({', '.join(base.schemes)}), so "
            "its weights are rounded a second time.",
            "Give the plain model with --base, or add --unrounded-base to take this one as it is.",
        )


def erased_by_rounding(base: BaseModel, loaded: Sequence[LoadedAdapter]) -> Iterator[Finding]:
    """Report the stages that loading their merge in 4 bits would largely undo.

    Weights that were rounded once lie on the grid, and a small update rounds straight back to it.
    """
    stages = [*base.lineage.adapters, *(each.stage for each in loaded)]
    rounded = [index for index, stage in enumerate(stages) if stage.quantization]
    if "NF4" in base.schemes:
        rounded.append(len(base.lineage.adapters))
    if at_risk := stages[max(rounded, default=len(stages)) :]:
        yield finding(
            "rounding-loss",
            f"The weights under {wording.some(stage.name for stage in at_risk)} were rounded to "
            "NF4 already. Loading in 4 bits rounds most of a small update on them away, so the "
            "new stage starts with little of what was learned.",
            "Start from the plain model, and name the earlier stages in `after`. Or train the "
            "same adapter further, with `continue_from`.",
        )


def of_stack(loaded: Sequence[LoadedAdapter], guard: Guard) -> Quantization | None:
    """The rounding under one adapter that stands for these. It can only come before all of them."""
    first, *others = settle(loaded, Guard())
    if late := [each.adapter.name for each in others if each.stage.quantization]:
        message = (
            f"{wording.some(late)} was trained on the merge of the stages before it, rounded to "
            "NF4. One adapter cannot round between its stages, so the stack is only close to that."
        )
        guard.warn([finding("stack-inexact", message, "`ckpt merge` of the stages is exact.")])
        return None
    return first.stage.quantization
