"""Each test has a cache of its own, which huggingface-hub reads from the environment on import."""

import json
import os
import subprocess
import sys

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
