"""A run keeps the encoding, and the date, that it started with."""

import datetime
import os
import shutil

import pytest

import ckpt_trainer
from ckpt.store.checkpoint import Checkpoint
from ckpt_trainer.data.encoding import Encoding
from fixtures import tiny, training
from tests.helpers import refused

CALL = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
ASKING = {"role": "user", "content": "a"}
ROWS = [
    *training.rows(3),
    {"text": "plain"},
    {"prompt": "a", "completion": "b", "label": False},
    {"messages": [ASKING, {"role": "assistant", "content": "b", "weight": 0}, ASKING]},
    {"messages": [ASKING, {"role": "assistant", "tool_calls": [CALL]}]},
    {"conversations": [ASKING, {"from": "function_call", "value": '{"name": "f"}'}]},
]
TEMPLATE = "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE
DAY = datetime.date(2020, 2, 3)


@pytest.fixture
def start(train, tmp_path, monkeypatch):
    """Trains as another version of ckpt did, on another day."""

    def run(version, **changes):
        training.write_jsonl(tmp_path / "train.jsonl", ROWS)
        with monkeypatch.context() as patch:
            patch.setattr(Encoding, "newest", lambda: Encoding(version, DAY))
            result = train(max_steps=4, **changes)
        noon = datetime.datetime.combine(DAY, datetime.time(12)).timestamp()
        os.utime(tmp_path / "run/checkpoint-3", (noon, noon))
        shutil.rmtree(tmp_path / "run/tokenized")
        return Checkpoint.at(tmp_path / result.checkpoint)

    return run


def resume(checkpoint, *overrides):
    events = []
    result = ckpt_trainer.resume(checkpoint, *overrides, on_event=events.append)
    return result, [e.message for e in events if e.kind == "warning" and "older ckpt" in e.message]


def test_the_first_encoding_is_a_stored_format(start):
    assert start(1).training.data == "83998481a13d741354b61057c2e0a201"  # as release 0.1.0 gives it


@pytest.mark.parametrize("version", [1, 2])
def test_it_resumes_bit_for_bit_without_its_tokens_on_a_later_day(version, start, tmp_path):
    expected = training.everything_in(start(version, chat_template=TEMPLATE).folder)
    result, _ = resume(tmp_path / "run/checkpoint-3")
    assert training.everything_in(result.checkpoint) == expected


def test_it_is_told_once_and_cannot_take_newer_settings(start, tmp_path):
    start(1)
    (warning,) = resume(tmp_path / "run/checkpoint-3")[1]
    assert "other targets in 4 rows, first at" in warning
    assert "train.jsonl, line 5." in warning
    assert resume(tmp_path / "run/checkpoint-3")[1] == []
    with refused("config-invalid", "had no train_on"):
        resume(tmp_path / "run/checkpoint-3", "train_on=all")
