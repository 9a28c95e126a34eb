"""`--verify`: tells `ckpt.verify` where a merge's inputs are, and nothing of what was planned."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ckpt.checks.stages import LoadedAdapter
from ckpt.engine import executor
from ckpt.formats import filenames
from ckpt.model import libraries
from ckpt.planning import adapter_files
from ckpt.planning.base_model import BaseModel
from ckpt.verify.interface import Overrides, Rounding, Stage, Verification, unavailable

__all__ = ["Verification", "Verifier"]


class Verifier:
    """Raises `verify-unavailable` as it is built if it can already tell, so before the merge."""

    def __init__(
        self,
        base: BaseModel,
        loaded: Sequence[LoadedAdapter],
        allow: Collection[str],
        prompts: Sequence[str],
        trust_remote_code: bool,
        overrides: Overrides | None = None,
    ) -> None:
        self._base, self._loaded, self._allow = base.checkpoint.folder, loaded, allow
        self._prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        self._trust, self._overrides = trust_remote_code, overrides
        if base.inside or base.checkpoint.is_sharded:
            raise unavailable(
                "--verify loads the base in transformers, which cannot read "
                f"{base.checkpoint.name} as it is."
            )
        with self._stages() as stages:
            from ckpt.verify import run

            run.check_possible(self._base, stages, trust_remote_code=trust_remote_code)

    def run(self, merged: Path) -> Verification:
        with self._stages() as stages:
            from ckpt.verify import run

            return run.verify(
                merged,
                self._base,
                stages,
                prompts=self._prompts,
                overrides=self._overrides,
                trust_remote_code=self._trust,
            )

    @contextlib.contextmanager
    def _stages(self) -> Iterator[list[Stage]]:
        with (
            libraries.hub_kernels(allowed=False),
            libraries.quiet(),
            tempfile.TemporaryDirectory() as scratch,
        ):
            yield [self._stage(each, Path(scratch, str(n))) for n, each in enumerate(self._loaded)]

    def _stage(self, loaded: LoadedAdapter, scratch: Path) -> Stage:
        """Describe an adapter, with a repaired copy in `scratch` if PEFT cannot read its own."""
        from ckpt.verify.adapter_files import peft_can_read

        source, adapter = loaded.checkpoint, loaded.adapter
        is_usual = source.weights is not None and filenames.is_adapter_file(source.weights.name)
        stage = Stage(
            source.folder,
            source.home,
            side_weights=is_usual and "side-weights" not in self._allow,
            base_is_residual="adapter-alters-base" in self._allow,
            stands_for_run=not Path(source.name).is_file(),
        )
        if record := loaded.stage.quantization:
            rounding = Rounding(frozenset(record.matrices), record.block_size, record.dtype)
            stage = replace(stage, rounding=rounding)
        if source.weights and peft_can_read(source.weights):
            return stage
        own = tuple(saved for saved in adapter.saved if saved.side_file is None)
        executor.write(adapter_files.plan_copy(replace(adapter, saved=own)), scratch)
        return replace(stage, repaired=scratch)
