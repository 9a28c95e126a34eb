"""The oracle is `save_pretrained`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_tensors, needs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_shards(model, folder):
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "pytorch_model_fsdp_0")
    model.config.save_pretrained(folder)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss", "llava", "vit", "dinov2"])
def test_a_consolidated_model_has_the_names_that_save_pretrained_writes(kind, tmp_path, out):
    needs("transformers>=5")
    model = tiny.model(kind)
    model.save_pretrained(tmp_path / "saved")
    save_shards(model, tmp_path / "shards")
    ckpt.consolidate(tmp_path / "shards", output=out)
    assert_same_tensors(out, tmp_path / "saved")


def test_so_has_one_with_lora_inside(tmp_path, out):
    needs("transformers>=5")
    base = tiny.save_base(tmp_path / "base", "mixtral")
    live = tiny.adapt(tiny.load(base), target_parameters=["mlp.experts.down_proj"])
    save_shards(live, tmp_path / "shards")
    live.peft_config["default"].save_pretrained(tmp_path / "shards")
    ckpt.consolidate(tmp_path / "shards", output=out, kind="model")
    assert tiny.read_tensors(out).keys() == tiny.read_tensors(base).keys()
    assert_computes(out, live)


def test_what_the_run_did_not_save_comes_from_the_base(tmp_path, out):
    base = tiny.save_base(tmp_path / "base")
    (base / "preprocessor_config.json").write_text("{}")
    save_shards(tiny.load(base), tmp_path / "shards")
    result = ckpt.consolidate(
        tmp_path / "shards", base=base, output=out, dtype="float16", overrides={"use_cache": False}
    )
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    assert tiny.load(out).config.use_cache is False
    assert {t.dtype for t in tiny.read_tensors(out).values()} == {torch.float16}
    states = {(e.input, e.file): e.state for e in result.ledger}
    assert states[str(base), "preprocessor_config.json"] == "used"
    assert states[str(base), "config.json"] == "unused"
    assert {name for folder, name in states if folder == str(base)} == {
        file.name for file in base.iterdir()
    }
