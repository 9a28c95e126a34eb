"""A checkpoint of any strategy and number of ranks resumes under any other."""

import functools
import itertools
import os
import random
import shutil

import pytest

from fixtures import elastic, training
from fixtures.processes import on_ranks

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.xdist_group("elastic")

# A ZeRO stage, and ranks. Stage 0 is one device or DDP.
SET_UPS = list(itertools.product(range(4), (1, 2, 3)))
PAIRS = list(itertools.product(SET_UPS, SET_UPS))
if not os.environ.get("CKPT_WHOLE_MATRIX"):
    PAIRS = [((3, 3), (0, 2)), ((3, 3), (0, 1)), ((0, 1), (3, 2))]
    PAIRS += zip(*(random.Random(seed).sample(SET_UPS[3:], 4) for seed in (1, 2)), strict=True)
TOLERANCE = 2e-5


def shared_out(stage, ranks):
    return {"zero_stage": stage, "gradient_accumulation_steps": 6 // ranks}


def samples(by_rank):
    return sorted(each for rank in by_rank for each in rank["samples"])


def distance(first, second):
    ours, theirs = (elastic.masters(each[0]["result"].checkpoint) for each in (first, second))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The uninterrupted run of each set-up. No dropout: its masks depend on the ranks."""
    folder = tmp_path_factory.mktemp("elastic")
    settings = training.settings(folder) | {"lora": None, "max_steps": 4, "save_steps": 2}
    settings |= {"per_device_train_batch_size": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-6}

    @functools.cache
    def run(stage, ranks):
        config = settings | shared_out(stage, ranks) | {"output_dir": folder / f"{stage}-{ranks}"}
        return on_ranks(ranks, elastic.watched, "train", config)

    return run


def resumed(before, after, tmp_path, **options):
    folder = shutil.copytree(before[0]["result"].output_dir, tmp_path / "run") / "checkpoint-2"
    overrides = [f"{key}={value}" for key, value in shared_out(*after).items()]
    return folder, on_ranks(after[1], elastic.watched, "resume", folder, *overrides, **options)


@pytest.mark.parametrize(("before", "after"), PAIRS, ids=lambda each: "zero{}x{}".format(*each))
def test_a_run_goes_on_under_another_strategy(before, after, whole, tmp_path):
    checkpoint, again = resumed(whole(*before), after, tmp_path)

    for rank in again:
        assert (rank["loaded"], rank["adam_step"]) == (elastic.saved_state(checkpoint), 2)
    assert samples(again) == [each for each in samples(whole(*before)) if each[0] >= 2]
    assert distance(again, whole(*before)) < TOLERANCE
    assert distance(again, whole(0, 1)) < TOLERANCE


def test_a_new_optimizer_fails_that_tolerance(whole, tmp_path):
    _, again = resumed(whole(3, 3), (2, 2), tmp_path, weights_only=True)
    assert distance(again, whole(3, 3)) > 10 * TOLERANCE
