"""Tokenizing chat rows: python -m benchmarks.tokenizing [ROUNDS]

The peer is the first encoding. Runs of the first release still use it, unchanged.
"""

import datetime
import json
import random
import statistics
import sys
import time
from pathlib import Path

from benchmarks import harness

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = """
    the a of to and in is that for it with as on be this are or model data answer question because
    which number people water history different important example between, however. 2024 why? first
    """.split()
# A template of TRL's in place of the model's own, the rows, and the answers in each.
_CASES = (("", 100_000, 1), ("deepseek_r1_distill", 100_000, 1), ("qwen3", 10_000, 3))


def write_rows(path: Path, rows: int, answers: int) -> None:
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(rows):
            turns = [
                {"role": role, "content": " ".join(draw.choices(_WORDS, k=draw.randrange(5, most)))}
                for role, most in [("user", 40), ("assistant", 120)] * answers
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def tokenize(version: int, template: str, folder: Path) -> None:
    """Write the token store, and append its seconds by the clock and on the cores to a file."""
    import transformers

    from ckpt_trainer import TrainConfig
    from ckpt_trainer.data.encoding import Encoding
    from ckpt_trainer.data.selection import Selection
    from ckpt_trainer.data.store import Preparation
    from ckpt_trainer.data.tokenizing import TokenRules
    from fixtures import chat_templates

    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    if template:
        tokenizer.chat_template = chat_templates.sources()[template]
    files = (str(folder / "rows.jsonl"),)
    config = TrainConfig(model_name_or_path=_MODEL, train_file=files, output_dir=str(folder))
    encoding = Encoding(version, datetime.date.today())
    rules = TokenRules(config, tokenizer, 2048, None, [tokenizer.eos_token], encoding)
    started = time.perf_counter(), time.process_time()
    Preparation(rules, print, print).prepare(Selection(config), folder / "out/train")
    with (folder / f"seconds-{version}").open("a") as file:
        print(time.perf_counter() - started[0], time.process_time() - started[1], file=file)


def main(rounds: int = 3) -> None:
    print(harness.prepare())
    print("| Template | Rows | Answers in each | ckpt | First encoding | Ratio | In CPU time |")
    print("|---" * 7 + "|")
    for template, rows, answers in _CASES:
        with harness.scratch(None) as folder:
            write_rows(folder / "rows.jsonl", rows, answers)
            commands = {
                v: harness.python("benchmarks.tokenizing", v, template, folder) for v in "21"
            }
            processes = harness.alternate(commands, rounds, folder, folder / "out")
            new, old = (_medians(folder / f"seconds-{version}") for version in processes)
        cells = [template or "SmolLM2's", f"{rows:,}", str(answers)]
        for seconds, process in zip((new, old), processes.values(), strict=True):
            cells.append(f"{seconds[0]:.1f} s, {process.peak_bytes / 1e6:,.0f} MB")
        cells += [f"{ours / theirs:.2f}" for ours, theirs in zip(new, old, strict=True)]
        print(f"| {' | '.join(cells)} |", flush=True)


def _medians(file: Path) -> list[float]:
    rounds = [map(float, line.split()) for line in file.read_text().splitlines()]
    return [statistics.median(each) for each in zip(*rounds, strict=True)]


if __name__ == "__main__":
    if sys.argv[2:]:
        tokenize(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    else:
        main(*map(int, sys.argv[1:]))
