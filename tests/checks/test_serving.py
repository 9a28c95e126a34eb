"""The expected verdicts come from the targets' sources. Neither target is needed to run these."""

import json
import shlex

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckpt
from ckpt.checks import serving
from ckpt.checks.subject import Subject
from ckpt.store.checkpoint import Checkpoint
from fixtures import tiny
from tests.helpers import needs

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EMBEDDING_FLAG = "--enable-lora-embedding-modules"


def assess(folder, target, base=None, **options):
    subject = Subject(Checkpoint.at(folder))
    return serving.assess(subject, base and Checkpoint.at(base), target, **options)


def assert_verdicts(folder, base, vllm, llama_cpp):
    """Each expectation is "works", or a verdict and words that the one finding must hold."""
    codes = {"fails": "serving-unsupported", "loses": "serving-loses", "unknown": "serving-unknown"}
    for target, expected in (("vllm", vllm), ("llama.cpp", llama_cpp)):
        verdict, _, words = expected.partition(": ")
        result, findings = assess(folder, target, base)
        problems = [each for each in findings if each.severity != "note"]
        assert result.verdict == verdict, (target, findings)
        assert (not result.commands) == (verdict == "fails")
        assert [each.code for each in problems] == ([codes[verdict]] if words else []), problems
        assert all(words in each.message and each.fix for each in problems), problems


def save_model(folder, name="LlamaForCausalLM", **settings):
    cls = getattr(transformers, name)
    cls(cls.config_class(**tiny.MODELS["gemma3"][1], **settings)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def save_base(folder, kind, **settings):
    tiny.save_base(folder, kind, **settings)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def add_sentencepiece(folder):
    """Only the presence of the file matters, and that another file lists the added tokens."""
    (folder / "tokenizer.model").write_bytes(b"pieces")
    (folder / "added_tokens.json").write_text(json.dumps(tiny.tokenizer().get_added_vocab()))
    return folder


def add_modules(folder, pooling, dense=None):
    modules = {"": ("Transformer", None), "1_Pooling": ("Pooling", pooling)}
    if dense is not None:
        modules["2_Dense"] = ("Dense", dense)
    listed = []
    for path, (kind, settings) in modules.items():
        listed.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if path:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(settings))
    if dense is not None:
        save_file({"linear.weight": torch.ones(8, 32)}, folder / "2_Dense/model.safetensors")
    (folder / "modules.json").write_text(json.dumps(listed))


def test_the_commands_for_a_plain_model_and_adapter(base, adapter):
    def words(folder, target, on=None):
        result, findings = assess(folder, target, on)
        assert (result.verdict, findings) == ("works", [])
        return [shlex.split(step) for step in result.commands]

    assert words(base, "vllm") == [["vllm", "serve", str(base)]]
    assert words(adapter, "vllm", base) == [
        ["vllm", "serve", str(base), "--enable-lora", "--lora-modules", f"tuned={adapter}"]
    ]
    assert words(base, "llama.cpp") == [
        ["python", "convert_hf_to_gguf.py", str(base), "--outfile", "base.gguf"],
        ["llama-server", "-m", "base.gguf"],
    ]
    convert_base, convert, serve = words(adapter, "llama.cpp", base)
    assert convert_base == words(base, "llama.cpp")[0]
    assert convert[2:] == [str(adapter), "--base", str(base), "--outfile", "adapter-lora.gguf"]
    assert serve == ["llama-server", "-m", "base.gguf", "--lora", "adapter-lora.gguf"]


def test_an_awkward_path_survives_the_shell_and_both_parsers(base, adapter):
    odd = adapter.rename(adapter.with_name("lr=1,r=4 {it's}"))
    module = shlex.split(assess(odd, "vllm", base)[0].commands[-1])[-1]
    assert json.loads(module)["path"] == str(odd)
    assert "," not in shlex.split(assess(odd, "llama.cpp", base)[0].commands[-1])[-1]


@pytest.mark.parametrize(
    ("lora", "limit"),
    [
        ({"r": 16}, None),
        ({"r": 17}, "32"),
        ({"r": 300}, "320"),
        ({"r": 512}, "512"),
        ({"rank_pattern": {"v_proj": 40}}, "64"),
        ({"rank_pattern": {"no_such_layer": 40}}, "64"),  # vLLM goes by the config
    ],
)
def test_the_rank_limit_is_the_smallest_that_vllm_allows(base, out, lora, limit):
    tiny.save_adapter(out, base, **lora)
    expected = ("--enable-lora", "--max-lora-rank", limit) if limit else ("--enable-lora",)
    assert assess(out, "vllm", base)[0].flags == expected


