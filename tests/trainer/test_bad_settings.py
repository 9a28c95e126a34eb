"""A wrong setting works, or is refused by name: no traceback, no hang and no blame elsewhere."""

import dataclasses
import json
import random
import subprocess
import sys

import peft
import pytest
import transformers

import ckpt
import ckpt_trainer
from fixtures import tiny
from tests.helpers import has, refused

ACTIONS = pytest.mark.parametrize("action", [ckpt_trainer.train, ckpt_trainer.estimate])
SLOW_PATTERN = r"(.*)*(.*)*\.k_proj"


@pytest.fixture
def settings(settings):
    return settings | {"max_steps": 2, "warmup_steps": 1, "max_length": 32}


@pytest.fixture
def config(settings, tmp_path):
    (path := tmp_path / "config.yaml").write_text(json.dumps(settings))
    return path


def error_of(*arguments):
    """Runs the command in a process of its own, so that a hang is a failure."""
    command = [sys.executable, "-m", "ckpt", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1, done.stderr
    return json.loads(done.stdout)["error"]


@ACTIONS
@pytest.mark.parametrize(
    "override",
    [
        "lora.r=null",
        "lora.lora_dropout=high",
        "lora.use_dora=maybe",
        "lora.modules_to_save=3",
        "lora.rank_pattern={q_proj: null}",
        "lora.exclude_modules=(",
        "model_kwargs.hidden_size=null",
        "model_kwargs.attention_dropout=[1]",
        "model_kwargs.use_kernels=never",
        "model_kwargs.name=!!binary aGk=",
    ],
)
def test_a_wrong_value_is_refused_by_name(action, override, settings):
    with refused("config-invalid", override.partition("=")[0]):
        action(settings, override)


@ACTIONS
@pytest.mark.parametrize(
    "section",
    [{"reduce_bucket_size": "large"}, {"sub_group_size": [1]}, {"offload_optimizer": "cpu"}],
    ids=str,
)
def test_a_wrong_deepspeed_value_is_refused_by_name(action, section, settings):
    changes = {"deepspeed": {"zero_optimization": {"stage": 3, **section}}, "offload": "optimizer"}
    with refused("config-invalid", f"zero_optimization.{next(iter(section))}"):
        action(settings | changes)


def test_a_schedule_that_would_fail_after_its_warm_up_fails_before_step_1(settings, tmp_path):
    with refused("config-invalid", "num_cycles"):
        ckpt_trainer.train(settings, "lr_scheduler_kwargs.num_cycles=null")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_null_unsets(settings):
    overrides = ["chat_template=null", "lora.rank_pattern=null", "lora.lora_dropout=null"]
    assert ckpt_trainer.train(settings, *overrides).finished


@pytest.mark.parametrize("seed", range(2))
@ACTIONS
def test_any_null_or_wrong_type_works_or_is_refused_by_name(action, seed, settings, tmp_path):
    draw = random.Random(seed)
    own = [field.name for field in dataclasses.fields(ckpt_trainer.TrainConfig)]
    paths = ("model_name_or_path", "output_dir", "chat_template")  # which take any text
    sections = [
        [key for key in own if key not in paths],
        [f"lora.{field.name}" for field in dataclasses.fields(peft.LoraConfig)],
        [f"model_kwargs.{key}" for key in transformers.LlamaConfig().to_diff_dict()],
        [f"lr_scheduler_kwargs.{key}" for key in ("num_cycles", "timescale", "last_epoch")],
        [f"deepspeed.zero_optimization.{key}" for key in ("stage", "offload_optimizer")],
    ]
    if not has("transformers>=5"):  # whose configs are the first to check their types
        del sections[2]
    for number, keys in enumerate(sections * 4):
        key, value = draw.choice(keys), draw.choice(["null", "[[]]", "[null]", "-0.5"])
        try:
            action(settings | {"output_dir": tmp_path / f"run{number}"}, f"{key}={value}")
        except ckpt.CkptError as error:
            named = key.rpartition(".")[2] in error.message
            assert (error.code, named) == ("config-invalid", True), f"{key}={value}: {error}"


def test_a_billion_layers_end_at_once(config, base):
    says = "num_hidden_layers is 1,000,000,000"
    assert says in error_of("train", config, f"model_kwargs.num_hidden_layers={10**9}")["message"]
    tiny.edit_json(base / "config.json", num_hidden_layers=10**9)
    assert says in error_of("estimate", config)["message"]


@ACTIONS
@pytest.mark.parametrize(
    "sizes",
    [
        {"decoder_layers": 10**9},
        {"text_config": {"num_local_experts": 10**9}},
        {"vision_config": {"depths": [2, 10**9]}},
        {"moe_layers": 1500, "n_routed_experts": 90_000},
    ],
    ids=str,
)
def test_absurd_counts_are_refused_wherever_they_are(action, sizes, settings, base):
    with refused("config-invalid", f"model_kwargs.{next(iter(sizes))}"):
        action(settings | {"model_kwargs": sizes})
    tiny.edit_json(base / "config.json", **sizes)
    with refused("file-corrupt", f"config.json, {next(iter(sizes))}"):
        action(settings)


@pytest.mark.parametrize(
    ("verb", "key", "value"),
    [
        ("train", "target_modules", SLOW_PATTERN),
        pytest.param("estimate", "exclude_modules", SLOW_PATTERN, marks=pytest.mark.slow),
        pytest.param("estimate", "rank_pattern", {SLOW_PATTERN: 2}, marks=pytest.mark.slow),
    ],
)
def test_a_pattern_that_hangs_peft_is_refused(verb, key, value, config):
    error = error_of(verb, config, f"lora.{key}={json.dumps(value)}")
    assert (error["code"], key in error["message"]) == ("config-invalid", True)


@pytest.mark.parametrize(
    ("cause", "code", "says"),
    [
        (ModuleNotFoundError("No module named 'fla'"), "model-unloadable", "package .* 'fla'"),
        (MemoryError(), "out-of-memory", "this machine ran out of memory"),
        (KeyError("scale"), "model-unloadable", "KeyError: 'scale'"),
    ],
)
def test_the_cause_of_a_failed_trace_is_shown(cause, code, says, tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise cause

    transformers.MambaConfig().save_pretrained(tmp_path)  # no heads, so no formula either
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_config", fail)
    with refused(code, says) as caught:
        ckpt_trainer.estimate(tmp_path)
    assert caught.value.__cause__ is cause


def test_advice_that_cannot_be_estimated_says_why(base, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(transformers.LlamaForCausalLM, "gradient_checkpointing_enable", fail)
    estimate = ckpt_trainer.estimate(base, "max_length=2048", gpus="1.0005GB")
    assert any("no such kernel" in note for note in estimate.notes)
