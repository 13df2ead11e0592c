"""The texts in a file: its lines, or one field of each record of JSON or CSV."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from fx2onnx.core.errors import InputError, Problem, brief

_FIELDS = ("text", "content", "sentence", "prompt", "question", "messages")  # the first that a record has
_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 20
_MOST_CHARACTERS = 2000  # of one text; a longer one makes several


def texts_in(path: Path) -> Iterator[str]:
    """The texts that are not blank, in order. The file's suffix says how it is read."""
    suffix = path.suffix.lower()
    with path.open(encoding="utf-8-sig") as file:
        texts: Iterable[str] = file
        if suffix in (".csv", ".tsv"):
            texts = _column(path, file)
        elif suffix in (".jsonl", ".ndjson"):
            texts = (
                _text_of(path, _parsed(line, number)) for number, line in enumerate(file, 1) if line.strip()
            )
        elif suffix == ".json":
            texts = (_text_of(path, record) for record in _records(json.load(file)))
        for text in map(str.strip, texts):
            if "\0" in text:  # as in UTF-16, and in what is no text at all
                raise UnicodeError
            yield from (
                text[start : start + _MOST_CHARACTERS] for start in range(0, len(text), _MOST_CHARACTERS)
            )


def _records(document: Any) -> list[Any]:
    """The document if it is a list, or the one list that it wraps, or else the document alone."""
    if isinstance(document, Mapping) and (
        name := _only([k for k, x in document.items() if isinstance(x, list)])
    ):
        return document[name]
    return document if isinstance(document, list) else [document]


def _parsed(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON: {error.msg}") from None


def _text_of(path: Path, record: Any) -> str:
    """The record itself, its text field, or the texts of its parts, as of a chat's messages."""
    if record is None or isinstance(record, str):
        return record or ""
    if isinstance(record, list):
        return "\n".join(_text_of(path, part) for part in record)
    if not isinstance(record, Mapping):
        raise ValueError(f"it has {brief(repr(record))} where a text should be")
    fields = {key.strip().lower(): value for key, value in record.items()}
    name = _field_among(fields) or _only([key for key, x in fields.items() if isinstance(x, (str, list))])
    if name is None:
        raise _no_field(path, record)
    return _text_of(path, fields[name])


def _column(path: Path, file: TextIO) -> Iterator[str]:
    """The column whose header names it as text. There may be a title above that header."""
    top = list(itertools.islice(file, _MOST_LINES_ABOVE_HEADER))
    for (index, line), delimiter in itertools.product(enumerate(top, 1), _DELIMITERS):
        names = [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if (name := _field_among(names)) is not None:
            rows = csv.reader(itertools.chain(top[index:], file), delimiter=delimiter)
            return ("".join(row[names.index(name) :][:1]) for row in rows)
    raise _no_field(path, [line.strip() for line in top if line.strip()][:1])


def _field_among(names: Iterable[str]) -> str | None:
    return next((field for field in _FIELDS if field in names), None)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _no_field(path: Path, names: Iterable[str]) -> InputError:
    what = f"{path} does not say which of its fields is the text: {', '.join(names) or 'it has none'}"
    return InputError.of(
        Problem(what, None, "Name that field 'text', or give a .txt file with a text on each line.")
    )
