"""The oracle is the forward pass of the live PEFT model, and never PEFT's own merge."""

import peft
import pytest
import torch
import transformers

import ckpt
from ckpt.engine.devices import Cpu
from fixtures import tiny
from tests.helpers import assert_computes, has, needs, refused

TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
GPT2 = ["c_attn", "c_proj", "c_fc"]

# name: (model, its settings, the LoRA's settings)
CASES = {
    "linear": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora": ("llama", {}, {"use_rslora": True, "rank_pattern": {"v_proj": 2}}),
    "patterns": (
        "llama",
        {},
        {
            "rank_pattern": {r"layers\.1\..*q_proj": 6, "q_proj": 2, "proj": 9},
            "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 3},
        },
    ),
    "dora": ("qwen2", {}, {"use_dora": True}),
    "dora-conv1d": ("gpt2", {}, {"use_dora": True, "target_modules": GPT2}),
    "dora-embedding": ("llama", {}, {"use_dora": True, "target_modules": ["embed_tokens"]}),
    "dora-conv2d": ("resnet", {}, {"use_dora": True, "target_modules": ["convolution"]}),
    "conv2d": ("resnet", {}, {"target_modules": ["convolution"]}),
    "conv1d-with-linear-head": ("gpt2", {}, {"target_modules": [*GPT2, "lm_head"]}),
    "linear-named-like-conv1d": ("bigcode", {}, {"target_modules": GPT2}),
    "embedding": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "scaled-tied-embedding": ("gemma3", {}, {"target_modules": ["embed_tokens"]}),
    "tied-head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "tied-both": ("llama", TIED, {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-saved-embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied-saved-head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "tied-bias-too": ("bert", {}, {"target_modules": ["query", "word_embeddings"]}),
    "tied-t5-head": ("t5", {}, {"target_modules": ["q", "lm_head"]}),
    "tied-bart-head": ("bart", {}, {"target_modules": ["q_proj", "lm_head"]}),
    "tied-llava-head": ("llava", TIED, {"target_modules": ["lm_head"]}),
    "tokens": ("llama", {}, {"trainable_token_indices": [200, 3, 77]}),
    "tokens-tied": ("llama", TIED, {"trainable_token_indices": [200, 3, 77]}),
    "tokens-by-layer": (
        "llama",
        {},
        {"trainable_token_indices": {"embed_tokens": [5, 1], "lm_head": [9]}},
    ),
    "tokens-t5": (
        "t5",
        {},
        {"target_modules": ["q"], "trainable_token_indices": {"shared": [5, 1]}},
    ),
    "bias-all": ("bert", {}, {"target_modules": ["query"], "bias": "all"}),
    "bias-lora-only": ("llama", BIASED, {"bias": "lora_only"}),
    "lora-bias": ("llama", BIASED, {"lora_bias": True}),
    "mica": ("llama", {}, {"init_lora_weights": "mica"}),
    "renamed-head": ("neox", {}, {"target_modules": r".*(query_key_value|embed_out|lm_head)"}),
    "renamed-vit": ("vit", {}, {"target_modules": "all-linear", "modules_to_save": ["classifier"]}),
    "two-towers": ("llava", {}, {"target_modules": ["q_proj", "linear_1"]}),
    "split-on-load": ("dinov2", {}, {"target_modules": "all-linear", "use_dora": True}),
    "experts": ("mixtral", {}, {"target_parameters": [*EXPERTS, "mlp.gate.weight"]}),
    "experts-one": (
        "mixtral",
        {},
        {"target_parameters": ["down_proj"], "rank_pattern": {"down_proj": 2}},
    ),
    "experts-all-linear": ("qwen3_moe", {}, {"target_modules": "all-linear"}),
    "experts-square": ("qwen3_moe", {}, {"target_parameters": EXPERTS[1:]}),
    "experts-saved": ("mixtral", {}, {"modules_to_save": ["experts"]}),
    "experts-inputs-first": ("gpt_oss", {}, {"target_parameters": EXPERTS}),
    "experts-inputs-first-square": ("gpt_oss", {}, {"target_parameters": EXPERTS[1:]}),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that tiny tensors cross the edges of blocks and tiles, as real ones do."""
    monkeypatch.setattr(Cpu, "block_bytes", 1700)
    monkeypatch.setattr(Cpu, "tile_elements", 170)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_merged_model_computes_what_peft_does(case, device, tmp_path, out):
    if case in ("mica", "bias-lora-only"):
        needs("peft>=0.22")
    if case in ("tied-t5-head", "experts-saved"):
        needs("transformers>=5")
    kind, settings, lora = CASES[case]
    base = tiny.save_base(tmp_path / "base", kind, **settings)
    live = tiny.save_adapter(tmp_path / "adapter", base, **lora)
    assert (tiny.outputs(live) - tiny.outputs(tiny.load(base))).abs().max() > 0.02

    result = ckpt.merge(tmp_path / "adapter", output=out, device=device)
    loaded = assert_computes(out, live)
    assert not result.findings
    head = loaded.get_output_embeddings()
    if (
        head is not None
        and kind != "t5"
        and loaded.config.tie_word_embeddings
        and (kind != "llava" or has("transformers>=5"))
    ):
        assert head.weight.equal(loaded.get_input_embeddings().weight)


@pytest.mark.parametrize(
    "lora", [{"target_modules": ["embed_tokens"]}, {"modules_to_save": ["embed_tokens"]}]
)
def test_weights_that_were_kept_tied_stay_tied(lora, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", **TIED)
    live = tiny.save_adapter(tmp_path / "adapter", base, ensure_weight_tying=True, **lora)
    ckpt.merge(tmp_path / "adapter", output=out)
    assert assert_computes(out, live).config.tie_word_embeddings
    assert "lm_head.weight" not in tiny.read_tensors(out)


@pytest.mark.parametrize(
    ("kind", "settings", "lora", "change"),
    [
        ("llama", {}, {}, 8),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}, 8),
        ("llama", TIED, {}, 8),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}, 8),
        ("llama", TIED, {"trainable_token_indices": [273, 272]}, 2),
        ("llama", {}, {"target_modules": ["embed_tokens"]}, -4),
        ("bart", {}, {}, 8),
        ("llava", {}, {"modules_to_save": ["embed_tokens", "lm_head"]}, 8),
    ],
)
def test_a_resized_vocabulary(kind, settings, lora, change, tmp_path, out):
    resized = tiny.load(tiny.save_base(tmp_path / "base", kind, **settings))
    resized.resize_token_embeddings(tiny.VOCABULARY + change)
    live = tiny.adapt(resized, **lora)
    live.save_pretrained(
        tmp_path / "adapter", save_embedding_layers="trainable_token_indices" not in lora
    )
    ckpt.merge(tmp_path / "adapter", output=out)
    assert (
        assert_computes(out, live).config.get_text_config().vocab_size == tiny.VOCABULARY + change
    )


def test_new_rows_of_a_head_that_was_not_saved_are_not_made_up(base, tmp_path, out):
    resized = tiny.load(base)
    resized.resize_token_embeddings(tiny.VOCABULARY + 8)
    tiny.adapt(resized, target_modules=["embed_tokens"]).save_pretrained(tmp_path / "grown")
    with refused("vocab-mismatch", "lm_head.weight"):
        ckpt.merge(tmp_path / "grown", output=out)


@pytest.mark.parametrize(
    ("kind", "auto_class", "task", "target", "labels"),
    [
        ("llama", "SequenceClassification", "SEQ_CLS", "q_proj", 1),
        ("gpt2", "TokenClassification", "TOKEN_CLS", "c_attn", 5),
        ("roberta", "SequenceClassification", "SEQ_CLS", "query", 40),
        ("distilbert", "SequenceClassification", "SEQ_CLS", "q_lin", 3),
        ("bert", "QuestionAnswering", "QUESTION_ANS", "query", 2),
        ("vit", "ImageClassification", None, "projection", 3),
    ],
)
def test_a_task_head(kind, auto_class, task, target, labels, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    cls = getattr(transformers, f"AutoModelFor{auto_class}")
    model = tiny.load(base, cls, num_labels=labels, ignore_mismatched_sizes=True)
    saved = None if task else ["classifier"]
    live = tiny.adapt(model, task_type=task, target_modules=[target], modules_to_save=saved)
    live.save_pretrained(tmp_path / "adapter")
    ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert type(assert_computes(out, live)) is type(model)


def test_a_module_that_was_random_in_training_and_never_saved_is_refused(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "bert")  # a masked language model has no pooler
    model = tiny.load(base, transformers.AutoModelForSequenceClassification)
    tiny.adapt(model, task_type="SEQ_CLS", target_modules=["query"]).save_pretrained(tmp_path / "a")
    with refused("saved-module-missing", "pooler"):
        ckpt.merge(tmp_path / "a", output=out)


def test_a_trunk_saved_without_its_prefix_gets_it_beside_an_untied_head(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "gpt2")
    live = tiny.save_adapter(tmp_path / "adapter", base, target_modules=["c_proj", "lm_head"])
    tiny.rename_tensors(base, lambda name: name.removeprefix("transformer."))
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live)
    assert {name.split(".")[0] for name in tiny.read_tensors(out)} == {"transformer", "lm_head"}


@pytest.mark.parametrize(
    "vision",
    ["vision_tower.vision_model.", "model.vision_tower.vision_model."],
    ids=["4.49", "4.52"],
)
def test_names_from_transformers_4(vision, tmp_path, out):
    needs("transformers>=5")
    base = tiny.save_base(tmp_path / "base", "llava")
    live = tiny.save_adapter(tmp_path / "adapter", base, target_modules=["q_proj", "linear_1"])
    renames = {"model.vision_tower.": vision}
    if not vision.startswith("model."):
        renames |= {"model.language_model.": "language_model.model.", "model.multi": "multi"}

    def older(name):
        name = name.removeprefix("base_model.model.").replace("vision_model.", "")
        old = next((old for old in renames if name.startswith(old)), "")
        return "base_model.model." + renames.get(old, "") + name.removeprefix(old)

    tiny.rename_tensors(tmp_path / "adapter", older)
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live)


def test_experts_from_peft_0_18_have_inputs_and_outputs_swapped(tmp_path, out):
    base = tiny.save_base(tmp_path / "base", "qwen3_moe")
    live = tiny.save_adapter(tmp_path / "adapter", base, target_parameters=EXPERTS[1:])

    def swapped(tensors):
        for a in [name for name in tensors if "experts.lora_A" in name]:
            b = a.replace("lora_A", "lora_B")
            new_a = tensors[b].view(32, 4, 3).permute(2, 1, 0).reshape(12, 32)
            new_b = tensors[a].view(3, 4, 32).permute(2, 1, 0).reshape(32, 12)
            tensors |= {a: new_a, b: new_b}
        return tensors

    tiny.edit_tensors(tmp_path / "adapter", swapped)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", peft_version="0.18.1")
    ckpt.merge(tmp_path / "adapter", output=out)
    assert_computes(out, live)


@pytest.mark.parametrize(("kind", "targets"), [("gpt2", [*GPT2, "lm_head"]), ("bigcode", GPT2)])
def test_a_model_that_transformers_lacks_is_read_from_its_files(kind, targets, tmp_path, out):
    base = tiny.save_base(tmp_path / "base", kind)
    live = tiny.save_adapter(tmp_path / "adapter", base, target_modules=targets)
    known = {
        key: tiny.read_json(base / "config.json")[key] for key in ("model_type", "architectures")
    }
    tiny.edit_json(
        base / "config.json", model_type="homemade", architectures=["HomemadeForCausalLM"]
    )
    ckpt.merge(tmp_path / "adapter", output=out)
    tiny.edit_json(out / "config.json", **known)
    assert_computes(out, live)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Conv1d(8, 8, 3)
        self.volume = torch.nn.Conv3d(8, 8, (1, 1, 2))
        self.attention = torch.nn.MultiheadAttention(8, 2)

    def forward(self, x):
        x = self.volume(self.line(x)[:, :, None, None]).flatten(2).transpose(1, 2)
        return self.attention(x, x, x)[0]


@pytest.mark.parametrize("version", [peft.__version__, "0.17.0"])
def test_plain_torch_layers(version, tmp_path, out):
    needs("peft>=0.15")
    torch.manual_seed(0)
    model, x = Plain(), torch.randn(2, 8, 9)
    torch.save(model.state_dict(), tmp_path / "plain.pt")
    tiny.adapt(model, target_modules=["line", "volume", "attention"]).save_pretrained(
        tmp_path / "a"
    )
    tiny.edit_json(tmp_path / "a/adapter_config.json", peft_version=version)
    fresh = Plain()
    fresh.load_state_dict(torch.load(tmp_path / "plain.pt"))
    live = peft.PeftModel.from_pretrained(fresh, tmp_path / "a")

    ckpt.merge(tmp_path / "a", base=tmp_path / "plain.pt", output=out)
    merged = Plain()
    merged.load_state_dict(tiny.read_tensors(out))
    torch.testing.assert_close(merged(x), live(x), atol=1e-5, rtol=1e-4)


def test_biases_that_were_trained_and_not_saved_are_reported(tmp_path, out):
    tiny.save_adapter(tmp_path / "a", tiny.save_base(tmp_path / "base", **BIASED), bias="lora_only")
    tiny.edit_tensors(tmp_path / "a", lambda ts: {n: t for n, t in ts.items() if "lora_" in n})
    (found,) = ckpt.merge(tmp_path / "a", output=out).findings
    assert (found.code, found.severity) == ("saved-module-missing", "warning")