@pytest.mark.parametrize(
    ("lora", "vllm", "llama_cpp"),
    [
        ({"target_modules": "all-linear"}, "works", "works"),
        ({"r": 513}, "fails: 513", "works"),
        ({"use_dora": True}, "fails: use_dora", "fails: use_dora"),
        ({"lora_bias": True}, "fails: lora_bias", "fails: lora_bias"),
        ({"bias": "all"}, "fails: bias=all", "works"),  # this base has no bias to save
        ({"rank_pattern": {"q_proj": 8}}, "works", "works"),
        ({"alpha_pattern": {"q_proj": 24}}, "works", "loses: 1.self_attn.q_proj)"),
        ({"rank_pattern": {"q_proj": 8}, "use_rslora": True}, "works", "loses: use_rslora"),
        ({"modules_to_save": ["lm_head"]}, "fails: lm_head.weight", "fails: lm_head.weight"),
        ({"modules_to_save": ["input_layernorm"]}, "fails: layernorm", "loses: layernorm"),
        ({"trainable_token_indices": [1, 2]}, "fails: embed_tokens", "fails: embed_tokens"),
        ({"init_lora_weights": "gaussian"}, "works", "works"),
        ({"init_lora_weights": "pissa"}, "fails: pissa", "loses: PiSSA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "fails: replicat", "fails: replicat"),
        ({"alora_invocation_tokens": [1], "task_type": "CAUSAL_LM"}, "fails: aLoRA", "works"),
    ],
    ids=str,
)
def test_lora_features(base, out, lora, vllm, llama_cpp):
    tiny.save_adapter(out, base, **lora)
    assert_verdicts(out, base, vllm, llama_cpp)


def test_another_method(base, out):
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    peft.get_peft_model(tiny.load(base), config).save_pretrained(out)
    assert_verdicts(out, base, "fails: IA3", "fails: IA3")


@pytest.mark.parametrize("lora", [{"r": 9, "use_rslora": True}, {"alpha_pattern": {".*": 30}}])
def test_the_scale_for_llama_cpp_restores_that_of_peft(base, out, lora):
    live = tiny.save_adapter(out, base, **lora)
    layer = live.base_model.model.model.layers[0].self_attn.q_proj
    result, [note] = assess(out, "llama.cpp", base)
    flag, value = result.flags
    assert (result.verdict, flag, note.severity) == ("works", "--lora-scaled", "note")
    assert "--lora" not in shlex.split(result.commands[-1])
    applied = float(value.rpartition(":")[2]) * 12 / layer.r["default"]
    assert applied == pytest.approx(layer.scaling["default"])


@pytest.mark.parametrize(
    ("kind", "tied", "module", "vllm", "llama_cpp"),
    [
        ("llama", False, "embed_tokens", "works", "works"),
        ("llama", False, "lm_head", "works", "works"),
        ("llama", True, "embed_tokens", "works", "fails: aborts"),
        ("llama", True, "lm_head", "works", "fails: no head"),
        ("gemma3", False, "lm_head", "fails: takes none", "works"),
    ],
)
def test_lora_on_the_embedding_or_head(tmp_path, out, kind, tied, module, vllm, llama_cpp):
    base = save_base(tmp_path / "base", kind, tie_word_embeddings=tied)
    tiny.save_adapter(out, base, target_modules=[module])
    assert_verdicts(out, base, vllm, llama_cpp)
    assert (EMBEDDING_FLAG in assess(out, "vllm", base)[0].flags) == (vllm == "works")


def test_an_embedding_that_was_trained_under_its_lora(base, out):
    live = tiny.adapt(tiny.load(base), target_modules=["embed_tokens"])
    live.get_input_embeddings().base_layer.weight.data[5] += 1
    live.save_pretrained(out)
    assert_verdicts(out, base, "loses: embed_tokens.weight", "loses: embed_tokens.weight")
    assert assess(out, "vllm", base, with_values=False)[0].verdict == "works"


def test_an_embedding_that_was_only_rounded_is_not_lost(base, out):
    tiny.adapt(tiny.load(base).bfloat16(), target_modules=["embed_tokens"]).save_pretrained(out)
    assert_verdicts(out, base, "works", "works")


def test_a_larger_vocabulary(base, out):
    model = tiny.load(base)
    model.resize_token_embeddings(280, mean_resizing=False)
    tiny.adapt(model, target_modules=["embed_tokens", "lm_head"]).save_pretrained(out)
    assert_verdicts(out, base, "fails: larger vocabulary", "fails: larger vocabulary")


def test_a_classifier_adapter_needs_a_classifier_base(base, tmp_path, out):
    classifier = save_model(tmp_path / "classifier", "LlamaForSequenceClassification")
    model = tiny.load(base, transformers.LlamaForSequenceClassification, num_labels=5)
    tiny.adapt(model, task_type="SEQ_CLS").save_pretrained(out)
    assert_verdicts(out, base, "fails: cannot add one", "fails: score.weight")
    result, _ = assess(out, "vllm", classifier)
    assert (result.verdict, result.flags[1:]) == ("works", ("--max-lora-cls-labels", "5"))


@pytest.mark.parametrize(
    ("kind", "parameters", "vllm", "is_mixed"),
    [
        ("qwen3_moe", EXPERTS, "works", True),
        ("gpt_oss", EXPERTS, "works", False),
        ("gpt_oss", EXPERTS[:1], "unknown: gate_up_proj", False),
        ("mixtral", EXPERTS, "loses: block_sparse_moe", True),
    ],
)
def test_fused_experts(tmp_path, out, kind, parameters, vllm, is_mixed):
    needs("transformers>=5")
    base = save_base(tmp_path / "base", kind)
    tiny.save_adapter(out, base, target_parameters=parameters)
    assert_verdicts(out, base, vllm, "fails: fused experts")
    words = shlex.split(assess(out, "vllm", base)[0].commands[-1])
    assert ("--enable-mixed-moe-lora-format" in words) == is_mixed
    assert ('"is_3d_lora_weight": true' in words[-1]) == is_mixed


def test_a_vision_tower(tmp_path, out):
    base = save_base(tmp_path / "base", "llava")
    tiny.save_adapter(out, base)
    assert_verdicts(base, None, "works", "loses: only the language model")
    assert "--enable-tower-connector-lora" in assess(out, "vllm", base)[0].flags

    tiny.edit_json(base / "config.json", architectures=["Gemma3ForConditionalGeneration"])
    assert_verdicts(out, base, "works", "loses: vision_tower")
    result, _ = assess(base, "llama.cpp")
    assert (result.verdict, result.flags) == ("works", ("--mmproj", "mmproj-base.gguf"))
    assert "--mmproj --outfile mmproj-base.gguf" in result.commands[1]


def test_gpt2(tmp_path, out):
    base = save_base(tmp_path / "base", "gpt2")
    tiny.save_adapter(out, base, target_modules=["c_attn"])
    assert_verdicts(base, None, "works", "fails: n_ctx")
    tiny.edit_json(base / "config.json", n_ctx=1024)
    assert_verdicts(out, base, "fails: takes no adapters", "fails: transposes")


def test_gpt_neox_needs_its_old_key(base):
    tiny.edit_json(base / "config.json", architectures=["GPTNeoXForCausalLM"])
    assert_verdicts(base, None, "works", "fails: rotary_pct")


def test_a_side_file(base, adapter):
    save_file({"v_head.weight": torch.ones(1, 32)}, adapter / "value_head.safetensors")
    assert_verdicts(adapter, base, "loses: value_head.safetensors", "loses: value_head")


def test_a_tokenizer_beside_an_adapter_matters_only_if_it_differs(base, adapter):
    tiny.tokenizer().save_pretrained(adapter)
    assert assess(adapter, "vllm", base)[0].flags == ("--enable-lora",)
    assert_verdicts(adapter, base, "works", "works")
    tiny.tokenizer(chat_template="{{ messages }}").save_pretrained(adapter)
    assert assess(adapter, "vllm", base)[0].flags[1:] == ("--tokenizer", str(adapter))
    assert_verdicts(adapter, base, "works", "loses: chat template")


def test_keys_that_hold_the_name_of_the_adapter(base, adapter):
    tiny.rename_tensors(adapter, lambda name: name.replace(".weight", ".default.weight"))
    assert_verdicts(adapter, base, "fails: name in its keys", "fails: name in its keys")


def test_without_its_base_an_adapter_still_gets_its_flags(base, out):
    tiny.save_adapter(out, base, r=32)
    assert_verdicts(out, None, "unknown: not checked", "unknown: not checked")
    assert "serve BASE --enable-lora --max-lora-rank 32" in assess(out, "vllm")[0].commands[0]
    tiny.edit_json(out / "adapter_config.json", base_model_name_or_path="org/model")
    assert "serve org/model " in assess(out, "vllm")[0].commands[0]
    assert "--base" not in assess(out, "llama.cpp")[0].commands[0]


@pytest.mark.parametrize(
    ("name", "tied", "vllm", "llama_cpp"),
    [
        ("GemmaForCausalLM", True, "works", "works"),
        ("GemmaForCausalLM", False, "works", "loses: lm_head.weight"),
        ("Gemma2ForCausalLM", False, "fails: lm_head.weight", "loses: lm_head.weight"),
        ("CohereForCausalLM", False, "loses: lm_head.weight", "fails: lm_head.weight"),
        ("LlamaForCausalLM", False, "works", "works"),
        ("LlamaForSequenceClassification", False, "works", "fails: not in this version's list"),
    ],
)
def test_heads(out, name, tied, vllm, llama_cpp):
    add_sentencepiece(save_model(out, name, tie_word_embeddings=tied))
    assert_verdicts(out, None, vllm, llama_cpp)


@pytest.mark.parametrize(
    "lora", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}]
)
def test_merging_is_no_remedy_for_a_head_that_an_adapter_trained_on_gemma(tmp_path, out, lora):
    base = add_sentencepiece(save_model(tmp_path / "base", "Gemma2ForCausalLM"))
    tiny.save_adapter(out, base, **lora)
    result, [found] = assess(out, "llama.cpp", base)
    assert result.verdict == "loses"
    assert "lm_head" in found.message
    assert "merge" not in found.fix


