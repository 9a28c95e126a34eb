"""verl, DCP as safetensors and Lightning. The oracle is the model before FSDP split it."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import ckpt
from fixtures import rank_files, sharded, tiny
from fixtures.processes import on_ranks
from tests.helpers import assert_computes, assert_same_outputs, codes, load_adapter, refused

pytestmark = pytest.mark.xdist_group("other-shards")

ACTOR = "global_step_10/actor"
OLDER = sorted((Path(rank_files.__file__).parent / "older_torch").glob("*.zip"))


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    base = tiny.save_base(folder / "base", tie_word_embeddings=True)
    on_ranks(rank_files.RANKS, sharded.other_trainers, folder, base)
    sharded.save_as_lightning(folder / "lightning/last.ckpt", sharded.trained_once(base))
    for name in ("safetensors", "lightning"):
        if (folder / name).exists():
            shutil.copy(base / "config.json", folder / name)
    return folder


@pytest.fixture
def saved(made, tmp_path):
    def copy(name):
        top = name.partition("/")[0]
        if not (made / top).exists():
            pytest.skip("this torch does not write that")
        shutil.copytree(made / top, tmp_path / top)
        return tmp_path / name

    return copy


def rank_file(folder, rank):
    return folder / f"model_world_size_4_rank_{rank}.pt"


@pytest.mark.parametrize("archive", [None, *OLDER], ids=lambda path: path.stem if path else "this")
def test_every_layout_of_every_torch_gives_the_whole_tensors(archive, made, tmp_path):
    folder = tmp_path / "old" if archive else made / "small"
    if archive:
        shutil.unpack_archive(archive, folder)
    saves = [path for path in folder.iterdir() if path.is_dir()]
    assert len(saves) >= 5
    for save in saves:
        result = ckpt.consolidate(save, kind="raw", output=tmp_path / save.name)
        name = save.name.removeprefix("safetensors-").removeprefix("distcp-")
        wanted = dict(torch.load(folder / f"{name}.pt", weights_only=True))
        torch.testing.assert_close(tiny.read_tensors(Path(result.output)), wanted, atol=0, rtol=0)
        assert result.findings == ()


@pytest.mark.parametrize("name", ["verl-all", "safetensors", "lightning/last.ckpt"])
def test_every_command_takes_a_model(name, saved, made, tmp_path, out):
    save, live = saved(name), sharded.trained_once(made / "base")
    ckpt.consolidate(save, output=out)
    assert_computes(out, live, atol=0)
    assert tiny.read_tensors(out).keys() == tiny.read_tensors(made / "base").keys()
    assert ckpt.inspect(save).sharding.format.lower().split()[-1] in name
    assert codes(ckpt.validate(save), "error") == set()
    difference = ckpt.diff(save, out)
    assert (difference.changed, difference.compared) == ((), len(tiny.read_tensors(out)))
    adapted = tiny.adapt(live)
    adapted.save_pretrained(tmp_path / "adapter")
    ckpt.merge(tmp_path / "adapter", base=save, output=tmp_path / "merged")
    assert_computes(tmp_path / "merged", adapted)


def test_a_run_of_verl_stands_for_the_step_that_its_tracker_names(saved, made):
    run = saved("verl-all")
    shutil.copytree(run / ACTOR, run / "global_step_10/critic")
    shutil.copytree(run / ACTOR, run / "global_step_11/actor")
    (run / ACTOR / "optim_world_size_4_rank_0.pt").touch()
    (run / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf10\r\n")
    result = ckpt.consolidate(run)
    assert (result.step, result.output) == (10, f"{run / ACTOR}-consolidated")
    assert any("critic" in note for note in result.notes)
    states = {entry.file: entry.state for entry in result.ledger}
    assert (states["optim_world_size_4_rank_0.pt"], states["tokenizer.json"]) == ("noise", "used")


def test_a_lora_of_verl_gives_an_adapter_or_its_merge(saved, made, tmp_path, out):
    actor, base = saved(f"verl-lora/{ACTOR}"), made / "base"
    live = sharded.trained_once(base, "lora").eval()
    assert ckpt.inspect(actor).adapter.alphas == (12,)
    assert codes(ckpt.validate(actor, base=base)) == set()
    assert ckpt.consolidate(actor, output=out).kind == "adapter"
    assert_same_outputs(load_adapter(base, out), live)
    assert_computes(Path(ckpt.merge(actor, base=base, output=tmp_path / "onto-base").output), live)
    assert_computes(
        Path(ckpt.consolidate(actor, kind="model", output=tmp_path / "own").output), live
    )
    wrong = tiny.save_base(tmp_path / "wrong", seed=5, tie_word_embeddings=True)
    with refused("base-mismatch", "frozen"):
        ckpt.merge(actor, base=wrong, output=tmp_path / "never")
    (actor / "lora_train_meta.json").unlink()
    with refused("alpha-unknown"):
        ckpt.consolidate(actor, output=tmp_path / "never")


def flip_a_weight(file):
    data = bytearray(file.read_bytes())
    piece = torch.load(file, weights_only=False)["model.embed_tokens.weight"]._local_tensor
    data[data.index(piece.numpy().tobytes())] ^= 1
    file.write_bytes(data)


VERL_FAULTS = {
    "gone": (lambda f: rank_file(f, 3).unlink(), "zero-rank-missing"),
    "cut": (lambda f: os.truncate(rank_file(f, 1), 5000), "file-truncated"),
    "empty": (lambda f: rank_file(f, 1).write_bytes(b""), "file-empty"),
    "flipped": (lambda f: flip_a_weight(rank_file(f, 2)), "file-corrupt"),
    "twice": (lambda f: shutil.copy(rank_file(f, 0), rank_file(f, 1)), "zero-inconsistent"),
    "older-save": (lambda f: (f / "model_world_size_2_rank_0.pt").touch(), "zero-inconsistent"),
}


@pytest.mark.parametrize("fault", VERL_FAULTS)
def test_a_faulty_save_of_verl_is_a_finding(fault, saved, out):
    actor, (damage, code) = saved(f"verl-all/{ACTOR}"), VERL_FAULTS[fault]
    damage(actor)
    assert codes(ckpt.validate(actor)) == {code}
    with refused(code):
        ckpt.consolidate(actor, output=out)
    assert not out.exists()


def test_other_nodes_supply_ranks_of_verl(saved, made, tmp_path, out):
    actor = saved(f"verl-all/{ACTOR}")
    (node := tmp_path / "node1").mkdir()
    rank_file(actor, 3).rename(rank_file(node, 3))
    ckpt.consolidate(node, actor, output=out)
    assert_computes(out, sharded.trained_once(made / "base"), atol=0)


def test_replicas_that_differ_are_refused(saved, out):
    save = saved("small/fsdp1-hybrid")
    state = torch.load(rank_file(save, 2), weights_only=False)
    state["0.weight"]._local_tensor += 1
    torch.save(state, rank_file(save, 2))
    with refused("zero-inconsistent", "0.weight with other values"):
        ckpt.consolidate(save, kind="raw", output=out)


def test_a_placement_that_is_no_plain_split_is_refused_by_name(saved, out):
    from torch.distributed._tensor import Partial

    save = saved("small/fsdp2")
    state = torch.load(rank_file(save, 0), weights_only=False)
    state["0.weight"]._spec.placements = (Partial(),)
    torch.save(state, rank_file(save, 0))
    with refused("zero-unsupported", "Partial"):
        ckpt.consolidate(save, kind="raw", output=out)


@pytest.mark.parametrize("rank", [0, 2, 3])
def test_a_rank_that_is_missing_from_safetensors_is_named(rank, saved, made, out):
    save = saved("safetensors")
    (save / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors").unlink()
    assert codes(ckpt.validate(save)) == {"zero-rank-missing"}
    for kind in ("model", "raw"):
        with refused("zero-rank-missing", f"rank {rank}"):
            ckpt.consolidate(save, kind=kind, output=out)
    (save / "config.json").unlink()
    with pytest.raises(ckpt.CkptError):
        ckpt.consolidate(save, base=made / "base", output=out)


@pytest.mark.parametrize("name", ["safetensors", "lightning"])
def test_a_cut_file_is_a_finding(name, saved, out):
    save = saved(name)
    file = max(save.iterdir(), key=lambda path: path.stat().st_size)
    os.truncate(file, file.stat().st_size - 100)
    assert codes(ckpt.validate(save), "error") == {"file-truncated"}
    with refused("file-truncated"):
        ckpt.consolidate(file, output=out)


def test_a_path_that_names_a_file_means_that_file(saved, made, out):
    file = saved("lightning/last.ckpt")
    (file.parent / "config.json").unlink()
    sharded.save_as_lightning(file.with_name("older.ckpt"), tiny.load(made / "base"))
    sharded.synthetic(file.with_name("global_step1"), tiny.read_tensors(made / "base"), 2, 2)
    result = ckpt.consolidate(file, base=made / "base", output=out)
    assert (result.format, result.step) == ("Lightning", 3)
    assert_computes(out, sharded.trained_once(made / "base"), atol=0)
    shutil.copy(out / "model.safetensors", file.parent)
    with refused("wrong-kind", "shards beside it"):
        ckpt.consolidate(file.with_name("model.safetensors"))


def test_a_run_of_lightning_points_to_its_newest_file(tmp_path):
    (folder := tmp_path / "lightning_logs/version_0/checkpoints").mkdir(parents=True)
    for age, name in enumerate(("b.ckpt", "c.ckpt", "a.ckpt")):
        (folder / name).touch()
        os.utime(folder / name, (100 - age, 100 - age))
    with refused("no-weights", "b.ckpt"):
        ckpt.consolidate(tmp_path)


def test_a_lora_in_a_lightning_file_gives_an_adapter(made, tmp_path, out):
    live = sharded.trained_once(made / "base", "lora").eval()
    file = sharded.save_as_lightning(tmp_path / "run/last.ckpt", live)
    assert ckpt.consolidate(file, alpha=12, output=out).kind == "adapter"
    assert_same_outputs(load_adapter(made / "base", out), live)
    ckpt.consolidate(file, alpha=12, kind="model", base=made / "base", output=tmp_path / "model")
    assert_computes(tmp_path / "model", live)


def test_a_tie_that_training_broke_is_cleared(made, tmp_path, out):
    live = tiny.load(made / "base")
    live.lm_head.weight = torch.nn.Parameter(live.lm_head.weight + 0.1 * torch.randn(32))
    file = sharded.save_as_lightning(tmp_path / "run/last.ckpt", live)
    shutil.copy(made / "base/config.json", file.parent)
    ckpt.consolidate(file, output=out)
    assert tiny.read_json(out / "config.json")["tie_word_embeddings"] is False
    assert_computes(out, live)
