"""Writes the pages that list what the code lists: python docs/generate.py"""

import dataclasses
import json
from pathlib import Path

from ckpt.checks.catalog import ALLOWABLE, FAMILIES
from ckpt.checks.serving import TARGETS
from ckpt_trainer import TrainConfig

FINDINGS = """\
# Findings

<!-- Written by generate.py from ckpt/checks/catalog.py. Edit that list, not this page. -->

Every finding and every failed command has one of these codes, and scripts may match on them.
An **error** means a crash or a wrong model if you go on. `--allow CODE` takes a command past a
code marked *allowable*, as far as a result is still possible. To look up an error from another
tool, search this page for its text."""

CONFIG = """\
# The training config

<!-- Written by generate.py from trainer/ckpt_trainer/config/settings.py. Edit that instead. -->

A YAML file, with `key=value` or `--key value` overrides on the command line (`lora.r=8` for a
nested key). An unknown or repeated key is an error, which says what to write for the usual keys of
LLaMA-Factory and ms-swift. A relative input is looked for in the working directory, and then
beside the file. `trainer/examples/` has configs to copy.

Under `lora`, the defaults are `r: 16`, a `lora_alpha` of twice the rank and
`target_modules: all-linear`, so `lora: {}` is enough. Modules may be listed as
`q_proj,v_proj`.

| Key | Default | Meaning |
|---|---|---|"""

SERVING = """\
# Serving rules

<!-- Written by generate.py from ckpt/checks/serving/. Edit those lists, not this page. -->

What [`validate --for`](serving.md) looks for. The last column names the file that a rule was read
from: in vLLM's package, or in llama.cpp's repository."""


def findings() -> list[str]:
    lines = [FINDINGS]
    for family, codes in FAMILIES.items():
        lines += ["", f"## {family}", "", "| Code | Severity | Meaning | Other tools say |"]
        lines.append("|---|---|---|---|")
        for name, code in codes.items():
            severity = code.severity + (", *allowable*" if ALLOWABLE in code.policies else "")
            seen = f'"{code.seen_as}"' if code.seen_as else ""
            lines.append(f"| `{name}` | {severity} | {code.meaning} | {seen} |")
    return lines


def config() -> list[str]:
    lines = [CONFIG]
    for field in dataclasses.fields(TrainConfig):
        is_set = field.default not in (dataclasses.MISSING, None, ())
        default = json.dumps(field.default).strip('"') if is_set else ""
        lines.append(f"| `{field.name}` | {default} | {field.metadata['doc']} |")
    return lines


def serving() -> list[str]:
    lines = [SERVING]
    for target in TARGETS.values():
        lines += ["", f"## {target.title} {target.version}", ""]
        lines += ["| Flag | Needed for | Read in |", "|---|---|---|"]
        for flag in (*target.model.flags, *target.adapter.flags):
            lines.append(f"| `{flag.name}` | {flag.needed_for} | `{flag.source}` |")
        for kind, needed in (("A model", target.model), ("An adapter", target.adapter)):
            header = f"| {kind} with | Verdict | Because {target.title} | Read in |"
            lines += ["", header, "|---|---|---|---|"]
            for rule in needed.rules:
                lines.append(f"| {rule.has} | {rule.effect} | {rule.outcome} | `{rule.source}` |")
    return lines


def pages() -> dict[Path, str]:
    written = {
        "findings.md": findings(),
        "training-config.md": config(),
        "serving-rules.md": serving(),
    }
    return {Path(__file__).with_name(n): "\n".join(lines) + "\n" for n, lines in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