def test_vllm_has_no_place_even_for_a_copy_of_the_embedding_on_gemma_2(out):
    add_sentencepiece(save_model(out, "Gemma2ForCausalLM"))
    tiny.edit_tensors(out, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    assert_verdicts(out, None, "fails: lm_head.weight", "works")


def test_a_head_that_only_repeats_the_embedding_is_no_loss(out):
    add_sentencepiece(save_model(out, "GemmaForCausalLM", tie_word_embeddings=False))
    tiny.edit_tensors(out, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"]})
    assert_verdicts(out, None, "works", "works")
    assert assess(out, "llama.cpp", with_values=False)[0].verdict == "loses"  # by the config


def test_what_a_model_may_hold_and_where(base):
    tiny.edit_tensors(base, lambda t: t | {"v_head.summary.weight": torch.ones(1, 32)})
    assert_verdicts(base, None, "fails: v_head", "fails: v_head")
    tiny.edit_tensors(base, lambda t: {n: v for n, v in t.items() if "v_head" not in n})
    (base / "model.safetensors").rename(base / "final.safetensors")
    assert_verdicts(base, None, "works", "fails: final.safetensors")


def test_a_bert_classifier_loses_its_pooler(out):
    save_model(out, "BertForSequenceClassification")
    assert_verdicts(out, None, "works", "loses: bert.pooler.dense")


def test_what_llama_cpp_needs_of_a_tokenizer(out):
    save_model(out, "GemmaForCausalLM")
    assert_verdicts(out, None, "works", "fails: no tokenizer.model")
    add_sentencepiece(out)
    assert_verdicts(out, None, "works", "works")
    (out / "added_tokens.json").unlink()
    tiny.edit_json(out / "tokenizer_config.json", added_tokens_decoder={})
    assert_verdicts(out, None, "works", "loses: <|end|>")
    for file in out.glob("tokenizer*"):
        file.unlink()
    assert_verdicts(out, None, "fails: no tokenizer", "fails: no tokenizer")


@pytest.mark.parametrize(
    ("changes", "vllm", "llama_cpp"),
    [
        ({"architectures": ["NewForCausalLM"]}, "unknown: not in this", "fails: not in this"),
        ({"quantization_config": {"load_in_4bit": True}}, "unknown: bitsand", "fails: bitsand"),
        ({"quantization_config": {"quant_method": "awq"}}, "works", "fails: awq"),
        ({"quantization_config": {"quant_method": "gptq"}}, "works", "works"),
    ],
)
def test_a_config_counts_for_a_model_and_for_a_base(base, adapter, changes, vllm, llama_cpp):
    tiny.edit_json(base / "config.json", **changes)
    assert_verdicts(base, None, vllm, llama_cpp)
    assert_verdicts(adapter, base, vllm, llama_cpp)


def test_remote_code_is_trusted_only_where_it_is_needed(base):
    tiny.edit_json(base / "config.json", auto_map={"AutoConfig": "own.Config"})
    assert assess(base, "vllm")[0].flags == ()
    tiny.edit_json(base / "config.json", model_type="own")
    assert assess(base, "vllm")[0].flags == ("--trust-remote-code",)


MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False}
MATRIX = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}


