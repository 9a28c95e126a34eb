"""Classifiers and single towers: the merged model is the class that was trained, or nothing."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, has, needs, refused

CLASSIFIER = transformers.AutoModelForSequenceClassification


def classifier(base, folder, labels=3, seed=1, lora=None, **settings):
    model = tiny.load(base, CLASSIFIER, num_labels=labels, **settings)
    live = tiny.adapt(model, seed, **{"task_type": "SEQ_CLS", **(lora or {})})
    live.save_pretrained(folder)
    return live


def test_labels_come_from_the_config_beside_the_adapter(base, tmp_path, out):
    names = {0: "billing", 1: "delivery", 2: "refund"}
    settings = {"id2label": names, "problem_type": "multi_label_classification"}
    classifier(base, tmp_path / "one", **settings).config.save_pretrained(tmp_path / "one")
    result = ckpt.merge(tmp_path / "one", output=out, verify=True)
    config = tiny.load(out).config
    assert (config.id2label, config.problem_type) == tuple(settings.values())
    assert config.label2id["refund"] == 2
    assert "--set" not in " ".join(result.notes)

    classifier(base, tmp_path / "two", labels=5, seed=2)  # a new head replaces the labels too
    result = ckpt.merge(tmp_path / "one", tmp_path / "two", output=out, force=True)
    assert (tiny.load(out).config.num_labels, tiny.load(out).config.problem_type) == (5, None)
    assert "--set id2label.0" in " ".join(result.notes)
    ckpt.merge(tmp_path / "two", output=out, force=True, overrides={"id2label.4": "spam"})
    assert tiny.load(out).config.label2id["spam"] == 4

    shutil.copy(tmp_path / "one/config.json", tmp_path / "two")
    with refused("model-config-mismatch", "score.weight"):
        ckpt.merge(tmp_path / "two", output=out, force=True)


def test_a_padded_row_is_scored_at_its_last_token(base, tmp_path, out):
    live = classifier(base, tmp_path / "reward", labels=1, pad_token_id=257)
    tiny.tokenizer(pad_token="<|start|>").save_pretrained(tmp_path / "reward")
    ckpt.merge(tmp_path / "reward", output=out, verify=True)
    texts = ["short", "a much longer row"]
    batch = transformers.AutoTokenizer.from_pretrained(out)(
        texts, padding=True, return_tensors="pt"
    )
    batch.pop("token_type_ids", None)
    torch.testing.assert_close(tiny.load(out)(**batch).logits, live(**batch).logits)


@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack])
def test_a_head_that_was_never_saved(write, base, tmp_path, out):
    classifier(base, tmp_path / "adapter")
    tiny.edit_tensors(tmp_path / "adapter", lambda ts: {k: ts[k] for k in ts if "score" not in k})
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", modules_to_save=None)
    with refused("saved-module-missing", "score.weight"):
        write(tmp_path / "adapter", output=out)


@pytest.mark.parametrize("architectures", [None, ["BertForSequenceClassification"]])
def test_a_pooler_that_was_never_saved(architectures, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "bert")
    classifier(base, tmp_path / "adapter", lora={"target_modules": ["query"]})
    tiny.edit_json(base / "config.json", architectures=architectures)
    with refused("saved-module-missing", "pooler"):
        ckpt.merge(tmp_path / "adapter", output=out)


@pytest.mark.parametrize(("kind", "target"), [("t5", "q"), ("bart", "q_proj")])
def test_a_saved_classification_head(kind, target, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind, decoder_start_token_id=0)
    lora = {"target_modules": [target], "modules_to_save": ["classification_head"]}
    live = classifier(base, tmp_path / "adapter", lora=lora)
    ckpt.merge(tmp_path / "adapter", output=out)
    ids = torch.tensor([[5, 6, 7, live.config.eos_token_id]])
    merged = tiny.load(out)
    torch.testing.assert_close(merged(input_ids=ids).logits, live(input_ids=ids).logits)


def test_a_lora_on_a_new_head_whose_weight_is_in_a_side_file(base, tmp_path, out):
    model = tiny.load(base, CLASSIFIER, num_labels=3)
    weight = model.score.weight.detach().clone()
    live = tiny.adapt(model, target_modules=["q_proj", "score"])
    live.save_pretrained(tmp_path / "adapter")
    with refused("adapter-unmatched", "score"):
        ckpt.merge(tmp_path / "adapter", output=out)
    save_file({"score.weight": weight}, tmp_path / "adapter/head.safetensors")
    ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert_computes(out, live)


@pytest.mark.parametrize("tower", ["CLIPVisionModel", "CLIPTextModel"])
def test_an_adapter_on_one_tower_of_clip(tower, tmp_path, out):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 4
    config = transformers.CLIPConfig(
        text_config={**sizes, "vocab_size": tiny.VOCABULARY},
        vision_config={**sizes, "image_size": 8, "patch_size": 4},
    )
    transformers.CLIPModel(config).save_pretrained(tmp_path / "base")
    cls = getattr(transformers, tower)
    live = tiny.adapt(tiny.load(tmp_path / "base", cls))
    live.save_pretrained(tmp_path / "adapter")
    # On transformers 4, PEFT looks for both towers, and the check is unavailable.
    result = ckpt.merge(tmp_path / "adapter", output=out, verify=has("transformers>=5"))
    assert type(tiny.load(out)) is transformers.CLIPModel
    assert len(result.changed) == 4
    torch.testing.assert_close(tiny.outputs(tiny.load(out, cls)), tiny.outputs(live))


def test_a_config_that_holds_infinity(tmp_path, out):
    needs("transformers>=5.3")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "shared_intermediate_size": 16}
    config = transformers.GraniteMoeHybridConfig(
        **sizes,
        vocab_size=tiny.VOCABULARY,
        num_hidden_layers=1,
        layer_types=["attention"],
        num_attention_heads=4,
        num_local_experts=3,
        mamba_n_heads=4,
        time_step_limit=(0.0, float("inf")),
    )
    transformers.GraniteMoeHybridForCausalLM(config).save_pretrained(tmp_path / "base")
    assert "__float__" in (tmp_path / "base/config.json").read_text()
    model = tiny.load(tmp_path / "base")
    experts = [n for n, p in model.named_parameters() if p.ndim == 3]
    live = tiny.adapt(model, target_parameters=experts)
    live.save_pretrained(tmp_path / "adapter")
    assert not ckpt.merge(tmp_path / "adapter", output=out).notes
    assert_computes(out, live)


def test_dtype_spares_what_transformers_keeps_in_fp32(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "t5")
    tiny.save_adapter(tmp_path / "adapter", base, target_modules=["q"])
    for dtype in ("float16", "bfloat16"):
        ckpt.merge(tmp_path / "adapter", output=out, dtype=dtype, force=True)
        loaded = transformers.T5ForConditionalGeneration.from_pretrained(base, torch_dtype=dtype)
        expected = {name: t.dtype for name, t in loaded.state_dict().items()}
        stored = {name: t.dtype for name, t in tiny.read_tensors(out).items()}
        assert stored.items() <= expected.items()
        assert (torch.float32 in stored.values()) == (dtype == "float16")
