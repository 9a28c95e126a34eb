"""Saving in the background, from a snapshot, in one commit for all ranks."""

from __future__ import annotations

import contextlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ckpt import wording
from ckpt.adapters import adapter as lora_adapter
from ckpt.engine import executor
from ckpt.engine.plan import Plan
from ckpt.engine.recipes import Recipe
from ckpt.errors import CkptError
from ckpt.formats import dtypes, paths, values
from ckpt.formats.ranks import training_state
from ckpt.formats.ranks.training_state import KINDS, Parameter, SavedState, Slice
from ckpt.formats.tensor import concatenated
from ckpt.store import manifest, ownership, retention
from ckpt.store.checkpoint import Checkpoint
from ckpt.store.manifest import Lineage, Manifest, Quantization, Stage, Training
from ckpt.store.runs import Run
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.ranks import Ranks
from ckpt_trainer.saving.exporter import WeightExporter
from ckpt_trainer.saving.host_copy import HostCopy
from ckpt_trainer.setup.origin import Origin
from ckpt_trainer.step import rng
from ckpt_trainer.strategies import tensors
from ckpt_trainer.strategies.strategy import Strategy

_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Snapshot:
    """With the saver's buffers, all that a save reads."""

    training: Training
    rng: dict[str, torch.Tensor]
    scalars: dict[str, object]
    others: dict[str, torch.Tensor]


