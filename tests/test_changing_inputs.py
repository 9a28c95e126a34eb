"""Inputs are what they were when they were opened, and what their hashes say."""

import os
import shutil
import time

import pytest

import ckpt
import ckpt_trainer
from ckpt.store import runs, watch
from fixtures import faults, tiny, training
from fixtures.processes import CONTEXT
from tests.helpers import assert_same_tensors, codes, refused

LARGE = {"intermediate_size": 20_000}  # more blocks than are read ahead


def once(action):
    """A progress callback that acts after the first block."""
    pending = [action]
    return lambda *_: pending and pending.pop()()


def overwrite(old, new):
    """In place, at the same size and with the same mtime."""
    before = old.stat()
    with old.open("r+b") as file:
        file.write(new.read_bytes())
    os.utime(old, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("replace", [overwrite, lambda old, new: new.replace(old)])
def test_a_base_that_is_replaced_during_a_merge(replace, tmp_path, out):
    base, other = (tiny.save_base(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    tiny.save_adapter(tmp_path / "adapter", base)
    swap = once(lambda: replace(base / "model.safetensors", other / "model.safetensors"))
    with refused("input-changed", "model.safetensors"):
        ckpt.merge(tmp_path / "adapter", output=out, max_shard_size="10KB", progress=swap)
    assert not out.exists()


def test_a_tokenizer_that_is_replaced_during_a_merge(adapter, base, out):
    with refused("input-changed", "tokenizer.json"):
        ckpt.merge(
            adapter,
            output=out,
            progress=once(lambda: (base / "tokenizer.json").write_text("x")),
        )


def test_shards_that_are_replaced_during_consolidating(base, tmp_path, out):
    import torch.distributed.checkpoint as dcp

    for seed in (0, 1):
        dcp.save(tiny.model(seed=seed).state_dict(), checkpoint_id=tmp_path / str(seed))
    swap = once(lambda: (tmp_path / "1/__0_0.distcp").replace(tmp_path / "0/__0_0.distcp"))
    with refused("input-changed"):
        ckpt.consolidate(
            tmp_path / "0", base=base, output=out, max_shard_size="10KB", progress=swap
        )
    assert not out.exists()


def test_a_checkpoint_that_is_rotated_away_during_a_merge_is_still_merged(run, tmp_path, out):
    ckpt.merge(run, output=tmp_path / "expected")
    rotate = once(lambda: shutil.rmtree(run / "checkpoint-6"))
    ckpt.merge(run, output=out, max_shard_size="10KB", progress=rotate)
    assert_same_tensors(out, tmp_path / "expected")


@pytest.mark.parametrize("command", ["merge", "recover", "train"])
def test_a_damaged_model_of_ours_gets_no_clean_hashes(command, adapter, tmp_path, out):
    damaged = tmp_path / "damaged"
    ckpt.merge(adapter, output=damaged)
    tiny.save_adapter(tmp_path / "second", damaged, seed=2)
    faults.flip_a_bit(damaged / "model.safetensors")
    with refused("file-corrupt", "model.safetensors"):
        if command == "merge":
            ckpt.merge(tmp_path / "second", base=damaged, output=out)
        elif command == "recover":
            ckpt.recover(damaged, output=out)
        else:
            ckpt_trainer.train({**training.settings(tmp_path, damaged), "output_dir": out})
    assert not out.exists()


def test_a_base_that_fails_its_crc_gets_no_clean_hashes(adapter, base, out):
    faults.flip_a_bit(faults.to_bin(base))
    with refused("file-corrupt", "CRC"):
        ckpt.merge(adapter, output=out)


def test_the_hash_of_a_base_costs_no_second_read(tmp_path, out):
    psutil = pytest.importorskip("psutil")
    if not hasattr(psutil.Process, "io_counters"):
        pytest.skip("this system does not count reads")
    base, merged = tiny.save_base(tmp_path / "base", **LARGE), tmp_path / "merged"
    tiny.save_adapter(tmp_path / "first", base, target_modules=["up_proj"])
    ckpt.merge(tmp_path / "first", output=merged)
    tiny.save_adapter(tmp_path / "second", merged, target_modules=["down_proj"], r=1)
    before = psutil.Process().io_counters().read_chars
    ckpt.merge(tmp_path / "second", output=out)
    read = psutil.Process().io_counters().read_chars - before
    assert 1 < read / (merged / "model.safetensors").stat().st_size < 1.5


def test_an_edited_config_of_our_base_is_only_a_warning(adapter, tmp_path, out):
    ckpt.merge(adapter, output=tmp_path / "merged")
    tiny.save_adapter(tmp_path / "second", tmp_path / "merged", seed=2)
    faults.rewritten("tokenizer.json", lambda text: text.replace(b"\n", b" "))(tmp_path / "merged")
    assert codes(ckpt.merge(tmp_path / "second", output=out)) == {"manifest-stale"}


def test_a_run_that_is_seen_between_two_checkpoints(run, tmp_path, monkeypatch):
    *older, newest = runs.numbered_folders(run)
    for weights in (*run.glob("*.safetensors"), *(f / "adapter_model.safetensors" for f in older)):
        weights.unlink()
    late = (newest / "adapter_model.safetensors").rename(tmp_path / "late")
    arrive = once(lambda: late.rename(newest / "adapter_model.safetensors"))
    monkeypatch.setattr(watch, "is_in_flux", lambda _: arrive() or True)
    assert ckpt.inspect(run).weights == str(newest / "adapter_model.safetensors")


@pytest.mark.parametrize("trainer", ["ours", "transformers"])
def test_a_live_run_that_keeps_one_checkpoint(trainer, base, tmp_path):
    run = tmp_path / "run"
    process = CONTEXT.Process(target=training.train_for_ever, args=(trainer, base, run))
    process.start()
    try:
        while not any(int(path.name[11:]) > 3 for path in run.glob("checkpoint-*")):
            assert process.is_alive()
            time.sleep(0.02)
        steps = set()
        for attempt in range(12):
            inspected = ckpt.inspect(run)
            assert (inspected.adapter.modules, codes(inspected, "error")) == (4, set())
            assert codes(ckpt.validate(run), "error") == set()
            merged = ckpt.merge(run, output=tmp_path / f"merged-{attempt}")
            assert len(merged.changed) == 4
            steps.add(merged.adapters)
        assert len(steps) > 3, "the run did not go on meanwhile"
    finally:
        process.kill()
        process.join()
