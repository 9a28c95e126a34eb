import codecs

import pytest
import torch
import transformers
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import assert_same_tensors, refused


def files(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def without_weights(folder):
    ours = ("model.safetensors", "ckpt.json", "README.md")
    return {n: data for n, data in files(folder).items() if n not in ours}


def test_unknown_files_are_carried_over_and_stale_ones_are_not(adapter, base, out):
    for name in ("modeling_x.py", "LICENSE", "preprocessor_config.json", "1_Pooling/config.json"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_bytes(b'{ "as":\r\n "typed" }')
    save_file({"mtp.weight": torch.ones(2)}, base / "mtp.safetensors")
    kept = without_weights(base)

    state = tiny.read_tensors(base)
    torch.save(state, base / "pytorch_model.bin")
    torch.save(state, base / "backup.pt")
    tiny.save_base(base / "older")
    for name in (
        "onnx/model.onnx",
        "original/params.json",
        "x.gguf",
        ".git/HEAD",
        "args.json",
        "README.md",
    ):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text("{}")
    result = ckpt.merge(adapter, output=out)
    assert without_weights(out) == kept
    assert "backup.pt" in " ".join(result.notes)


def test_a_tokenizer_that_was_only_saved_again_does_not_replace_the_bases(adapter, base, out):
    transformers.AutoTokenizer.from_pretrained(base, padding_side="right").save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_bytes(tiny.CHAT_TEMPLATE.replace("\n", "\r\n").encode())
    transformers.GenerationConfig(eos_token_id=258, top_k=50).save_pretrained(adapter)
    assert not ckpt.merge(adapter, output=out).notes
    assert without_weights(out) == without_weights(base)


def test_a_new_end_token_wins_and_stops_generation(adapter, base, out):
    (base / "special_tokens_map.json").write_text('{"eos_token": "<|end|>"}')
    tiny.tokenizer(eos_token="<|done|>", chat_template=None).save_pretrained(adapter)
    result = ckpt.merge(adapter, output=out)
    merged = transformers.AutoTokenizer.from_pretrained(out)
    assert (merged.eos_token, merged.chat_template) == ("<|done|>", tiny.CHAT_TEMPLATE)
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [258, 259]
    assert "tokenizer comes from" in " ".join(result.notes)


def test_a_template_inside_the_replaced_config_is_kept(adapter, base, out):
    (base / "chat_template.jinja").unlink(missing_ok=True)
    tiny.edit_json(base / "tokenizer_config.json", chat_template="inside")
    tiny.tokenizer(eos_token="<|start|>", chat_template=None).save_pretrained(adapter)
    ckpt.merge(adapter, output=out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "inside"


def test_a_changed_template_wins_over_the_bases_file(adapter, out):
    tiny.tokenizer(chat_template=None).save_pretrained(adapter)
    tiny.edit_json(adapter / "tokenizer_config.json", chat_template="trained")
    ckpt.merge(adapter, output=out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "trained"


def test_tokens_without_embeddings_are_refused(adapter, out):
    grown = tiny.tokenizer()
    grown.add_tokens([f"<new{n}>" for n in range(20)])
    grown.save_pretrained(adapter)
    with refused("vocab-mismatch", "279 tokens"):
        ckpt.merge(adapter, output=out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, adapter, base, out):
    ckpt.merge(adapter, output=out.with_name("clean"))
    for file in (
        adapter / "adapter_config.json",
        base / "config.json",
        base / "tokenizer_config.json",
    ):
        file.write_bytes(codecs.encode(file.read_text().replace("\n", "\r\n"), encoding))
    ckpt.merge(adapter, output=out)
    assert_same_tensors(out, out.with_name("clean"))
    assert tiny.load(out).config.vocab_size == tiny.VOCABULARY
    assert transformers.AutoTokenizer.from_pretrained(out).eos_token == "<|end|>"


def test_a_side_file_is_applied_if_it_fits_and_stops_the_merge_if_not(adapter, out):
    norm = torch.randn(32)
    torch.save({"base_model.model.model.norm.weight": norm}, adapter / "non_lora_trainables.bin")
    ckpt.merge(adapter, output=out)
    assert tiny.read_tensors(out)["model.norm.weight"].equal(norm)
    save_file({"v_head.weight": torch.ones(1, 32)}, adapter / "value_head.safetensors")
    with refused("side-weights", "value_head"):
        ckpt.merge(adapter, output=out, force=True)


def test_what_llama_factory_sets_on_every_tokenizer_is_no_change(adapter, base, out):
    own = {"padding_side": "left", "model_max_length": 9}
    transformers.AutoTokenizer.from_pretrained(base, **own).save_pretrained(adapter)
    (adapter / "trainer_log.jsonl").touch()
    assert not ckpt.merge(adapter, output=out).notes
    assert without_weights(out) == without_weights(base)
