import signal

import pytest

import ckpt_trainer
from fixtures import training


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
