import contextlib
import warnings
from importlib import metadata

import peft
import pytest
import torch
from packaging.requirements import Requirement

import ckpt
from fixtures import tiny


@contextlib.contextmanager
def refused(code, match=None):
    with pytest.raises(ckpt.CkptError, match=match) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    assert caught.value.fix


def has(requirement):
    """Such as "peft>=0.15". Under `make test-oldest`, some oracles do not exist yet."""
    wanted = Requirement(requirement)
    return wanted.specifier.contains(metadata.version(wanted.name), prereleases=True)


def needs(requirement):
    if not has(requirement):
        pytest.skip(f"needs {requirement}")


def assert_computes(folder, live, atol=2e-4):
    """The model in `folder` loads cleanly and gives the outputs of the live model."""
    loaded = tiny.load(folder)
    torch.testing.assert_close(tiny.outputs(loaded), tiny.outputs(live), atol=atol, rtol=1e-4)
    return loaded


def assert_same_tensors(first, second):
    torch.testing.assert_close(tiny.read_tensors(first), tiny.read_tensors(second), atol=0, rtol=0)


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def codes(result, severity=None):
    return {f.code for f in result.findings if severity in (None, f.severity)}


def load_adapter(base, folder):
    """Under PEFT, and only if every key on either side is matched."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        model = peft.PeftModel.from_pretrained(
            base if hasattr(base, "config") else tiny.load(base), folder
        )
    expected = peft.get_peft_model_state_dict(
        model, save_embedding_layers=hasattr(model, "get_input_embeddings")
    )
    assert tiny.read_tensors(folder).keys() <= expected.keys()
    return model.eval()


def assert_same_outputs(first, second, atol=2e-4):
    torch.testing.assert_close(tiny.outputs(first), tiny.outputs(second), atol=atol, rtol=1e-4)
