"""The oracle is what the live DeepSpeed engine or FSDP model held when it saved."""

import functools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import ckpt
import ckpt_trainer
from ckpt.formats.source import Source
from fixtures import sharded, tiny, training
from fixtures.processes import on_ranks
from tests.helpers import assert_computes, assert_same_outputs, codes, load_adapter, needs, refused

pytestmark = pytest.mark.xdist_group("shards")

ODD = {"hidden_size": 28, "intermediate_size": 37, "num_attention_heads": 2, "attention_bias": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SAVES = {
    "z1-w2": (2, sharded.zero, {"stage": 1, "trains": "most"}),
    "z1-w3": (3, sharded.zero, {"stage": 1, "bf16": True, "elastic_checkpoint": True}),
    "z2-w2": (2, sharded.zero, {"stage": 2, "bf16": True, **OFFLOAD}),
    "z2-w3": (3, sharded.zero, {"stage": 2, "bf16": True, "parameter_alignment": True}),
    "z3-w2": (2, sharded.zero, {"stage": 3, "bf16": True, "sub_group_size": 900}),
    "z3-w3": (3, sharded.zero, {"stage": 3, "trains": "most"}),
    "z3-lora": (3, sharded.zero, {"stage": 3, "trains": "lora"}),
    "z2-lora-alone": (2, sharded.zero, {"stage": 2, "trains": "lora", "exclude_frozen": True}),
    "z3-most-alone": (2, sharded.zero, {"stage": 3, "trains": "most", "exclude_frozen": True}),
    "dcp": (3, sharded.fsdp, {}),
    "dcp-columns": (2, sharded.fsdp, {"by_columns": True, "trains": "lora"}),
}
OTHERS = {
    "z2-other-run": (2, sharded.zero, {"stage": 2, "bf16": True, "seed": 1, **OFFLOAD}),
    "z0": (1, sharded.zero, {"stage": 0}),
    "trainer": (2, sharded.trainer_run, {"stage": 3, "steps": 4}),
    "trainer-full": (
        2,
        sharded.trainer_run,
        {"stage": 3, "steps": 2, "lora": False, "gather": False},
    ),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("odd") / "base", tie_word_embeddings=True, **ODD)


@pytest.fixture(scope="module")
def original(base):
    @functools.cache
    def build(name):
        ranks, work, options = (SAVES | OTHERS)[name]
        if work is sharded.fsdp:
            needs("torch>=2.6")
        on_ranks(ranks, work, base.with_name(name), base, **options)
        return base.with_name(name)

    return build


@pytest.fixture
def saved(original, tmp_path):
    return lambda name: shutil.copytree(original(name), tmp_path / name)


@pytest.fixture
def live(original, base):
    """The model with the weights that the run ended on."""

    def load(name, lora=False):
        model = tiny.load(base)
        model = tiny.adapt(model, r=3, modules_to_save=["model.norm"]) if lora else model
        model.load_state_dict(load_file(sharded.live_file(original(name))), strict=False)
        return model

    return load


def rank_file(save, rank, kind="optim", step=2):
    (file,) = save.glob(f"global_step{step}/*zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt")
    return file


def edit(file, change):
    state = torch.load(file, weights_only=False)
    change(state)
    torch.save(state, file)


@pytest.mark.parametrize("name", SAVES)
def test_weights_and_adam_state_are_the_engines(name, original, out):
    ckpt.consolidate(original(name), output=out, kind="raw", dtype="fp32", optimizer=True)
    got = tiny.read_tensors(out, "*.safetensors")
    assert got.pop("step") == (1 if "dcp" in name else 2)
    wanted = load_file(sharded.live_file(original(name)))
    wanted = {key: t for key, t in wanted.items() if not key.startswith("lm_head.weight.exp")}
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    assert ckpt.validate(original(name)).findings == ()


@pytest.mark.parametrize("name", ["z2-w2", "z3-w3"])
def test_a_universal_checkpoint_has_the_engines_weights_and_state(name, saved, original, out):
    save = saved(name)
    converted = save / "global_step2_universal"
    on_ranks(1, sharded.to_universal, save / "global_step2", converted)
    for step in (1, 2):
        shutil.rmtree(save / f"global_step{step}")
    result = ckpt.consolidate(save, output=out, kind="raw", dtype="fp32", optimizer=True)
    assert (result.format, result.step, result.findings) == ("DeepSpeed universal", 2, ())
    got, wanted = (
        tiny.read_tensors(out, "*.safetensors"),
        load_file(sharded.live_file(original(name))),
    )
    assert got.pop("step") == 2
    wanted = {key: t for key, t in wanted.items() if not key.startswith("lm_head.weight.exp")}
    torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    assert ckpt.validate(converted).findings == ()

    norm, other = (converted / f"zero/model.{n}.weight/fp32.pt" for n in ("norm", "embed_tokens"))
    for damage, code in (
        (lambda: os.truncate(norm, 300), "file-truncated"),
        (lambda: shutil.copy(other, norm), "zero-inconsistent"),
        (norm.unlink, "shard-missing"),
    ):
        damage()
        assert codes(ckpt.validate(converted)) == {code}


def test_a_model_comes_out_in_the_training_dtype(original, base, live, out, command):
    printed = command("consolidate", original("z3-w2"), "--base", base, "--optimizer", "-o", out)
    assert "ZeRO-3, 2 ranks, step 2" in printed.stdout
    assert {t.dtype for t in tiny.read_tensors(out).values()} == {torch.bfloat16}
    assert tiny.read_tensors(out).keys() == tiny.read_tensors(base).keys()
    wanted = live("z3-w2")
    for parameter in wanted.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_computes(out, wanted, atol=0)
    assert (out / "tokenizer.json").read_bytes() == (base / "tokenizer.json").read_bytes()
    assert ckpt.validate(out).findings == ()


@pytest.mark.parametrize("name", ["z1-w2", "z3-most-alone", "dcp"])
def test_the_base_supplies_what_the_shards_lack(name, original, base, live, out):
    with refused("companion-missing"):
        ckpt.consolidate(original(name), output=out)
    ckpt.consolidate(original(name), base=base, output=out)
    assert_computes(out, live(name))


def test_a_model_is_never_written_without_its_frozen_weights(saved, base, out):
    save = saved("z3-most-alone")
    shutil.copy(base / "config.json", save)
    with refused("zero-frozen-absent", "k_proj"):
        ckpt.consolidate(save, output=out)
    with refused("zero-frozen-absent"):
        ckpt.consolidate(saved("z2-lora-alone"), kind="model", alpha=12, output=out)


@pytest.mark.parametrize("other", [{"num_hidden_layers": 3}, {"intermediate_size": 40}])
def test_another_models_config_is_refused(other, original, tmp_path, out):
    wrong = tiny.save_base(tmp_path / "wrong", tie_word_embeddings=True, **ODD | other)
    with refused("base-mismatch"):
        ckpt.consolidate(original("z3-w2"), base=wrong, output=out)


@pytest.mark.parametrize("name", ["z3-lora", "z2-lora-alone", "dcp-columns"])
def test_a_lora_run_gives_an_adapter_or_its_merge(name, original, base, live, tmp_path, out):
    with refused("alpha-unknown"):
        ckpt.consolidate(original(name), output=out)
    result = ckpt.consolidate(original(name), alpha=12, optimizer=True, output=out)
    assert result.kind == "adapter"
    assert_same_outputs(load_adapter(base, out), live(name, lora=True))
    moments = load_file(out / "optimizer.safetensors")
    assert {f"{key}.exp_avg" for key in tiny.read_tensors(out)} < moments.keys()
    ckpt.consolidate(original(name), alpha=12, base=base, kind="model", output=tmp_path / "model")
    assert_computes(tmp_path / "model", live(name, lora=True))


def test_frozen_weights_in_the_shards_serve_as_the_base_and_expose_a_wrong_one(
    saved, base, live, tmp_path, out
):
    save = saved("z3-lora")
    wrong = tiny.save_base(tmp_path / "wrong", seed=5, tie_word_embeddings=True, **ODD)
    with refused("base-mismatch", "frozen"):
        ckpt.consolidate(save, alpha=12, base=wrong, kind="model", output=out)
    shutil.copy(base / "config.json", save)
    ckpt.consolidate(save, alpha=12, kind="model", output=out)
    assert_computes(out, live("z3-lora", lora=True))
    assert not list(out.rglob("*.pt"))


@pytest.mark.parametrize("fault", ["zero size", "empty", "no bytes", "gone"])
def test_recover_rebuilds_an_adapter_from_the_shards(fault, saved, out):
    checkpoint = saved("trainer") / "checkpoint-4"
    wanted, file = tiny.read_tensors(checkpoint), checkpoint / "adapter_model.safetensors"
    zero_size_tensors = {name: torch.zeros(0) for name in wanted if fault == "zero size"}
    tiny.edit_tensors(checkpoint, lambda _: zero_size_tensors)
    if fault in ("zero size", "empty"):
        assert f"ckpt recover {checkpoint}" in [f.fix for f in ckpt.validate(checkpoint).findings]
    else:
        file.unlink() if fault == "gone" else file.write_bytes(b"")
    ckpt.recover(checkpoint, output=out)
    torch.testing.assert_close(tiny.read_tensors(out), wanted, atol=0, rtol=0)


def test_every_command_reads_raw_shards(saved, base, tmp_path, command):
    run = saved("trainer")
    first, second = run / "checkpoint-2/global_step2", run / "checkpoint-4/global_step4"
    assert ckpt.validate(run).ok
    assert "ZeRO-3, 2 ranks" in command("inspect", second).stdout
    assert ckpt.diff(second, second.parent).changed == ()
    assert ckpt.diff(first, second).changed
    ckpt.merge(second, output=tmp_path / "merged")
    assert_computes(tmp_path / "merged", load_adapter(base, second.parent))
    ckpt.stack(second, output=tmp_path / "stacked")
    assert_same_outputs(load_adapter(base, tmp_path / "stacked"), tiny.load(tmp_path / "merged"))


def test_the_path_may_be_the_run_the_checkpoint_or_the_tag(saved, base, tmp_path):
    run = saved("trainer-full")
    for number, path in enumerate((run, run / "checkpoint-2", run / "checkpoint-2/global_step2")):
        result = ckpt.consolidate(path, base=base, output=tmp_path / f"{number}")
        assert (result.kind, result.step) == ("model", 2)
        assert ckpt.diff(tmp_path / "0", result.output).changed == ()
    tiny.load(tmp_path / "0")


@pytest.mark.parametrize("name", ["z3-w3", "dcp"])
def test_a_missing_rank_is_named_and_other_nodes_supply_it(name, saved, original, tmp_path, out):
    save = saved(name)
    folder = save / "global_step2" if name != "dcp" else save
    (node := tmp_path / "node1").mkdir()
    for file in [*folder.glob("*_rank_2_*"), *folder.glob("__2_*")]:
        file.rename(node / file.name)
    (found,) = ckpt.validate(save).findings
    assert (found.code, "rank 2" in found.message) == ("zero-rank-missing", True)
    with refused("zero-rank-missing"):
        ckpt.consolidate(save, kind="raw", output=out)
    ckpt.consolidate(node, save, kind="raw", output=out)
    assert ckpt.diff(out, original(name)).changed == ()


@pytest.mark.parametrize(
    ("name", "stranger"),
    [
        ("z3-w2", lambda original: rank_file(original("z3-w2"), 1, step=1)),
        ("z3-w2", lambda original: rank_file(original("z3-w2"), 1, "model", step=1)),
        ("z2-w2", lambda original: rank_file(original("z2-other-run"), 1)),
        ("z2-w2", lambda original: rank_file(original("z2-w3"), 1)),
        ("z2-w2", lambda original: rank_file(original("z2-w3"), 2)),
        ("z2-w2", lambda original: original("z2-w2") / "global_step1/mp_rank_00_model_states.pt"),
    ],
)
def test_files_of_another_step_or_run_are_refused(name, stranger, saved, original, out):
    save = saved(name)
    shutil.copy(stranger(original), save / "global_step2")
    assert codes(ckpt.validate(save)) == {"zero-inconsistent"}
    with refused("zero-inconsistent"):
        ckpt.consolidate(save, kind="raw", output=out)
    assert not out.exists()


@pytest.mark.parametrize("latest", [None, "global_step9", "../elsewhere"])
def test_without_a_usable_latest_the_newest_tag_is_taken_with_a_warning(latest, saved, out):
    save = saved("z1-w2")
    (save / "latest").unlink() if latest is None else (save / "latest").write_text(latest)
    result = ckpt.consolidate(save, kind="raw", output=out)
    assert (result.step, codes(result), codes(ckpt.validate(save))) == (2, *[{"zero-tag"}] * 2)
    assert ckpt.validate(save / "global_step1").findings == ()


def test_latest_decides_even_as_notepad_saves_it(saved, out):
    save = saved("z1-w2")
    (save / "latest").write_bytes(b"\xef\xbb\xbfglobal_step1\r\n")
    result = ckpt.consolidate(save, kind="raw", output=out)
    assert (result.step, result.findings) == (1, ())


@pytest.mark.parametrize(
    ("sign", "named"),
    [
        ("mp_rank_01_model_states.pt", "tensor-parallel"),
        ("layer_01-model_00-model_states.pt", "pipeline-parallel"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "expert-parallel"),
        ("offloaded_tensors", "NVMe"),
        ({"mp_world_size": 2}, "tensor-parallel"),
        ({"checkpoint_parallel_dimensions": {"pp_degree": 2}}, "pipeline-parallel"),
        ({"ds_autoep_layers": [{}]}, "expert-parallel"),
    ],
)
def test_other_kinds_of_parallelism_are_refused_by_name(sign, named, saved, out):
    model = saved("z2-w2") / "global_step2/mp_rank_00_model_states.pt"
    if isinstance(sign, str):
        shutil.copy(model, model.with_name(sign))
    else:
        edit(model, lambda state: state.update(sign))
    with refused("zero-unsupported", named):
        ckpt.consolidate(model.parent, kind="raw", output=out)


@pytest.mark.parametrize("name", ["z3-w3", "dcp"])
def test_a_flipped_bit_never_reaches_the_output(name, saved, original, out):
    save = saved(name)
    file = rank_file(save, 1) if name != "dcp" else save / "__1_0.distcp"
    data = bytearray(file.read_bytes())
    weights = load_file(sharded.live_file(original(name)))["model.embed_tokens.weight"]
    data[data.index(weights[130].numpy().tobytes())] ^= 1
    file.write_bytes(data)
    assert codes(ckpt.validate(save)) == {"file-corrupt"}
    with refused("file-corrupt", "CRC"):
        ckpt.consolidate(save, kind="raw", output=out)
    assert not out.exists()


@pytest.mark.parametrize("name", ["z3-w3", "dcp"])
def test_checking_takes_no_second_pass(name, original, out, monkeypatch):
    read, fill = [], Source.fill
    monkeypatch.setattr(Source, "fill", lambda *given: (read.append(len(given[1])), fill(*given)))
    result = ckpt.consolidate(original(name), kind="raw", output=out)
    assert 0.9 < sum(read) / result.size_bytes < 1.1


def test_a_diverged_run_is_refused_with_the_tensors_name(saved, out):
    save = saved("z3-w2")
    edit(
        rank_file(save, 0),
        lambda s: s["optimizer_state_dict"]["fp32_flat_groups"][0].data[:1].fill_(torch.nan),
    )
    with refused("tensor-nonfinite", "embed_tokens"):
        ckpt.consolidate(save, kind="raw", output=out)


def test_deepspeed_without_zero_has_whole_weights_and_no_names_for_adam(original, base, out):
    with refused("resume-weights-only"):
        ckpt.consolidate(original("z0"), base=base, optimizer=True, output=out)
    ckpt.consolidate(original("z0"), base=base, output=out)
    wanted = torch.load(
        original("z0") / "global_step2/mp_rank_00_model_states.pt", weights_only=False
    )
    torch.testing.assert_close(tiny.load(out).state_dict(), wanted["module"], atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, {"r": 2, "modules_to_save": ["model.norm"]}])
