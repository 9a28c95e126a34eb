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


@pytest.mark.parametrize("model_type", sorted(parameter_map.MIXTURE_TYPES))
def test_the_quick_map_of_a_mixture_is_that_of_transformers(model_type):
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
    for count in ("num_experts", "num_local_experts", "n_routed_experts"):
        setattr(config, count, 12)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    saved = transformers.modeling_utils.revert_weight_conversion(model, model.state_dict())
    shapes = {name: tuple(tensor.shape) for name, tensor in saved.items()}
    described = architecture.describe(type(model).__name__, config.to_dict(), shapes)

    experts = "model.layers.3.mlp.experts.gate_up_proj"
    quick = parameter_map.plain(config.to_dict(), shapes, [experts])
    assert quick.stored_parameters == described.stored_parameters
    assert not any(key.startswith("model.layers.") for group in described.ties for key in group)
    del shapes[quick.find(experts).pieces[5].key]
    assert parameter_map.plain(config.to_dict(), shapes, [experts]) is None
