"""CSV files whose fields keep their JSON types, and whose floats keep every bit.

A field holds JSON, except that text which is not valid JSON needs no quotes. An empty field
means that the row lacks that key, and differs from `null`.
"""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from sgdlab.utils.files import write_text

Row = dict[str, Any]
_FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet would execute such text


def encode_field(value: Any) -> str:
    """Return the text of the JSON-serializable `value`, which `decode_field` inverts."""
    is_plain_text = (
        isinstance(value, str)
        and value
        and value.isprintable()
        and not value.startswith(_FORMULA_PREFIXES)
        and decode_field(value) == value
    )
    return value if is_plain_text else json.dumps(value, separators=(",", ":"))


def decode_field(text: str) -> Any:
    """Return the value of the nonempty field `text`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def write_rows(path: Path, rows: Sequence[Row], leading_columns: Iterable[str]) -> None:
    """Write `rows` to `path`: `leading_columns`, then the other keys in order of occurrence."""
    buffer = io.StringIO()
    columns = list(dict.fromkeys(chain(leading_columns, *rows)))
    writer = csv.DictWriter(buffer, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: encode_field(value) for key, value in row.items()} for row in rows)
    write_text(path, buffer.getvalue())


def read_rows(path: Path) -> list[Row]:
    """Return the rows that `write_rows` wrote to `path`. Raises ValueError for a ragged row."""
    with path.open(encoding="utf-8", newline="") as file:
        columns, *lines = csv.reader(file)
    return [
        {column: decode_field(text) for column, text in zip(columns, line, strict=True) if text}
        for line in lines
    ]
