"""Tokenizing 100,000 chat rows: python -m benchmarks.tokenizing [ROUNDS]

The peer is the first encoding. Runs of the first release still use it, unchanged.
"""

import datetime
import json
import random
import sys
import time
from pathlib import Path

from benchmarks import harness

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ROWS = 100_000
_WORDS = """
    the a of to and in is that for it with as on be this are or model data answer question because
    which number people water history different important example between, however. 2024 why? first
    """.split()
# A template of TRL's in place of the model's own, and the answers in a row.
_CASES = (("", 1), ("deepseek_r1_distill", 1), ("qwen3", 3))


def write_rows(path: Path, answers: int) -> None:
    draw = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for _ in range(_ROWS):
            turns = [
                {"role": role, "content": " ".join(draw.choices(_WORDS, k=draw.randrange(5, most)))}
                for role, most in [("user", 40), ("assistant", 120)] * answers
            ]
            file.write(json.dumps({"messages": turns}) + "\n")


def tokenize(version: int, template: str, folder: Path) -> None:
    """Write the token store, and append the seconds that it took to a file."""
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
    started = time.perf_counter()
    Preparation(rules, print, print).prepare(Selection(config), folder / "out/train")
    with (folder / f"seconds-{version}").open("a") as file:
        print(time.perf_counter() - started, file=file)


def main(rounds: int = 3) -> None:
    print(harness.prepare())
    print("| Template | Answers in a row | Today | First encoding | Ratio |\n|---|---|---|---|---|")
    for template, answers in _CASES:
        with harness.scratch(None) as folder:
            write_rows(folder / "rows.jsonl", answers)
            commands = {
                v: harness.python("benchmarks.tokenizing", v, template, folder) for v in "21"
            }
            processes = harness.alternate(commands, rounds, folder, folder / "out")
            new, old = (  # without the imports
                harness.Timing(
                    list(map(float, (folder / f"seconds-{version}").read_text().split())),
                    process.peak_bytes,
                )
                for version, process in processes.items()
            )
            name, ratio = template or "SmolLM2's", new.median / old.median
            print(f"| {name} | {answers} | {new} | {old} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        tokenize(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    else:
        main(*map(int, sys.argv[1:]))
