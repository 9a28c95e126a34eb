"""Settings that were saved with an adapter reach the output. The oracle is the live model."""

import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file
from tokenizers import processors

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, needs, refused

LINEAR = {"rope_type": "linear", "factor": 4.0}


def rope(folder):
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    return getattr(config, "rope_parameters", None) or config.rope_scaling


def trained_with_rope(base, folder, scaling=LINEAR, seed=1, **settings):
    config = transformers.AutoConfig.from_pretrained(base, **settings)
    config.rope_scaling = {**(getattr(config, "rope_parameters", None) or {}), **scaling}
    live = tiny.adapt(tiny.load(base, config=config), seed)
    live.save_pretrained(folder)
    return live


def as_transformers_4(file):
    config = tiny.read_json(file)
    parameters = config.pop("rope_parameters", {"rope_theta": config.get("rope_theta")})
    for newer in ("head_dim", "mlp_bias", "attention_bias", "dtype"):
        config.pop(newer, None)
    config["rope_theta"] = parameters.pop("rope_theta")
    config.setdefault("rope_scaling", parameters if parameters.get("factor") else None)
    file.write_text(json.dumps(config))


@pytest.mark.parametrize("older", [None, "base", "adapter"])
def test_rope_in_a_config_beside_the_adapter(older, base, tmp_path, out):
    live = trained_with_rope(base, tmp_path / "adapter")
    live.config.save_pretrained(tmp_path / "adapter")
    if older:
        as_transformers_4(tmp_path / older / "config.json")
    result = ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert_computes(out, live)
    assert "linear" in " ".join(result.notes)
    if older == "base":  # in the spelling that the base's users can load
        assert tiny.read_json(out / "config.json")["rope_scaling"]["factor"] == 4


@pytest.mark.parametrize("older", ["base", "adapter"])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "llava", "gemma3"])
def test_a_config_that_was_only_saved_again_changes_nothing(kind, older, tmp_path, out):
    base, adapter = tiny.save_base(tmp_path / "base", kind), tmp_path / "adapter"
    live = tiny.save_adapter(adapter, base)
    live.config.use_cache, live.config.torch_dtype = False, "bfloat16"
    live.config.to_json_file(adapter / "config.json", use_diff=older == "adapter")
    if kind in ("llama", "qwen2"):
        as_transformers_4(tmp_path / older / "config.json")
    assert not ckpt.merge(adapter, output=out).notes
    assert (out / "config.json").read_bytes() == (base / "config.json").read_bytes()


def test_a_towers_setting_goes_to_that_tower(tmp_path, out):
    base, adapter = tiny.save_base(tmp_path / "base", "llava"), tmp_path / "adapter"
    config = tiny.save_adapter(adapter, base).config
    config.text_config.rms_norm_eps = 0.5
    config.text_config.save_pretrained(adapter)  # only the language model's config
    ckpt.merge(adapter, output=out)
    assert tiny.load(out).config.text_config.rms_norm_eps == 0.5


@pytest.mark.parametrize(
    ("change", "code", "says"),
    [
        ({"intermediate_size": 64}, "model-config-mismatch", "intermediate_size.*contradicts"),
        ({"num_hidden_layers": 1}, "model-config-mismatch", "would be ignored"),
        ({"model_type": "llava"}, "setting-conflict", "llava"),
        ({"vocab_size": 300}, "vocab-mismatch", "300 tokens"),
    ],
)
def test_a_setting_that_contradicts_the_tensors(change, code, says, adapter, base, out):
    tiny.edit_json(shutil.copy(base / "config.json", adapter / "config.json"), **change)
    with refused(code, says):
        ckpt.merge(adapter, output=out)


@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack])
def test_two_stages_that_disagree_are_settled_by_the_user(write, base, tmp_path, out):
    stages = [tmp_path / "one", tmp_path / "two"]
    for seed, folder in enumerate(stages, 1):
        live = trained_with_rope(base, folder, {**LINEAR, "factor": 2.0 * seed}, seed)
        live.config.save_pretrained(folder)
    with refused("setting-conflict", "rope_parameters"):
        write(*stages, output=out)
    write(*stages, output=out, overrides={"rope_scaling": {**LINEAR, "factor": 8.0}})
    assert rope(out)["factor"] == 8
    write(*stages, output=out, force=True, allow=["setting-conflict"])
    assert rope(out)["factor"] == 4


def swift_arguments(folder, **arguments):
    arguments = {"swift_version": "4.6.0", "hub_token": "hf_secret", **arguments}
    (folder / "args.json").write_text(json.dumps(arguments))


