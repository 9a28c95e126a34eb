"""`ckpt validate`: everything that is wrong with a checkpoint or a run."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from ckpt import wording
from ckpt.checks import contents, finding, headers, loading, resuming, runs, sharding, tokens
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Check, Subject
from ckpt.errors import CkptError, plain_errors
from ckpt.planning import bases, pairing
from ckpt.store import locate, trainers
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.locate import PathLike, Several
from ckpt.store.runs import Run

# Damage that an earlier checkpoint of the run may be free of.
_DAMAGE = (
    "file-empty",
    "file-truncated",
    "file-corrupt",
    "tensor-nonfinite",
    "shard-missing",
    "zero-inconsistent",
)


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

    @property
    def ok(self) -> bool:
        """No finding is an error."""
        return all(each.severity != "error" for each in self.findings)


@plain_errors()
def validate(
    path: PathLike | None = None,
    *,
    base: PathLike | None = None,
    adapter_name: str | None = None,
    quick: bool = False,
) -> Validation:
    """Check a file, a checkpoint, a run or a Hub id. A faulty file is a finding, not an error.

    An adapter is also checked against `base`, or against the base that it names if that is already
    on this machine. `quick` reads headers and JSON only.
    """
    try:
        found = locate.survey(path, adapter=adapter_name)
        given_base = locate.checkpoint(base, "validate") if base is not None else None
    except CkptError as error:
        return Validation(str(path or "."), "empty", (finding.from_error(error),), quick)
    examiner = _Examiner(given_base, adapter_name, quick)
    if not isinstance(found, Several):
        return examiner.examine(found)
    findings = [each for inner in found.found for each in examiner.examine(inner).findings]
    return Validation(str(found.folder), "folder", finding.worst_first(findings), quick)


@dataclass(frozen=True)
class _Examiner:
    base: Checkpoint | None
    adapter_name: str | None
    quick: bool

    def examine(self, found: Checkpoint | Run) -> Validation:
        return self._run(found) if isinstance(found, Run) else self._checkpoint(found)

    def _checkpoint(self, checkpoint: Checkpoint) -> Validation:
        subject = Subject(checkpoint, self.adapter_name)
        findings, resume = self._own_findings(subject), None
        if checkpoint.weights and resuming.is_training_checkpoint(checkpoint):
            findings += finding.run([resuming.missing_state], subject)
            resume = _resumability(checkpoint, findings)
        findings += finding.run([_log_findings], subject)
        if any(each.code in _DAMAGE for each in findings) and checkpoint.home.name.startswith(
            "checkpoint-"
        ):
            run = Run.at(checkpoint.home.parent, self.adapter_name)
            others = [s.checkpoint for s in run.saves if s.is_whole] if run else []
            sound = (c for c in reversed(others) if c.home != checkpoint.home and self._is_sound(c))
            findings = _pointing_to(next(sound, None), findings)
        base, findings = self._with_base(subject, findings)
        return Validation(
            checkpoint.name,
            checkpoint.kind,
            finding.worst_first(findings),
            self.quick,
            base,
            resume,
        )

    def _run(self, run: Run) -> Validation:
        saved = [save.checkpoint for save in run.saves if not save.lacks]
        own = {
            c: self._own_findings(Subject(c, self.adapter_name)) for c in (*saved, run.final) if c
        }
        sound = next((c for c in reversed(saved) if not _stops_resume(own[c])), None)
        checks = [runs.incomplete_saves, *([] if self.quick else [runs.unchanged_saves])]
        findings = finding.run(checks, run) + _pointing_to(sound, _grouped(own))
        if run.history:
            findings += runs.log_findings(run.history, run.folder)
        state = finding.run([resuming.missing_state], Subject(sound)) if sound else []
        base, findings = self._with_base(Subject(run.pick(), self.adapter_name), findings)
        resume = (
            _resumability(sound, state)
            if sound
            else Resumability("not-at-all", None, (), None, None)
        )
        return Validation(
            str(run.folder), "run", finding.worst_first(findings + state), self.quick, base, resume
        )

    def _is_sound(self, checkpoint: Checkpoint) -> bool:
        return not _stops_resume(self._own_findings(Subject(checkpoint, self.adapter_name)))

    def _own_findings(self, subject: Subject) -> list[Finding]:
        findings = headers.check(subject)
        checks: list[Check] = [
            tokens.vocabulary_present,
            tokens.tokens_have_rows,
            tokens.generation_stops,
        ]
        checks += [resuming.state_readable, sharding.state_readable]
        if not self.quick and subject.is_readable:
            damage = finding.run([contents.weight_bytes, contents.zero_body], subject)
            findings += damage
            checks.append(resuming.state_bytes)
            if subject.checkpoint.kind == "adapter":
                checks += [] if damage else [contents.untrained, contents.partial_rows]
            elif not subject.checkpoint.is_sharded and all(
                each.severity != "error" for each in findings
            ):
                checks += [loading.fits_its_class, loading.tied_weights_equal]
        found = list(dict.fromkeys(findings + finding.run(checks, subject)))
        return sharding.pointing_to_shards(subject.checkpoint, found)

    def _with_base(
        self, subject: Subject, findings: list[Finding]
    ) -> tuple[str | None, list[Finding]]:
        if self.base is not None:
            findings = [each for each in findings if each.code != "base-unresolved"]
        if subject.checkpoint.kind != "adapter" or not subject.is_readable:
            return None, findings
        try:
            base = self.base or bases.named_by(subject.checkpoint, download=False)
            if base is None or not base.tensors:
                return None, findings
        except CkptError as error:
            # A base that was not asked about is not what is being validated.
            return None, findings + [finding.from_error(error)] * (self.base is not None)
        paired = finding.run(
            [functools.partial(pairing.check, base=base, with_values=not self.quick)], subject
        )
        # With the base at hand, the check for holes is exact.
        kept = [f for f in findings if f.code != "tensor-missing" or subject.name not in f.message]
        known = {each.code for each in kept}
        return base.name, kept + [each for each in paired if each.code not in known]


def _log_findings(subject: Subject) -> Iterable[Finding]:
    history = subject.checkpoint.history
    return runs.log_findings(history, subject.checkpoint.home) if history else ()


def _stops_resume(findings: list[Finding]) -> bool:
    return any(f.severity == "error" and f.code not in resuming.RESUMABLE_DESPITE for f in findings)


def _resumability(checkpoint: Checkpoint, findings: list[Finding]) -> Resumability:
    trainer = trainers.identify(checkpoint)
    name = trainer.name if trainer else None
    if _stops_resume(findings):
        return Resumability("not-at-all", None, (), name, None)
    codes = {each.code for each in findings} & resuming.LOSSES.keys()
    verdict: Literal["exactly", "approximately", "weights-only"] = (
        "approximately" if codes else "exactly"
    )
    if "resume-weights-only" in codes:
        verdict = "weights-only"
    if codes - {
        "resume-rng"
    }:  # Trainer loads the optimizer and the scheduler together or not at all
        codes |= {"resume-weights-only", "resume-scheduler"}
    command = trainer.resume_command(checkpoint.home) if trainer else None
    if trainer is trainers.OURS and codes:  # whose schedule follows from the manifest
        codes, command = {"resume-weights-only", "resume-rng"}, f"{command} --weights-only"
    lost = tuple(loss for code, loss in resuming.LOSSES.items() if code in codes)
    return Resumability(verdict, str(checkpoint.home), lost, name, command)


def _grouped(by_checkpoint: dict[Checkpoint, list[Finding]]) -> list[Finding]:
    """A fault that many checkpoints share is told once, for the newest of them."""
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
    return [replace(f, fix=f.fix + pointer) if f.code in _DAMAGE else f for f in findings]
