"""What comes out of shards is the model that was trained, or nothing."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpt
from fixtures import sharded, tiny
from fixtures.processes import on_ranks
from tests.helpers import assert_computes, assert_same_outputs, codes, load_adapter, needs, refused


def trained(base):
    model = tiny.load(base)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


def save(folder, model, *, config=None, prefix="", more=None):
    """As ZeRO-2 does, with what is frozen."""
    parameters = {name: p.data for name, p in model.named_parameters() if p.requires_grad}
    others = {n: t for n, t in model.state_dict().items() if n not in parameters}
    parameters, others = ({prefix + n: t for n, t in each.items()} for each in (parameters, others))
    sharded.synthetic(folder, parameters | (more or {}), ranks=2, stage=2, frozen=others)
    if config:
        shutil.copy(config / "config.json", folder)
    return folder


@pytest.mark.parametrize("kind", tiny.MODELS)
def test_every_architecture_fits_its_own_config_and_base(kind, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    live = trained(base)
    first = next(name for name, _ in live.named_parameters())
    live.get_parameter(first).data = tiny.load(base).get_parameter(first).data
    live.get_parameter(first).requires_grad = False
    for number, options in enumerate(({"config": base}, {})):
        shards = save(tmp_path / f"save{number}", live, **options)
        result = ckpt.consolidate(shards, base=None if options else base, output=out, force=True)
        assert (result.findings, [note for note in result.notes if "frozen" in note]) == ((), [])
        assert_computes(out, live)


@pytest.mark.parametrize(("kind", "prefix"), [("llama", "net."), ("gpt2", "_forward_module.lm.")])
@pytest.mark.parametrize("beside", [True, False])
def test_a_wrappers_prefix_is_removed(kind, prefix, beside, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    live = trained(base)
    shards = save(tmp_path / "save", live, config=beside and base, prefix=prefix)
    result = ckpt.consolidate(shards, base=None if beside else base, output=out)
    assert any(prefix in note for note in result.notes)
    assert_computes(out, live)


def test_validate_sees_a_whole_model_under_a_wrappers_prefix(base):
    tiny.rename_tensors(base, lambda name: f"net.{name}")
    assert codes(ckpt.validate(base), "error") == {"tensor-missing"}


def test_a_model_beside_another_in_one_wrapper_is_refused(base, tmp_path, out):
    critic = {"critic.weight": torch.ones(1, 32)}
    shards = save(tmp_path / "save", trained(base), config=base, prefix="policy.", more=critic)
    with refused("model-config-mismatch", "policy"):
        ckpt.consolidate(shards, output=out)


def test_a_head_that_the_class_lacks_is_a_warning(base, tmp_path, out):
    shards = save(tmp_path / "s", trained(base), config=base, more={"v.weight": torch.ones(1, 32)})
    assert codes(ckpt.consolidate(shards, output=out), "warning") == {"model-config-mismatch"}


@pytest.mark.parametrize(
    "other", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"vocab_size": 300}]
)
def test_another_models_config_beside_the_shards_is_refused(other, base, tmp_path, out):
    shards = save(tmp_path / "save", trained(base), config=base)
    tiny.edit_json(shards / "config.json", **other)
    with refused("model-config-mismatch"):
        ckpt.consolidate(shards, output=out)


def test_a_base_with_fewer_layers_is_refused(base, tmp_path, out):
    shallow = tiny.save_base(tmp_path / "shallow", num_hidden_layers=1)
    with refused("model-config-mismatch", "layers.1"):
        ckpt.consolidate(save(tmp_path / "save", trained(base)), base=shallow, output=out)


def test_zero_3_drops_what_is_neither_frozen_nor_optimized(base, tmp_path, out):
    on_ranks(2, sharded.zero_3_of_layers, shards := tmp_path / "save", base)
    shutil.copy(base / "config.json", shards)
    assert codes(ckpt.validate(shards)) == {"zero-frozen-absent"}
    with refused("zero-frozen-absent", "embed_tokens"):
        ckpt.consolidate(shards, output=out)
    raw = ckpt.consolidate(shards, kind="raw", output=tmp_path / "raw")
    assert any("no values for model.embed_tokens.weight" in note for note in raw.notes)
    ckpt.consolidate(shards, base=base, output=out)
    assert_computes(out, tiny.load(base), atol=0)


def test_a_lora_inside_the_base_is_merged_into_the_frozen_weights(base, tmp_path, out):
    wrapped, inside = tiny.adapt(tiny.load(base)), shutil.copytree(base, tmp_path / "inside")
    tiny.edit_tensors(inside, lambda _: wrapped.base_model.model.state_dict())
    tiny.edit_json(inside / "config.json", lora_alpha=12)
    live = wrapped.merge_and_unload()
    live.model.norm.weight.data *= 2
    sharded.synthetic(tmp_path / "save", {"model.norm.weight": live.model.norm.weight.data}, 2, 2)
    ckpt.consolidate(tmp_path / "save", base=inside, output=out)
    assert_computes(out, live)


@pytest.mark.parametrize("with_base", [False, True])
def test_dcp_keeps_what_the_model_held_in_fp32(with_base, base, tmp_path, out):
    needs("torch>=2.6")
    state = trained(base).bfloat16().state_dict() | {"model.norm.weight": torch.rand(32)}
    dcp.save({"model": state}, checkpoint_id=tmp_path / "save", no_dist=True)
    shutil.copy(base / "config.json", tmp_path / "save") if not with_base else None
    ckpt.consolidate(tmp_path / "save", base=base if with_base else None, output=out)
    torch.testing.assert_close(tiny.read_tensors(out), dict(state), atol=0, rtol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_keeps_what_was_trained_beside_the_lora(tied, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", tie_word_embeddings=tied)
    live = tiny.adapt(tiny.load(base))
    for name, parameter in live.named_parameters():
        if "norm" in name or "embed" in name:
            parameter.requires_grad_().data.add_(0.1 * torch.randn_like(parameter))
    shards = save(tmp_path / "save", live)
    ckpt.consolidate(shards, kind="adapter", alpha=12, output=out)
    assert_same_outputs(load_adapter(base, out), live)


def test_an_adapter_cannot_hold_trained_weights_under_its_lora(base, tmp_path, out):
    shards = save(tmp_path / "save", tiny.adapt(tiny.load(base)).requires_grad_())
    with refused("wrong-kind", "under its LoRA"):
        ckpt.consolidate(shards, kind="adapter", alpha=12, output=out)


def test_a_lora_run_that_lacks_only_its_config_says_so(base, tmp_path, out):
    shards = save(tmp_path / "save", tiny.adapt(tiny.load(base)))
    with refused("companion-missing", "config.json"):
        ckpt.consolidate(shards, kind="model", alpha=12, output=out)
