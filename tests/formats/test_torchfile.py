import os
import pickle
import tracemalloc
from collections import OrderedDict

import pytest
import torch

from ckpt.formats import dtypes, limits, values, weights
from tests.helpers import needs, refused

BOTH_FORMATS = pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "legacy"])


def saved(value, folder, as_zip=True, **options):
    file = folder / "pytorch_model.bin"
    torch.save(value, file, _use_new_zipfile_serialization=as_zip, **options)
    return file


def as_bytes(tensor):
    return (
        tensor.detach()
        .clone(memory_format=torch.contiguous_format)
        .flatten()
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


@BOTH_FORMATS
@pytest.mark.parametrize("protocol", [2, 4])
def test_views_of_every_kind_read_as_torch_sees_them(as_zip, protocol, tmp_path):
    whole = torch.randn(6, 8)
    state = OrderedDict(
        whole=whole,
        tied=whole,
        rows=whole[2:4],
        transposed=whole.T,
        strided=whole[1::2, 3:],
        broadcast=whole[0].expand(3, 8),
        scalar=torch.tensor(3),
        empty=torch.zeros(0),
        parameter=torch.nn.Parameter(whole.bfloat16()),
    )
    read = weights.read(saved(state, tmp_path, as_zip, pickle_protocol=protocol))
    assert {name: (t.shape, t.read()) for name, t in read.items()} == {
        name: (tuple(t.shape), as_bytes(t)) for name, t in state.items()
    }
    assert read["tied"] == read["whole"] != read["transposed"]


def test_every_dtype_that_torch_saves(tmp_path):
    needs("torch>=2.7")
    names = [d.name for d in dtypes.BY_CODE.values() if d.bits >= 8 and hasattr(torch, d.name)]
    state = {name: torch.ones(16, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
    read = weights.read(saved(state, tmp_path))
    assert {t.dtype.name: t.read() for t in read.values()} == dict.fromkeys(names, b"\1" * 16)


@BOTH_FORMATS
def test_opening_reads_no_tensor_data(as_zip, tmp_path):
    file = saved({"big": torch.arange(10_000_000, dtype=torch.float32)}, tmp_path, as_zip)
    tracemalloc.start()
    last = values.floats(weights.read(file)["big"], 9_999_999, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert last.tolist() == [9_999_999]
    assert peak < 4_000_000


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@BOTH_FORMATS
@pytest.mark.parametrize("function", [os.system, eval])
def test_a_call_to_the_system_is_named_and_not_made(function, as_zip, tmp_path):
    marker = tmp_path / "ran"
    argument = f"touch {marker}" if function is os.system else f"open({str(marker)!r}, 'w')"
    file = saved({"w": torch.ones(1), "x": Calls(function, argument)}, tmp_path, as_zip)
    with refused("pickle-unsafe", function.__name__):
        weights.read(file)
    assert not marker.exists()


def test_an_unknown_function_is_inert_data(tmp_path):
    marker = tmp_path / "ran"
    file = saved({"w": torch.ones(1), "x": Calls(type(marker).touch, marker)}, tmp_path)
    assert list(weights.read(file)) == ["w"]
    assert not marker.exists()


def test_tensors_inside_an_object_are_not_silently_skipped(tmp_path):
    with refused("pickle-unsafe", "Linear"):
        weights.read(saved({"w": torch.ones(1), "head": torch.nn.Linear(2, 2)}, tmp_path))


def test_the_state_dict_is_found_inside_a_training_scripts_envelope(tmp_path):
    file = saved({"epoch": 3, "state_dict": {"a.weight": torch.ones(2)}}, tmp_path)
    assert list(weights.read(file)) == ["a.weight"]


@BOTH_FORMATS
def test_a_cut_file_is_truncated(as_zip, tmp_path):
    file = saved({"w": torch.ones(1000)}, tmp_path, as_zip)
    file.write_bytes(file.read_bytes()[:-900])
    with refused("file-truncated"):
        weights.read(file)


@BOTH_FORMATS
def test_the_limit_on_pickles_holds(as_zip, tmp_path, monkeypatch):
    file = saved({"w": torch.ones(1), "text": "x" * 5000}, tmp_path, as_zip)
    monkeypatch.setattr(limits, "PICKLE_BYTES", 1000)
    with refused("file-corrupt", "limit"):
        weights.read(file)


def test_a_claimed_size_is_not_allocated(tmp_path):
    file = tmp_path / "x.bin"
    file.write_bytes(b"\x80\x05" + pickle.BYTEARRAY8 + (1 << 50).to_bytes(8, "little") + bytes(20))
    with refused("file-corrupt", "limit"):
        weights.read(file)