@pytest.mark.parametrize(
    "scaling", [{"type": "linear", "factor": 4.0}, '{"type": "linear", "factor": 4}', "linear"]
)
def test_rope_in_swifts_arguments(scaling, base, tmp_path, out):
    live = trained_with_rope(base, tmp_path / "adapter")
    swift_arguments(tmp_path / "adapter", rope_scaling=scaling, max_model_len=8192)
    result = ckpt.merge(tmp_path / "adapter", output=out, verify=True)
    assert assert_computes(out, live).config.max_position_embeddings == 8192
    assert "hf_secret" not in repr(result)


def test_rope_in_llama_factorys_arguments(base, tmp_path, out):
    live = trained_with_rope(base, tmp_path / "run/checkpoint-5")
    arguments = {"rope_scaling": "linear", "cutoff_len": 7000}
    (tmp_path / "run/training_args.yaml").write_text(yaml.safe_dump(arguments))
    ckpt.merge(tmp_path / "run/checkpoint-5", output=out, verify=True)
    assert_computes(out, live)


@pytest.mark.parametrize("write", [ckpt.stack, ckpt.recover])
def test_an_adapter_that_we_write_carries_its_settings_on(write, base, tmp_path, out):
    adapter, between = tmp_path / "adapter", tmp_path / "between"
    live = trained_with_rope(base, adapter)
    swift_arguments(adapter, rope_scaling=LINEAR, new_special_tokens=["<a>"])
    write(adapter, output=between)
    assert not any(b"hf_secret" in file.read_bytes() for file in between.iterdir())
    ckpt.merge(between, output=out)
    assert_computes(out, live)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("<a>") == [259]
    base.rename(base.with_name("gone"))
    with refused("base-unresolved", "rope_scaling"):
        write(adapter, output=between, force=True)


@pytest.mark.parametrize("tokenizer_class", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
def test_swifts_new_tokens_get_the_ids_that_they_had(tokenizer_class, adapter, base, out):
    # GPT-2's class adds a default token of its own as it loads.
    tiny.edit_json(base / "tokenizer_config.json", tokenizer_class=tokenizer_class)
    live = transformers.AutoTokenizer.from_pretrained(base)
    tokens = ["<route>", "<|end|>", "</route>"]
    live.add_special_tokens({"additional_special_tokens": tokens})
    swift_arguments(adapter, new_special_tokens=tokens)
    ckpt.merge(adapter, output=out, verify=True)
    merged, text = transformers.AutoTokenizer.from_pretrained(out), "a<route>b</route>"
    assert merged.encode(text) == live.encode(text)
    assert merged.decode(merged.encode(text), skip_special_tokens=True) == "ab"
    swift_arguments(adapter, new_special_tokens=[f"<{n}>" for n in range(20)])
    with refused("vocab-mismatch", "<1[23]>"):
        ckpt.merge(adapter, output=out, force=True)


@pytest.mark.parametrize(
    "setting",
    [{"padding_side": "left"}, {"model_max_length": 9}, {"unk_token": "<|start|>"}],
    ids=str,
)
def test_a_tokenizers_setting(setting, adapter, base, out):
    transformers.AutoTokenizer.from_pretrained(base, **setting).save_pretrained(adapter)
    ckpt.merge(adapter, output=out, verify=True)
    merged = transformers.AutoTokenizer.from_pretrained(out)
    assert {key: getattr(merged, key) for key in setting} == setting


def test_an_end_token_that_only_tokenizer_json_adds(adapter, out):
    live = tiny.tokenizer()
    live.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|end|>", special_tokens=[("<|end|>", 258)]
    )
    live.save_pretrained(adapter)
    ckpt.merge(adapter, output=out)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("a")[-1] == 258


def test_two_stages_that_gave_one_id_to_two_tokens(adapter, base, tmp_path, out):
    tiny.save_adapter(tmp_path / "two", base, seed=2)
    for folder in (adapter, tmp_path / "two"):
        grown = tiny.tokenizer()
        grown.add_tokens([f"<{folder.name}>"])
        grown.save_pretrained(folder)
    with refused("setting-conflict", "<adapter>"):
        ckpt.merge(adapter, tmp_path / "two", output=out)


def test_generation_settings(adapter, base, out):
    tiny.edit_json(base / "generation_config.json", repetition_penalty=1.2)
    (adapter / "generation_config.json").write_text('{"language": "hi", "eos_token_id": 257}')
    ckpt.merge(adapter, output=out, verify=True)
    merged = transformers.GenerationConfig.from_pretrained(out)
    assert (merged.language, merged.repetition_penalty) == ("hi", 1.2)
    assert merged.eos_token_id == [258, 257]
    (adapter / "sft_args.json").write_text('{"model_type": "x"}')  # ms-swift 2's own defaults
    ckpt.merge(adapter, output=out, force=True)
    assert "language" not in tiny.read_json(out / "generation_config.json")


