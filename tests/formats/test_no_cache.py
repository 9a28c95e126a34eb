"""The oracle is the same merge from a local copy of the base."""

import json
import os
import random
import shutil
import subprocess
import sys
import types

import pytest
import torch

import ckpt
from ckpt.formats import read_ahead, remote
from ckpt.formats.tensor import Extent
from fixtures import tiny
from fixtures.stand_in_hub import REPO
from tests.helpers import codes, refused

WIDE = {"hidden_size": 256, "intermediate_size": 512}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    model = tiny.model(**WIDE)
    model.save_pretrained(folder / "single")
    model.save_pretrained(folder / "sharded", max_shard_size="2MB")
    shutil.copytree(folder / "single", folder / "pickled", ignore=lambda *_: ["model.safetensors"])
    torch.save(model.state_dict(), folder / "pickled/pytorch_model.bin")
    tiny.save_adapter(folder / "adapter", folder / "single")
    tiny.edit_json(folder / "adapter/adapter_config.json", base_model_name_or_path=REPO)
    ckpt.merge(folder / "adapter", base=folder / "single", output=folder / "local")
    return folder


def size(folder):
    return sum(p.stat().st_size for p in folder.rglob("*") if p.is_file() and not p.is_symlink())


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("base", ["single", "sharded", "pickled"])
def test_cut_replies_give_the_local_merge_and_leave_no_weights(base, made, serve, tmp_path, out):
    hub = serve(made / base, cuts_every=3, statuses=[503])
    ckpt.merge(made / "adapter", output=out, no_cache=True)
    assert weights(out) == weights(made / "local")
    assert size(tmp_path / "cache") < 0.02 * size(made / base)
    assert hub.weight_bytes < 1.3 * size(made / base)
    assert hub.tokens == {"hub": {"Bearer hf_made_up"}, "cdn": {None}}
    ours, local = (
        tiny.read_json(f / "ckpt.json")["lineage"]["base"] for f in (out, made / "local")
    )
    assert (ours["revision"], ours["fingerprint"]) == (hub.commit(), local["fingerprint"])


def test_the_command_finds_the_hub_by_its_variable(made, serve, tmp_path, out):
    variables = {"HF_ENDPOINT": serve(made / "sharded").endpoint, "HF_HUB_OFFLINE": "0"}
    variables["HF_HUB_CACHE"] = str(tmp_path / "cache")
    command = [sys.executable, "-m", "ckpt", "merge", made / "adapter", "--no-cache", "-o", out]
    receipt = json.loads(subprocess.check_output([*command, "--json"], env=os.environ | variables))
    assert weights(out) == weights(made / "local")
    assert sum(e["file"].endswith(".safetensors") for e in receipt["ledger"]) > 2


def test_a_server_that_ignores_ranges_is_coped_with(made, serve, tmp_path, out):
    serve(made / "sharded", ignores_ranges=True, cuts_every=4)
    result = ckpt.merge(made / "adapter", output=out, no_cache=True)
    assert weights(out) == weights(made / "local")
    assert any("ignores ranges" in note for note in result.notes)
    assert size(tmp_path / "cache") < 0.02 * size(made / "sharded")


def test_a_push_during_the_merge_changes_nothing(made, serve, tmp_path, out, monkeypatch):
    hub, newer = serve(made / "single"), tiny.save_base(tmp_path / "newer", seed=5, **WIDE)
    monkeypatch.setattr(read_ahead, "_REQUEST_BYTES", 1 << 16)
    monkeypatch.setattr(read_ahead, "_AHEAD_BYTES", 1 << 17)
    ckpt.merge(
        made / "adapter", output=out, no_cache=True, progress=lambda *_: hub.commits.append(newer)
    )
    assert weights(out) == weights(made / "local")


