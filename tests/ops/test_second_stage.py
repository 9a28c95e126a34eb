"""The failure that brings people here, from training to recovery."""

import shutil

import peft
import pytest
import torch

import ckpt
from fixtures import faults, tiny
from fixtures import self_wrapping as towers
from tests.helpers import assert_same_tensors, codes, refused


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    return towers.save_base(tmp_path_factory.mktemp("towers") / "origin")


def assert_gives(folder, expected):
    model, info = towers.load(folder)
    assert not any(info.values())
    torch.testing.assert_close(towers.logits(model), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [((4, 0), (4, 0)), ((4, 2), (8, 2)), ((4, 2), (4, 0)), ((0, 2), (0, 3))],
    ids=["language", "both", "vision-once", "vision"],
)
def test_stage_2_does_not_load_and_its_recovery_does(first, second, origin, tmp_path, out):
    towers.train_stage(origin, tmp_path / "stage1", *first)
    live = towers.logits(towers.train_stage(tmp_path / "stage1", tmp_path / "stage2", *second))
    _, info = towers.load(tmp_path / "stage2")
    assert any("base_layer" in name for name in info["missing_keys"])  # "newly initialized"
    assert codes(ckpt.validate(tmp_path / "stage2"), "error") == {"key-double-wrap"}
    for stage in ("stage1", "stage2"):
        (tmp_path / stage / towers.CODE.name).unlink()

    result = ckpt.recover(tmp_path / "stage2", output=out)
    assert_gives(out, live)
    assert "without stage 1's LoRA" in " ".join(result.found)
    assert "2 x rank" in " ".join(result.assumed)
    flags = {"use_llm_lora": 0, "use_backbone_lora": 0}
    assert (
        tiny.read_json(out / "config.json")
        == tiny.read_json(tmp_path / "stage2/config.json") | flags
    )
    assert not ckpt.validate(out).findings

    merged = ckpt.merge(tmp_path / "stage2")
    assert_same_tensors(out, tmp_path / "stage2-merged")
    assert "without stage 1's LoRA" in " ".join(merged.notes)


def test_stage_1_is_added_on_request_and_only_where_it_was_dropped(origin, tmp_path, out):
    first = towers.train_stage(origin, tmp_path / "stage1", 4, 2)
    second = towers.train_stage(tmp_path / "stage1", tmp_path / "stage2", 4, 0)
    for name, layer in first.language_model.base_model.model.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            twin = second.language_model.base_model.model.base_model.model.get_submodule(name)
            twin.base_layer.weight.data += layer.get_delta_weight("default")
    ckpt.recover(tmp_path / "stage2", previous=tmp_path / "stage1", output=out)
    assert_gives(out, towers.logits(second))
    with refused("adapter-continued"):
        ckpt.recover(tmp_path / "stage1", previous=tmp_path / "stage1")


def test_the_lora_pulled_out_with_the_trained_projector(origin, tmp_path, out):
    towers.train_stage(origin, tmp_path / "stage1", 4, 2)
    live = towers.train_stage(tmp_path / "stage1", tmp_path / "stage2", 4, 2)
    ckpt.recover(tmp_path / "stage2", kind="adapter", base=origin, output=out)
    assert tiny.read_json(out / "adapter_config.json")["modules_to_save"] == ["mlp1"]
    restored = peft.PeftModel.from_pretrained(towers.load(origin)[0], out)
    torch.testing.assert_close(towers.logits(restored), towers.logits(live))


def test_the_lora_of_one_tower_does_not_spread_to_the_other(origin, tmp_path, out):
    """Both have a `q_proj`, and the config beside the model names it for one of them."""
    live = towers.train_stage(origin, tmp_path / "stage1", 4, 0)
    live.language_model.peft_config["default"].save_pretrained(tmp_path / "stage1")
    ckpt.recover(tmp_path / "stage1", kind="adapter", base=origin, output=out)
    restored = peft.PeftModel.from_pretrained(towers.load(origin)[0], out)
    assert peft.get_peft_model_state_dict(restored).keys() == tiny.read_tensors(out).keys()
    torch.testing.assert_close(towers.logits(restored), towers.logits(live))


def test_a_stage_1_that_stage_2_did_not_start_from_is_refused(origin, tmp_path, out):
    towers.train_stage(origin, tmp_path / "stage1")
    towers.train_stage(tmp_path / "stage1", tmp_path / "stage2")
    faults.tensors(lambda name, t: 2 * t if "base_layer" in name else t)(tmp_path / "stage1")
    with refused("base-mismatch", "did not start from"):
        ckpt.recover(tmp_path / "stage2", previous=tmp_path / "stage1", output=out)
    assert not out.exists()


def test_code_that_is_nowhere_is_a_warning_and_no_obstacle(origin, tmp_path, out):
    towers.train_stage(shutil.copytree(origin, tmp_path / "gone"), tmp_path / "stage1")
    shutil.rmtree(tmp_path / "gone")
    (tmp_path / "stage1" / towers.CODE.name).unlink()
    assert codes(ckpt.recover(tmp_path / "stage1", output=out)) == {"remote-code-missing"}
    assert not ckpt.recover(tmp_path / "stage1", base=origin, output=out, force=True).findings
    assert (out / towers.CODE.name).exists()
