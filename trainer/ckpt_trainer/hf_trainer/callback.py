"""Safe checkpoints for those who stay with transformers' Trainer."""

from __future__ import annotations

import secrets
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.checks import resuming, stages, suites
from ckpt.checks.finding import Finding
from ckpt.checks.subject import Subject
from ckpt.errors import CkptError, plain_errors
from ckpt.formats import filenames, paths, scan
from ckpt.formats.paths import PathLike
from ckpt.store import atomic, disk, locate, manifest
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import FileRecord, Foreign, Lineage, Manifest, Root, Stage
from ckpt.store.runs import Run, numbered_folders, open_folder
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.hf_trainer import saves

# A warm-up from zero, and the overflows of fp16, can leave B at zero for the first few steps.
_TRAINED_BY_STEP = 20


class CheckpointCallback(transformers.TrainerCallback):  # type: ignore[misc]
    """Checks each of a Trainer's saves, and adds a `ckpt.json` to it.

    A faulty save raises `CkptError` on every rank. `base` is the model that the run started from,
    where the model's own `name_or_path` does not say.
    """

    def __init__(self, *, base: PathLike | None = None) -> None:
        self._base, self._lineage, self._run = base, Lineage(), secrets.token_hex(8)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        name = getattr(objects["model"], "name_or_path", None) or None
        self._lineage, self._run = _ranks(args).run_on_rank0(
            lambda: self._origin(name, args, state)
        )

    def on_save(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        folder, ranks = Path(args.output_dir, f"checkpoint-{state.global_step}"), _ranks(args)
        ranks.gather(None)  # waits for every rank's files, even over NCCL alone
        files = ranks.run_on_rank0(lambda: _files_to_record(folder))
        # Shards can be a terabyte, so the ranks share the reading where they share a disk.
        readers = 1 if args.save_on_each_node else ranks.size
        own = files[ranks.rank :: readers] if ranks.rank < readers else []
        shares = ranks.gather(ranks.run_on_all_ranks(lambda: scan.scan_all(own, hashed=own)))
        scans = {path: result for share in shares for path, result in share.items()}
        names = _parameter_names(objects["model"], objects.get("optimizer"))
        ranks.run_on_rank0(lambda: self._seal(folder, state.global_step, args, scans, names))

    def _origin(self, name: str | None, args: Any, state: Any) -> tuple[Lineage, str]:
        folder, run = Path(args.output_dir), self._run
        resumed = manifest.read(folder / f"checkpoint-{state.global_step}")
        if resumed and resumed.foreign:
            run = resumed.foreign.run
        if self._base is not None:
            return stages.lineage_of(locate.checkpoint(self._base, "inspect")), run
        base = locate.recorded_base(name, folder, download=False)
        return stages.lineage_of(base) if base else Lineage(Root(name)), run

    def _seal(
        self,
        folder: Path,
        step: int,
        args: Any,
        scans: dict[Path, scan.Scan],
        names: tuple[tuple[str, ...], ...],
    ) -> None:
        checkpoint = open_folder(folder)
        excused = ["adapter-untrained"] if step < _TRAINED_BY_STEP else []
        if args.save_on_each_node:
            excused.append("zero-rank-missing")
        if fault := resuming.fault(
            suites.for_trainer_save(Subject(checkpoint), scans, True), excused
        ):
            message = f"The save at step {step:,} is faulty, so training stops. {fault.message}"
            raise CkptError(fault.code, message, _prevention(fault) + fault.fix)
        kind, lineage = checkpoint.kind, self._lineage
        if kind == "adapter":
            identity = lora_adapter.identity(checkpoint) or f"{self._run}-{step}"
            lineage = lineage.then(Stage(identity, str(paths.real(folder)), step, run=self._run))
        else:  # these weights are a new root
            lineage = replace(lineage, base=replace(lineage.base, fingerprint=None))
        files = {
            path.relative_to(folder).as_posix(): FileRecord(path.stat().st_size, str(result.hash))
            for path, result in sorted(scans.items())
        }
        versions = manifest.library_versions(["torch", "transformers", "peft", "deepspeed"])
        recorded = Manifest(kind, lineage, files, versions, foreign=Foreign(self._run, names))
        try:
            atomic.replace_file(folder / filenames.MANIFEST, [recorded.encode()])
        except OSError as error:
            raise atomic.write_failure(folder, error) from error


@plain_errors()
def newest_checkpoint(output_dir: PathLike) -> str | None:
    """The newest of a Trainer's checkpoints that verifies, for `resume_from_checkpoint`.

    None only if there is no checkpoint. If there are some and none verifies, it raises.
    """
    run = Run.at(folder) if (folder := paths.typed(output_dir)).is_dir() else None
    if not folder.is_dir() or not numbered_folders(folder):
        return None
    for save in reversed(run.saves if run else ()):
        fault = _fault_for_resume(save.checkpoint)
        if fault is None and not save.lacks:
            return str(save.checkpoint.home)
        reason = fault.message if fault else f"It lacks {wording.some(save.lacks)}."
        warnings.warn(f"Skipping {save.checkpoint.name}. {reason}", stacklevel=3)
    raise CkptError(
        "file-corrupt",
        f"No checkpoint of {output_dir} verifies, and the run is never silently started again.",
        wording.command("validate", output_dir),
    )


def _fault_for_resume(checkpoint: Checkpoint) -> Finding | None:
    found = saves.verify(checkpoint)
    # Without these, Trainer starts its optimizer and schedule again and says nothing.
    silent = (each for each in found if each.code in ("resume-weights-only", "resume-scheduler"))
    return resuming.fault(found, ["adapter-untrained"]) or next(silent, None)


def _files_to_record(folder: Path) -> list[Path]:
    if manifest.read(folder):  # of an earlier save at this step
        disk.remove(folder / filenames.MANIFEST)
    return saves.files_in(folder)


def _parameter_names(model: Any, optimizer: Any) -> tuple[tuple[str, ...], ...]:
    """Name the optimizer's parameters. Empty under ZeRO and FSDP, whose shards have names."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = [group["params"] for group in getattr(optimizer, "param_groups", ())]
    if not any(groups) or any(id(each) not in names for group in groups for each in group):
        return ()
    return tuple(tuple(names[id(each)] for each in group) for group in groups)


def _prevention(fault: Finding) -> str:
    if fault.code not in ("adapter-empty", "tensor-zero-size"):
        return ""
    return "Under ZeRO-3, let Trainer save, with stage3_gather_16bit_weights_on_model_save.\n"


def _ranks(args: Any) -> Ranks:
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return Ranks(*place, args.device)
