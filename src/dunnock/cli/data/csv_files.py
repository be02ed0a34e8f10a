"""Reads a CSV file of samples, a row at a time."""

import csv
import math
import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dunnock.cli.data.text_files import open_text
from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

_LABEL_TITLES = {"label", "class", "target"}
_NUMBER = re.compile(r"[-+\u2212]?(?=[.,]?\d)\d*(?:(?P<mark>[.,])\d*)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2}[.,]\d{3}")
_MISSING = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?"}
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|mean|average):?")
_Rows = Iterator[tuple[int, list[str]]]


class Table(NamedTuple):
    features: Array
    labels: Array
    titles: list[str]
    label_column: int


def read_table(path: Path, width: int, label: str | None, title: str = "", typecode: str = "d") -> Table:
    """`width` features and a label to a row. A column called `title` overrides `label`."""
    file = repr(str(path))
    with open_text(path) as stream:
        head = [line[:1000].replace('"', "") for line in islice(stream, 100)]
    delimiter = max("\t;|,", key=lambda each: sum(_is_value(cell) for line in head for cell in line.split(each)))
    start, header = _header(_rows(path, delimiter), width, title or label or "label")
    titles = [cell.lstrip("# ").casefold() for cell in header]  # numpy.savetxt writes a #.
    column = _label_column(file, titles, width, title if title and titles.count(title) == 1 else label)
    body = (cell for line, cells in _rows(path, delimiter) if line >= start and cells != header for cell in cells)
    mark = _decimal_mark(body) or ("." if delimiter == "," else None)
    features: array[float] = array(typecode)
    labels: list[str] = []
    for line, cells in _rows(path, delimiter):
        is_caption = column > 0 and not any(cells[1:]) and not _is_value(cells[0])
        if line < start and (header or is_caption):
            continue
        if len(cells) != width + 1:
            cause = f"line {line} of {file} has {len(cells)} cell(s), but the model takes {width} numbers and a label"
            raise error(cause, "mend it, and leave out other columns, such as an index")
        if cells == header and (line == start or not _is_value(cells[column])):
            continue
        values = array(typecode, (_number(cell, mark) for cell in cells))
        if cells[column] and not _NUMBER.fullmatch(cells[column]):
            values[column] = 0  # The name of a class.
        if not all(map(math.isfinite, values)):
            at = np.isfinite(values).argmin()
            why = "which could mark decimals or thousands" if _THOUSANDS.fullmatch(cells[at]) else "not a usable number"
            cause = f"cell {at + 1} on line {line} of {file} is {cells[at]!r}, {why}"
            raise error(cause, "write 1234.5 with commas between cells, or for a label, give --label-column")
        labels.append(cells[column])
        features.extend(values[:column] + values[column + 1 :])
    if not labels:
        raise error(f"{file} has no rows of {width} numbers and a label", "part the cells with commas")
    checked = _labels(file, labels, header[column] if header else None, mark)
    return Table(np.asarray(features).reshape(-1, width), checked, titles, column)


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip())) or cell in _MISSING


def _number(cell: str, mark: str | None) -> float:
    number = _NUMBER.fullmatch(cell)
    if not number or number["mark"] not in (None, mark):
        return math.nan
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def _rows(path: Path, delimiter: str) -> _Rows:
    """Without empty rows and columns."""
    with open_text(path) as stream:
        head = islice(csv.reader(stream, delimiter=delimiter), 100)
        used = {at for cells in head for at, cell in enumerate(cells) if cell.strip()}
        stream.seek(0)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            if any(delimiter in cell.partition("\n")[2] for cell in cells):
                raise error(f"a quote above line {reader.line_num} of {str(path)!r} is not closed", "remove it")
            cells = [" ".join(cell.split()) for at, cell in enumerate(cells) if at in used or cell.strip()]
            if any(cells):
                yield reader.line_num, cells


def _header(rows: _Rows, width: int, label: str) -> tuple[int, list[str]]:
    """The first full row's line, and its cells unless it is a sample."""
    for line, cells in rows:
        words = {cell.casefold() for cell in cells if cell and not _is_value(cell)}
        values = list(filter(_is_value, cells))
        if len(cells) > 1 and words & {"label", "class", label.casefold()}:
            return line, cells
        if sum(map(bool, cells)) >= max(width, 2):
            counting = list(map(str, range(len(values) + 1)))  # As pandas names columns.
            if words & {"target", "y"}:
                _, below = next(rows, (0, cells))
                is_header = values in (counting[:-1], counting[1:]) or all(map(_is_value, below))
            else:
                is_header = not values or (len(cells) > 3 and cells == counting[:-1])
            return line, cells if is_header else []
    return 0, []


def _label_column(file: str, titles: list[str], width: int, wanted: str | None) -> int:
    known = _LABEL_TITLES.intersection(titles)
    if wanted or not (known or "x" in titles):
        known = {(wanted or "y").casefold()}
    places = [at for at, title in enumerate(titles) if title in known]
    if len(places) == 1:
        return places[0]
    if wanted and wanted.isdecimal() and 1 <= int(wanted) <= width + 1:
        return int(wanted) - 1
    if not places and not wanted and titles[:1] != [""]:
        return width
    cause = f"has no one column {wanted!r}" if wanted else "could have its labels in more than one column"
    raise error(f"{file} {cause}", f"give --label-column a number, or one of {quoted(titles[:20])}")


def _decimal_mark(cells: Iterator[str]) -> str | None:
    """The first point or comma that cannot mark thousands."""
    numbers = filter(None, map(_NUMBER.fullmatch, cells))
    return next((n["mark"] for n in numbers if n["mark"] and not _THOUSANDS.fullmatch(n[0])), None)


def _labels(file: str, labels: list[str], title: str | None, mark: str | None) -> Array:
    words = [label for label in labels if not _NUMBER.fullmatch(label)]
    if not words:
        return np.array([_number(label, mark) for label in labels])
    first, last = labels[0], labels[-1]
    is_odd = labels.count(first) == 1 and (len(set(labels)) < len(labels) or first in _LABEL_TITLES)
    if title in labels or (title is None and first in words and is_odd):
        cause = f"{file} starts with what may be a header, or a sample of the class {title or first!r}"
        raise error(cause, "give that column a title of its own, such as 'label'")
    if 2 * len(words) < len(labels) or _MISSING.issuperset(words):
        raise error(f"the labels of {file} are both numbers and text: {words[0]!r}", "mend or remove such rows")
    if _TOTAL.fullmatch(last) and labels.count(last) == 1:
        raise error(f"the last row of {file} may be totals", "remove it, or if it is a sample, move it up")
    return np.array(labels)
