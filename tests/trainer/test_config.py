from pathlib import Path

import pytest

from ckpt_trainer.config import config_file
from tests.helpers import refused

MINIMAL = "model_name_or_path: org/模型\ntrain_file: 数据.jsonl\noutput_dir: 2026-01-05\n"


@pytest.fixture
def load(tmp_path):
    def build(text, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return config_file.build(
            config_file.overridden(config_file.read(tmp_path / "c.yaml"), overrides), "c.yaml"
        )

    return build


def test_numbers_and_overrides(load):
    text = (
        MINIMAL + "learning_rate: 3e-4\nmax_steps: 1e3\nbf16: 'True'\nlora: {lora_dropout: 5e-2}\n"
    )
    config = load(text, "lora.r=8", "after=[a, b]", "weight_decay=1e-2", "eval_file=x=1.csv")
    assert (config.learning_rate, config.max_steps, config.bf16, config.weight_decay) == (
        3e-4,
        1000,
        True,
        0.01,
    )
    assert (config.lora, config.after, config.eval_file) == (
        {"lora_dropout": 0.05, "r": 8},
        ("a", "b"),
        ("x=1.csv",),
    )
    assert config.output_dir == "2026-01-05"
    assert load(config_file.encode(config_file.as_json(config)).decode()) == config


def test_lists_and_numbers_as_people_type_them(load):
    text = MINIMAL + 'lora: {lora_dropout: "0.05", r: "8", exclude_modules: "a{1,2}"}\n'
    config = load(text, "lora.target_modules=q_proj, v_proj", "report_to=wandb,tensorboard")
    assert config.lora == {
        "lora_dropout": 0.05,
        "r": 8,
        "exclude_modules": "a{1,2}",
        "target_modules": ["q_proj", "v_proj"],
    }
    assert config.trackers == ("wandb", "tensorboard")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(encoding, load):
    assert load(MINIMAL.replace("\n", "\r\n\r\n"), encoding=encoding) == load(MINIMAL)


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("learning_rat: 1", "`learning_rate`"),
        ("Max_Steps: 1", "`max_steps`"),
        ("lora_rank: 8", "`lora.r`"),
        ("lora_target: all", "`lora.target_modules`"),
        (
            "val_size: 0.1\ntemplate: qwen\nxyzzy: 1",
            "(?s)`xyzzy`.*`eval_share`.*model's own template",
        ),
        ("eval_strategy: epoch", "needs an eval_file"),
        ("report_to: [wandb, mlflow]", "one of none, tensorboard, wandb"),
        ("chat_template_kwargs: {tokenize: true}", "cannot set tokenize"),
        ("learning_rate: 0,001", "must be a number"),
        ("learning_rate: 0", "above 0"),
        ("max_steps: 2.5", "whole number"),
        ("too_long: trim", "one of cut, drop"),
        ("output_dir: again", "line 4 .* set twice"),
        ("lora:\n\tr: 4", "line 5"),
        ("bf16: true\nfp16: true", "cannot both"),
        ("model_kwargs: {trust_remote_code: true}", "--trust-remote-code"),
        ("model_kwargs: {token: hf_x}", "no token"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_a_mistake_is_named(line, says, load):
    with refused("config-invalid", says):
        load(MINIMAL + line)


@pytest.mark.parametrize(
    "example",
    sorted(Path(__file__).parents[2].glob("trainer/examples/*.yaml")),
    ids=lambda p: p.name,
)
def test_the_examples_are_valid(example, load):
    assert load(example.read_text()).output_dir.startswith("runs/")
