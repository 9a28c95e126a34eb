"""What both models run on, and `merge(verify=True)` with a planner that is broken on purpose."""

import functools
import json
import shutil
import sys
import types

import peft
import pytest
import torch
import transformers

import ckpt
from benchmarks import tiny_classes
from ckpt.adapters.config import LoraConfig
from ckpt.engine import arithmetic, executor
from ckpt.formats.bitsandbytes_import import import_bitsandbytes
from ckpt.verify import deferred, run, weights
from fixtures import tiny
from tests.helpers import needs, refused


@pytest.fixture
def inputs(monkeypatch):
    """Every batch of token ids and its mask that reaches a Llama."""
    seen, forward = [], transformers.LlamaModel.forward

    def spy(self, input_ids=None, attention_mask=None, **others):
        seen.append((input_ids, attention_mask))
        return forward(self, input_ids, attention_mask, **others)

    monkeypatch.setattr(transformers.LlamaModel, "forward", spy)
    return seen


def test_prompts_run_padded_and_in_the_template(merge, inputs):
    merge.passes(prompts=["Why?"])
    ids, mask = inputs[-1]
    rows = [tiny.tokenizer().decode(row[kept == 1]) for row, kept in zip(ids, mask, strict=True)]
    assert {"Why?", "<|start|>user\nWhy?<|end|>\n<|start|>assistant\n"} <= set(rows)
    assert not mask.all()


def test_without_a_tokenizer_it_says_so(merge):
    for file in (*merge.base.glob("tokenizer*"), *merge.out.glob("tokenizer*")):
        file.unlink()
    (remark,) = merge.passes(prompts=["Why?"]).remarks
    assert "random tokens and not on the prompts" in remark


def test_the_outputs_alone_show_a_wrong_merge(merge, monkeypatch):
    monkeypatch.setattr(weights, "differences", lambda *_: [])
    merge.by_peft(dtype=torch.bfloat16).passes()
    shutil.copyfile(merge.base / "model.safetensors", merge.out / "model.safetensors")
    merge.fails("On a padded batch .* rounding explains only")


def test_an_image_reaches_the_vision_tower(unmerged):
    pytest.importorskip("PIL")
    base, tokenizer = tiny.save_base(unmerged.base, "llava"), tiny.tokenizer()
    tokenizer.add_tokens([*(f"<{n}>" for n in range(12)), "<image>"], special_tokens=True)
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    transformers.LlavaProcessor(
        images, tokenizer, 4, "default", num_additional_image_tokens=1
    ).save_pretrained(base)
    tiny.save_adapter(unmerged.adapter, base, target_modules=".*vision_tower.*q_proj")
    checked = ckpt.merge(unmerged.adapter, output=unmerged.out, verify=True).verification
    assert "an image through the processor" in checked.inputs
    assert checked.modules_exercised == checked.modules == 2
    assert checked.adapter_effect > 10 * checked.tolerance


def test_a_sound_reaches_a_speech_model(unmerged):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        d_model=16,
        max_source_positions=50,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    transformers.WhisperForConditionalGeneration(config).save_pretrained(unmerged.base)
    features = transformers.WhisperFeatureExtractor(chunk_length=1)
    vocabulary = {"a": 0, "<|endoftext|>": 1}
    (unmerged.base / "vocab.json").write_text(json.dumps(vocabulary))
    (unmerged.base / "merges.txt").write_text("#version: 0.2\n")
    features.save_pretrained(unmerged.base)
    tiny.save_adapter(unmerged.adapter, unmerged.base)
    checked = ckpt.merge(unmerged.adapter, output=unmerged.out, verify=True).verification
    assert checked.inputs == ("a sound through the processor",)
    assert checked.modules_exercised == checked.modules == 6


def test_an_adapter_on_the_trunk_of_a_language_model(base, tmp_path, out):
    trunk = tiny.load(base, transformers.AutoModel)
    tiny.adapt(trunk, task_type="FEATURE_EXTRACTION").save_pretrained(tmp_path / "adapter")
    checked = ckpt.merge(tmp_path / "adapter", output=out, verify=True).verification
    assert checked.modules_exercised == checked.modules == 4


