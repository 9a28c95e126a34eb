"""PEFT's own lists, so that nothing new in it can pass for plain LoRA."""

import dataclasses
import typing

import peft
import pytest

import ckpt
from ckpt.adapters import config as lora_config
from ckpt.adapters.config import LoraConfig
from fixtures import tiny
from tests.helpers import refused


@pytest.mark.parametrize("method", [each.value for each in peft.PeftType if each.value != "LORA"])
def test_every_other_method_is_refused_with_its_name(method, adapter, out):
    """Even over LoRA's own tensors, which HiRA and others reuse with another meaning."""
    tiny.edit_json(adapter / "adapter_config.json", peft_type=method)
    with refused("adapter-unsupported") as caught:
        ckpt.merge(adapter, output=out)
    assert method.lower().replace("_", " ") in caught.value.message.lower().replace("_", " ")
    assert not out.exists()


def test_every_option_of_lora_has_been_looked_at():
    options = {field.name: True for field in dataclasses.fields(peft.LoraConfig)}
    unchecked = {key: value for key, value in options.items() if key not in lora_config._TYPES}
    assert LoraConfig(unchecked, "PEFT").unknown_keys() == []


def test_every_initialisation_has_been_looked_at():
    annotation = typing.get_type_hints(peft.LoraConfig)["init_lora_weights"]
    names = [name for each in typing.get_args(annotation) for name in typing.get_args(each)]
    assert "gaussian" in names
    for name in names:
        LoraConfig({"init_lora_weights": name}, "PEFT").check_mergeable()