@pytest.mark.parametrize(
    ("architecture", "pooling", "dense", "vllm", "llama_cpp"),
    [
        ("LlamaModel", MEAN, None, "works", "works"),
        ("LlamaModel", {"pooling_mode": "lasttoken"}, None, "works", "works"),
        ("LlamaModel", {"pooling_mode": "max"}, None, "loses: (max)", "fails: (max)"),
        ("LlamaModel", MEAN, MATRIX, "works", "loses: 2_Dense"),
        ("Gemma3TextModel", MEAN, MATRIX, "works", "works"),
        ("Gemma3TextModel", MEAN, {**MATRIX, "bias": True}, "works", "loses: 2_Dense"),
    ],
)
def test_sentence_transformers_modules(base, architecture, pooling, dense, vllm, llama_cpp):
    tiny.edit_json(base / "config.json", architectures=[architecture])
    add_modules(base, pooling, dense)
    assert_verdicts(base, None, vllm, llama_cpp)
    convert = next(iter(assess(base, "llama.cpp")[0].commands), "")
    assert ("-dense-modules" in convert) == (architecture == "Gemma3TextModel")


@pytest.mark.parametrize("text", ["[1]", "{", '{"a": 1}', '[{"path": "../adapter"}]'])
def test_a_faulty_file_is_a_finding_and_leaves_the_verdict_open(base, text):
    (base / "modules.json").write_text(text)
    for target in serving.TARGETS:
        result, findings = assess(base, target)
        assert (result.verdict, [each.code for each in findings]) == ("unknown", ["file-corrupt"])