@pytest.mark.parametrize("status", [403, 503])
def test_a_hub_that_stops_answering_leaves_no_output(status, made, serve, out, monkeypatch):
    hub = serve(made / "single")
    monkeypatch.setattr(read_ahead, "_AHEAD_BYTES", 1)
    with refused("hub-unavailable", str(status)):
        ckpt.merge(
            made / "adapter",
            output=out,
            no_cache=True,
            progress=lambda *_: hub.statuses.extend([status] * 1000),
        )
    assert not out.exists()


@pytest.mark.parametrize("base", ["pickled", "local"])
def test_crcs_and_recorded_hashes_are_checked_on_the_way(base, made, serve, tmp_path, out):
    (file,) = shutil.copytree(made / base, tmp_path / "bad").glob("*model.[sb]*")
    data = bytearray(file.read_bytes())
    data[data.index(tiny.read_tensors(made / "single")["lm_head.weight"].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    serve(file.parent)
    tiny.save_adapter(tmp_path / "second", made / base, seed=3)
    with refused("file-corrupt"):
        ckpt.merge(tmp_path / "second", base=REPO, output=out, no_cache=True)


@pytest.mark.parametrize("base", ["sharded", "pickled"])
def test_a_look_downloads_no_weights(base, made, serve, tmp_path, out):
    hub = serve(made / base)
    assert ckpt.inspect(REPO).parameters == ckpt.inspect(made / base).parameters
    assert ckpt.validate(REPO, quick=True).findings == ckpt.validate(made / base).findings
    assert ckpt.validate(made / "adapter", base=REPO, quick=True).base == REPO
    assert ckpt.merge(made / "adapter", output=out, dry_run=True).changed
    assert size(tmp_path / "cache") < 0.02 * size(made / base)
    assert hub.weight_bytes < 0.2 * size(made / base)  # headers, which are no small part here
    ckpt.recover(made / "adapter", output=out)  # which does not take the index for a cached base


def test_a_quick_look_finds_a_file_that_was_uploaded_in_part(made, serve, tmp_path):
    file = shutil.copytree(made / "single", tmp_path / "cut") / "model.safetensors"
    os.truncate(file, file.stat().st_size // 2)
    serve(file.parent)
    assert codes(ckpt.validate(REPO, quick=True)) == {"file-truncated"}


def test_verifying_needs_the_download(made, serve, out):
    hub = serve(made / "single")
    with refused("verify-unavailable", "--no-cache"):
        ckpt.merge(made / "adapter", output=out, no_cache=True, verify=True)
    ckpt.merge(made / "adapter", output=out)
    sent = hub.weight_bytes
    ckpt.merge(made / "adapter", output=out, no_cache=True, force=True)
    assert hub.weight_bytes == sent  # what is cached is used


def test_a_disk_with_room_for_one_model_suggests_the_flag(made, serve, out, monkeypatch):
    hub = serve(made / "sharded")
    usage = types.SimpleNamespace(total=1 << 40, free=int(1.5 * size(made / "sharded")))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with refused("disk-full", "--no-cache"):
        ckpt.merge(made / "adapter", output=out)
    assert hub.weight_bytes == 0
    ckpt.merge(made / "adapter", output=out, no_cache=True)


@pytest.mark.parametrize("seed", range(3))
def test_reads_in_any_order_get_their_bytes(seed, made, serve, monkeypatch):
    hub, draw, data = (
        serve(made / "single", cuts_every=5),
        random.Random(seed),
        weights(made / "single"),
    )
    for name, value in {"REQUEST": 3000, "AHEAD": 9000, "BEHIND": 5000}.items():
        monkeypatch.setattr(read_ahead, f"_{name}_BYTES", value)
    url = f"{hub.endpoint}/{REPO}/resolve/{hub.commit()}/model.safetensors"
    source = remote.RemoteSource(made / "absent", len(data), url)
    extents = [Extent(source, draw.randrange(50_000), draw.randrange(9000)) for _ in range(12)]
    with read_ahead.reading_ahead(extents):
        for _, offset, length in extents + draw.sample(extents, 6):
            source.read_into(buffer := memoryview(bytearray(length + draw.randrange(2))), offset)
            assert buffer == data[offset : offset + len(buffer)]
