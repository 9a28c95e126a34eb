"""Draws the README's picture from real output. After `make demo`: python docs/picture.py"""

import os
import pty
import re
import shlex
import shutil
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

COMMANDS = ["inspect stage2", "merge stage2 -o pictured --dtype float16"]


def on_a_terminal(arguments: list[str]) -> str:
    printed = bytearray()

    def keep(descriptor: int) -> bytes:
        printed.extend(block := os.read(descriptor, 4096))
        return block

    command = shlex.join([sys.executable, "-m", "ckpt", *arguments])
    pty.spawn(["sh", "-c", f"{command} 2>/dev/null"], keep)
    return printed.decode().replace("\r", "").replace(f"{Path.cwd()}/", "")


def main() -> None:
    docs = Path(__file__).resolve().parent
    os.chdir(docs.parent / "demo-output")
    console = Console(record=True, width=100)
    for line in COMMANDS:
        console.print(Text(f"$ ckpt {line}", "bold"))
        console.print(Text.from_ansi(on_a_terminal(shlex.split(line))))
    shutil.rmtree("pictured")
    without_web_fonts = re.sub(r"@font-face \{.*?\}", "", console.export_svg(title=""), flags=re.S)
    (docs / "picture.svg").write_text(without_web_fonts, encoding="utf-8")


if __name__ == "__main__":
    main()
