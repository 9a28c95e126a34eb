"""Every file and setting beside an adapter ends in the ledger, and the output can be shared."""

import json
import random
import shutil
from collections import Counter

import pytest
import torch
import transformers
import yaml
from safetensors.torch import save_file

import ckpt
from fixtures import tiny
from tests.helpers import refused

FILES = {
    "notes.txt": "unused",
    "data/train.csv": "unused",
    "data/deep/er/ids.bin": "unused",
    "数据 [1].json": "unused",
    "train.py": "unused",
    "model.gguf": "unused",
    "optimizer.pt": "noise",
    "wandb/run/files/x": "noise",
    ".git/HEAD": "noise",
    "README.md": "noise",
}
SETTINGS = {
    ("config.json", "rms_norm_eps"): (1e-3, "used"),
    ("config.json", "hidden_act"): ("gelu", "used"),
    ("config.json", "my_own_key"): ([1, {"a": 2}], "used"),
    ("config.json", "use_cache"): (False, "noise"),
    ("config.json", "transformers_version"): ("4.0.0", "noise"),
    ("config.json", "quantization_config"): ({"load_in_4bit": True}, "noise"),
    ("config.json", "num_beams"): (1, "same"),
    ("generation_config.json", "max_new_tokens"): (99, "used"),
    ("generation_config.json", "top_k"): (50, "same"),
    ("generation_config.json", "transformers_version"): ("4.0.0", "noise"),
    ("tokenizer_config.json", "padding_side"): ("left", "used"),
    ("tokenizer_config.json", "truncation_side"): ("right", "same"),
    ("tokenizer_config.json", "name_or_path"): ("/somewhere", "noise"),
    ("preprocessor_config.json", "size"): (12, "used"),
    ("preprocessor_config.json", "processor_class"): ("Other", "noise"),
}


def entries_for(result, folder, file):
    return [
        each
        for each in result.ledger
        if each.input == str(folder) and each.setting is None
        if each.file == file or (each.file.endswith("/") and file.startswith(each.file))
    ]


def files_in(folder):
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack, ckpt.recover])
def test_random_files_and_settings_are_each_entered_once(write, seed, adapter, base, out):
    rng = random.Random(seed)
    (base / "preprocessor_config.json").write_text('{"size": 8, "do_resize": true}')
    files = rng.sample(sorted(FILES), rng.randint(1, 9))
    settings = rng.sample(sorted(SETTINGS), rng.randint(1, len(SETTINGS)))
    for name in files:
        (adapter / name).parent.mkdir(parents=True, exist_ok=True)
        (adapter / name).write_text("some text")
    for file, key in settings:
        for name in (file, "tokenizer.json") if file.startswith("tokenizer") else (file,):
            if not (adapter / name).exists():
                shutil.copy(base / name, adapter)
        tiny.edit_json(adapter / file, **{key: SETTINGS[file, key][0]})

    result = write(adapter, output=out)
    receipt = " ".join(result.changed if write is ckpt.recover else result.notes)
    assert max(Counter((e.input, e.file, e.setting) for e in result.ledger).values()) == 1
    for folder in (adapter, base):
        for name in files_in(folder):
            (entry,) = entries_for(result, folder, name)
            assert entry.reason
            assert folder == base or entry.state == FILES.get(name, entry.state), entry
    entered = {(e.file, e.setting): e.state for e in result.ledger if e.setting}
    assert entered == {each: SETTINGS[each][1] for each in settings}
    for file, key in settings:
        value, state = SETTINGS[file, key]
        if state == "used":
            assert tiny.read_json(out / file)[key] == value
            assert key in receipt
    if unknown := [name for name in files if FILES[name] == "unused" and name != "model.gguf"]:
        assert min(unknown) in receipt


def test_a_dry_run_prints_the_ledger_and_json_has_it(adapter, command):
    (adapter / "[red]notes.txt").write_text("x")
    assert "[red]notes.txt" in command("merge", adapter, "--dry-run").stdout
    ledger = json.loads(command("merge", adapter, "--dry-run", "--json").stdout)["ledger"]
    assert {"input", "file", "setting", "state", "reason"} == set(ledger[0])
    assert [e["state"] for e in ledger if e["file"] == "[red]notes.txt"] == ["unused"]


