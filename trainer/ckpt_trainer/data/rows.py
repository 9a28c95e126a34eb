"""The rows of a data file, one at a time, each with the line that it starts on."""

from __future__ import annotations

import contextlib
import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from ckpt.errors import CkptError
from ckpt.formats import sniff
from ckpt.formats.source import Source, open_text
from ckpt_trainer.config import data_files
from ckpt_trainer.data import columns
from ckpt_trainer.data.cells import BadSample, Row

Rows = Iterator[tuple[int, Any]]

_CHUNK_CHARACTERS = 1 << 20
_LONGEST_ROW = 1 << 26
_SPACE = re.compile(r"\s*")
_TITLE_LINES = 20
_QUOTE_FIX = "Quote any text that holds the separator, and remove any title above the header."


def bad_row(
    path: Path | str, line: int, problem: str, fix: str = "Correct or remove that row."
) -> CkptError:
    return CkptError("data-invalid", f"{place(path, line)}: {problem}.", fix)


def place(path: Path | str, line: int) -> str:
    return f"{path}, {'row' if is_columnar(path) else 'line'} {line}"


def is_columnar(path: Path | str) -> bool:
    """Whether its rows come from Arrow: a Parquet file, or a dataset on the Hub."""
    return data_files.format_of(path) in ("parquet", None)


def read(path: Path, given: Mapping[Any, str] | None = None) -> Iterator[tuple[int, Row]]:
    """Yield the line and the row. `given` are the user's columns, by which a header is known."""
    return named(path, _read(path, given or {}))


def named(path: Path | str, found: Rows) -> Iterator[tuple[int, Row]]:
    """Put the column names in lower case, and skip empty rows."""
    for line, row in found:
        if not isinstance(row, dict):
            raise bad_row(path, line, "it is not an object with named fields")
        cells = {str(key).strip().lower(): value for key, value in row.items()}
        if len(cells) < len(row):
            raise bad_row(path, line, "two of its columns have the same name")
        if any(value not in (None, "") for value in cells.values()):
            yield line, cells


def _read(path: Path, given: Mapping[Any, str]) -> Rows:
    with path.open("rb") as raw:
        sniff.reject_placeholder(path, raw.read(sniff.HEAD_BYTES))
    kind = data_files.format_of(path)
    if kind is None:
        message = f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file."
        raise CkptError("data-invalid", message, "Convert it to one of those.")
    if kind == "parquet":
        yield from _parquet(path)
        return
    is_packed = path.suffix.lower() == ".gz"
    with _unpacked(path) if is_packed else open_text(path, "data-invalid") as file:
        yield from _json(path, file) if kind == "json" else _table(path, file, given)


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[str]]:
    try:
        with Source.at(path).open() as raw, gzip.open(raw, "rt", encoding="utf-8-sig") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error, UnicodeError) as error:
        message = f"{path} cannot be read as UTF-8 text in gzip: {error}."
        raise CkptError("data-invalid", message, "Copy it or pack it again.") from error


def _json(path: Path, file: IO[str]) -> Rows:
    """Read an array of objects, or objects one after another, whatever the file's suffix."""
    # Not ijson: it gives no line numbers, and refuses NaN and integers over 64 bits.
    decoder, text, at, line, is_array = json.JSONDecoder(), "", 0, 1, None
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            if not (text := file.read(_CHUNK_CHARACTERS)):
                break
            at = 0
        elif is_array is None:
            if is_array := text[at] == "[":
                at += 1
        elif is_array and text[at] in ",]":
            is_array, at = text[at] == ",", at + 1
        else:
            try:
                row, end = decoder.raw_decode(text, at)
            except (json.JSONDecodeError, RecursionError) as error:
                if len(text) - at < _LONGEST_ROW and (
                    more := file.read(max(_CHUNK_CHARACTERS, len(text) - at))
                ):
                    text, at = text[at:] + more, 0  # the row may go on in the next chunk
                    continue
                problem = f"it is not valid JSON ({getattr(error, 'msg', 'too deep')})"
                raise bad_row(path, line, problem) from error
            yield line, row
            line, at = line + text.count("\n", at, end), end
    if is_array:
        raise bad_row(path, line, "the file ends before its closing ]", "Copy it again.")


def _dialect(header: str) -> dict[str, Any]:
    delimiter = max(",;\t|", key=header.count)
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # typed as "a, b"
    return {"delimiter": delimiter, "skipinitialspace": is_spaced}


def _is_header(line: str, given: Mapping[Any, str]) -> bool:
    try:
        names = next(csv.reader([line], **_dialect(line)), [])
        columns.recognise([name.strip().lower() for name in names], given)
    except (BadSample, csv.Error):
        return False
    return True


def _from_header(file: IO[str], given: Mapping[Any, str]) -> tuple[int, list[str]]:
    """Pass over any title. Returns the header's number, and the lines that were read from there."""
    lines = enumerate(file, 1)
    # Excel may put a line such as "sep=;" first.
    first, text = next(
        ((n, t) for n, t in lines if t.strip(",;\t \n") and t[:4] != "sep="), (0, "")
    )
    start = [text, *itertools.islice(file, _TITLE_LINES)]
    skipped = next((n for n, line in enumerate(start) if _is_header(line, given)), 0)
    return first + skipped, start[skipped:]


def _table(path: Path, file: IO[str], given: Mapping[Any, str]) -> Rows:
    csv.field_size_limit(_LONGEST_ROW)
    first, start = _from_header(file, given)
    reader = csv.reader(itertools.chain(start, file), strict=True, **_dialect(start[0]))
    line = first
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        filled = [name for name in names if name]
        if len(set(filled)) < len(filled):
            raise bad_row(path, first, "two columns have the same name", "Rename one.")
        line = first + reader.line_num
        for cells in reader:
            stripped = [cell.strip().lower() for cell in cells]
            if any(stripped) and stripped != names:  # joined files repeat the header
                if len(cells) < len(filled) or any(cells[len(names) :]):
                    problem = (
                        f"it has {len(cells)} cells, and the header on line {first} has "
                        f"{len(names)}"
                    )
                    raise bad_row(path, line, problem, _QUOTE_FIX)
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            line = first + reader.line_num
    except csv.Error as error:
        raise bad_row(path, line, f"its quotes do not match ({error})") from error


def _parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        # In small pieces, and not by whole row groups: a row may hold images.
        file = pyarrow.parquet.ParquetFile(path, buffer_size=_CHUNK_CHARACTERS, pre_buffer=False)
        batches = file.iter_batches(batch_size=128)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        message = f"{path} cannot be read as Parquet: {error}"
        raise CkptError("data-invalid", message, "Copy it again.") from error
