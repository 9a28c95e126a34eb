import functools
import signal

import pytest

import ckpt_trainer
from ckpt_trainer.data import preview
from ckpt_trainer.data.encoding import Encoding
from ckpt_trainer.data.selection import Selection
from ckpt_trainer.data.store import Preparation
from ckpt_trainer.data.tokenizing import TokenRules
from fixtures import tiny, training, vision


@pytest.fixture
def read(tmp_path):
    """Each sample as text, with its targets in «». `content` may be a list of rows."""

    def prepare(
        name, content, notes=None, tokenizer=None, max_length=999, warnings=None, **settings
    ):
        file, tokenizer = tmp_path / name, tokenizer or tiny.tokenizer()
        if isinstance(content, list):
            training.write_jsonl(file, content)
        elif content is not None:
            file.write_bytes(content if isinstance(content, bytes) else content.encode())
        config = ckpt_trainer.TrainConfig(
            model_name_or_path="m", train_file=(str(file),), output_dir="o", **settings
        )
        stops = [tokenizer.eos_token]
        rules = TokenRules(config, tokenizer, max_length, None, stops, Encoding.newest())
        note, warn = (([] if each is None else each).append for each in (notes, warnings))
        data = Preparation(rules, note, warn).prepare(
            Selection(config), tmp_path / "tokenized/train"
        )
        samples = (preview.spans(data.tokens(n), tokenizer) for n in range(min(data.size, 9)))
        return ["".join(f"«{s.text}»" if s.is_target else s.text for s in each) for each in samples]

    return prepare


@pytest.fixture(scope="session")
def vision_base(tmp_path_factory):
    """The folder of a family's tiny model, which no test may change."""
    return functools.cache(lambda family: vision.save_base(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def settings(base, tmp_path):
    return training.settings(tmp_path, base)


@pytest.fixture
def train(settings, tmp_path):
    """Trains into a folder of this name, and is stopped by a signal after step `stop`."""

    def run(name="run", stop=None, notes=None, nproc=1, stop_signal=signal.SIGUSR1, **changes):
        def on_event(event):
            if event.kind == "step" and event.step + 1 == stop:
                signal.raise_signal(stop_signal)
            if event.kind == "note" and notes is not None:
                notes.append(event.message)

        config = {**settings, "output_dir": tmp_path / name, **changes}
        return ckpt_trainer.train(config, nproc=nproc, on_event=on_event)

    return run
