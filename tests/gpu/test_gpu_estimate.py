"""A sample of the table that `python -m benchmarks.estimate --parts gpu` makes."""

import pytest

import ckpt_trainer
from fixtures import gpu_runs
from fixtures.gpu_runs import STRATEGIES

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]
SHORT, LONG = {"max_length": 8}, {"max_length": 128}  # the weights decide, or the activations
AS_IF_LARGE = {"stage3_max_live_parameters": 50_000, "stage3_max_reuse_distance": 50_000}


@pytest.mark.parametrize(
    ("strategy", "changes"),
    [
        ("one GPU", {**LONG, "lora": {}}),
        ("DDP", {**SHORT, "bf16": True}),
        pytest.param("ZeRO-1", {**SHORT, "fp16": True}, marks=pytest.mark.slow),
        ("ZeRO-2", {**LONG, "bf16": True, "gradient_accumulation_steps": 2}),
        pytest.param(
            "ZeRO-3",
            {**SHORT, "bf16": True, "lora": {}, "gradient_checkpointing": True},
            marks=pytest.mark.slow,
        ),
        ("ZeRO-3", {"max_length": 256, "deepspeed": {"zero_optimization": AS_IF_LARGE}}),
        ("ZeRO-2, optimizer offloaded, one GPU", {**SHORT, "bf16": True}),
        pytest.param("ZeRO-3, optimizer offloaded", SHORT, marks=pytest.mark.slow),
        ("ZeRO-3, all offloaded", {**LONG, "bf16": True, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_a_run_that_is_capped_just_above_its_estimate_finishes(
    strategy, changes, measurable, run, tmp_path
):
    ranks, settings = STRATEGIES[strategy]
    config = {**measurable, **settings, **changes, "output_dir": tmp_path / "run"}
    estimate = ckpt_trainer.estimate(config, gpus=f"{ranks}x80GB").gpu_bytes
    done = run(ranks, gpu_runs.train, config, SIM_BYTES=int(1.03 * estimate))
    assert done[0]["result"].finished and "ran out" not in done[0]["notes"]
    assert max(each["peak"] for each in done) == pytest.approx(estimate, rel=0.03)
