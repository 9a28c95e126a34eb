"""Kernels from the Hub are code from the network, so they load only when the config asks."""

import os
from unittest import mock

import pytest
import transformers

import ckpt
from fixtures.processes import on_ranks
from fixtures.training import train_and_count_kernel_loads
from tests.helpers import needs


@pytest.fixture(autouse=True)
def _with_hub_kernels():
    needs("transformers>=5.27")


@pytest.mark.parametrize("zero_stage", [0, 3])
@pytest.mark.parametrize("asked", [None, False, True])
def test_training_loads_them_only_on_request(asked, zero_stage, settings):
    config = settings | {"max_steps": 1, "zero_stage": zero_stage}
    if asked is not None:
        config["model_kwargs"] = {"use_kernels": asked}
    assert on_ranks(1, train_and_count_kernel_loads, config) == [int(bool(asked))]


def test_verifying_loads_none_and_leaves_the_callers_switch(adapter, out, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    with mock.patch.object(transformers.modeling_utils, "kernelize") as kernelize:
        assert ckpt.merge(adapter, output=out, verify=True).verification
    assert (kernelize.call_count, os.environ["USE_HUB_KERNELS"]) == (0, "YES")