def test_a_repaired_copy_is_used_only_where_needed_and_is_named(adapter, tmp_path, out):
    assert ckpt.merge(adapter, output=out, verify=True).verification.remarks == ()
    tiny.rename_tensors(adapter, lambda name: f"module.{name}")
    (remark,) = ckpt.merge(adapter, output=out, verify=True, force=True).verification.remarks
    assert "repaired copy" in remark


def test_an_adapter_that_peft_loads_in_part_proves_nothing(merge):
    tiny.rename_tensors(merge.adapter, lambda name: name.replace("layers.1", "layers.7"))
    with refused("verify-unavailable", "skips .*layers.7"):
        merge.passes()


def test_an_unknown_quantization_is_refused_before_the_merge(base):
    tiny.edit_json(base / "config.json", quantization_config={"quant_method": "hqq"})
    with refused("verify-unavailable", "hqq"):
        run.check_possible(base, [])


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("generation_config.json", b'{"num_beams": 2}', "num_beams"),
        ("tokenizer.json", b"{}", "tokenizer does not load"),
        ("config.json", b'{"model_type": "llama", "architectures": ["LlamaModel"]}', "LlamaModel"),
    ],
)
def test_a_plan_with_a_wrong_file_writes_nothing(name, content, says, adapter, out, monkeypatch):
    writing = executor.writing

    def broken(plan, *arguments, **options):
        plan.other_files[name] = content
        return writing(plan, *arguments, **options)

    monkeypatch.setattr(executor, "writing", broken)
    with refused("verify-failed", says):
        ckpt.merge(adapter, output=out, verify=True)
    assert not out.exists()


def test_a_planner_that_misreads_the_scale_writes_nothing(adapter, out, monkeypatch):
    monkeypatch.setattr(LoraConfig, "scale", lambda *_: 1.0)
    with refused("verify-failed", "q_proj.weight is .* from PEFT's merge"):
        ckpt.merge(adapter, output=out, verify=True)
    assert not out.exists()


def test_a_cross_encoder_whose_head_was_not_trained(unmerged):
    """sentence-transformers adds its adapter through transformers, which wraps no head."""
    tiny.save_base(unmerged.base, "bert")
    cls = transformers.BertForSequenceClassification
    tiny.load(unmerged.base, cls, num_labels=1).save_pretrained(unmerged.base)
    model = tiny.load(unmerged.base)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], init_lora_weights=False)
    model.add_adapter(config)
    model.save_pretrained(unmerged.adapter)
    checked = ckpt.merge(unmerged.adapter, output=unmerged.out, verify=True).verification
    assert checked.adapter_effect > checked.tolerance


