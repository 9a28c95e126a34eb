import json

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from ckpt.formats import dtypes, values, weights
from ckpt.formats import safetensors as ours
from tests.helpers import needs, refused

IN_TORCH = [d for d in dtypes.BY_CODE.values() if d.bits >= 8 and hasattr(torch, d.name)]


def write(path, header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return path


def entry(start=0, end=8, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def test_we_know_every_dtype_that_the_library_does(tmp_path):
    needs("safetensors>=0.6")
    data = write(tmp_path / "x", {"a": entry(dtype="NOPE")}, bytes(8)).read_bytes()
    with pytest.raises(Exception, match="expected one of") as caught:
        safetensors.deserialize(data)
    listed = set(str(caught.value).partition("expected one of")[2].split("`")[1::2])
    assert "BF16" in listed
    assert listed <= set(dtypes.BY_CODE)


@pytest.mark.parametrize("dtype", dtypes.BY_CODE.values(), ids=lambda d: d.code)
def test_the_library_reads_the_header_that_we_write(dtype, tmp_path):
    if dtype.code.startswith(("F4", "F6", "F8", "C")):
        needs("safetensors>=0.8")
    body = bytes(range(dtype.size_bytes(24)))
    file = tmp_path / "x.safetensors"
    file.write_bytes(ours.encode_header([("权重", dtype, (3, 8))]) + body)
    ((name, theirs),) = safetensors.deserialize(file.read_bytes())
    assert (name, theirs["dtype"], theirs["shape"]) == ("权重", dtype.code, [3, 8])
    assert weights.read(file)["权重"].read() == bytes(theirs["data"]) == body


@pytest.mark.parametrize("dtype", [d for d in IN_TORCH if "float" in d.name], ids=lambda d: d.code)
def test_values_and_finiteness_agree_with_torch_on_every_bit_pattern(dtype):
    raw = np.arange(1 << 16, dtype=np.uint16)
    raw = raw[:256].astype(np.uint8) if dtype.bits == 8 else np.repeat(raw[::7], dtype.bits // 16)
    tensor = torch.from_numpy(raw).view(getattr(torch, dtype.name))
    data, width = memoryview(raw.tobytes()), dtype.bits // 8
    np.testing.assert_array_equal(values.decode(data, dtype), tensor.float().numpy())
    finite = [values.is_finite(data[n : n + width], dtype) for n in range(0, len(data), width)]
    assert finite == tensor.double().isfinite().tolist()


@given(shape=st.lists(st.integers(0, 5), max_size=3), data=st.data())
def test_any_piece_of_a_tensor_reads_back(shape, data, tmp_path_factory):
    file = tmp_path_factory.mktemp("piece") / "x.safetensors"
    tensor = torch.randn(shape)
    save_file({"before": torch.ones(3, dtype=torch.float64), "x": tensor}, file)
    start = data.draw(st.integers(0, tensor.numel()))
    length = data.draw(st.integers(0, tensor.numel() - start))
    got = values.floats(weights.read(file)["x"], start, length)
    assert got.tolist() == tensor.flatten()[start : start + length].tolist()


@pytest.mark.parametrize(
    ("header", "body_bytes", "code", "says"),
    [
        ({"a": entry()}, 5, "file-truncated", "3 bytes shorter"),
        ({"a": entry()}, 9, "file-corrupt", "follow the last"),
        ({"a": entry(), "b": entry(4, 12)}, 12, "file-corrupt", "b overlaps"),
        ({"a": entry(4, 12)}, 12, "file-corrupt", "gap"),
        ({"a": entry(shape=[3])}, 8, "file-corrupt", "does not fill"),
        ({"a": entry(shape=[-2, -1])}, 8, "file-corrupt", "impossible"),
        ({"a": entry(shape=[2.0])}, 8, "file-corrupt", "impossible"),
        ({"a": entry(dtype="F33")}, 8, "file-corrupt", "known dtype"),
        ({"a": 3}, 8, "file-corrupt", "known dtype"),
        (b'{"a": 1, "a": 2}', 8, "file-corrupt", "twice"),
        (b'{"a":' + b"[" * 100_000, 8, "file-corrupt", "cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_named(header, body_bytes, code, says, tmp_path):
    with refused(code, says):
        weights.read(write(tmp_path / "x.safetensors", header, bytes(body_bytes)))


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (b"", "file-empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "lfs-pointer"),
        (b"\n<!DOCTYPE html><html>403</html>", "wrong-format"),
        (b'{"error": "Invalid credentials in the header"}', "wrong-format"),
        (b"GGUF" + bytes(60), "wrong-format"),
        (b"PK\x03\x04" + bytes(60), "wrong-format"),
        (bytes(4096), "file-corrupt"),
        ((200_000_000).to_bytes(8, "little") + b"{" * 30, "file-corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_stands_in_for_a_file_is_named(data, code, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(data)
    with refused(code, "model.safetensors"):
        weights.read(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "/etc/x", "a/../../x", "..\\x", "C:\\x", "", "a\0"]
)
def test_an_index_cannot_leave_its_folder(shard, tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "x.safetensors")
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"a": shard}}))
    with refused("file-corrupt", "outside its folder"):
        weights.read(index)


def test_the_header_that_old_versions_wrote_for_no_tensors(tmp_path):
    header = b'{},"__metadata__":{"format":"pt"}}      '
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert weights.read(tmp_path / "x.safetensors") == {}
