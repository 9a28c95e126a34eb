import functools
import json
from pathlib import Path

import pytest
import torch

import ckpt
from ckpt_trainer.saving.host_copy import HostCopy
from fixtures import gpu_runs, tiny, zero_runs
from fixtures.gpu_runs import STRATEGIES
from fixtures.training import everything_in, losses
from tests.helpers import refused

pytestmark = pytest.mark.gpu
simulated = pytest.mark.simulated


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        ("one GPU", {"fp16": True}),
        ("DDP", {"bf16": True}),
        ("ZeRO-1", {"lora": None}),
        ("ZeRO-2", {"fp16": True}),
        ("ZeRO-3", {"bf16": True}),
        ("ZeRO-2, optimizer offloaded", {"lora": None, "bf16": True}),
        ("ZeRO-3, all offloaded", {"lora": None}),
    ],
    ids=str,
)
def test_a_killed_run_resumes_bit_for_bit(strategy, changes, config, run, tmp_path):
    ranks, settings = STRATEGIES[strategy]
    config |= {**settings, **changes, "max_steps": 4, "save_steps": 2}
    whole = run(ranks, gpu_runs.train, config | {"output_dir": tmp_path / "whole"})[0]["result"]

    with pytest.raises(EOFError):
        run(ranks, functools.partial(zero_runs.killed_in_a_save, rank=ranks - 1, step=4), config)
    assert [each.name for each in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"]
    resumed = run(ranks, gpu_runs.train, config)[0]["result"]

    assert Path(resumed.resumed_from).name == "checkpoint-2"
    assert "rank-0.safetensors:rng/cuda" in everything_in(whole.checkpoint)
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert losses(resumed.output_dir) == losses(whole.output_dir)


@simulated
def test_a_rank_leaves_the_other_gpus_alone_also_on_a_resume(config, run):
    for steps in (1, 2):
        touched = run(2, gpu_runs.gpus_touched_by, config | {"max_steps": steps, "warmup_steps": 0})
        assert touched == [[0], [1]]


def test_a_callers_process_group_may_have_only_nccl(config, run):
    first, _ = run(2, gpu_runs.train_in_a_callers_nccl_group, config | {"max_steps": 2})
    assert first["result"].finished


@simulated
@pytest.mark.parametrize(("precision", "major"), [({}, 8), ({"fp16": True}, 7)], ids=str)
def test_grouped_query_attention_takes_memory_in_step_with_the_length(
    precision, major, measurable, run, tmp_path
):
    def peak(length):
        config = {**measurable, **precision, "lora": {}, "max_steps": 1, "max_length": length}
        config["output_dir"] = tmp_path / str(length)
        return run(1, gpu_runs.train, config, SIM_MAJOR=major)[0]["peak"]

    assert peak(1024) < 2.05 * peak(512)


@simulated
def test_a_pass_that_does_not_fit_is_split_and_gives_the_same_step(measurable, run, tmp_path):
    config = {**measurable, "max_length": 128, "per_device_train_batch_size": 4, "max_steps": 1}
    config |= {"adam_epsilon": 1e-4, "learning_rate": 1e-2}
    roomy = run(2, gpu_runs.train, config | {"output_dir": tmp_path / "roomy"})[0]
    cap = int(0.8 * roomy["peak"])
    tight = run(2, gpu_runs.train, config | {"output_dir": tmp_path / "tight"}, SIM_BYTES=cap)[0]
    assert "ran out of memory" in tight["notes"]
    weights = (tiny.read_tensors(Path(each["result"].checkpoint)) for each in (roomy, tight))
    torch.testing.assert_close(*weights)


@simulated
def test_under_zero_the_advice_for_a_full_gpu_works(measurable, run, tmp_path):
    config = {**measurable, "max_length": 256, "per_device_train_batch_size": 4, "max_steps": 1}
    config |= {"zero_stage": 2, "output_dir": tmp_path / "run"}
    with refused("out-of-memory", "cuda memory") as caught:
        run(1, gpu_runs.train, config, SIM_BYTES=16 << 20)
    advice = dict(word.split("=") for word in caught.value.fix.split() if "=" in word)
    config |= {key: json.loads(value) for key, value in advice.items()}
    assert run(1, gpu_runs.train, config, SIM_BYTES=16 << 20)[0]["result"].finished


@simulated
def test_a_save_pins_no_more_than_it_holds():
    sizes = [0, 1, 5, 33_000, 70_000, 140_000, 270_000]  # each just over a power of two, or tiny
    live = {size: torch.randn(size, device="cuda") for size in sizes}
    before = torch.ops.sim.pinned_bytes()
    copy = HostCopy(live, pinned=True)
    assert torch.ops.sim.pinned_bytes() - before < 1.04 * 4 * sum(sizes)
    copy.update()
    torch.cuda.synchronize()
    assert all(torch.cat(copy.pieces[size]).equal(live[size].cpu()) for size in sizes)


@simulated
def test_a_host_that_cannot_pin_is_not_taken_for_a_full_gpu(config, run, tmp_path):
    config |= {"max_steps": 1, "warmup_steps": 0}
    (done,) = run(1, gpu_runs.train, config, SIM_PINNED_BYTES=0)
    assert "could not pin" in done["notes"]
    assert ckpt.validate(done["result"].checkpoint).ok

    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memory": True}}
    config |= {"output_dir": tmp_path / "offloaded", "deepspeed": {"zero_optimization": zero}}
    with refused("out-of-memory", "pinned") as caught:
        run(1, gpu_runs.train, config, SIM_PINNED_BYTES=0)
    assert "pin_memory to false" in caught.value.fix
    zero["offload_optimizer"]["pin_memory"] = False
    assert run(1, gpu_runs.train, config, SIM_PINNED_BYTES=0)[0]["result"].finished


@simulated
def test_a_merge_that_cannot_pin_says_so(adapter, out, monkeypatch):
    monkeypatch.setenv("SIM_PINNED_BYTES", "0")
    with refused("device-unavailable", "cannot pin"):
        ckpt.merge(adapter, output=out, device="cuda")
