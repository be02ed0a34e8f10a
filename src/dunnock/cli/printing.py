"""Tables, JSON and errors. Names come from users' files, so no text is ever read as markup."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dunnock.ir.errors import DunnockError

_UNLIMITED_WIDTH = 10_000


def plain(value: object) -> str:
    """Spells out control characters, which a terminal would obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def print_line(text: str) -> None:
    print(plain(text))


def print_table(titles: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(Text(title), overflow="fold") for title in titles or ())
    table = Table(*columns, show_header=titles is not None, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell), overflow="fold") for cell in row))
    # In a pipe a row stays on one line, for grep.
    Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH).print(table)


def print_json(report: Mapping[str, Any]) -> None:
    print(json.dumps(_with_finite_numbers(report), indent=2, allow_nan=False))


def _with_finite_numbers(value: Any) -> Any:
    """JSON has no NaN or infinity. These strings are what Python's `float` and JavaScript's `Number` read."""
    if isinstance(value, Mapping):
        return {key: _with_finite_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_finite_numbers(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextmanager
def errors_reported(as_json: bool) -> Iterator[None]:
    try:
        yield
    except DunnockError as failure:
        if as_json:
            print_json({"error": str(failure), "problems": [asdict(problem) for problem in failure.problems]})
        else:
            print("\n".join(map(plain, f"Error: {failure}".split("\n"))), file=sys.stderr)
        raise typer.Exit(1) from None


def format_shape(shape: Iterable[object] | None) -> str:
    return "any rank" if shape is None else f"[{', '.join(map(str, shape))}]"


def format_amount(amount: float, unit: str) -> str:
    for prefix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if amount >= scale:
            return f"{amount / scale:.2f} {prefix}{unit}"
    return f"{amount} {unit}"


def brief_nodes(names: Sequence[str], width: int = 36) -> str:
    """The first, and how many follow. The end of a name is kept, since that is where names differ."""
    first, more = plain(names[0]) if names else "-", f" (+{len(names) - 1})" if len(names) > 1 else ""
    return (first if len(first + more) <= width else f"...{first[3 + len(more) - width :]}") + more
