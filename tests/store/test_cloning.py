"""On a real XFS image, which takes root and mkfs.xfs."""

import os
import shutil
import subprocess

import pytest

import ckpt
from fixtures import tiny
from tests.helpers import assert_computes, assert_same_tensors, contents


@pytest.fixture
def xfs(tmp_path):
    image, folder = tmp_path / "image", tmp_path / "xfs"
    folder.mkdir()
    with image.open("wb") as file:
        file.truncate(320 << 20)
    try:
        subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("cannot mount an XFS image")
    yield folder
    subprocess.run(["umount", folder], check=True)
    image.unlink()


def test_untouched_tensors_share_their_blocks_with_the_base(xfs, out):
    base = tiny.save_base(xfs / "base", hidden_size=1024, intermediate_size=1024)
    live = tiny.save_adapter(xfs / "adapter", base, strength=0.01)
    os.sync()
    before, used = contents(base), shutil.disk_usage(xfs).used

    result = ckpt.merge(xfs / "adapter", output=xfs / "merged")

    changed = sum(t.nbytes for n, t in tiny.read_tensors(base).items() if n in result.changed)
    assert shutil.disk_usage(xfs).used - used < 1.2 * changed < result.size_bytes / 2
    assert_computes(xfs / "merged", live, atol=0.02)
    ckpt.merge(xfs / "adapter", output=out)  # across file systems, where nothing is shared
    assert_same_tensors(xfs / "merged", out)
    assert (ckpt.validate(xfs / "merged").findings, contents(base)) == ((), before)
