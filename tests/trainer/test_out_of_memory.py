"""Allocations that really fail, under a limit on the process's memory."""

import json
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from ckpt_trainer.step.micro_batches import MicroBatchRunner
from ckpt_trainer.strategies.replicated import Replicated
from fixtures import elastic, memory, tiny, training
from fixtures.processes import on_ranks
from tests.helpers import refused

_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 10_000.0}
DYNAMIC_ROPE = {
    "model_kwargs": {"rope_scaling": _ROPE, "max_position_embeddings": 16},
    "max_length": 99,
}
pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_DATA"),
    pytest.mark.xdist_group("elastic"),
]


@pytest.fixture
def config(settings, tmp_path):
    """Eager attention on the one long sample takes 16 MB a matrix, and pads its neighbours."""
    rows = [{"text": "x" * length} for length in (20, 30, 1000, 25, 40, 10, 15, 35)]
    return settings | {
        "train_file": str(training.write_jsonl(tmp_path / "long.jsonl", rows)),
        "attn_implementation": "eager",
        "lora": None,
        "per_device_train_batch_size": 8,
        "gradient_accumulation_steps": 1,
        "max_steps": 3,
        "adam_epsilon": 1e-4,
    }


@pytest.mark.slow
def test_a_split_step_gives_the_same_update(config, train):
    ((split, notes),) = on_ranks(1, memory.capped, 250_000_000, "train", config)
    whole = train("whole", **{key: config[key] for key in config if key != "output_dir"})

    assert sum("passes are split" in note for note in notes) == 1
    log = Path(split.output_dir, "metrics.jsonl").read_text().splitlines()
    assert all(json.loads(line)["split_passes"] > 0 for line in log)
    assert (split.samples, split.loss) == (whole.samples, pytest.approx(whole.loss, rel=1e-5))
    torch.testing.assert_close(
        elastic.masters(split.checkpoint), elastic.masters(whole.checkpoint), atol=1e-5, rtol=0
    )


def test_a_failure_in_the_backward_pass_counts_no_gradient_twice(train):
    changes = {"lora": None, "max_steps": 3, "adam_epsilon": 1e-4}
    real, calls = Replicated.backward, []

    def backward(strategy, loss, *, is_last):
        real(strategy, loss, is_last=is_last)
        calls.append(loss)
        if len(calls) == 6:  # the second pass of the second step, after the trial's two
            raise torch.OutOfMemoryError

    with mock.patch.object(Replicated, "backward", backward):
        split = train("split", **changes)
    assert len(calls) == 11
    expected = elastic.masters(train("whole", **changes).checkpoint)
    torch.testing.assert_close(elastic.masters(split.checkpoint), expected, atol=1e-5, rtol=0)


def test_a_sample_that_cannot_fit_is_named_before_step_1_with_a_command_that_works(config):
    with refused("out-of-memory", r"long.jsonl, line 3 \(1,001 tokens\).*activations") as caught:
        on_ranks(1, memory.capped, 40_000_000, "train", config)
    assert not Path(config["output_dir"], "metrics.jsonl").exists()

    _, verb, *arguments = shlex.split(caught.value.fix)
    ((result, _),) = on_ranks(1, memory.capped, 40_000_000, "resume", *arguments)
    assert (verb, result.finished, result.samples) == ("resume-train", True, 24)


@pytest.mark.parametrize(
    "changes", [{}, {"fp16": True}, {"lora": None, "bf16": True}, DYNAMIC_ROPE]
)
def test_the_trial_changes_nothing(changes, train):
    with mock.patch.object(MicroBatchRunner, "try_longest"):
        untried = train("untried", max_steps=3, **changes)
    tried = train("tried", max_steps=3, **changes)
    assert training.everything_in(tried.checkpoint) == training.everything_in(untried.checkpoint)
    indexes = (Path(each.checkpoint, "state/index.json") for each in (tried, untried))
    assert tiny.read_json(next(indexes)) == tiny.read_json(next(indexes))
