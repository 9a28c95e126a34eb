import gc

import peft
import pytest
import torch

import ckpt_trainer
from fixtures import tiny, training, vision

pytestmark = pytest.mark.gpu


def peak_of(work):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    return work(), torch.cuda.max_memory_allocated() - held


def test_a_trainers_glm4v_lora_goes_on_with_a_smaller_batch_in_no_more_memory(tmp_path):
    base = vision.save_base(tmp_path / "base", "glm4v")
    data = vision.write_data(tmp_path / "data", 4)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "qkv"], task_type="CAUSAL_LM")
    model, batch = (
        peft.get_peft_model(tiny.load(base, use_kernels=False), lora),
        vision.batch(base, data, 4),
    )
    theirs, their_peak = peak_of(
        lambda: vision.trainer_run(tmp_path / "theirs", model, batch, use_cpu=False)
    )

    config = {"model_name_or_path": base, "train_file": data, "output_dir": tmp_path / "run"}
    config |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    _, our_peak = peak_of(lambda: ckpt_trainer.resume(theirs / "checkpoint-2", config=config))

    assert 0 < our_peak <= their_peak
    # Each step has the same four rows on both sides, so it ends where the Trainer did.
    weights = (tiny.read_tensors(each / "checkpoint-4") for each in (tmp_path / "run", theirs))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_the_estimate_of_a_run_on_images_is_near_its_peak(tmp_path):
    tower = {"vision_config": {"embed_dim": 64, "depth": 4}}
    base = vision.save_base(tmp_path / "base", "qwen2_vl", **tower)
    vision.picture(0, (96, 96)).save(tmp_path / "a.png")
    row = {"prompt": "<image>", "response": "Noise. " * 20, "images": ["a.png"]}
    config = {
        "model_name_or_path": base,
        "train_file": training.write_jsonl(tmp_path / "data.jsonl", [row] * 2),
        "output_dir": tmp_path / "run",
        "processor_kwargs": {"max_pixels": 96 * 96},
        "train_parts": ["language_model", "tower"],
        "per_device_train_batch_size": 2,
        "lora": {},
    }
    result, peak = peak_of(lambda: ckpt_trainer.train(config))
    assert ckpt_trainer.estimate(result.output_dir).gpu_bytes == pytest.approx(peak, rel=0.1)
