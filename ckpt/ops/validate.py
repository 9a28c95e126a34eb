"""`ckpt validate`: everything that is wrong with a checkpoint or a run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ckpt import wording
from ckpt.checks import adapters, finding, resuming, runs, suites
from ckpt.checks.catalog import CODES, DAMAGE
from ckpt.checks.finding import Finding, has_policy
from ckpt.checks.serving import TARGETS, Serving, TargetName, assess
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError
from ckpt.formats.paths import PathLike
from ckpt.ops.live import watching_inputs
from ckpt.planning import bases, pairing
from ckpt.store import locate, trainers, watch
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import Several
from ckpt.store.runs import Run


@dataclass(frozen=True)
class Resumability:
    verdict: Literal["exactly", "approximately", "weights-only", "not-at-all"]
    checkpoint: str | None  # in a run, the newest that is sound
    lost: tuple[str, ...]
    trainer: str | None
    command: str | None


@dataclass(frozen=True)
class Validation:
    path: str
    kind: Literal["model", "adapter", "weights", "run", "folder", "empty"]
    findings: tuple[Finding, ...]
    quick: bool = False
    base: str | None = None  # the base that an adapter was checked against
    resume: Resumability | None = None
    notes: tuple[str, ...] = ()  # on what was left out
    serving: Serving | None = None  # if a target was given, and the path is one checkpoint or run

    @property
    def ok(self) -> bool:
        """No finding is an error."""
        return all(each.severity != "error" for each in self.findings)


@watching_inputs
def validate(
    path: PathLike | None = None,
    *,
    base: PathLike | None = None,
    adapter_name: str | None = None,
    quick: bool = False,
    target: TargetName | None = None,
) -> Validation:
    """Check a file, a checkpoint, a run or a Hub id. A faulty file is a finding, not an error.

    An adapter is also checked against `base`, or against the base that it names if that is already
    on this machine. `quick` reads headers and JSON only. `target` also asks whether it will work
    in that program, and with which flags.
    """
    if target not in (None, *TARGETS):
        raise ValueError(f"target must be 'vllm' or 'llama.cpp', not {target!r}")
    try:
        found = locate.survey(path, adapter=adapter_name)
        given_base = locate.checkpoint(base, "validate") if base is not None else None
    except CkptError as error:
        return Validation(str(path or "."), "empty", (finding.from_error(error),), quick)
    examiner = _Examiner(given_base, adapter_name, quick, target)
    if not isinstance(found, Several):
        return examiner.examine(found)
    findings = [each for inner in found.found for each in examiner.examine(inner).findings]
    notes = (f"For a verdict on {target}, name one of its checkpoints.",) if target else ()
    ordered = finding.worst_first(findings)
    return Validation(str(found.folder), "folder", ordered, quick, notes=notes)


@dataclass(frozen=True)
class _Examiner:
    base: Checkpoint | None
    adapter_name: str | None
    quick: bool
    target: TargetName | None

    def examine(self, found: Checkpoint | Run) -> Validation:
        return self._run(found) if isinstance(found, Run) else self._checkpoint(found)

    def _checkpoint(self, checkpoint: Checkpoint) -> Validation:
        subject = Subject(checkpoint, self.adapter_name)
        findings, resume = self._own_findings(checkpoint), None
        if checkpoint.weights and resuming.is_training_checkpoint(checkpoint):
            findings += finding.run([resuming.missing_state], subject)
            resume = _resumability(checkpoint, findings)
        findings += finding.run([_log_findings], subject)
        if any(has_policy(each, DAMAGE) for each in findings) and watch.rotates(checkpoint.home):
            findings = _pointing_to(self._sound_sibling(checkpoint), findings)
        base, findings = self._with_base(subject, findings)
        serving, of_target = self._serving(subject, base, findings)
        ordered = finding.worst_first(findings + of_target)
        base_name = base.name if base else None
        return Validation(
            checkpoint.name, checkpoint.kind, ordered, self.quick, base_name, resume, (), serving
        )

    def _run(self, run: Run) -> Validation:
        picked, saved = run.pick(), [save.checkpoint for save in run.saves if not save.lacks]
        own = {each: self._own_findings(each) for each in (*saved, run.final) if each}
        gone = [each for each in saved if own[each] and watch.is_in_flux(each.home)]
        own = {each: found for each, found in own.items() if each not in gone}
        resumable = (c for c in reversed(saved) if c in own and not resuming.stops_resume(own[c]))
        sound = next(resumable, None)
        checks = [runs.incomplete_saves, *([] if self.quick else [runs.unchanged_saves])]
        findings = finding.run(checks, run) + _pointing_to(sound, _grouped(own))
        if run.history:
            findings += runs.log_findings(run.history, run.folder)
        subject, of_run = Subject(picked, self.adapter_name), findings
        base, findings = self._with_base(subject, of_run)
        # A fault in another checkpoint of the run does not keep this one from being served.
        of_picked = next((own[each] for each in own if each.folder == picked.folder), of_run)
        of_base = [each for each in findings if each not in of_run]
        serving, of_target = self._serving(subject, base, of_picked + of_base)
        resume = Resumability("not-at-all", None, (), None, None)
        if sound:
            watch.add(sound.home)
            state = finding.run([resuming.missing_state], Subject(sound))
            findings, resume = findings + state, _resumability(sound, state)
        notes = [*watch.current().notes, *run.notes]
        notes += [f"The run went on, and deleted {each.home} meanwhile." for each in gone]
        ordered = finding.worst_first(findings + of_target)
        base_name = base.name if base else None
        return Validation(
            str(run.folder), "run", ordered, self.quick, base_name, resume, tuple(notes), serving
        )

    def _serving(
        self, subject: Subject, base: Checkpoint | None, known: list[Finding]
    ) -> tuple[Serving | None, list[Finding]]:
        if self.target is None:
            return None, []
        return assess(subject, base, self.target, with_values=not self.quick, known=known)

    def _sound_sibling(self, checkpoint: Checkpoint) -> Checkpoint | None:
        run = Run.at(checkpoint.home.parent, self.adapter_name)
        others = [s.checkpoint for s in run.saves if s.is_whole] if run else []
        for each in reversed(others):
            if each.home != checkpoint.home and not resuming.stops_resume(self._own_findings(each)):
                return each
        return None

    def _own_findings(self, checkpoint: Checkpoint) -> list[Finding]:
        return suites.for_validate(Subject(checkpoint, self.adapter_name), quick=self.quick)

    def _with_base(
        self, subject: Subject, findings: list[Finding]
    ) -> tuple[Checkpoint | None, list[Finding]]:
        """Add what an adapter's base shows, or what names alone show where that cannot be read."""
        if self.base is not None:
            findings = [each for each in findings if each.code != "base-unresolved"]
        if subject.checkpoint.kind != "adapter" or not subject.is_readable:
            return None, findings
        try:
            base = self.base or bases.named_by(subject.checkpoint, download=False)
            base = base if base and base.tensors else None
        except (CkptError, OSError) as error:
            base = None
            if self.base is not None:  # one that was not asked about is not what is validated
                findings = [*findings, finding.from_error(error)]
        if base is None:
            return None, findings + finding.run([adapters.layers_by_name], subject)
        check = functools.partial(pairing.check, base=base, with_values=not self.quick)
        known = {each.code for each in findings}
        return base, findings + [f for f in finding.run([check], subject) if f.code not in known]


