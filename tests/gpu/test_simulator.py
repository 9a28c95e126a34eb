"""The simulated GPU objects where a real one would, or the other tests prove nothing."""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


def test_devices_do_not_mix():
    on_second = torch.ones(4, 4, device="cuda:1", requires_grad=True)
    (on_second @ on_second).sum().backward()
    assert on_second.grad.device == torch.device("cuda:1")
    assert on_second.grad.cpu().equal(torch.full((4, 4), 8.0))
    for other in ("cpu", "cuda:0"):
        with pytest.raises(RuntimeError, match="same device"):
            on_second @ torch.ones(4, 4, device=other)


def test_what_was_not_written_or_not_waited_for_is_nan():
    assert torch.empty(4, device="cuda").isnan().all()
    host = torch.zeros(4, pin_memory=True)
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    assert host.isnan().all()
    torch.cuda.synchronize()
    assert host.equal(torch.ones(4))


def test_memory_is_counted_and_capped(monkeypatch):
    before = torch.cuda.memory_allocated()
    monkeypatch.setenv("SIM_BYTES", str(before + 1000))
    held = torch.empty(200, device="cuda")
    assert torch.cuda.memory_allocated() - before == held.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(51, device="cuda")