def test_bitsandbytes_neither_warns_nor_asks_for_a_kernel(tmp_path, monkeypatch, caplog):
    """The real one does both as it is imported, but only on processors with AVX-512."""
    (tmp_path / "bitsandbytes.py").write_text(
        "import logging\n"
        "try:\n    from kernels import get_kernel\n"
        "except ImportError:\n    logging.getLogger('bitsandbytes.ops').warning('no kernel')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "kernels", kernels := types.SimpleNamespace(get_kernel=None))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # so that the real one comes back
    del sys.modules["bitsandbytes"]
    import_bitsandbytes()
    assert not hasattr(sys.modules["bitsandbytes"], "get_kernel")
    assert (sys.modules["kernels"], caplog.records) == (kernels, [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_verify_passes_a_right_merge_and_fails_a_wrong_one(
    dtype, device, tmp_path, out, monkeypatch
):
    base = tiny.save_base(tmp_path / "base", dtype=dtype, tie_word_embeddings=True)
    tiny.save_adapter(tmp_path / "one", base, target_modules=["lm_head", "q_proj"])
    tiny.save_adapter(tmp_path / "two", base, seed=2, modules_to_save=["norm"])
    stages = tmp_path / "one", tmp_path / "two"
    checked = ckpt.merge(
        *stages, output=tmp_path / "right", verify=True, device=device
    ).verification
    assert checked.error <= checked.tolerance < checked.adapter_effect / 10
    assert checked.modules_exercised == checked.modules == 4

    load = arithmetic.Arithmetic._load_uncached
    monkeypatch.setattr(arithmetic.Arithmetic, "_load_uncached", lambda *a: load(*a) * 0.95)
    with refused("verify-failed"):
        ckpt.merge(*stages, output=out, verify=True, device=device)
    assert not out.exists()


def test_verify_runs_no_remote_code_unasked(adapter, base, tmp_path, out):
    (base / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    tiny.edit_json(
        base / "config.json", model_type="mine", architectures=["Model"], auto_map=auto_map
    )
    with refused("verify-unavailable", "--trust-remote-code"):
        ckpt.merge(adapter, output=out, verify=True)
    ckpt.merge(adapter, output=out)
    assert not (tmp_path / "ran").exists()


def test_a_prompt_on_the_command_line_implies_verify(adapter, out, command, inputs):
    printed = command("merge", adapter, "-o", out, "--prompt", "Why?", "--prompt", "How?").stdout
    assert "with the prompts" in " ".join(printed.split())
    ran = " ".join(tiny.tokenizer().batch_decode(inputs[-1][0]))
    assert "Why?" in ran
    assert "How?" in ran


def test_a_long_prompt_keeps_only_its_last_logits(merge, monkeypatch):
    widths, forward = [], transformers.LlamaForCausalLM.forward

    @functools.wraps(forward)
    def spy(self, **inputs):
        result = forward(self, **inputs)
        widths.append((inputs["input_ids"].shape[1], result.logits.shape[1]))
        return result

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", spy)
    merge.passes(prompts=["Why? " * 100])
    assert all(tokens > 500 and logits < 128 for tokens, logits in widths)
    assert widths


def test_reading_in_blocks_changes_no_result(merge, monkeypatch):
    whole = merge.by_peft(dtype=torch.bfloat16).passes()
    monkeypatch.setattr(deferred, "_BLOCK_ELEMENTS", 1000)
    in_blocks = merge.passes()
    assert in_blocks.error == pytest.approx(whole.error, rel=1e-2)
    assert in_blocks.adapter_effect == pytest.approx(whole.adapter_effect, rel=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "BartForSequenceClassification",  # it needs an end token
        "ElectraForMultipleChoice",  # it takes one more dimension
        "Gemma4ForCausalLM",  # settings that differ by layer
        "Qwen3VLForConditionalGeneration",  # an image as a list of patches, without a processor
        "VoxtralForConditionalGeneration",  # a sound, likewise
    ],
)
def test_a_class_of_the_sweep(name, tmp_path, out):
    needs("transformers>=5.27")
    tiny_classes.save(name, tmp_path)
    merged = ckpt.merge(tmp_path / "adapter", base=tmp_path / "base", output=out, verify=True)
    assert merged.verification.modules_exercised == merged.verification.modules >= 14


def test_a_lora_that_the_model_bypasses_is_named(unmerged):
    """Mamba multiplies by the weight of `dt_proj`, and never calls the layer."""
    needs("transformers>=5.27")
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1}
    config = transformers.MambaConfig(**sizes, initializer_range=1.0)
    transformers.MambaForCausalLM(config).save_pretrained(unmerged.base)
    tiny.save_adapter(unmerged.adapter, unmerged.base, target_modules=["dt_proj"], strength=1)
    unmerged.by_peft().fails("PEFT's own merge is .*never called backbone.layers.0.mixer.dt_proj")


def test_weights_are_compared_even_if_nothing_runs(merge, monkeypatch):
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda *_, **__: 1 / 0)
    with refused("verify-unavailable", "21 tensors are right.*ZeroDivisionError"):
        merge.passes()
    shutil.copyfile(merge.base / "model.safetensors", merge.out / "model.safetensors")
    merge.fails("from PEFT's merge")


def test_no_config_picks_code_to_run(merge, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_config.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    megatron = {"megatron_config": {"num_layers": 1}, "megatron_core": "named_by_a_config"}
    tiny.edit_json(merge.adapter / "adapter_config.json", **megatron)
    for folder in (merge.base, merge.out):
        tiny.edit_json(folder / "config.json", attn_implementation="no_such_kernel")
    assert merge.passes().modules_exercised == 4
