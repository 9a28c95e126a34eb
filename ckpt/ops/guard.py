"""Which findings stop an operation, and the one way past them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ckpt.checks import catalog, contents, finding, headers
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.store.checkpoint import Checkpoint

# Reading an adapter or a base undoes these without loss.
REPAIRED = {
    "key-wrapper": "removed wrappers from its names",
    "key-double-wrap": "collapsed its repeated PEFT prefix",
    "key-prefix-missing": "read its names without PEFT's prefix",
    "key-adapter-name": "removed the adapter's name from its keys",
    "adapter-misnamed": "read its weights from a file that PEFT would not find",
}
# The operation deals with these itself.
_HANDLED = ("base-unresolved", "side-weights", "json-bom", "remote-code-missing")
# Worth only a warning in a checkpoint at rest, but they would make the output wrong.
_STOPPING = ("adapter-alters-base", "adapter-unsupported", "quantized-base")


class Guard:
    def __init__(self, allow: Collection[str] = ()) -> None:
        self.allow = {allow} if isinstance(allow, str) else set(allow)
        if unknown := sorted(self.allow - set(catalog.ALLOWABLE)):
            raise ValueError(f"allow takes {', '.join(catalog.ALLOWABLE)}, not {unknown[0]!r}")
        self.warnings: list[Finding] = []
        self.repairs: list[str] = []

    def admit(self, findings: Iterable[Finding]) -> None:
        """Raise for the first error that is not allowed, and keep the rest for the receipt."""
        for each in findings:
            if each.severity == "error" or each.code in _STOPPING:
                if each.code not in self.allow:
                    way_past = f"\nTo go on regardless, add --allow {each.code}"
                    allowable = catalog.CODES[each.code].allowable
                    raise CkptError(each.code, each.message, each.fix + way_past * allowable)
                each = replace(each, severity="warning")
            if each not in self.warnings:
                self.warnings.append(each)

    def admit_adapter(self, checkpoint: Checkpoint, name: str | None = None) -> None:
        subject = Subject(checkpoint, name)
        found = headers.check(subject)
        self._admit_input(
            checkpoint,
            # The model beside it may already hold it, and nothing says whether it does.
            [
                replace(f, severity="error") if f.code == "adapter-beside-model" else f
                for f in found
            ],
            also_handled=("lora-embedded", "tensor-missing"),  # the latter once the base is known
        )
        checks = (
            contents.weight_bytes,
            contents.zero_body,
            contents.untrained,
            contents.partial_rows,
        )
        self.admit(finding.run(checks, subject))

    def admit_model(self, checkpoint: Checkpoint, also_handled: Collection[str] = ()) -> None:
        """By its headers and a few samples: reading it twice would halve the speed."""
        subject = Subject(checkpoint)
        self._admit_input(checkpoint, headers.check(subject), also_handled)
        self.admit(finding.run([contents.zero_body], subject))

    def _admit_input(
        self, checkpoint: Checkpoint, found: list[Finding], also_handled: Collection[str]
    ) -> None:
        if repairs := [REPAIRED[each.code] for each in found if each.code in REPAIRED]:
            self.repairs.append(f"Repaired {checkpoint.name} on the way: {'; '.join(repairs)}.")
        self.admit(f for f in found if f.code not in (*REPAIRED, *_HANDLED, *also_handled))
