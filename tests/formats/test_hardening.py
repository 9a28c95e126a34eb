"""Files that are built to exhaust or to deceive, and systems unlike ours."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

import ckpt
from fixtures import fuzz, tiny
from tests.helpers import assert_computes, load_adapter


def safetensors(header):
    return len(header).to_bytes(8, "little") + header


def zipped(path, pickled):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", pickled)


def run(*arguments, before="", **environment):
    code = f"{before}\nfrom ckpt.cli.main import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True)


BOMBS = {
    "header": ("model.safetensors", lambda: (1 << 31).to_bytes(8, "little") + b"{}", "bytes in a"),
    "tensors": (
        "model.safetensors",
        lambda: safetensors(b"{" + b'"":{"data_offsets":0},' * 1_000_001 + b"}"),
        "1,000,000 tensors",
    ),
    "values": ("config.json", lambda: b'{"a":[' + b"[]," * 20_000_000 + b"0]}", "JSON values"),
    "nesting": ("config.json", lambda: b'{"a":' * 500 + b"0" + b"}" * 500, "levels of nesting"),
    "recursion": ("config.json", lambda: b'{"a":' * 1_000_000, "not valid JSON"),
    "string": (
        "pytorch_model.bin",
        lambda: b"\x80\x04\x8d" + (1 << 40).to_bytes(8, "little"),
        "bytes in a",
    ),
    "steps": ("pytorch_model.bin", lambda: b"\x80\x02" + b"]" * 50_000_000, "steps in a pickle"),
    "deep-key": (
        "pytorch_model.bin",
        lambda: b"\x80\x02})" + b"\x85" * 1_000_000 + b"Ns.",
        "tuples",
    ),
    "wide-key": ("pytorch_model.bin", lambda: b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", "tuples"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize("bomb", BOMBS)
def test_a_bomb_is_refused_under_a_cap_on_memory_and_time(bomb, base):
    name, content, limit = BOMBS[bomb]
    if name.endswith(".bin"):
        (base / "model.safetensors").unlink()
        zipped(base / name, content())
    else:
        (base / name).write_bytes(content())
    caps = """import resource as r
r.setrlimit(r.RLIMIT_DATA, (1 << 30,) * 2); r.setrlimit(r.RLIMIT_CPU, (40, 40))"""
    (found,) = json.loads(run("inspect", base, "--json", before=caps).stdout)["findings"]
    assert (found["code"], limit in found["message"]) == ("file-corrupt", True), found


def test_the_fuzzer_finds_nothing(tmp_path):
    seeds = fuzz.build_seeds(tmp_path / "seeds")
    assert [found for n in range(200) if (found := fuzz.one_round(n, seeds, tmp_path))] == []


def test_names_are_text_and_commands_are_quoted(adapter, tmp_path, command, monkeypatch):
    monkeypatch.setattr("click.utils.should_strip_ansi", lambda *_: False, raising=False)
    monkeypatch.setenv("NO_COLOR", "1")
    folder = adapter.rename(tmp_path / "it's [red]$(x); \x1b]0;title\x07")
    tiny.rename_tensors(folder, lambda name: f"module.{name}".replace("q_proj", "\x1b[2J[bold]q"))
    printed = command("inspect", folder, "--tensors").stdout
    assert "\x1b" not in printed
    assert "\\x1b[2J[bold]q" in printed
    (found,) = (each for each in ckpt.inspect(folder).findings if each.code == "key-wrapper")
    assert shlex.split(found.fix[found.fix.index("ckpt ") :]) == ["ckpt", "recover", str(folder)]


def test_spaces_chinese_and_windows_spellings_in_a_locale_without_utf_8(adapter, base, tmp_path):
    expected = load_adapter(base, adapter)
    home = tmp_path / "我的 模型"
    shutil.move(base, home / "base 基座")
    moved = shutil.move(adapter, home / "第一 阶段")
    tiny.edit_json(moved / "adapter_config.json", base_model_name_or_path=".\\base 基座\\")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    for name, environment in (("utf-8", {}), ("ascii", ascii_only)):
        named = ["--base", home / "base 基座"] * bool(environment)  # which it cannot spell
        done = run("merge", moved, *named, "-o", home / f"合并 {name}", **environment)
        assert done.returncode == 0, done.stderr
        assert_computes(home / f"合并 {name}", expected)
    for verb in ("inspect", "validate"):
        assert run(verb, moved, **ascii_only).returncode == 0


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_calls_that_only_linux_has_are_optional(system, adapter, base, out):
    """Only our modules take it for another system: torch would look for its libraries."""
    before = f"""
import fcntl, os, sys, types, psutil
from ckpt.engine import devices
from ckpt.store import disk
disk.sys = devices.sys = types.SimpleNamespace(platform={system!r})
fcntl.F_FULLFSYNC = fcntl.F_GETFD
del os.posix_fadvise, os.sched_getaffinity
psutil.Process.memory_info = lambda _: types.SimpleNamespace(peak_wset=1)
"""
    out.mkdir()
    for _ in range(2):  # the second replaces the first
        done = run("merge", adapter, "-o", out, "--force", before=before)
        assert done.returncode == 0, done.stderr
    assert_computes(out, load_adapter(base, adapter))
