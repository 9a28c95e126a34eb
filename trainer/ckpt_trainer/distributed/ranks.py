"""The processes of a run, and the few things that they must agree on. One is the simplest case."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ckpt import wording
from ckpt.errors import CkptError, plain_errors
from ckpt_trainer import failures
from ckpt_trainer.config.settings import TrainConfig
from ckpt_trainer.distributed.launch import STORE_VARIABLE

Value = TypeVar("Value")
_PATIENCE = datetime.timedelta(hours=6)  # while one rank tokenizes, loads or saves
_NETWORK_FIX = (
    "Across nodes, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the network interface that "
    "they share."
)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    # Gloo groups of our own. The default group carries only gradients and weights, may be a
    # caller's that has only NCCL, and has collectives under way while a step's losses are summed.
    _numbers: Any = None
    _patient: Any = None

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def were_launched_by_us(self) -> bool:
        return STORE_VARIABLE in os.environ

    def sum(self, *numbers: float) -> list[float]:
        totals = torch.tensor(numbers, dtype=torch.float64)
        if self.size > 1:
            with _connected():
                dist.all_reduce(totals, group=self._numbers)
        return totals.tolist()

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], None]:
        """Begin to sum a tensor in place over the ranks. Returns a function that waits for it."""
        with _connected():
            work = dist.all_reduce(tensor, async_op=True)

        def wait() -> None:
            with _connected():
                work.wait()

        return wait

    def broadcast_from_rank0(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with _connected():
                dist.broadcast(tensor, 0)

    def run_on_all_ranks(self, work: Callable[[], Value]) -> Value:
        """Run it everywhere. If it fails on one rank it fails on all, so that none waits."""
        result, error = _attempt(work)
        for each in self.gather(error):
            if each is not None:
                raise error or each
        return result  # type: ignore[return-value]

    def run_on_rank0(self, work: Callable[[], Value]) -> Value:
        """Run it on the first rank, and give every rank its result or its error."""
        result = self.run_on_all_ranks(lambda: work() if self.is_rank0 else None)
        return self.gather(result)[0]  # type: ignore[no-any-return]

    def gather(self, value: object) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            with _connected():
                dist.all_gather_object(values, value, self._patient)
        return values


@contextlib.contextmanager
def join(config: TrainConfig) -> Iterator[Ranks]:
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    timeout, groups = datetime.timedelta(seconds=config.ddp_timeout), []
    device = torch.device("cpu")
    if torch.cuda.is_available() and not config.use_cpu:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if device.index >= torch.cuda.device_count():
            message = f"Rank {rank} has no GPU of its own: torch sees {torch.cuda.device_count()}."
            raise CkptError("device-unavailable", message, "Start fewer ranks, or set use_cpu.")
        torch.cuda.set_device(device)  # before anything is allocated, so that GPU 0 is left alone
    starts_group = bool(size > 1 or config.stage) and not dist.is_initialized()
    try:
        if starts_group:
            backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
            store = os.environ.get(STORE_VARIABLE, "env://")
            dist.init_process_group(backend, store, timeout, world_size=size, rank=rank)
        if size > 1:
            groups = [dist.new_group(timeout=t, backend="gloo") for t in (timeout, _PATIENCE)]
    except (RuntimeError, ValueError) as error:
        message = f"The ranks cannot reach one another ({wording.cause(error)})."
        raise CkptError("rank-failed", message, _NETWORK_FIX) from error
    try:
        yield Ranks(rank, size, device, *groups)
    except BaseException:
        if starts_group and device.type == "cuda":
            # An orderly end would wait for the other ranks, which are waiting for this one.
            starts_group = False
            getattr(dist.distributed_c10d, "_abort_process_group", lambda: None)()
        raise
    finally:
        if starts_group:
            _end_group()


def _end_group() -> None:
    # torch 2.4 frees a group with the GIL held, and waits for gloo's threads, which need the GIL to
    # drop their last tensors. A backend that outlives its group is freed without the GIL.
    gloo = dist.distributed_c10d._get_default_group()._get_backend(torch.device("cpu"))
    dist.destroy_process_group()
    del gloo


def _attempt(work: Callable[[], Value]) -> tuple[Value | None, CkptError | None]:
    try:
        with plain_errors():
            return work(), None
    except CkptError as error:
        return None, error


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise failures.connection_lost(error) from error
