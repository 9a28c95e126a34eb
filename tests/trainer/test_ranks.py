"""Real processes over gloo."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml

import ckpt
import ckpt_trainer
from ckpt.formats.ranks.training_state import KINDS, SavedState
from ckpt_trainer.distributed import launch
from fixtures import overlap, tiny
from fixtures.processes import on_ranks
from fixtures.training import everything_in, losses
from tests.helpers import refused

NO_DROPOUT = {"lora": {"r": 3, "target_modules": ["q_proj", "v_proj"]}}


def weights(result):
    return tiny.read_tensors(Path(result.checkpoint))


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit(train, tmp_path):
    # The last step has one sample, so two ranks have none.
    changes = {
        "lora": None,
        "model_kwargs": {"attention_dropout": 0.1},
        "max_steps": None,
        "num_train_epochs": 2.9,
        "save_steps": 2,
    }
    whole = train("whole", nproc=3, **changes)
    split = shutil.copytree(whole.output_dir, tmp_path / "split")
    resumed = ckpt_trainer.resume(split / "checkpoint-2", nproc=3)
    assert (resumed.samples, len(list(split.glob("checkpoint-6/state/rank-*")))) == (61, 3)
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert ckpt.validate(split).findings == ()


def test_one_update_however_the_step_is_shared_out(train, settings, tmp_path):
    one = train("1x8", per_device_train_batch_size=8, gradient_accumulation_steps=1, **NO_DROPOUT)
    two = train("2x4", per_device_train_batch_size=4, gradient_accumulation_steps=2, **NO_DROPOUT)
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({**settings, **NO_DROPOUT}))
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*torchrun, "-m", "ckpt", "train", config],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.stdout.count("Finished") == 1, done.stderr
    run = tmp_path / "run"
    for other in (weights(two), tiny.read_tensors(run / "checkpoint-9")):
        torch.testing.assert_close(other, weights(one), atol=2e-5, rtol=0)

    sliced, whole = (SavedState(Path(folder, "checkpoint-9")) for folder in (run, one.output_dir))
    for name, kind in ((name, kind) for name in whole.shapes for kind in KINDS):
        got, wanted = (
            torch.frombuffer(bytearray(s.whole(kind, name).read()), dtype=torch.float32)
            for s in (sliced, whole)
        )
        torch.testing.assert_close(got, wanted, atol=1e-3 * wanted.abs().max().item(), rtol=0)

    alone = ckpt_trainer.resume(run / "checkpoint-3", "gradient_accumulation_steps=4")
    torch.testing.assert_close(weights(alone), weights(one), atol=2e-5, rtol=0)
    assert [loss for _, loss in losses(run)] == pytest.approx(
        [loss for _, loss in losses(one.output_dir)], rel=1e-5
    )


@pytest.mark.parametrize(
    "victim",
    [
        *(pytest.param(f"launcher-{how}", marks=pytest.mark.slow) for how in ("usr1", "kill")),
        "rank-kill",
    ],
)
def test_no_process_is_left_behind(victim, settings, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump({**settings, "max_steps": 100_000, "save_total_limit": 2}))
    command = [sys.executable, "-m", "ckpt", "train", config, "--nproc", "2"]
    launcher = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        while not (
            any(tmp_path.glob("run/checkpoint-*")) and any(tmp_path.glob("run/.checkpoint-*"))
        ):
            assert launcher.poll() is None, launcher.stdout.read()
            time.sleep(0.002)
        ranks = launcher.children()
        target = ranks[1] if victim == "rank-kill" else launcher
        target.send_signal(signal.SIGUSR1 if victim == "launcher-usr1" else signal.SIGKILL)
        printed = launcher.communicate(timeout=60)[0]  # which ends once every rank has closed it
    finally:
        if launcher.poll() is None:
            launcher.kill()
    assert "Traceback" not in printed
    expected = {
        "launcher-usr1": (0, "Stopped at step"),
        "launcher-kill": (-9, ""),
        "rank-kill": (1, "rank-failed"),
    }
    assert launcher.returncode == expected[victim][0]
    assert expected[victim][1] in printed
    result = ckpt.validate(tmp_path / "run")
    assert (result.ok, result.resume.verdict) == (True, "exactly")


LEAVE_WHILE_GLOO_HOLDS_A_TENSOR = """
import os, sys, types, torch
from ckpt_trainer.distributed import launch, ranks
sys.setswitchinterval(5)  # so that gloo's thread is not handed the GIL by chance
for attempt in range(50):
    os.environ[launch.STORE_VARIABLE] = f"{sys.argv[1]}/{attempt}"
    with ranks.join(types.SimpleNamespace(use_cpu=True, stage=1, ddp_timeout=60)):
        torch.distributed.all_reduce(torch.zeros(4_000_000), async_op=True)
"""


def test_leaving_the_group_does_not_deadlock(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", LEAVE_WHILE_GLOO_HOLDS_A_TENSOR, tmp_path.as_uri()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_resume_needs_no_more_gpu_memory_than_the_run(train):
    peaks = []
    for resume in (False, True):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        result = (
            ckpt_trainer.resume(peaks[0][1] + "/checkpoint-3")
            if resume
            else train(lora=None, use_cpu=False)
        )
        peaks.append((torch.cuda.max_memory_allocated() - held, result.output_dir))
    assert peaks[1][0] <= peaks[0][0]


def test_gradients_are_summed_while_the_backward_pass_runs(settings, tmp_path):
    config = settings | {"lora": None, "max_steps": 3}
    overlapped = on_ranks(3, overlap.train, config, True)
    afterwards = on_ranks(3, overlap.train, config | {"output_dir": tmp_path / "after"}, False)
    assert overlapped[0].sums_during_backward > 3 * 2 and afterwards[0].sums_during_backward == 0
    assert everything_in(overlapped[0].checkpoint) == everything_in(afterwards[0].checkpoint)


def test_a_pass_that_fails_after_sums_have_started_gives_the_same_step(settings, tmp_path):
    config = settings | {"lora": None, "max_steps": 2, "adam_epsilon": 1e-4}
    whole = on_ranks(2, overlap.train, config, True)[0]
    split = on_ranks(2, overlap.train, config | {"output_dir": tmp_path / "split"}, True, 1)[1]
    assert split.failures
    weights = (tiny.read_tensors(Path(each.checkpoint)) for each in (whole, split))
    torch.testing.assert_close(*weights)


def test_a_rank_that_hangs_stops_the_run(settings):
    with refused("rank-failed", "hangs") as caught:
        on_ranks(2, overlap.train_with_a_hang, settings | {"ddp_timeout": 5})
    assert "ddp_timeout" in caught.value.fix


def test_each_rank_gets_its_share_of_a_large_machine(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("ckpt.engine.devices.usable_cores", lambda: 96)
    with mock.patch("subprocess.Popen") as started:
        launch._start_worker(0, 8, tmp_path)[0].close()
    assert started.call_args.kwargs["env"]["OMP_NUM_THREADS"] == "12"
