"""Builds the model classes of transformers at tiny size, merges a LoRA into each and verifies it.

python -m benchmarks.sweep [-k TEXT]... [--one-per-type] [--results FILE [--again]]

Each class runs in a forked process, with limits on its memory and time. With --results, a run that
was stopped goes on where it was.
"""

import argparse
import gc
import json
import multiprocessing
import os
import resource
import tempfile
from collections import Counter
from multiprocessing.connection import Connection
from pathlib import Path

import huggingface_hub.constants
import peft
import psutil
import torch
import transformers

import ckpt
from benchmarks import tiny_classes
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.model.libraries import hub_kernels, quiet
from ckpt.wording import cause

CPU_SECONDS = 20
WALL_SECONDS = 300  # for a process that waits, and uses no processor
EXTRA_MEMORY_BYTES = 3 * 2**30


def outcome(name: str, folder: Path) -> tuple[str, str]:
    try:
        tiny_classes.save(name, folder)
    except Exception as error:  # a constructor can raise anything
        return "not built", cause(error)
    try:
        merged = ckpt.merge(
            folder / "adapter", base=folder / "base", output=folder / "merged", verify=True
        )
    except ckpt.CkptError as error:
        kind = "weights verified" if "are right, but" in error.message else error.code
        return kind, error.message.replace(f"{folder}{os.sep}", "")
    except Exception as error:  # a bug of ours
        return "crashed", cause(error)
    checked = merged.verification
    assert checked is not None
    if checked.modules_exercised < checked.modules:
        return "verified in part", f"{checked.modules_exercised} of {checked.modules} modules ran"
    return "verified", ""


def bounded_outcome(name: str) -> tuple[str, str]:
    def child(sender: Connection, folder: Path) -> None:
        limit = psutil.Process().memory_info().vms + EXTRA_MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        sender.send(outcome(name, folder))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, receiver:
        process = context.Process(target=child, args=(sender, Path(scratch)))
        process.start()
        sender.close()
        try:
            if receiver.poll(WALL_SECONDS):
                return receiver.recv()
            return "stopped", f"no result after {WALL_SECONDS} s"
        except EOFError:
            process.join()
            return "stopped", f"status {process.exitcode}, with a limit of {CPU_SECONDS} s of CPU"
        finally:
            process.kill()
            process.join()


def report(results: dict[str, tuple[str, str]]) -> None:
    for name, (kind, reason) in sorted(results.items(), key=lambda item: (item[1][0], item[0])):
        if kind != "verified":
            print(f"{kind}: {name}: {reason}")
    versions = f"transformers {transformers.__version__}, PEFT {peft.__version__}"
    print(f"\n{len(results)} classes, with {versions}")
    for kind, number in Counter(kind for kind, _ in results.values()).most_common():
        print(f"{number:>6} {kind}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--one-per-type", action="store_true", help="one class of each model type")
    parser.add_argument("-k", action="append", help="only classes whose name holds this text")
    parser.add_argument("--results", type=Path, help="a JSON file to keep the results in")
    parser.add_argument("--again", action="store_true", help="run classes that have a result too")
    args = parser.parse_args()
    names = tiny_classes.names(every=not args.one_per_type)
    names = [name for name in names if any(text in name for text in args.k or [""])]
    is_resumed = args.results and args.results.is_file()
    results = json.loads(args.results.read_text()) if is_resumed else {}

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configs name a backbone there
    torch.set_num_threads(1)
    with quiet(), hub_kernels(allowed=False), tempfile.TemporaryDirectory() as scratch:
        import_bitsandbytes()
        for name in ("T5ForConditionalGeneration", "CLIPModel"):  # so that the forks import little
            outcome(name, Path(scratch, name))
        gc.freeze()
        for name in names:
            if args.again or name not in results:
                results[name] = bounded_outcome(name)
                if args.results:
                    args.results.write_text(json.dumps(results, indent=0))
    report({name: results[name] for name in names})


if __name__ == "__main__":
    main()