def _log_findings(subject: Subject) -> Iterable[Finding]:
    history = subject.checkpoint.history
    return runs.log_findings(history, subject.checkpoint.home) if history else ()


def _resumability(checkpoint: Checkpoint, findings: list[Finding]) -> Resumability:
    trainer = trainers.identify(checkpoint)
    name = trainer.name if trainer else None
    if resuming.stops_resume(findings):
        return Resumability("not-at-all", None, (), name, None)
    codes = {each.code for each in findings if CODES[each.code].loses}
    verdict: Literal["exactly", "approximately", "weights-only"] = (
        "approximately" if codes else "exactly"
    )
    if "resume-weights-only" in codes:
        verdict = "weights-only"
    # Trainer loads the optimizer and the scheduler together or not at all.
    if codes - {"resume-rng"}:
        codes |= {"resume-weights-only", "resume-scheduler"}
    command = trainer.resume_command(checkpoint.home) if trainer else None
    if trainer is trainers.OURS and codes:  # whose schedule follows from the manifest
        codes, command = {"resume-weights-only", "resume-rng"}, f"{command} --weights-only"
    lost = tuple(code.loses for name, code in CODES.items() if name in codes)
    return Resumability(verdict, str(checkpoint.home), lost, name, command)


def _grouped(by_checkpoint: dict[Checkpoint, list[Finding]]) -> list[Finding]:
    """Report a fault that many checkpoints share once, for the newest of them."""
    groups: dict[tuple[str, str], dict[Checkpoint, list[Finding]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for checkpoint, findings in by_checkpoint.items():
        for each in findings:
            groups[each.code, each.severity][checkpoint].append(each)
    grouped = []
    for members in groups.values():
        *earlier, newest = members
        also = f" Also in {wording.some(c.home.name for c in earlier)}." if earlier else ""
        grouped += [replace(each, message=each.message + also) for each in members[newest]]
    return grouped


def _pointing_to(sound: Checkpoint | None, findings: list[Finding]) -> list[Finding]:
    pointer = f" The run's newest sound checkpoint is {sound.home}." if sound else ""
    return [replace(f, fix=f.fix + pointer) if has_policy(f, DAMAGE) else f for f in findings]
