"""What we hold as data about model types, checked against transformers."""

import pytest
import torch
import transformers

from ckpt.checks import models
from ckpt.formats import dtypes
from ckpt.formats.tensor import LazyTensor
from ckpt.model import architecture, parameter_map

conversions = pytest.importorskip("transformers.conversion_mapping")  # since transformers 5


@pytest.mark.parametrize("model_type", sorted(parameter_map.PLAIN_MODEL_TYPES))
def test_plain_model_types_are_plain(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    described = architecture.describe(type(model).__name__, config.to_dict(), shapes)

    for name in shapes:
        assert described.find(name) == parameter_map.StoredParameter(name, inputs_first=False)
    assert not any(key.startswith("model.layers.") for group in described.ties for key in group)
    rules = conversions.get_model_conversion_mapping(model, add_legacy=False)
    assert not [rule for rule in rules if hasattr(rule, "operations")]

    tensors = {name: LazyTensor(dtypes.F32, shape) for name, shape in shapes.items()}
    silent = {key: value for key, value in config.to_dict().items() if key != "tie_word_embeddings"}
    assert models.absent_by_name(silent, tensors) == []
