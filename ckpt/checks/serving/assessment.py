"""Holds a checkpoint against the rules of a target."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ckpt import wording
from ckpt.checks.finding import Finding, finding, from_error
from ckpt.checks.serving import llama_cpp, rules, vllm
from ckpt.checks.serving.adapter_traits import AdapterTraits
from ckpt.checks.serving.model_traits import ModelTraits
from ckpt.checks.serving.rules import Effect, Flag, Rule, Target, Traits
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.store.checkpoint import Checkpoint

TargetName = Literal["vllm", "llama.cpp"]
Verdict = Literal["works", "loses", "fails", "unknown"]
TARGETS: dict[TargetName, Target] = {"vllm": vllm.TARGET, "llama.cpp": llama_cpp.TARGET}

_WORST_FIRST: tuple[Effect, ...] = ("fails", "loses", "unknown")


@dataclass(frozen=True)
class Serving:
    target: TargetName
    version: str  # of the target, whose source the rules were read from
    verdict: Verdict
    flags: tuple[str, ...]  # those that this checkpoint needs, as words of a command line
    commands: tuple[str, ...]  # for a shell, in order; none if it would fail or has an error


def assess(
    subject: Subject,
    base: Checkpoint | None,
    target: TargetName,
    *,
    with_values: bool = True,
    known: Iterable[Finding] = (),
) -> tuple[Serving, list[Finding]]:
    """Say whether the checkpoint will work in the target, and what would be lost there.

    `base` is an adapter's. Without `with_values`, only headers and JSON are read. An error among
    `known`, the checkpoint's other findings, keeps the verdict from being "works".
    """
    if not subject.is_readable:  # which is among the other findings
        return Serving(target, TARGETS[target].version, "unknown", (), ()), []
    assessment = _Assessment(TARGETS[target])
    if is_faulty := any(each.severity == "error" for each in known):
        assessment.effects.add("unknown")
    commands: list[list[str]] = []
    try:
        if subject.checkpoint.kind == "adapter":
            base_traits = ModelTraits(base, with_values) if base else None
            commands = assessment.of_adapter(AdapterTraits(subject, base_traits))
        else:
            commands = assessment.of_model(ModelTraits(subject.checkpoint, with_values))
    except (CkptError, OSError) as error:
        assessment.note_error(error)
    verdict: Verdict = next((e for e in _WORST_FIRST if e in assessment.effects), "works")
    lines = () if verdict == "fails" or is_faulty else tuple(map(shlex.join, commands))
    flags = tuple(rules.arguments(assessment.flags)) if lines else ()
    # A flag is no help to a checkpoint that fails anyway.
    findings = assessment.findings + (assessment.reminders if lines else [])
    serving = Serving(target, TARGETS[target].version, verdict, flags, lines)
    return serving, list(dict.fromkeys(findings))


@dataclass
class _Assessment:
    target: Target
    effects: set[Effect] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    flags: dict[str, str | None] = field(default_factory=dict)
    reminders: list[Finding] = field(default_factory=list)  # of flags that are easy to forget

    def of_model(self, model: ModelTraits) -> list[list[str]]:
        """Apply the rules for a model, and return the commands that serve it."""
        self._apply(self.target.model.rules, model)
        self._choose(self.target.model.flags, model)
        return self.target.model.commands(model, self.flags)

    def of_adapter(self, adapter: AdapterTraits) -> list[list[str]]:
        """Apply the rules for an adapter and its base, and return the commands that serve it."""
        base = adapter.base
        self._apply(self.target.adapter.rules, adapter, base.checkpoint if base else None)
        if base:
            self._apply(self.target.model.rules, base)
            self._choose(self.target.model.flags, base)
        else:
            self._note_missing_base(adapter.checkpoint)
        self._choose(self.target.adapter.flags, adapter)
        return self.target.adapter.commands(adapter, self.flags)

    def note_error(self, error: CkptError | OSError) -> None:
        """Record that a faulty file kept a rule from being checked."""
        self.effects.add("unknown")
        self.findings.append(from_error(error))

    def _note_missing_base(self, adapter: Checkpoint) -> None:
        self.effects.add("unknown")
        message = (
            f"The base of {adapter.name} is not on this machine, so the rules of "
            f"{self.target.title} that depend on it were not checked."
        )
        self.findings.append(finding("serving-unknown", message, "Give the base with --base."))

    def _apply(
        self, every: Iterable[Rule[Traits]], traits: Traits, base: Checkpoint | None = None
    ) -> None:
        for rule in every:
            try:
                evidence = rule.evidence(traits)
            except (CkptError, OSError) as error:
                self.note_error(error)
                continue
            if evidence:
                self.effects.add(rule.effect)
                name = traits.checkpoint.name
                shown = wording.some(sorted(evidence, key=wording.natural_order), 2)
                message = f"{name} has {rule.has} ({shown}). {self.target.title} {rule.outcome}."
                self.findings.append(_finding(rule, message, _fix(rule.fix, name, base)))

    def _choose(self, every: Iterable[Flag[Traits]], traits: Traits) -> None:
        for flag in every:
            value = flag.value(traits)
            if value is False:
                continue
            self.flags[flag.name] = None if value is True else value
            if flag.is_silent:
                message = (
                    f"{traits.checkpoint.name} has {flag.needed_for}. {self.target.title} "
                    f"ignores that without {flag.name}."
                )
                fix = f"Pass {shlex.join(rules.arguments({flag.name: self.flags[flag.name]}))}"
                self.reminders.append(finding("serving-loses", message, fix, "note"))


def _finding(rule: Rule[Traits], message: str, fix: str) -> Finding:
    if rule.effect == "fails":
        return finding("serving-unsupported", message, fix, rule.severity)
    if rule.effect == "loses":
        return finding("serving-loses", message, fix, rule.severity)
    return finding("serving-unknown", message, fix, rule.severity)


def _fix(template: str, name: str, base: Checkpoint | None) -> str:
    on_base = ["--base", base.name] if base else []
    return template.format(
        merge=wording.command("merge", name, *on_base),
        stack=wording.command("stack", name),
        recover=wording.command("recover", name),
        consolidate=wording.command("consolidate", name),
    )