def test_weights_that_no_index_names_stay_with_the_model(adapter, base, out):
    (base / "draft").mkdir()
    save_file({"mtp.weight": torch.ones(2)}, base / "model-mtp.safetensors")
    tiny.model(hidden_size=16).save_pretrained(base / "draft")  # the same names, other shapes
    ckpt.merge(adapter, output=out)
    for name in ("model-mtp.safetensors", "draft/model.safetensors", "draft/config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()


def test_weights_in_a_subfolder_of_the_adapter_stop_the_merge(adapter, base, out):
    shutil.copytree(base, adapter / "exports/merged")
    (adapter / "projector").mkdir()
    save_file({"fc.weight": torch.ones(2)}, adapter / "projector/model.safetensors")
    with refused("side-weights", "projector.*fc.weight"):
        ckpt.merge(adapter, output=out)
    result = ckpt.merge(adapter, output=out, allow=["side-weights"])
    assert entries_for(result, adapter, "exports/merged/config.json")[0].state == "unused"


def test_what_lies_beside_a_side_files_model_is_not_dropped(adapter, out):
    norm = {"model.norm.weight": torch.randn(32)}
    state = {"model": norm, "optimizer": {"state": {0: torch.ones(32)}}, "step": torch.tensor(3)}
    torch.save(state, adapter / "extra.pt")
    ckpt.merge(adapter, output=out)
    assert tiny.read_tensors(out)["model.norm.weight"].equal(norm["model.norm.weight"])
    torch.save({**state, "projector": {"weight": torch.ones(2, 2)}}, adapter / "extra.pt")
    with refused("side-weights", "projector.weight"):
        ckpt.merge(adapter, output=out, force=True)


@pytest.mark.parametrize("name", ["value_head.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack])
def test_a_value_head_can_be_kept(write, name, adapter, out):
    head = {"v_head.summary.weight": torch.ones(1, 32)}
    (save_file if name.endswith("safetensors") else torch.save)(head, adapter / name)
    with refused("side-weights") as caught:
        write(adapter, output=out)
    assert "--keep-side-weights" in caught.value.fix
    write(adapter, output=out, keep_side_weights=True)
    assert (out / name).read_bytes() == (adapter / name).read_bytes()
    assert not any("v_head" in key for key in tiny.read_tensors(out))


def test_a_kept_value_head_does_not_stop_verifying(adapter, out):
    save_file({"v_head.summary.weight": torch.ones(1, 32)}, adapter / "value_head.safetensors")
    torch.save({"model.norm.weight": torch.randn(32)}, adapter / "norm.pt")
    assert ckpt.merge(adapter, output=out, keep_side_weights=True, verify=True).verification


@pytest.mark.parametrize("where", ["adapter", "base"])
def test_a_template_as_windows_saves_it(where, adapter, base, out):
    file = {"adapter": adapter, "base": base}[where] / "chat_template.jinja"
    file.write_text("é {{ messages }}", encoding="utf-16")
    with refused("file-corrupt", "chat_template.jinja is UTF-16"):
        ckpt.merge(adapter, output=out)
    file.write_text("é {{ messages }}", encoding="utf-8-sig")
    ckpt.merge(adapter, output=out)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == "é {{ messages }}"


def card_of(folder):
    _, header, body = (folder / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    return yaml.safe_load(header), body


def test_the_card_has_the_base_its_licence_and_the_lineage(adapter, base, out):
    header = "---\r\nlicense: other\r\nlicense_name: acme\r\ntags: [x]\r\n---\r\n# Base"
    (base / "README.md").write_text(header, encoding="utf-8-sig", newline="")
    tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="acme/tiny")
    odd = adapter.rename(adapter.with_name("a`b*c"))
    ckpt.merge(odd, base=base, output=out)
    metadata, body = card_of(out)
    assert (metadata["base_model"], metadata["license_name"]) == ("acme/tiny", "acme")
    assert (metadata["license"], metadata.get("tags")) == ("other", None)
    assert "1. `` a`b*c ``" in body


def test_a_folder_is_no_base_model_but_one_can_be_set(adapter, out):
    ckpt.merge(adapter, output=out)
    assert "base_model" not in card_of(out)[0]
    ckpt.merge(adapter, output=out, force=True, overrides={"README.md:base_model": "acme/tiny"})
    assert card_of(out)[0]["base_model"] == "acme/tiny"


@pytest.mark.parametrize("write", [ckpt.merge, ckpt.stack, ckpt.recover])
def test_the_manifest_and_the_card_name_no_folder_of_the_user(write, run, base, out):
    write(run, base=base, output=out)
    for name in ("ckpt.json", "README.md"):
        text = (out / name).read_text()
        assert "run/checkpoint-6" in text
        assert "pytest" not in text and run.parent.name not in text
