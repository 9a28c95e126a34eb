"""The part of a merge's receipt that says what `--verify` found."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpt import wording
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.verify.interface import Verification


def render(screen: Screen, checked: Verification) -> None:
    tensors = wording.count(checked.tensors, "tensor")
    screen.field("verified", f"the settings, and {tensors} against PEFT's own merge", "green")
    screen.field(
        "",
        f"outputs are {checked.error:.2g} from base + adapter under PEFT (rounding allows "
        f"{checked.tolerance:.2g}; the adapter moves them by {checked.adapter_effect:.2g})",
        "green",
    )
    screen.field("", f"on {'; '.join(checked.inputs)}")
    cautions = list(checked.remarks)
    if checked.adapter_effect <= checked.tolerance:
        cautions.append("The outputs prove little: the adapter's effect is within the rounding.")
    if checked.modules_exercised < checked.modules:
        reached = f"{checked.modules_exercised} of the {checked.modules} adapted modules"
        cautions.append(f"The inputs reached only {reached}. The others' weights were compared.")
    for caution in cautions:
        screen.field("", caution, "yellow")
