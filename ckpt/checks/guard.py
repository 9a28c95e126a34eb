"""Which findings stop an operation, and the one way past them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ckpt import wording
from ckpt.checks import catalog, contents, finding, headers, shard_contents, sharding
from ckpt.checks.finding import Finding
from ckpt.checks.report import Report
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.store.checkpoint import Checkpoint

# Reading an adapter or a base undoes these without loss.
_REPAIRS = {
    "key-wrapper": "removed the wrappers from its names",
    "key-double-wrap": "removed the repeated PEFT prefix",
    "key-prefix-missing": "put PEFT's prefix in its place",
    "key-adapter-name": "removed the adapter's name from its keys",
    "adapter-misnamed": "took its weights from a file that PEFT would not find",
}
# The operation deals with these itself.
_HANDLED = ("base-unresolved", "side-weights", "json-bom", "remote-code-missing", "lora-embedded")
# Worth only a warning in a checkpoint at rest, but they would make the output wrong.
_STOPPING = ("adapter-alters-base", "adapter-unsupported", "quantized-base", "zero-frozen-absent")


class Guard:
    def __init__(self, allow: Collection[str] = ()) -> None:
        self.allow = {allow} if isinstance(allow, str) else set(allow)
        if unknown := sorted(self.allow - set(catalog.ALLOWABLE)):
            raise ValueError(f"allow takes {', '.join(catalog.ALLOWABLE)}, not {unknown[0]!r}")
        self.warnings: list[Finding] = []
        self.report = Report()

    def raise_if_blocking(self, findings: Iterable[Finding]) -> None:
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

    def refuse(self, code: str, message: str, fix: str) -> None:
        """Raise, unless `code` is allowed."""
        self.raise_if_blocking([finding.finding(code, message, fix, "error")])

    def check_adapter(
        self, checkpoint: Checkpoint, name: str | None = None, also_handled: Collection[str] = ()
    ) -> None:
        if checkpoint.kind in ("model", "weights") and checkpoint.tensors:
            command = wording.command("merge", "ADAPTER", "--base", checkpoint.name)
            message = f"{checkpoint.name} is a whole model and not an adapter."
            raise CkptError("wrong-kind", message, f"To merge an adapter into it: {command}")
        subject = Subject(checkpoint, name)
        # The model beside it may already hold it, and nothing says whether it does.
        found = [
            replace(each, severity="error") if each.code == "adapter-beside-model" else each
            for each in headers.check(subject)
        ]
        # Holes are judged once the base is known.
        self._check_input(checkpoint, found, ("tensor-missing", *also_handled))
        checks = (
            contents.weight_bytes,
            contents.zero_body,
            contents.untrained,
            contents.partial_rows,
        )
        self._check_shards(checkpoint)
        self.raise_if_blocking(
            sharding.pointing_to_shards(checkpoint, finding.run(checks, subject))
        )

    def check_model(self, checkpoint: Checkpoint) -> None:
        """By its headers and a few samples: reading it twice would halve the speed."""
        subject = Subject(checkpoint)
        self._check_input(checkpoint, headers.check(subject), ())
        self._check_shards(checkpoint)
        self.raise_if_blocking(finding.run([contents.zero_body], subject))

    def _check_shards(self, checkpoint: Checkpoint) -> None:
        if checkpoint.is_sharded and checkpoint.shards:
            self.raise_if_blocking(shard_contents.check(checkpoint.shards, with_adam=False))

    def _check_input(
        self, checkpoint: Checkpoint, found: list[Finding], also_handled: Collection[str]
    ) -> None:
        if repaired := [each for each in found if each.code in _REPAIRS]:
            self.report.found += [each.message for each in repaired]
            repairs = "; ".join(_REPAIRS[each.code] for each in repaired)
            self.report.changed.append(f"Repaired {checkpoint.name} as it was read: {repairs}.")
        self.raise_if_blocking(
            f for f in found if f.code not in (*_REPAIRS, *_HANDLED, *also_handled)
        )
