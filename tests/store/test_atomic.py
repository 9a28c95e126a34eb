import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import xxhash

import ckpt
from ckpt.store import atomic, disk, manifest
from fixtures import crashes, tiny
from fixtures.processes import CONTEXT
from tests.helpers import contents, refused

OPERATIONS = ("make_folder", "create", "write", "sync_file", "sync_folder", "rename", "remove")


def write(target, text, force=True):
    with atomic.staged(target, force=force) as staging:
        staging.put("a.txt", text)
        staging.put("inner/b.txt", text)
        staging.commit(manifest.Manifest("model"))


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize(
    "fault", [OSError(errno.ENOSPC, "full"), OSError(errno.EIO, "bad"), KeyboardInterrupt()]
)
def test_whichever_operation_fails_the_output_is_the_old_or_the_new(
    fault, can_exchange, tmp_path, out
):
    write(tmp_path / "new", b"new")
    for failing in itertools.count():
        write(out, b"old")
        old, calls = contents(out), itertools.count()

        def failable(real, calls=calls, failing=failing):
            def call(*arguments):
                if next(calls) == failing:
                    raise fault
                return real(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in OPERATIONS:
                patch.setattr(disk, name, failable(getattr(disk, name)))
            if not can_exchange:
                patch.setattr(disk, "exchange", lambda *_: False)
            try:
                write(out, b"new")
                assert contents(out) == contents(tmp_path / "new")
            except (ckpt.CkptError, KeyboardInterrupt):
                assert contents(out) in (old, contents(tmp_path / "new"))
        if next(calls) <= failing:
            break
    assert failing > 15
    write(out, b"new")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "out"]


@pytest.mark.parametrize("is_empty", [True, False])
def test_a_kill_while_a_folder_is_filled_in_place_is_settled_by_the_next_write(is_empty, tmp_path):
    write(tmp_path / "new", b"new")
    for dying in itertools.count():
        out = tmp_path / str(dying)
        out.mkdir() if is_empty else write(out, b"old")
        old = contents(out)
        process = CONTEXT.Process(target=crashes.write_until_killed, args=(out, dying))
        process.start()
        process.join()
        atomic.clear_leftovers(out)
        assert contents(out) in (old, contents(tmp_path / "new"))
        if process.exitcode == 0:
            break
    assert dying > 3


def test_a_kill_between_the_two_renames_of_the_first_release_is_undone(tmp_path, out):
    write(out, b"old")
    old = contents(out)
    out.rename(tmp_path / ".out.ckpt-replaced-0123abcd")
    with refused("output-exists"):
        write(out, b"new", force=False)
    assert contents(out) == old


def test_a_live_writers_folder_is_left_alone(out):
    with atomic.staged(out) as slow:
        slow.put("a.txt", b"slow")
        write(out, b"quick")
        assert (slow.path / "a.txt").exists()
        with refused("output-exists"):
            slow.commit(manifest.Manifest("model"))
    assert (out / "a.txt").read_bytes() == b"quick"


def test_force_replaces_only_what_we_wrote(adapter, base, tmp_path, out):
    ckpt.merge(adapter, output=out)
    with refused("output-exists", "--force"):
        ckpt.merge(adapter, output=out)
    ckpt.merge(adapter, output=out, force=True)
    (out / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(base)
    before = contents(tmp_path)
    for target in (out, base, adapter, tmp_path, tmp_path / "link", out / "notes.txt"):
        with refused("output-exists"):
            ckpt.merge(adapter, output=target, force=True)
    assert contents(tmp_path) == before


def test_the_manifest_lists_every_file_and_guards_itself(adapter, out):
    ckpt.merge(adapter, output=out)
    assert manifest.read(out).files == {
        file.name: manifest.FileRecord(
            file.stat().st_size, xxhash.xxh3_128_hexdigest(file.read_bytes())
        )
        for file in out.iterdir()
        if file.name != "ckpt.json"
    }
    tiny.edit_json(out / "ckpt.json", kind="adapter")
    with refused("file-corrupt", "checksum"):
        manifest.read(out)


def test_a_newer_manifest_is_refused_by_name(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(manifest.Manifest, "format", 99)
        write(out, b"")
    with refused("manifest-newer", "format 99"):
        manifest.read(out)


def test_too_little_space_is_found_before_writing(tmp_path, out):
    with (
        refused("disk-full", "needs"),
        atomic.staged(out, size_bytes=2 * shutil.disk_usage(tmp_path).total),
    ):
        pass
    assert not list(tmp_path.iterdir())


def merge_process(adapter, out, **options):
    command = [sys.executable, "-m", "ckpt", "merge", adapter, "-o", out, "--force"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def test_a_write_that_the_kernel_refuses(adapter, tmp_path, out):
    ckpt.merge(adapter, output=out)
    before = contents(tmp_path)
    process = merge_process(
        adapter, out, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)
    )
    assert "[write-failed]" in process.communicate()[1]
    assert (process.returncode, contents(tmp_path)) == (1, before)


def test_a_disk_that_really_fills(adapter, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", small], capture_output=True
    ).returncode:
        pytest.skip("cannot mount a small file system")

    def fill_the_disk(*_):  # after the check for free space, as another job would
        with (small / "filler").open("ab", buffering=0) as file:
            file.write(bytes(shutil.disk_usage(small).free))

    try:
        ckpt.merge(adapter, output=small / "out")
        before = contents(small / "out")
        with refused("disk-full"):
            ckpt.merge(adapter, output=small / "out", force=True, progress=fill_the_disk)
        assert contents(small / "out") == before
        assert sorted(path.name for path in small.iterdir()) == ["filler", "out"]
    finally:
        subprocess.run(["umount", small], check=True)


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda s: s.name
)
def test_a_stopped_merge_leaves_the_earlier_output(stop, adapter, tmp_path, out):
    ckpt.merge(adapter, output=out, dtype="bfloat16")
    before = contents(tmp_path)
    process = merge_process(
        adapter, out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    while not list(tmp_path.glob(".out.*/new/model.safetensors")):
        assert process.poll() is None
        time.sleep(0.01)
    os.kill(process.pid, stop)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    if stop == signal.SIGKILL:
        assert ckpt.inspect(tmp_path).next_commands == tuple(
            f"ckpt inspect {tmp_path / name}" for name in ("adapter", "base", "out")
        )
        atomic.clear_leftovers(out)
    assert contents(tmp_path) == before
