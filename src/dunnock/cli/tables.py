"""Reads a CSV file of samples: a row each, with its features and its label."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.types import Array

_LABEL_TITLES = ("label", "class", "target", "y")
_MOST_PROBLEMS = 10
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    features: Array
    labels: Array
    """Numbers, or else text."""


def read_table(path: Path, width: int, label_column: str | None) -> Table:
    """`width` is how many features the model takes. The label is the one other column."""
    file = str(path)
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter, rows = _rows(text, width + 1)
    except OSError as failure:
        raise error(f"cannot read {file!r}: {failure.strerror or failure}", "check the path of the data") from None
    except (UnicodeError, csv.Error):
        raise error(f"{file!r} is not a UTF-8 CSV file", "save it as 'CSV UTF-8'") from None
    if not rows:
        raise error(f"{file!r} has no rows", "give a row for each sample")
    # Where commas do not part the cells, they are decimal marks.
    has_commas = delimiter != "," and not any("." in cell and _NUMBER.fullmatch(cell) for _, r in rows for cell in r)

    def number(cell: str) -> float:
        cell = (cell.replace(",", ".") if has_commas else cell).replace("\N{MINUS SIGN}", "-")
        return float(cell) if _NUMBER.fullmatch(cell) else math.nan

    def count_numbers(cells: list[str]) -> int:
        return sum(not math.isnan(number(cell)) for cell in cells)

    # Titles may stand above the header, which is the last row that has no sample's numbers.
    first = next((at for at, (_, cells) in enumerate(rows) if 2 * count_numbers(cells) >= max(width, 1)), len(rows))
    titles = rows[first - 1][1] if first and len(rows[first - 1][1]) > 1 else []
    is_titled = len(titles) == width + 1 and all(titles)
    if first < len(rows) and _is_numbered_header(file, rows[first:], is_titled, label_column, number):
        titles, first = rows[first][1], first + 1
    samples = rows[first:]
    if not samples or Counter(len(cells) for _, cells in samples).most_common(1)[0][0] != width + 1:
        found = Counter(len(cells) for _, cells in samples or rows).most_common(1)[0][0]
        raise error(
            f"{file!r} has rows of {found} cells{'' if samples else ' with too few numbers'}, "
            f"but the model takes {width} numbers and a label",
            f"give each row {width + 1} cells, and no others such as an index",
        )
    column = _label_place(file, titles, width, label_column)
    problems = [problem for line, cells in samples for problem in _problems(file, line, cells, column, width, number)]
    raise_any(problems[:_MOST_PROBLEMS])
    features = np.array([[number(cell) for at, cell in enumerate(cells) if at != column] for _, cells in samples])
    labels = np.array([number(cells[column]) for _, cells in samples])
    if 0 < np.isnan(labels).sum() < len(labels) / 2:
        line, cells = samples[np.isnan(labels).argmax()]
        raise error(
            f"the labels are both numbers and text: line {line} of {file!r} has {cells[column]!r}",
            "mend or remove that line, or give every class a name",
        )
    return Table(features, np.array([cells[column] for _, cells in samples]) if np.isnan(labels).any() else labels)


def _is_numbered_header(
    file: str, rows: list[_Row], is_titled: bool, label_column: str | None, number: Callable[[str], float]
) -> bool:
    """Whether the first row names its features by number, as in a spectrum. Where nothing tells, it is an error."""
    line, cells = rows[0]
    counted = [str(place) for place in range(len(cells))]  # As pandas calls unnamed columns.
    words = [at for at, cell in enumerate(cells) if cell and math.isnan(number(cell))]
    if not words:
        return len(cells) > 3 and cells == counted
    column = words[0]
    word = cells[column].casefold()
    below = Counter(row[column].casefold() for _, row in rows[1:] if len(row) == len(cells) and row != cells)
    if word in below:
        return False
    is_counted = cells[:column] + cells[column + 1 :] in (counted[:-1], counted[1:])
    is_over_numbers = not any(math.isnan(number(cell)) for cell in below)
    if word in ("label", "class", (label_column or "").casefold()):
        return True
    if word in _LABEL_TITLES and (is_counted or is_over_numbers):
        return True
    if not is_titled and not is_over_numbers and (word == "target" or min(below.values()) > 1):
        raise error(
            f"line {line} of {file!r} may be a header, or the only sample of the class {cells[column]!r}",
            "if it is a header, call that column 'label'; if it is a sample, move it further down",
        )
    return False


def _rows(text: str, length: int) -> tuple[str, list[_Row]]:
    """By the delimiter that gives most rows `length` cells, or failing that, most cells. Empty rows are left out."""

    def split(delimiter: str) -> list[_Row]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = [(reader.line_num, [" ".join(cell.split()) for cell in cells]) for cells in reader]
        used = {at for _, cells in rows for at, cell in enumerate(cells) if cell}
        return [(line, [cell for at, cell in enumerate(cells) if at in used]) for line, cells in rows if any(cells)]

    def merit(choice: tuple[str, list[_Row]]) -> tuple[int, int]:
        return sum(len(cells) == length for _, cells in choice[1]), sum(len(cells) for _, cells in choice[1])

    return max(((delimiter, split(delimiter)) for delimiter in "\t;|," if delimiter in text + ","), key=merit)


def _label_place(file: str, titles: list[str], width: int, wanted: str | None) -> int:
    folded = [title.casefold() for title in titles[: width + 1]]
    if wanted is None:
        # A column called y is a feature where there is one called x.
        known = (title for title in _LABEL_TITLES if title in folded and (title != "y" or "x" not in folded))
        return next(map(folded.index, known), width)
    if wanted.casefold() in folded:
        return folded.index(wanted.casefold())
    if wanted.isdecimal() and 1 <= int(wanted) <= width + 1:
        return int(wanted) - 1
    raise error(
        f"{file!r} has no column {wanted!r}", f"give a number from 1 to {width + 1}, or one of {quoted(titles[:20])}"
    )


def _problems(
    file: str, line: int, cells: list[str], label: int, width: int, number: Callable[[str], float]
) -> Iterator[Problem]:
    place = f"line {line} of {file!r}"
    if len(cells) != width + 1:
        yield Problem(cause=f"{place} has {len(cells)} cell(s), not {width + 1}", remedy="mend or remove that line")
        return
    for at, cell in enumerate(cells):
        if not cell:
            yield Problem(cause=f"cell {at + 1} on {place} is empty", remedy="fill it in, or remove that line")
        elif at != label and not math.isfinite(number(cell)):
            remedy = "write it as in 1234.5, or if that column holds the labels, say so with --label-column"
            yield Problem(cause=f"cell {at + 1} on {place} is {cell!r}, which is no number", remedy=remedy)
