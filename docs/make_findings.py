"""Writes findings.md from the list that the checks use: python docs/make_findings.py"""

from pathlib import Path

from ckpt.checks.catalog import FAMILIES

PAGE = Path(__file__).with_name("findings.md")
INTRODUCTION = """\
# Findings

<!-- Written by make_findings.py from ckpt/checks/catalog.py. Edit that list, not this page. -->

Every finding and every failed command has one of these codes, and scripts may match on them.
An **error** means a crash or a wrong model if you go on. `--allow CODE` takes a command past a
code marked *allowable*, as far as a result is still possible. To look up an error from another
tool, search this page for its text.
"""


def page() -> str:
    lines = [INTRODUCTION.rstrip()]
    for family, codes in FAMILIES.items():
        lines += [
            "",
            f"## {family}",
            "",
            "| Code | Severity | Meaning | Other tools say |",
            "|---|---|---|---|",
        ]
        for name, code in codes.items():
            severity = code.severity + ", *allowable*" * code.allowable
            seen = f'"{code.seen_as}"' if code.seen_as else ""
            lines.append(f"| `{name}` | {severity} | {code.meaning} | {seen} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