def test_a_fault_in_an_older_checkpoint_leaves_the_verdict_on_a_run(run):
    oldest = min(run.glob("checkpoint-*"))
    (oldest / "adapter_model.safetensors").write_bytes(b"cut off")
    result = ckpt.validate(run, target="vllm")
    assert (result.ok, result.serving.verdict) == (False, "works")


def test_several_checkpoints_get_findings_and_no_verdict(base, tmp_path):
    tiny.save_adapter(tmp_path / "dora", base, use_dora=True)
    result = ckpt.validate(tmp_path, target="vllm")
    assert [each.code for each in result.findings] == ["serving-unsupported"]
    assert result.serving is None
    assert "name one" in result.notes[0]


def test_a_folder_without_weights_gets_just_that_finding(tmp_path):
    result = ckpt.validate(tmp_path, target="vllm")
    assert [each.code for each in result.findings] == ["no-weights"]
    assert (result.serving.verdict, result.serving.commands) == ("unknown", ())


def test_an_adapter_with_an_error_gets_no_commands(adapter):
    tiny.rename_tensors(adapter, lambda name: f"module.{name}")
    assert ckpt.validate(adapter, target="vllm").serving.commands == ()


def test_an_unknown_target_is_refused(base):
    with pytest.raises(ValueError, match="ollama"):
        ckpt.validate(base, target="ollama")


def test_the_command_line(base, out, run, command):
    tiny.save_adapter(out, base, r=32, alpha_pattern={"q_proj": 1})
    shown = command("validate", out, "--for", "vllm").stdout
    assert "Should work in vLLM" in shown
    assert "--enable-lora --max-lora-rank 32" in shown
    report = json.loads(command("validate", out, "--for", "llama.cpp", "--json", status=1).stdout)
    assert report["serving"]["verdict"] == "loses"
    assert f"ckpt merge {out} --base {base}" in report["findings"][0]["fix"]
    assert f"ckpt stack {out}" in report["findings"][0]["fix"]
    assert f"tuned={run}" in command("validate", run, "--for", "vllm").stdout

    file = base / "model.safetensors"
    tiny.edit_tensors(base, lambda tensors: {name: t / 0 for name, t in tensors.items()})
    assert "Not known to work" in command("validate", base, "--for", "vllm", status=1).stdout
    file.write_bytes(file.read_bytes()[:100])
    assert "Not known to work" in command("validate", base, "--for", "vllm", status=1).stdout
