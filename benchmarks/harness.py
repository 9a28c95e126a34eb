"""Times whole processes side by side. This module stays small, so that its children start small."""

import compileall
import contextlib
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

CKPT = str(Path(sys.executable).with_name("ckpt"))
Command = Sequence[str | Path]


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    peak_bytes: int

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __str__(self) -> str:
        spread = f"{min(self.seconds):.2f} to {max(self.seconds):.2f}"
        return f"{self.median:.2f} s ({spread}), {self.peak_bytes / 1e6:,.0f} MB"


def run_once(command: Command) -> tuple[float, int]:
    """Seconds until the process has ended and its output is on the disk, and its peak RSS."""
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        os.sync()
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{command} failed: {log.read().decode()[-2000:]}")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def alternate(
    commands: dict[str, Command],
    rounds: int,
    inputs: Path,
    output: Path | None = None,
    cold: bool = False,
) -> dict[str, Timing]:
    """Each command in turn, `rounds` times, so that a slow minute of the disk hits all alike."""
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    turns = list(commands.items())
    for _ in range(rounds):
        turns.append(turns.pop(0))  # what ran just before matters too
        for name, command in turns:
            os.sync()
            set_cache(inputs, cold)
            runs[name].append(run_once(command))
            if output:
                shutil.rmtree(output, ignore_errors=True)
    return {
        name: Timing([seconds for seconds, _ in each], max(peak for _, peak in each))
        for name, each in runs.items()
    }


def set_cache(folder: Path, cold: bool) -> None:
    buffer = bytearray(8 << 20)
    for path in (path for path in folder.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def python(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


@contextlib.contextmanager
def scratch(parent: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="ckpt-benchmark-", dir=parent) as folder:
        yield Path(folder)


def prepare() -> str:
    """Byte-compile ckpt, as installing it does, and describe the machine."""
    compileall.compile_dir(Path(__file__).parents[1] / "ckpt", quiet=1)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    return f"{os.cpu_count()} cores, {memory:.0f} GiB, {platform.system()} {platform.machine()}"
