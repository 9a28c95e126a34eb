"""A right output, built by PEFT and transformers, for each test to break in its own way."""

import shutil

import peft
import pytest

from ckpt.verify.interface import Stage
from ckpt.verify.run import verify
from fixtures import tiny
from tests.helpers import refused


class Merge:
    def __init__(self, base, adapter, out):
        self.base, self.adapter, self.out = base, adapter, out

    def by_peft(self, model=None, dtype=None):
        """Write the output, with the base's other files."""
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.copytree(self.base, self.out, ignore=shutil.ignore_patterns("model.safetensors"))
        live = peft.PeftModel.from_pretrained(model or tiny.load(self.base), self.adapter)
        live.merge_and_unload().to(dtype).save_pretrained(self.out)
        return self

    def passes(self, **options):
        return verify(self.out, self.base, [Stage(self.adapter, self.adapter)], **options)

    def fails(self, says, **options):
        with refused("verify-failed", says):
            self.passes(**options)

    def needs(self, name, says):
        """The output fails until it has the adapter's copy of a file."""
        self.fails(says)
        shutil.copyfile(self.adapter / name, self.out / name)
        self.passes()


@pytest.fixture
def merge(base, adapter, out):
    return Merge(base, adapter, out).by_peft()


@pytest.fixture
def unmerged(tmp_path):
    """Only the three paths, for a test that makes its own base and adapter."""
    return Merge(tmp_path / "base", tmp_path / "adapter", tmp_path / "out")
