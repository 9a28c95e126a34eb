"""Training on images, on tiny real models. CKPT_WHOLE_MATRIX=1 runs every family everywhere."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import peft
import pytest
import torch

import ckpt
import ckpt_trainer
from ckpt_trainer.config import model_parts
from ckpt_trainer.data.processor import Processor
from ckpt_trainer.step import prefetch
from fixtures import elastic, tiny, vision, zero_runs
from fixtures.processes import on_ranks
from fixtures.training import everything_in, losses
from tests.helpers import codes, load_adapter, refused

EVERY_PART = ["language_model", "projector", "tower"]
IS_WHOLE_MATRIX = bool(os.environ.get("CKPT_WHOLE_MATRIX"))
each_family = pytest.mark.parametrize("family", vision.FAMILIES)


@pytest.fixture
def family():
    return "llava"


@pytest.fixture
def base(family, vision_base):
    return vision_base(family)


@pytest.fixture
def settings(base, tmp_path):
    return vision.settings(tmp_path, base)


def their_batch(settings, rows=4):
    return vision.batch(Path(settings["model_name_or_path"]), Path(settings["train_file"]), rows)


def changed_parts(first, second):
    ours, theirs = (dict(tiny.load(Path(each)).named_parameters()) for each in (first, second))
    return {model_parts.of(name) for name in ours if not torch.equal(ours[name], theirs[name])}


@each_family
def test_the_first_loss_is_transformers_own_and_a_killed_run_ends_bit_for_bit(
    base, settings, train
):
    settings |= {"shuffle": False, "train_parts": EVERY_PART}
    whole = train("whole")
    expected = tiny.load(base)(**their_batch(settings)).loss.item()
    assert losses(whole.output_dir)[0][1] == pytest.approx(expected, rel=1e-5)

    with pytest.raises(EOFError):
        on_ranks(1, zero_runs.killed_in_a_save, settings, rank=0, step=4)
    resumed = ckpt_trainer.resume(settings["output_dir"])
    assert Path(resumed.resumed_from).name == "checkpoint-2"
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)


@each_family
def test_a_changed_picture_is_caught(settings, train, tmp_path):
    stopped, path = train(stop=2), tmp_path / "data/images/4-1.png"
    original, size = path.read_bytes(), vision.picture(41).size
    vision.picture(0, size).save(path)  # which gives the same tokens
    with refused("data-changed", "4-1.png has changed"):
        ckpt_trainer.resume(stopped.output_dir)
    shutil.rmtree(tmp_path / "run/tokenized")
    with refused("data-changed", "an image"):
        ckpt_trainer.resume(stopped.output_dir)
    path.write_bytes(original)
    assert ckpt_trainer.resume(stopped.output_dir, "max_steps=3").finished


def test_a_picture_that_changes_during_the_run_stops_it(settings, tmp_path):
    def swap(event):
        if event.kind == "step":
            vision.picture(1).save(tmp_path / "data/images/0-0.png")

    with refused("data-changed", "0-0.png has changed"):
        ckpt_trainer.train(settings | {"max_steps": 9}, on_event=swap)


@each_family
def test_a_second_stage_merges_to_what_peft_computes_on_an_image(base, settings, train, out):
    first = train("first", train_parts=["projector", "tower"], max_steps=2)
    second = train("second", after=[first.checkpoint], max_steps=2)
    for stage, parts in ((first, {"projector", "tower"}), (second, {"language_model"})):
        assert set(map(model_parts.of, tiny.read_tensors(Path(stage.checkpoint)))) == parts
    checked = ckpt.merge(second.output_dir, output=out, verify=True).verification
    assert checked.modules_exercised == checked.modules

    live = load_adapter(base, Path(first.checkpoint)).merge_and_unload()
    live, batch = load_adapter(live, Path(second.checkpoint)), their_batch(settings)
    torch.testing.assert_close(
        tiny.load(out)(**batch).logits, live(**batch).logits, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_base_that_trains_on_text_stays_whole(base, train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.ImageOps", None)  # and needs no pillow
    text = {"train_file": tmp_path / "train.jsonl", "max_steps": 1}
    full = Path(train("full", lora=None, **text).checkpoint)
    assert tiny.read_tensors(full).keys() == tiny.read_tensors(base).keys()
    assert changed_parts(full, base) == {"language_model"}
    load_adapter(base, Path(train("lora", **text).checkpoint))
    with refused("nothing-to-train", "no training sample has an image"):
        train("tower", train_parts=["tower"], **text)
    with refused("config-invalid", "pillow") as caught:
        train("images")
    assert "[vision]" in caught.value.fix


@pytest.mark.parametrize("family", ["qwen2_vl"])
@pytest.mark.parametrize(("parts", "bf16"), [(["projector"], False), (["tower"], True)])
def test_whole_parts_train_and_resume(parts, bf16, base, settings, train):
    settings |= {"lora": None, "train_parts": parts, "bf16": bf16, "gradient_checkpointing": True}
    whole, stopped = train("whole"), train("split", stop=2)
    resumed = ckpt_trainer.resume(stopped.output_dir)
    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert changed_parts(whole.checkpoint, stopped.checkpoint) == set(parts)
    assert tiny.read_tensors(Path(whole.checkpoint)).keys() == tiny.read_tensors(base).keys()
    assert codes(ckpt.validate(whole.checkpoint)) == set()


STRATEGIES = [("llava", 0), ("llava", 2), ("glm4v", 3)]
if IS_WHOLE_MATRIX:
    STRATEGIES = [(family, stage) for family in vision.FAMILIES for stage in range(4)]


@pytest.mark.parametrize(("family", "stage"), STRATEGIES)
def test_ranks_without_an_image_or_a_gradient_take_the_same_steps(stage, settings, train):
    """A pass has one row, and every third has no image. LLaVA skips its tower's last layer."""
    if stage:
        pytest.importorskip("deepspeed")
    settings |= {"lora": {"r": 2}, "train_parts": EVERY_PART, "adam_epsilon": 1e-4}
    settings |= {"per_device_train_batch_size": 1, "eval_share": 0.3}
    alone = train("alone", gradient_accumulation_steps=4)
    shared, _ = on_ranks(2, ckpt_trainer.train, settings | {"zero_stage": stage})
    ours = elastic.masters(shared.checkpoint)
    overrides = ("zero_stage=0", "gradient_accumulation_steps=4")
    resumed = ckpt_trainer.resume(Path(shared.output_dir, "checkpoint-2"), *overrides)
    for masters in (ours, elastic.masters(resumed.checkpoint)):
        torch.testing.assert_close(masters, elastic.masters(alone.checkpoint), atol=1e-4, rtol=0)
    assert shared.eval_loss == pytest.approx(alone.eval_loss, rel=1e-4)


