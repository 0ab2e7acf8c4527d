"""Writes tables as text, Markdown and CSV. No cell is interpreted as markup."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

Row = dict[str, Any]


def format_table(rows: Iterable[Sequence[str]], markdown: bool = False) -> str:
    """Aligns `rows`, of which the first is the header. Lines never wrap, whatever the terminal's width."""
    escape = escape_markdown if markdown else escape_unprintable
    header, *body = ([Text(escape(cell)) for cell in row] for row in rows)
    table = Table(*map(Column, header), box=box.MARKDOWN if markdown else None, pad_edge=markdown)
    for row in body:
        table.add_row(*row)
    Console(file=(output := io.StringIO()), width=2**30, color_system=None, force_jupyter=False).print(table)
    return "\n".join(map(str.rstrip, output.getvalue().strip().splitlines()))


def write_csv(path: Path, rows: list[Row], format_field: Callable[[Any], Any]) -> None:
    """The columns are the union of the rows' keys. NaN is written as an empty field."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({column: None for row in rows for column in row}))
        writer.writeheader()
        for row in rows:
            fields = {key: v for key, v in row.items() if not (isinstance(v, float) and math.isnan(v))}
            writer.writerow({key: format_field(value) for key, value in fields.items()})


def escape_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def escape_markdown(text: str) -> str:
    """Leaves brackets and underscores unescaped where they have no meaning."""
    return re.sub(r"[\\`*<>|&$~]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", escape_unprintable(text))
