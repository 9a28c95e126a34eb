"""What was saved beside an adapter has to reach the output, and nothing else may change."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors

from ckpt.verify.interface import Stage
from ckpt.verify.run import verify
from fixtures import tiny
from tests.helpers import refused

LINEAR = {"rope_type": "linear", "factor": 4.0}


def write(folder, name, value):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(value))


def save_again(merge, name, folder=None, **changes):
    write(folder or merge.adapter, name, tiny.read_json(merge.base / name) | changes)


def test_files_that_were_only_saved_again_change_nothing(merge):
    noise = {"use_cache": False, "dtype": "float16", "quantization_config": {"load_in_4bit": True}}
    save_again(merge, "config.json", transformers_version="4.40.0", **noise)
    save_again(merge, "generation_config.json", use_cache=False, top_k=50)
    transformers.AutoTokenizer.from_pretrained(merge.base).save_pretrained(merge.adapter)
    assert merge.passes().remarks == ()


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("config.json", {"rope_scaling": LINEAR}, "rope"),
        ("config.json", {"a_setting_of_ours": 3}, "a_setting_of_ours is unset, and should be 3"),
        ("generation_config.json", {"language": "hi"}, 'language is unset, and should be "hi"'),
        ("generation_config.json", {"eos_token_id": [258, 7]}, "eos_token_id"),
    ],
)
def test_a_saved_setting_wins(name, changes, says, merge):
    save_again(merge, name, **changes)
    merge.needs(name, says)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_the_output_may_not_change_a_setting_unasked(name, merge):
    tiny.edit_json(merge.out / name, bos_token_id=3)
    merge.fails(f"{name}: bos_token_id is 3, and should be 257")


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "rms_norm_eps", 0.5),
        ("generation_config.json", "num_beams", 3),
        ("tokenizer_config.json", "model_max_length", 99),
    ],
)
def test_an_override_applies_to_both_sides(name, key, value, merge):
    save_again(merge, name, **{key: 2 * value})
    merge.fails(key, overrides={name: {key: value}})
    tiny.edit_json(merge.out / name, **{key: value})
    merge.passes(overrides={name: {key: value}})


def test_the_config_of_one_tower_saved_alone(unmerged):
    merge = unmerged
    tiny.save_base(merge.base, "llava")
    config = tiny.save_adapter(merge.adapter, merge.base).config
    config.text_config.rms_norm_eps = 0.5
    config.text_config.save_pretrained(merge.adapter)
    merge.by_peft().fails("text_config.rms_norm_eps is 1e-06, and should be 0.5")
    config.save_pretrained(merge.out)
    merge.passes()


def test_a_later_stage_wins(merge, tmp_path):
    later = tmp_path / "later"
    tiny.save_adapter(later, merge.base, strength=0)
    save_again(merge, "config.json", rms_norm_eps=0.1)
    save_again(merge, "config.json", later, rms_norm_eps=0.2)
    stages = [Stage(folder, folder) for folder in (merge.adapter, later)]
    tiny.edit_json(merge.out / "config.json", rms_norm_eps=0.1)
    with refused("verify-failed", "rms_norm_eps is 0.1, and should be 0.2"):
        verify(merge.out, merge.base, stages)
    tiny.edit_json(merge.out / "config.json", rms_norm_eps=0.2)
    verify(merge.out, merge.base, stages)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"padding_side": "left"}, "padding_side"),
        ({"eos_token": "<|start|>"}, "eos_token"),
        ({"chat_template": "{{ messages[0].content }}"}, "chat_template"),
        (None, "the encoding of"),
    ],
)
def test_a_changed_tokenizer_wins(settings, says, merge):
    trained = tiny.tokenizer(**(settings or {}))
    if settings is None:  # what add_eos_token does
        ending = processors.TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 258)])
        trained.backend_tokenizer.post_processor = ending
    trained.save_pretrained(merge.adapter)
    merge.fails(says)
    trained.save_pretrained(merge.out)
    merge.passes()


def test_the_tokenizer_has_to_load(merge):
    (merge.out / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE, encoding="utf-16")
    merge.fails("tokenizer does not load .UnicodeDecodeError")


def test_the_arguments_of_ms_swift(merge):
    scaling = {"type": "linear", "factor": 4.0}
    arguments = {"swift_version": "4", "rope_scaling": scaling, "new_special_tokens": ["<route>"]}
    write(merge.adapter, "args.json", arguments | {"problem_type": "regression"})
    merge.fails("problem_type.*rope")
    tiny.edit_json(merge.out / "config.json", rope_scaling=LINEAR, problem_type="regression")
    merge.fails("<route>")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<route>"]})
    tokenizer.save_pretrained(merge.out)
    merge.passes()


@pytest.mark.parametrize("name", ["preprocessor_config.json", "video_preprocessor_config.json"])
def test_changed_processor_settings_win(name, merge):
    for folder, pixels in ((merge.base, 100), (merge.out, 100), (merge.adapter, 400)):
        write(folder, name, {"max_pixels": pixels})
    merge.needs(name, "max_pixels is 100, and should be 400")


def test_a_processor_saved_again_in_one_file_changes_nothing(merge):
    pytest.importorskip("PIL")
    short = {"image_processor_type": "CLIPImageProcessor", "size": 8}
    long = short | {"size": {"shortest_edge": 8}, "do_rescale": True}
    for folder in (merge.base, merge.out):
        write(folder, "preprocessor_config.json", short)
    write(merge.adapter, "processor_config.json", {"image_processor": long})
    merge.passes()


def test_a_classifier_keeps_its_class_its_labels_and_its_padding(unmerged):
    merge, cls = unmerged, transformers.LlamaForSequenceClassification
    tiny.save_base(merge.base, pad_token_id=None)
    labels = {"id2label": {0: "a", 1: "b", 2: "c"}, "label2id": {"a": 0, "b": 1, "c": 2}}
    trained = tiny.load(merge.base, cls, problem_type="regression", **labels)
    trained.config.save_pretrained(merge.adapter)
    tiny.adapt(trained, task_type="SEQ_CLS").save_pretrained(merge.adapter)

    merge.by_peft(tiny.load(merge.base, cls, num_labels=3)).fails("id2label.*problem_type")
    merge.by_peft(tiny.load(merge.base, cls, problem_type="regression", **labels))
    merge.fails("pad_token_id is unset, and should be 256")
    tiny.edit_json(merge.out / "config.json", pad_token_id=256)
    merge.passes()
    tiny.edit_json(merge.out / "config.json", architectures=["LlamaForCausalLM"])
    merge.fails("makes it a LlamaForCausalLM")


def sentence_model(folder):
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    write(folder, "modules.json", [{"path": p, "type": f"models.{t}"} for p, t in steps.items()])
    write(folder, "sentence_bert_config.json", {"max_seq_length": 128})
    write(folder, "config_sentence_transformers.json", {"prompts": {"query": "q: "}})
    write(folder, "1_Pooling/config.json", {"pooling_mode": "mean"})
    write(folder, "2_Dense/config.json", {"in_features": 32})
    save_file({"linear.weight": torch.ones(4, 32)}, folder / "2_Dense/model.safetensors")


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("modules.json", "the list of modules"),
        ("sentence_bert_config.json", "max_seq_length"),
        ("config_sentence_transformers.json", "prompts.query"),
        ("1_Pooling/config.json", "pooling_mode"),
        ("2_Dense/model.safetensors", "linear.weight"),
    ],
)
def test_no_part_of_a_sentence_model_is_lost(name, says, merge):
    sentence_model(merge.adapter)
    sentence_model(merge.out)
    (merge.out / name).unlink()
    merge.needs(name, says)


def test_a_trained_dense_module_wins_and_an_older_spelling_is_the_same(merge):
    sentence_model(merge.adapter)
    older = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
    for folder in (merge.base, merge.out):
        sentence_model(folder)
        write(folder, "1_Pooling/config.json", older)
        save_file({"linear.weight": torch.zeros(4, 32)}, folder / "2_Dense/model.safetensors")
    merge.needs("2_Dense/model.safetensors", "2_Dense: linear.weight")


def test_the_adapter_is_not_left_beside_the_model(merge):
    shutil.copy(merge.adapter / "adapter_config.json", merge.out)
    merge.fails("once more")