def test_pixels_are_made_ahead_of_the_step_and_only_so_far(settings, monkeypatch):
    made, ahead, real = [], [], Processor.inputs
    monkeypatch.setattr(Processor, "inputs", lambda *given: made.append(1) or real(*given))

    def count(event):
        if event.kind == "note":
            made.clear()  # of the set-up
        elif event.kind == "step" and event.step == 1:
            deadline = time.monotonic() + 30
            while len(made) < 4 + prefetch.PASSES_AHEAD and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.05)
            ahead.append(len(made) - 4)

    changes = {"shuffle": False, "gradient_accumulation_steps": 4, "max_steps": 2}
    ckpt_trainer.train(settings | changes, on_event=count)
    assert ahead == [prefetch.PASSES_AHEAD]


@pytest.mark.parametrize("family", ["qwen2_vl"])
def test_processor_kwargs_go_with_the_checkpoint_into_the_merge(base, train, out):
    usual = train("usual", max_steps=1)
    small = train("small", max_steps=1, processor_kwargs={"max_pixels": 128})
    further = train("further", max_steps=1, lora=None, continue_from=small.checkpoint)
    assert further.tokens == small.tokens < usual.tokens
    ckpt.merge(further.checkpoint, output=out)
    assert vision.processor(out).image_processor.size["longest_edge"] == 128
    with refused("config-invalid", "max_pixel,"):
        train("typo", processor_kwargs={"max_pixel": 128})


def test_a_target_outside_the_parts_is_refused(train):
    with refused("nothing-to-train", "fc1") as caught:
        train(lora={"target_modules": ["q_proj", "fc1"]})
    assert "train_parts" in caught.value.fix
    with refused("nothing-to-train", "projector"):
        train(lora={"target_modules": ["q_proj"]}, train_parts=["language_model", "projector"])


@pytest.mark.parametrize("family", ["glm4v"])
def test_the_dry_run_and_the_estimate_count_the_images(settings, tmp_path):
    dry = ckpt_trainer.train(settings, dry_run=True)
    assert "stand for 9 images" in dry.notes[-1]
    assert set(map(model_parts.of, dry.trained_modules)) == {"language_model"}

    settings |= {"max_length": 64, "train_parts": EVERY_PART}
    on_images = ckpt_trainer.estimate(settings)
    on_text = ckpt_trainer.estimate(settings | {"train_file": tmp_path / "train.jsonl"})
    assert on_images.gpu.activations > on_text.gpu.activations
    assert "pixels" in on_images.assumptions[0] and "text alone" in on_text.assumptions[0]


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "frozen-tower"])
def test_a_trainers_run_is_taken_over(lora, base, settings, tmp_path):
    """Its LoRA is also on the tower's last layer, for which Adam has no state."""
    model = tiny.load(base)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    else:
        model.model.vision_tower.requires_grad_(False)
    theirs = vision.trainer_run(tmp_path / "theirs", model, their_batch(settings))
    if not lora:
        swift = {"swift_version": "4", "freeze_vit": True, "freeze_aligner": False}
        (theirs / "checkpoint-2/args.json").write_text(json.dumps(swift))
    given = {key: settings[key] for key in ("model_name_or_path", "train_file", "output_dir")}
    given |= {"shuffle": False, "use_cpu": True, "max_samples": 4}
    result = ckpt_trainer.resume(theirs / "checkpoint-2", config=given)
    ours, expected = (
        tiny.read_tensors(Path(each)) for each in (result.checkpoint, theirs / "checkpoint-4")
    )
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