def test_our_own_state_opens_like_any_shards(lora, tmp_path, out):
    settings = {**training.settings(tmp_path), "lora": lora, "max_steps": 2, "bf16": True}
    trained = tmp_path / ckpt_trainer.train(settings).checkpoint
    ckpt.consolidate(trained.parent, optimizer=True, output=out)
    torch.testing.assert_close(tiny.read_tensors(out), tiny.read_tensors(trained), atol=0, rtol=0)
    assert ckpt.validate(out).findings == ()
    assert ckpt.inspect(trained / "state").dtypes.keys() == {"float32"}


def test_neither_deepspeed_nor_torch_is_imported(original, base, out):
    script = (
        "import json, sys, ckpt; ckpt.consolidate(sys.argv[1], base=sys.argv[2], "
        "output=sys.argv[3]);"
        "print(json.dumps(list(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, original("z3-w2"), base, out])
    assert not {"deepspeed", "torch"} & set(json.loads(printed))


@pytest.mark.parametrize("seed", range(6))
def test_any_shapes_on_any_number_of_ranks(seed, tmp_path, out):
    draw = random.Random(seed)
    shapes = [draw.choices(range(1, 8), k=draw.randrange(3)) for _ in range(draw.randrange(1, 9))]
    wanted = {f"p{n}": torch.randn(shape) for n, shape in enumerate(shapes)}
    sharded.synthetic(tmp_path / "save", wanted, ranks=draw.randrange(1, 20), stage=2 + seed % 2)
    ckpt.consolidate(tmp_path / "save", kind="raw", output=out)
    torch.testing.assert_close(tiny.read_tensors(out), wanted, atol=0, rtol=0)


def test_256_ranks_open_with_128_descriptors(tmp_path, out):
    wanted = {"a": torch.randn(700, 3), "b": torch.randn(5)}
    sharded.synthetic(tmp_path / "save", wanted, ranks=256, stage=3)
    limited = ["sh", "-c", 'ulimit -n 128; exec "$@"', "sh", sys.executable, "-m", "ckpt"]
    subprocess.run([*limited, "consolidate", tmp_path / "save", "--as=raw", "-o", out], check=True)
    torch.testing.assert_close(tiny.read_tensors(out), wanted, atol=0, rtol=0)
