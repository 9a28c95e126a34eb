import json

import pytest
import yaml

import ckpt_trainer
from fixtures import training
from tests.helpers import contents, refused

ROWS = [*training.rows(8), {"prompt": "", "response": "[red]\x1b[0m"}]


@pytest.fixture
def config(settings, tmp_path):
    training.write_jsonl(tmp_path / "train.jsonl", ROWS)
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "sft.yaml"


def test_it_needs_no_weights_and_writes_nothing(config, base, tmp_path, command):
    (base / "model.safetensors").unlink()
    before = contents(tmp_path)
    shown = command("train", config, "--dry-run").stdout
    assert contents(tmp_path) == before
    assert f"  TARGET  | {ROWS[0]['response']}<|end|>\n" in shown
    assert "  TARGET  | [red]\\x1b[0m<|end|>\n" in shown  # the row that the warning is about
    for part in ("model.layers.*.self_attn.q_proj", "Warning: The prompt is empty", "fits: "):
        assert part in shown


def test_it_says_what_the_run_then_does(config, command):
    flags = ("--max_steps", "2", "--lora.target_modules=k_proj,o_proj", "--eval_share", "0.2")
    plan = json.loads(command("train", config, *flags, "--dry_run", "--json").stdout)
    told = command("train", *flags, "--gradient_checkpointing", "--", config).stderr
    assert f"{plan['samples']} remain, with {plan['targets']} targets" in told
    assert f"Training {plan['trained_parameters']:,} parameters" in told
    assert (plan["samples"], plan["eval_samples"], plan["total_steps"]) == (7, 2, 2)
    assert told.index(f"Warning: {plan['warnings'][0]}") < told.index("step 2/2")
    (target,) = (span["text"] for span in plan["shown"][0]["spans"] if span["is_target"])
    assert f"TARGET  | {target}" in told
    with refused("output-exists"):
        ckpt_trainer.train(config, dry_run=True)


def test_flags_that_are_not_ours(config, command):
    assert "`lora.r`" in command("train", config, "--lora_rank", "8", status=1).stderr
    assert "--resume" in command("train", config, "--resum", status=2).stderr
