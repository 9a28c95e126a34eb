"""Writes the pages that list what the code lists: python docs/generate.py"""

import dataclasses
import inspect
import json
from pathlib import Path

import click

from ckpt.adapters.methods import table as methods
from ckpt.checks.catalog import ALLOWABLE, FAMILIES
from ckpt.checks.serving import TARGETS
from ckpt.cli.main import cli
from ckpt.formats import dialects
from ckpt.formats.quantized import table as quantized
from ckpt.formats.ranks import shard_folders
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

SUPPORTED = """\
# What ckpt reads

<!-- Written by generate.py from the tables in the code. Edit those, not this page. -->

Every command takes every format that is marked as read. The others are recognised, and refused with
the reason.

## Files

| Format | Read | Notes |
|---|---|---|
| safetensors | yes | One file or shards, in every dtype of the format |
| Pickles: `.bin`, `.pt` | yes | Zip or legacy, one file or shards. Their code never runs. |
| JSON, YAML and data files | yes | UTF-8 with or without a byte order mark, or UTF-16 |"""

REFERENCE = """\
# Command reference

<!-- Written by generate.py from the commands' help. Edit ckpt/cli/, not this page. -->

[What all commands share](commands.md) explains paths, outputs and exit statuses."""


def table(title: str, page: str, rows: list[tuple[str, bool, str]]) -> list[str]:
    lines = [
        "",
        f"## {title}",
        "",
        f"See {page}.",
        "",
        "| Format | Read | Notes |",
        "|---|---|---|",
    ]
    for name, is_read, notes in rows:
        lines.append(f"| {name} | {'yes' if is_read else 'no'} | {notes} |")
    return lines


def supported() -> list[str]:
    refused = methods.NOT_WEIGHT_CHANGES | methods.NOT_BY_LAYER
    others = ", ".join(method.name for method in methods.MERGED.values())
    adapters = [
        ("LoRA", True, "With rsLoRA, DoRA, PiSSA, OLoRA and replicated layers"),
        (others, True, "Merged by PEFT, one layer at a time"),
        *((sentence(d.name), not d.refusal, sentence(d.refusal)) for d in dialects.DIALECTS),
        *((f"`{name}`", False, sentence(reason)) for name, reason in refused.items()),
        ("Any other `peft_type`", False, "No test proves its merge"),
    ]
    bases = [
        (
            each.name,
            each in quantized.SCHEMES,
            f"{each.remark.rstrip('.')}. Known by: {each.recognised_by}",
        )
        for each in (*quantized.SCHEMES, *quantized.REFUSED)
    ]
    shards = [
        (each.name, True, f"{each.remark.rstrip('.')}. Files: {each.files}")
        for each in shard_folders.FORMATS
    ]
    return [
        SUPPORTED,
        *table("Adapters", "[Merging](merging.md)", adapters),
        *table("Quantized bases", "[Quantized models](quantized.md)", bases),
        *table("Shards", "[Consolidating](consolidating.md)", shards),
    ]


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def reference() -> list[str]:
    """From the options themselves, since each version of click lays out its help differently."""
    lines = [REFERENCE]
    for name, command in sorted(cli.commands.items()):
        prose, _, examples = inspect.cleandoc(command.help or "").partition("\b\n")
        lines += [
            "",
            f"## `ckpt {name}`",
            "",
            prose.strip(),
            "",
            "```text",
            examples.strip(),
            "```",
        ]
        lines += ["", "| Option | Meaning |", "|---|---|"]
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                value = "" if option.is_flag else f" {option.metavar or option.name.upper()}"
                spelled = (", ".join(option.opts) + value).replace("|", "\\|")
                choices = getattr(option.type, "choices", None)
                listed = f" One of {', '.join(choices)}." if choices and len(choices) < 8 else ""
                lines.append(
                    f"| `{spelled}` | {(option.help or '').replace('<', '&lt;')}{listed} |"
                )
    return lines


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
        "supported.md": supported(),
        "reference.md": reference(),
    }
    return {Path(__file__).with_name(n): "\n".join(lines) + "\n" for n, lines in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
