"""A finding, and how checks are run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ckpt.checks.catalog import CODES, Policy, Severity
from ckpt.errors import CkptError, unreadable

Checked = TypeVar("Checked")


@dataclass(frozen=True)
class Finding:
    """Something that is wrong, or worth knowing: what and where, and the next step."""

    code: str
    severity: Severity
    message: str
    fix: str


def finding(code: str, message: str, fix: str, severity: Severity | None = None) -> Finding:
    return Finding(code, severity or CODES[code].severity, message, fix)


def has_policy(found: Finding, policy: Policy) -> bool:
    return policy in CODES[found.code].policies


def first_error(findings: Iterable[Finding]) -> Finding | None:
    return next((each for each in findings if each.severity == "error"), None)


def from_error(error: CkptError | OSError) -> Finding:
    plain = error if isinstance(error, CkptError) else unreadable(error)
    return finding(plain.code, plain.message, plain.fix)


def run(
    checks: Iterable[Callable[[Checked], Iterable[Finding]]], subject: Checked
) -> list[Finding]:
    """Run the checks. A file that one cannot read is a finding too, and is reported once."""
    found: list[Finding] = []
    for check in checks:
        try:
            for each in check(subject):
                found.append(each)  # one by one, to keep what came before an error
        except (CkptError, OSError) as error:
            found.append(from_error(error))
    return list(dict.fromkeys(found))


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    order = ("error", "warning", "note")
    return tuple(sorted(dict.fromkeys(findings), key=lambda each: order.index(each.severity)))
