from __future__ import annotations

import sys
from collections import Counter
from typing import TYPE_CHECKING, Any

import click

import ckpt
from ckpt import wording
from ckpt.cli import options, serving
from ckpt.cli.screen import Screen

if TYPE_CHECKING:
    from ckpt.ops.validate import Resumability, Validation

_VERDICTS = {
    "exactly": ("Resumes exactly", "bold green"),
    "approximately": ("Resumes approximately", "bold yellow"),
    "weights-only": ("Resumes with its weights only", "bold yellow"),
    "not-at-all": ("Does not resume", "bold red"),
}


@click.command()
@click.argument("path", required=False, type=options.PATH)
@options.base("Also check an adapter against this model.")
@click.option(
    "--for",
    "target",
    type=click.Choice(["vllm", "llama.cpp"]),
    help="Also say whether it will work there, and with which flags.",
)
@click.option("--quick", is_flag=True, help="Read headers and JSON only.")
@click.option("--strict", is_flag=True, help="Exit with 1 for a warning too.")
@options.adapter_name
@options.as_json
def validate(path: str | None, strict: bool, as_json: bool, **settings: Any) -> None:
    """Find what is wrong with a checkpoint or a run, and say what to do about it.

    \b
    Examples:
      ckpt validate runs/my-lora
      ckpt validate my-adapter --base models/llama --strict
      ckpt validate my-adapter --for vllm
    """
    result = options.finish(lambda: ckpt.validate(path, **settings), _render, as_json)
    if not result.ok or (strict and any(each.severity == "warning" for each in result.findings)):
        sys.exit(1)


def _render(screen: Screen, result: Validation) -> None:
    counts = Counter(each.severity for each in result.findings)
    summary = ", ".join(wording.count(number, severity) for severity, number in counts.items())
    style = "bold red" if not result.ok else "bold yellow" if counts["warning"] else "bold green"
    scope = ["headers only"] if result.quick else []
    if result.base:
        scope.append(f"against the base {result.base}")
    elif result.kind == "adapter":
        scope.append("without its base")
    checked = f" (checked {', '.join(scope)})" if scope else ""
    screen.line((result.path, "bold"), ": ", (summary or "nothing is wrong", style), checked)
    screen.notes(result.notes)
    screen.findings(result.findings)
    if result.resume:
        _resume(screen, result.resume)
    if result.serving:
        serving.render(screen, result.serving)


def _resume(screen: Screen, resume: Resumability) -> None:
    screen.line()
    screen.line(
        _VERDICTS[resume.verdict], f" from {resume.checkpoint}" if resume.checkpoint else ""
    )
    screen.field("lost", "; ".join(resume.lost))
    screen.field("trainer", resume.trainer)
    screen.field("resume with", resume.command, "cyan")