@pytest.mark.parametrize("nested_in", ["base", "adapter"])
def test_processor_settings_in_either_layout(nested_in, adapter, base, out):
    def save(folder, size):
        part = {"image_processor_type": "CLIPImageProcessor", "crop_size": size}
        if folder.name == nested_in:
            (folder / "processor_config.json").write_text(json.dumps({"image_processor": part}))
        else:
            (folder / "preprocessor_config.json").write_text(json.dumps(part))

    save(base, 8)
    save(adapter, 8)
    assert not ckpt.merge(adapter, output=out).notes
    save(adapter, 16)
    ckpt.merge(adapter, output=out, force=True)
    (file,) = out.glob("*processor_config.json")
    assert (base / file.name).exists()
    assert '"crop_size": 16' in file.read_text()


def save_modules(folder, pooling, seed):
    paths = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_N": "Normalize"}
    modules = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 100 + seed}))
    for path, config in (("1_Pooling", {"pooling_mode": pooling}), ("2_Dense", {"bias": False})):
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    save_file(
        {"linear.weight": torch.full((2, 32), 1.0 + seed)}, folder / "2_Dense/model.safetensors"
    )


@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack, ckpt.recover])
def test_sentence_transformers_modules(write, adapter, base, out):
    save_modules(base, "mean", 0)
    (base / "2_Dense/model.safetensors").rename(base / "2_Dense/pytorch_model.bin")
    save_modules(adapter, "cls", 1)
    write(adapter, output=out)
    for name in ("sentence_bert_config.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert not (out / "2_Dense/pytorch_model.bin").exists()
    (adapter / "2_Dense/model.safetensors").unlink()
    with refused("saved-module-missing", "2_Dense"):
        write(adapter, output=out, force=True)


def test_set(adapter, out, command):
    needs("transformers>=5")
    settings = (
        "rope_theta=5e5",
        "generation_config.json:max_new_tokens=7",
        "tokenizer_config.json:padding_side=left",
        "note=a=b:c",
    )
    printed = command("merge", adapter, "-o", out, "--verify", *(f"--set={s}" for s in settings))
    assert "max_new_tokens" in printed.stdout
    assert (rope(out)["rope_theta"], tiny.load(out).config.note) == (5e5, "a=b:c")
    assert transformers.GenerationConfig.from_pretrained(out).max_new_tokens == 7
    assert transformers.AutoTokenizer.from_pretrained(out).padding_side == "left"


@pytest.mark.parametrize(
    ("setting", "status", "says"),
    [
        ("hidden_size=64", 1, "contradicts the tensors"),
        ("confg.json:x=1", 1, "config.json"),
        ("../x.json:x=1", 1, "no settings in such a file"),
        ("use_cache=False", 2, "true, false or null"),
        ("rope_scaling={factor: 2}", 2, "not JSON"),
        ("use_cache", 2, "key=value"),
        ("=1", 2, "[FILE:]KEY"),
    ],
)
def test_a_set_that_cannot_be_meant(setting, status, says, adapter, out, command):
    result = command("merge", adapter, "-o", out, "--set", setting, status=status)
    assert says in " ".join(result.stderr.split())
    assert not out.exists()


def test_a_key_of_the_bases_processor_does_not_overrule_the_trained_size(adapter, base, out):
    named = {"image_processor_type": "Qwen2VLImageProcessor"}
    size = {"shortest_edge": 3136, "longest_edge": 50176}
    (base / "preprocessor_config.json").write_text(json.dumps({**named, "max_pixels": 12845056}))
    saved = {"image_processor": {**named, "size": size}}
    (adapter / "processor_config.json").write_text(json.dumps(saved))
    ckpt.merge(adapter, output=out)
    assert tiny.read_json(out / "preprocessor_config.json") == {**named, "size": size}


@pytest.mark.parametrize(
    "arguments",
    [
        {"rope_scaling": {"type": "linear", "factor": None}},
        {"rope_scaling": {"type": "linear", "factor": float("nan")}},
        {"rope_scaling": "Linear.", "max_model_len": 4096},
        {"max_model_len": "long"},
    ],
    ids=str,
)
def test_arguments_that_give_no_config(arguments, adapter, out):
    swift_arguments(adapter, **arguments)
    with refused("file-corrupt", "args.json"):
        ckpt.merge(adapter, output=out)
