"""Training on DeepSpeed's real engine, on CPU ranks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml

import ckpt
import ckpt_trainer
from ckpt_trainer.config import config_file, deepspeed_config
from fixtures import elastic, processes, tiny, training, zero_runs
from fixtures.processes import on_ranks
from fixtures.training import everything_in, losses
from tests.helpers import assert_computes, load_adapter, refused

pytest.importorskip("deepspeed")
pytestmark = pytest.mark.xdist_group("zero")

FULL = {"lora": None, "model_kwargs": {"attention_dropout": 0.1}}
PLAIN = {"lora": {"r": 3, "target_modules": ["q_proj", "v_proj"]}, "max_steps": 3}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"zero_stage": 1, **FULL}, marks=pytest.mark.slow),
        {"zero_stage": 2, "bf16": True, "offload": "optimizer", **FULL},
        {"zero_stage": 3, "bf16": True, "gradient_checkpointing": True},
        pytest.param({"zero_stage": 3, "offload": "all", **FULL}, marks=pytest.mark.slow),
    ],
    ids=["1", "2-bf16-offload", "3-lora-bf16", "3-offload"],
)
def test_killed_and_resumed_equals_uninterrupted(changes, settings, tmp_path):
    # In the last step, one rank has no sample.
    config = settings | {"max_steps": None, "num_train_epochs": 1.95, "save_steps": 2} | changes
    config["eval_file"] = str(training.write_jsonl(tmp_path / "eval.jsonl", training.rows(5)))
    whole, _ = on_ranks(2, ckpt_trainer.train, config | {"output_dir": tmp_path / "whole"})

    with pytest.raises(EOFError):
        on_ranks(2, zero_runs.killed_in_a_save, config, rank=1, step=4)
    assert [each.name for each in tmp_path.glob("run/checkpoint-*")] == ["checkpoint-2"]
    resumed, _ = on_ranks(2, ckpt_trainer.resume, tmp_path / "run")

    assert everything_in(resumed.checkpoint) == everything_in(whole.checkpoint)
    assert (losses(resumed.output_dir), resumed.eval_loss) == (
        losses(whole.output_dir),
        whole.eval_loss,
    )
    assert ckpt.validate(resumed.output_dir).findings == ()


@pytest.mark.slow
def test_every_command_reads_a_zero_3_checkpoint(settings, train, base, tmp_path, out):
    lora = {"r": 3, "use_dora": True, "modules_to_save": ["lm_head"]}
    changes = {"lora": lora, "max_steps": 3, "adam_epsilon": 1e-5}
    result, *_ = on_ranks(3, ckpt_trainer.train, settings | changes | {"zero_stage": 3})
    alone = train("alone", gradient_accumulation_steps=6, **changes)

    checkpoint = Path(result.checkpoint)
    torch.testing.assert_close(
        tiny.read_tensors(checkpoint), tiny.read_tensors(Path(alone.checkpoint)), atol=1e-4, rtol=0
    )
    metrics = [json.loads(Path(r.checkpoint, "ckpt.json").read_text()) for r in (result, alone)]
    ours, theirs = (each["training"]["metrics"] for each in metrics)
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)
    assert all(ours[f"peak_memory_bytes/{rank}"] > 0 for rank in range(3))
    assert ckpt.inspect(checkpoint).findings == ()
    ckpt.merge(checkpoint, output=out)
    assert_computes(out, load_adapter(base, checkpoint))
    joined = ckpt.consolidate(checkpoint, output=tmp_path / "joined", optimizer=True)
    assert joined.ranks == 3
    torch.testing.assert_close(
        tiny.read_tensors(tmp_path / "joined"), tiny.read_tensors(checkpoint), atol=0, rtol=0
    )

    further = settings | {"lora": None, "continue_from": str(checkpoint), "zero_stage": 3}
    further |= {"output_dir": tmp_path / "further", "max_steps": 1, "warmup_steps": 1}
    unmoved, _ = on_ranks(2, ckpt_trainer.train, further)  # its one step has a rate of 0
    torch.testing.assert_close(
        tiny.read_tensors(Path(unmoved.checkpoint)), tiny.read_tensors(checkpoint), atol=0, rtol=0
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_each_rank_reads_only_its_share_of_the_model(kind, settings, tmp_path):
    base = tiny.save_base(tmp_path / kind, kind)
    tiny.tokenizer().save_pretrained(base)
    config = settings | {"model_name_or_path": base, "lora": None, "zero_stage": 3, "bf16": True}

    first, second = on_ranks(2, zero_runs.loading, config)

    expected = {
        name: p.detach().numpy().tobytes() for name, p in tiny.load(base).named_parameters()
    }
    assert first["masters"] == expected  # in fp32, as stored
    if kind != "mixtral":  # whose experts are joined one layer at a time
        assert second["bytes_read"] == pytest.approx(sum(map(len, expected.values())) / 2, rel=0.01)


def test_a_users_json_with_auto_values(settings, train, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(zero_runs.USUAL_JSON))
    result, _ = on_ranks(2, ckpt_trainer.train, settings | PLAIN | {"deepspeed": str(path)})
    alone = train("alone", gradient_accumulation_steps=4, **PLAIN)
    torch.testing.assert_close(
        elastic.masters(result.checkpoint), elastic.masters(alone.checkpoint), atol=2e-5, rtol=0
    )

    path.unlink()
    assert ckpt_trainer.resume(result.output_dir, "zero_stage=0", "max_steps=4").step == 4


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"bf16": {"enabled": True}}, "bf16.enabled is True"),
        ({"gradient_clipping": 5}, "max_grad_norm"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "learning_rate"),
        ({"optimizer": {"type": "Lamb"}}, "Lamb"),
        ({"scheduler": {"type": "WarmupLR"}}, "lr_scheduler_type"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "NVMe"),
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "hpz"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
    ],
)
def test_json_that_would_change_the_run_is_refused(given, named, settings):
    config = config_file.build(settings | {"deepspeed": given, "zero_stage": 2}, "the config")
    with refused("config-invalid", named):
        deepspeed_config.resolve(config, 2, {})


def test_a_model_that_builds_itself_on_the_meta_device(settings, base):
    zero_runs.make_it_start_empty(base)
    config = settings | PLAIN | {"zero_stage": 3, "max_steps": 1}
    with refused("model-unloadable", "meta device.*model_kwargs.empty_init=false"):
        on_ranks(2, ckpt_trainer.train, config, trust_remote_code=True)
    results = on_ranks(
        2, ckpt_trainer.train, config, "model_kwargs.empty_init=false", trust_remote_code=True
    )
    assert results[0].finished


def wait_for(condition, *running):
    while not condition():
        assert all(each.poll() is None for each in running), running[0].stdout.read()
        time.sleep(0.002)


def start(*command):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return psutil.Popen(
        [sys.executable, *map(str, command)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.slow
def test_killing_a_rank_during_a_save_leaves_no_process(settings, tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(settings | {"max_steps": 100_000, "zero_stage": 3}))
    launcher = start("-m", "ckpt", "train", config, "--nproc", 2)
    try:
        wait_for(lambda: any(tmp_path.glob("run/.checkpoint-6*")), launcher)
        ranks = launcher.children()
        ranks[1].kill()
        printed = launcher.communicate(timeout=60)[0]
    finally:
        if launcher.poll() is None:
            launcher.kill()

    assert (launcher.returncode, psutil.wait_procs(ranks, 5)[1]) == (1, [])
    assert "rank-failed" in printed
    assert "Traceback" not in printed
    assert ckpt.validate(tmp_path / "run").resume.verdict == "exactly"


@pytest.mark.slow
def test_two_torchrun_nodes_are_killed_and_resume(settings, tmp_path):
    changes = settings | {"zero_stage": 2, "max_steps": 40, "save_total_limit": 2}
    whole, _ = on_ranks(2, ckpt_trainer.train, changes | {"output_dir": tmp_path / "whole"})
    config = tmp_path / "config.yaml"
    config.write_text(yaml.safe_dump(changes))
    started = []

    def nodes():
        shared = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={processes.free_port()}"]
        train = ["-m", "ckpt", "train", config, "--resume"]
        started.extend(
            start("-m", "torch.distributed.run", *shared, f"--node-rank={n}", *train)
            for n in (0, 1)
        )
        return started[-2:]

    def kill(node):
        for process in (node, *node.children()):
            process.send_signal(signal.SIGKILL)

    try:
        first, second = nodes()
        wait_for((tmp_path / "run/checkpoint-3").exists, first, second)
        kill(second)
        assert "rank-failed" in first.communicate(timeout=60)[0]
        shutil.rmtree(tmp_path / "run/tokenized")
        printed = [node.communicate(timeout=180)[0] for node in nodes()]
    finally:
        for node in started:
            if node.poll() is None:
                kill(node)

    assert "Resuming from" in printed[0], printed
    assert everything_in(tmp_path / "run/checkpoint-40") == everything_in(whole.checkpoint)
