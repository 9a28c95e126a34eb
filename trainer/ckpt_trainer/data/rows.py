"""The rows of a data file, one at a time, each with the line that it starts on."""

from __future__ import annotations

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from ckpt.errors import CkptError
from ckpt.formats import sniff
from ckpt.formats.source import open_text

Row = dict[str, Any]
Rows = Iterator[tuple[int, Any]]

_CHUNK_CHARACTERS = 1 << 20
_LONGEST_ROW = 1 << 26
_SPACE = re.compile(r"\s*")
_QUOTE_FIX = "Quote any text that holds the separator, and start the file with its header."


def bad_row(
    path: Path, line: int, problem: str, fix: str = "Correct or remove that row."
) -> CkptError:
    return CkptError("data-invalid", f"{place(path, line)}: {problem}.", fix)


def place(path: Path, line: int) -> str:
    return f"{path}, {'row' if path.suffix.lower() == '.parquet' else 'line'} {line}"


def read(path: Path) -> Iterator[tuple[int, Row]]:
    """Yield the line and the row, with column names in lower case. Empty rows are skipped."""
    for line, row in _read(path):
        if not isinstance(row, dict):
            raise bad_row(path, line, "it is not an object with named fields")
        named = {str(key).strip().lower(): value for key, value in row.items()}
        if len(named) < len(row):
            raise bad_row(path, line, "two of its columns have the same name")
        if any(value not in (None, "") for value in named.values()):
            yield line, named


def _read(path: Path) -> Rows:
    with path.open("rb") as raw:
        sniff.reject_placeholder(path, raw.read(sniff.HEAD_BYTES))
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table}
    if path.suffix.lower() == ".parquet":
        yield from _parquet(path)
    elif reader := readers.get(path.suffix.lower()):
        with open_text(path, "data-invalid") as file:
            yield from reader(path, file)
    else:
        message = f"{path} is not a .jsonl, .json, .csv, .tsv or .parquet file."
        raise CkptError("data-invalid", message, "Convert it to one of those.")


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


def _table(path: Path, file: IO[str]) -> Rows:
    csv.field_size_limit(_LONGEST_ROW)
    lines = enumerate(file, 1)
    # Excel may put a line such as "sep=;" first.
    first, header = next(
        ((n, t) for n, t in lines if t.strip(",;\t \n") and t[:4] != "sep="), (0, "")
    )
    delimiter = max(",;\t|", key=header.count)
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # typed as "a, b"
    reader = csv.reader(
        itertools.chain([header], file),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=True,
    )
    line = first
    try:
        names = [name.strip().lower() for name in next(reader, [])]
        named = [name for name in names if name]
        if len(set(named)) < len(named):
            raise bad_row(path, first, "two columns have the same name", "Rename one.")
        line = first + reader.line_num
        for cells in reader:
            stripped = [cell.strip().lower() for cell in cells]
            if any(stripped) and stripped != names:  # joined files repeat the header
                if len(cells) < len(named) or any(cells[len(names) :]):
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
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        message = f"{path} cannot be read as Parquet: {error}"
        raise CkptError("data-invalid", message, "Copy it again.") from error
