"""Where rows come from, and which of them are trained on."""

import types

import huggingface_hub
import pytest
import yaml

import ckpt_trainer
from ckpt_trainer import TrainConfig
from ckpt_trainer.config import config_file
from ckpt_trainer.data.selection import Selection
from fixtures import training
from tests.helpers import refused


def test_a_folder_and_a_pattern(tmp_path):
    for name in ("part-10.jsonl", "part-2.jsonl.gz", "test.csv", "state.json", ".x.csv", "a.md"):
        (tmp_path / name).touch()

    def files(train_file, *eval_file):
        config = TrainConfig(
            model_name_or_path="m", train_file=(train_file,), eval_file=eval_file, output_dir="o"
        )
        return list(config_file.anchored(config, tmp_path).train_file)

    parts = [str(tmp_path / "part-2.jsonl.gz"), str(tmp_path / "part-10.jsonl")]
    assert files("part-*") == files(str(tmp_path), "test.csv") == parts
    with refused("not-found", "Check the pattern"):
        files("*.parquet")


def test_a_share_is_held_out_of_the_first_rows(settings):
    config = config_file.build({**settings, "max_samples": 20, "eval_share": 0.25}, "config")
    train, held_out = ([line for _, line, _ in Selection(config, e).rows()] for e in (False, True))
    assert len(held_out) == 5
    assert sorted(train + held_out) == list(range(1, 21))


def test_a_dataset_on_the_hub_stays_at_its_commit(train, settings, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    uneven = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "weight": 1}]
    training.write_jsonl(tmp_path / "train.jsonl", [{"messages": uneven}] * 21)
    head, asked = types.SimpleNamespace(sha="a" * 40), []

    def load_dataset(*name, **options):
        asked.append((*name, options))
        return datasets.Dataset.from_json(settings["train_file"], cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_, **__: head)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    train(stop=3, train_file="org/chats/en:sft")
    pinned = yaml.safe_load((tmp_path / "run/config.yaml").read_text())["train_file"]
    assert pinned == [f"org/chats/en@{head.sha}:sft"]

    head.sha = "b" * 40
    (tmp_path / "run/tokenized").rename(tmp_path / "gone")
    resumed = ckpt_trainer.train(settings, "train_file=org/chats/en:sft", resume=True)
    assert asked == [("org/chats", "en", {"split": "sft", "revision": "a" * 40})] * 2
    expected = training.everything_in(train("from-file").checkpoint)
    assert training.everything_in(resumed.checkpoint) == expected
