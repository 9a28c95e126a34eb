"""Each test has a cache of its own, which huggingface-hub reads from the environment on import."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from ckpt.formats import hub
from fixtures import tiny
from tests.helpers import assert_computes

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def ckpt(cache, *arguments, offline):
    environment = {**os.environ, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": str(int(offline))}
    command = [sys.executable, "-m", "ckpt", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)


def put_in_cache(cache, repo, folder):
    root = cache / f"models--{repo.replace('/', '--')}"
    for part in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (root / part).mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for number, file in enumerate(folder.iterdir()):
        (root / f"blobs/{number}").write_bytes(file.read_bytes())
        (root / f"snapshots/{COMMIT}/{file.name}").symlink_to(f"../../blobs/{number}")


@pytest.mark.parametrize(
    "recorded", ["example/tiny", f"/elsewhere/hub/models--example--tiny/snapshots/{COMMIT}/"]
)
def test_a_sharded_base_in_the_cache_merges_offline(recorded, tmp_path, out):
    tiny.model().save_pretrained(tmp_path / "base", max_shard_size="40KB")
    live = tiny.save_adapter(tmp_path / "adapter", tmp_path / "base")
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=recorded)
    put_in_cache(tmp_path / "cache", "example/tiny", tmp_path / "base")

    ckpt(tmp_path / "cache", "merge", tmp_path / "adapter", "-o", out, offline=True)
    assert_computes(out, live)
    root = tiny.read_json(out / "ckpt.json")["lineage"]["base"]
    assert (root["name"], root["revision"]) == ("example/tiny", COMMIT)
    assert not any(file.is_symlink() for file in out.iterdir())


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_cache_with_only_the_weights_is_said_to_lack_the_rest(is_whole, adapter, base, tmp_path):
    for file in [] if is_whole else [*base.glob("tokenizer*"), base / "generation_config.json"]:
        file.unlink()
    put_in_cache(tmp_path / "cache", "example/tiny", base)
    receipt = ckpt(tmp_path / "cache", "merge", adapter, "--base", "example/tiny", offline=True)
    messages = [each["message"] for each in receipt["findings"]]
    assert [("tokenizer" in m, "generation_config" in m) for m in messages] == (
        [] if is_whole else [(True, True)]
    )


def test_offline_and_not_cached_says_both(tmp_path):
    error = ckpt(tmp_path, "inspect", "example/absent", offline=True)["error"]
    assert error["code"] == "hub-unavailable"
    assert "HF_HUB_OFFLINE" in error["message"]


@pytest.mark.hub
def test_inspecting_a_hub_id_downloads_no_weights(tmp_path, download):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")  # or skip
    found = ckpt(tmp_path, "inspect", "HuggingFaceTB/SmolLM2-135M-Instruct", offline=False)
    assert (found["kind"], found["parameters"], found["findings"]) == ("model", 134_515_008, [])
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 1_000_000


@pytest.mark.parametrize("text", ["./a", "/a/b", "a/b/c", "D:\\models\\qwen", "a b", "~/a"])
def test_paths_are_no_hub_ids(text):
    assert hub.parse(text) is None


@pytest.fixture
def hub_that_answers(monkeypatch):
    """A server of our own in the Hub's place. It gives these answers in turn, then hangs."""
    answers, done = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "example" in self.path and not answers:
                done.wait(60)
                return
            status, code = answers.pop(0) if "example" in self.path else (404, "")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1")
        yield answers
        done.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "advice"),
    [
        ([(429, ""), (403, "GatedRepo")], "Accept its terms"),
        ([(404, "RepoNotFound")], "auth login"),
    ],
)
def test_a_refusal_is_not_hidden_by_a_cached_config(
    answers, advice, hub_that_answers, base, tmp_path
):
    (base / "model.safetensors").unlink()
    put_in_cache(tmp_path / "cache", "example/tiny", base)
    hub_that_answers.extend(answers)
    assert (
        advice in ckpt(tmp_path / "cache", "inspect", "example/tiny", offline=False)["error"]["fix"]
    )


def test_a_hub_that_hangs_leaves_the_cache(hub_that_answers, base, tmp_path):
    put_in_cache(tmp_path / "cache", "example/tiny", base)
    assert ckpt(tmp_path / "cache", "inspect", "example/tiny", offline=False)["kind"] == "model"