class Saver:
    """Each rank commits its slices as a hidden folder, and the first adopts those and commits all.

    So ranks signal through the file system, never with a collective on a background thread.
    """

    def __init__(
        self,
        scratch: Path,
        config: TrainConfig,
        strategy: Strategy,
        exporter: WeightExporter,
        origin: Origin,
        rounding: Quantization | None,
        ranks: Ranks,
    ) -> None:
        self._run, self._scratch = Path(config.output_dir), scratch
        self._config, self._origin, self._ranks = config, origin, ranks
        self._rounding = rounding
        self.notes: list[str] = []  # on what was moved or kept. Each appears once.
        self._strategy, self._exporter = strategy, exporter
        own = {name: strategy.saved(name) for name in strategy.shapes}
        self._index = _index(strategy.shapes, ranks.gather(own))
        live = {
            (kind, name): strategy.state(kind, name)[part.start - strategy.held(name).start :][
                : len(part)
            ]
            for kind in KINDS
            for name, part in own.items()
            if part or ranks.is_rank0
        }
        # Offloaded state is written from where it is, since a copy would double the host's memory.
        on_gpu = ranks.device.type == "cuda"
        self._copy = HostCopy(live, pinned=on_gpu) if config.offloaded == "none" else None
        self._pieces = self._copy.pieces if self._copy else {k: [t] for k, t in live.items()}
        if any(ranks.gather(bool(on_gpu and self._copy and not self._copy.is_pinned))):
            self.notes.append(
                "The host could not pin all of the memory that saves are written from, so each "
                "save holds training up for longer."
            )
        self._is_written = threading.Event()
        self._versions = manifest.library_versions(
            ["torch", "transformers", "peft", *(["deepspeed"] if config.stage else [])]
        )
        self._thread = ThreadPoolExecutor(1, "ckpt-save")
        self._pending: Future[Path] | None = None
        self._abandoned = threading.Event()

    @property
    def is_done(self) -> bool:
        """Whether a save has ended, well or badly, and `finish` has yet to be called."""
        return self._pending is not None and self._pending.done()

    @property
    def has_failed(self) -> bool:
        return (
            self._pending is not None and self._pending.done() and bool(self._pending.exception())
        )

    def start(self, training: Training) -> None:
        assert self._pending is None, "its buffers are still being written"
        if self._copy:
            self._copy.update()
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize(self._ranks.device)
        others = self._exporter.copy_others() if self._ranks.is_rank0 else {}
        snapshot = _Snapshot(
            training, rng.capture(self._ranks.device), self._strategy.scalars(), others
        )
        is_written = self._is_written = threading.Event()
        self._pending = self._thread.submit(self._write, snapshot)
        self._pending.add_done_callback(lambda _: is_written.set())

    def release_state(self) -> None:
        """Wait until the optimizer may change its state again."""
        if self._copy is None and self._pending is not None:
            self._is_written.wait()

    def finish(self) -> Path | None:
        """Wait for the save under way, on all ranks together. If one failed, all of them raise."""
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        # The first rank would wait forever for a share that failed, so the others report first.
        self._ranks.run_on_all_ranks(lambda: None if self._ranks.is_rank0 else pending.result())
        return self._ranks.run_on_rank0(pending.result)

    def close(self) -> None:
        """Stop saving. A save that has all of its shares is still committed."""
        self._abandoned.set()
        self._thread.shutdown()

    def _write(self, snapshot: _Snapshot) -> Path:
        step, rank = snapshot.training.step, self._ranks.rank
        state = {f"rng/{name}": tensors.lazy(tensor) for name, tensor in snapshot.rng.items()}
        for (kind, name), pieces in self._pieces.items():
            blocks = (piece.view(torch.uint8).numpy().data for piece in pieces if len(piece))
            if not all(values.is_finite(block, dtypes.F32) for block in blocks):
                message = (
                    f"At step {step}, the {kind} of {name} is not finite, so it was not saved."
                )
                raise CkptError("loss-nonfinite", message, "Resume with a lower learning_rate.")
            size = sum(map(len, pieces))
            state[f"{kind}/{name}"] = concatenated(list(map(tensors.lazy, pieces)), (size,))
        plan = Plan(Manifest("share"))
        plan.add_weights(
            training_state.rank_stem(rank),
            {n: Recipe.copy_of(t) for n, t in state.items()},
        )
        target = self._share(step, rank)
        if self._ranks.is_rank0:
            target = self._run / f"checkpoint-{step}"
            if os.path.lexists(target):  # somebody's link or copy must not cost the save
                self.notes.append(ownership.set_aside(target, f"not-step-{step}"))
            plan.other_files[training_state.INDEX] = training_state.encode_index(
                self._index, self._ranks.size, snapshot.scalars
            )
        with executor.writing(plan, target) as written:
            self._is_written.set()
            if self._ranks.is_rank0:
                for other in range(1, self._ranks.size):
                    written.staging.adopt(self._await_share(step, other))
                written.add(self._exporter.plan(SavedState(written.staging.path), snapshot.others))
                plan.manifest = self._describe(written.staging.path, snapshot.training)
        if self._ranks.is_rank0 and self._config.save_total_limit:
            self._retire(snapshot.training, self._config.save_total_limit)
        return target

    def _share(self, step: int, rank: int) -> Path:
        return self._scratch / f"step-{step}-rank-{rank}"

    def _await_share(self, step: int, rank: int) -> Path:
        share = self._share(step, rank)
        while True:
            gives_up = self._abandoned.is_set()
            # Where a rename is not atomic, the files can arrive one by one.
            with contextlib.suppress(CkptError, OSError):
                recorded = manifest.read(share)
                if recorded and all(
                    (share / n).stat().st_size == r.size for n, r in recorded.files.items()
                ):
                    return share
            if gives_up:
                raise CkptError(
                    "rank-failed", f"Rank {rank} did not save step {step}.", "Resume the run."
                )
            self._abandoned.wait(_POLL_SECONDS)

    def _describe(self, folder: Path, training: Training) -> Manifest:
        lineage = self._origin.lineage
        if not self._config.is_lora:
            # These weights are a new root: the old fingerprint would vouch for the wrong model.
            lineage = Lineage(replace(lineage.base, fingerprint=None), lineage.adapters)
            return Manifest("model", lineage, versions=self._versions, training=training)
        earlier = self._origin.continued
        continues = (*earlier.continues, earlier.id) if earlier else ()
        name = str(paths.real(self._run) / f"checkpoint-{training.step}")
        # This raises if it is not the adapter that it should be, which is then not committed.
        identity = lora_adapter.identity(Checkpoint.at(folder)) or f"{training.run}-{training.step}"
        stage = Stage(
            identity, name, training.step, continues, run=training.run, quantization=self._rounding
        )
        return Manifest("adapter", lineage.then(stage), versions=self._versions, training=training)

    def _retire(self, latest: Training, keep: int) -> None:
        run = Run.at(self._run)
        assert run is not None
        own = [
            each
            for each in retention.own_checkpoints(run)
            if each.training
            and each.training.run == latest.run
            and each.training.step <= latest.step
        ]
        found = retention.deletable(run, retention.surplus(own, keep))
        self.notes += [text for text in found.notes if text not in self.notes]
        for old in found.checkpoints:
            try:
                ownership.discard(old.folder)
            except OSError as error:
                message = (
                    f"{old.name} could not be deleted: {error.strerror}. The new checkpoint is "
                    "whole."
                )
                raise CkptError(
                    "write-failed", message, wording.command("resume-train", self._run)
                ) from error


def _index(
    shapes: dict[str, tuple[int, ...]], by_rank: list[dict[str, range]]
) -> dict[str, Parameter]:
    return {
        name: Parameter(
            shape,
            tuple(
                Slice(rank, own[name].start, len(own[name]))
                for rank, own in enumerate(by_rank)
                if own[name] or rank == 0
            ),
        )
        for name, shape in shapes.items()
    }
