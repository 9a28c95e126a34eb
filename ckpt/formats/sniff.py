"""What a file really is, going by its first bytes."""

from pathlib import Path
from typing import Literal

from ckpt.errors import CkptError

HEAD_BYTES = 512
Format = Literal["safetensors", "torch-zip", "torch-legacy"]

_LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_FOREIGN = {
    b"GGUF": "a GGUF file",
    b"\x1f\x8b\x08": "a gzip archive",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!": "a RAR archive",
}
_AGAIN = "Download or copy it again."


def identify(path: Path) -> Format:
    """The format of a weight file. Raises, saying what it is, for anything else."""
    with path.open("rb") as file:
        return identify_head(path, file.read(HEAD_BYTES))


def identify_head(path: Path, head: bytes) -> Format:
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    reject_placeholder(path, head)
    if head.startswith(b"PK\x03\x04"):
        return "torch-zip"
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]:
        return "torch-legacy"
    if len(head) <= 16:
        raise CkptError("file-truncated", f"{path} ends after {len(head)} bytes.", _AGAIN)
    for magic, description in _FOREIGN.items():
        if head.startswith(magic):
            raise CkptError(
                "wrong-format",
                f"{path} is {description}, not safetensors or a torch file.",
                "Use the checkpoint that it was made from, or unpack it if it is an archive.",
            )
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        text = head[:60].decode(errors="replace")
        raise CkptError("wrong-format", f"{path} is text, not weights: it starts {text!r}.", _AGAIN)
    if head[0] == 0x80 and 2 <= head[1] <= 5 and path.suffix != ".safetensors":
        return "torch-legacy"  # some other pickle: the reader says what it would have run
    start = "zeros, as an unfinished download does" if not any(head) else "no known header"
    raise CkptError("file-corrupt", f"{path} starts with {start}.", _AGAIN)


def reject_placeholder(path: Path, head: bytes) -> None:
    """Raise for what a failed save, clone or download leaves in the place of a file."""
    if not head:
        raise CkptError(
            "file-empty",
            f"{path} is empty (0 bytes): the disk was full, or its writer was killed.",
            "Copy it again, or use an earlier checkpoint.",
        )
    if head.startswith(b"version https://git-lfs"):
        raise CkptError(
            "lfs-pointer",
            f"{path} is a Git LFS pointer: the repository was cloned without its large files.",
            "Run `git lfs pull` in that folder.",
        )
    if head.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        raise CkptError(
            "wrong-format",
            f"{path} is an HTML or XML page: a download saved the server's answer instead.",
            "Download it again, for example with `hf download`.",
        )
