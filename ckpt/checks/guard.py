"""Which findings stop an operation, the one way past them, and what to tell the user."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from ckpt import wording
from ckpt.checks import catalog, finding, suites
from ckpt.checks.catalog import ALLOWABLE, BLOCKS, CODES, PLANNED
from ckpt.checks.finding import Finding, has_policy
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.store.checkpoint import Checkpoint


@dataclass
class Report:
    """What an operation found, changed and assumed."""

    found: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)

    def notes(self) -> list[str]:
        assumed = (f"Assumed: {text}" for text in self.assumed)
        return list(dict.fromkeys([*self.found, *self.changed, *assumed]))


class Guard:
    def __init__(self, allow: Collection[str] = ()) -> None:
        self.allow = {allow} if isinstance(allow, str) else set(allow)
        allowable = catalog.codes_with(ALLOWABLE)
        if unknown := sorted(self.allow - set(allowable)):
            raise ValueError(f"allow takes {', '.join(allowable)}, not {unknown[0]!r}")
        self.warnings: list[Finding] = []
        self.report = Report()
        self.models: list[Checkpoint] = []  # whose hashes are checked as the output is written

    def raise_if_blocking(self, findings: Iterable[Finding]) -> None:
        """Raise for the first error that is not allowed, and keep the rest for the receipt."""
        for each in findings:
            if each.severity == "error" or has_policy(each, BLOCKS):
                if each.code not in self.allow:
                    fix = each.fix
                    if has_policy(each, ALLOWABLE):
                        fix += f"\nTo go on regardless, add --allow {each.code}"
                    raise CkptError(each.code, each.message, fix)
                each = replace(each, severity="warning")
            if each not in self.warnings:
                self.warnings.append(each)

    def warn(self, findings: Iterable[Finding]) -> None:
        """Keep findings for the receipt, however severe: the output is no worse than its input."""
        self.warnings += [replace(each, severity="warning") for each in findings]

    def refuse(self, code: str, message: str, fix: str) -> None:
        """Raise, unless `code` is allowed."""
        self.raise_if_blocking([finding.finding(code, message, fix, "error")])

    def check_adapter(self, checkpoint: Checkpoint, name: str | None = None) -> None:
        if checkpoint.kind in ("model", "weights") and checkpoint.tensors:
            command = wording.command("merge", "ADAPTER", "--base", checkpoint.name)
            message = f"{checkpoint.name} is a whole model and not an adapter."
            raise CkptError("wrong-kind", message, f"To merge an adapter into it: {command}")
        subject = Subject(checkpoint, name)
        found = [
            # The model beside it may already hold it, and nothing says whether it does.
            replace(each, severity="error") if each.code == "adapter-beside-model" else each
            for each in suites.headers(subject)
            # In an adapter, unlike in a model, reading it repairs these or raises them again.
            if each.code not in ("tensor-flattened", "tensor-missing")
        ]
        altering = [each for each in found if each.code == "adapter-alters-base"]
        if altering and subject.config and subject.config.has_recomputable_start:
            found.remove(*altering)  # planning works it out
        self._check_headers(checkpoint, found)
        self.raise_if_blocking(suites.adapter_values(subject))

    def check_model(self, checkpoint: Checkpoint) -> None:
        subject = Subject(checkpoint)
        self._check_headers(checkpoint, suites.headers(subject))
        self.raise_if_blocking(suites.model_values(subject))
        self.models.append(checkpoint)

    def _check_headers(self, checkpoint: Checkpoint, found: list[Finding]) -> None:
        if repaired := [each for each in found if CODES[each.code].repair]:
            self.report.found += [each.message for each in repaired]
            repairs = "; ".join(CODES[each.code].repair for each in repaired)
            self.report.changed.append(f"Repaired {checkpoint.name} as it was read: {repairs}.")
        self.raise_if_blocking(f for f in found if f not in repaired and not has_policy(f, PLANNED))
