"""Reads a CSV file of samples, a row at a time: each has its features and its label."""

import csv
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from dunnock.ir.errors import error, quoted
from dunnock.ir.types import Array

_LABEL_TITLES = {"label", "class", "target"}
_MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?([0-9]+\.?|[0-9]*[.,][0-9]+)([eE][-+]?[0-9]+)?")
_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_TOTAL = re.compile(r"((grand )?totals?|sum|mean|average):?", re.IGNORECASE)
_HEAD_LINES = 100  # The delimiter and the empty columns are found in these.
_Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    features: Array
    labels: Array  # Numbers, or else text.
    titles: list[str]  # Case-folded. Empty where there is no header.
    label_column: int


def read_table(path: Path, width: int, label: str | None, title: str = "", typecode: str = "d") -> Table:
    """`width` features and a label to a row. A column called `title` is the label, whatever `label` says."""
    file = repr(str(path))
    try:
        with path.open(encoding="utf-8-sig") as stream:
            head = [line[:1000].replace('"', "") for line in islice(stream, _HEAD_LINES)]
        delimiter = max("\t;|,", key=lambda each: sum(_count_numbers(line.split(each)) for line in head))
        start, header = _header(file, _rows(path, delimiter), width, (title or label or "label").casefold())
        titles = [cell.lstrip("# ").casefold() for cell in header]  # numpy.savetxt starts its header with #.
        column = _label_column(file, titles, width, title if title and titles.count(title) == 1 else label)
        skipped = header if len(header) == width + 1 else None  # One of another length is reported like any row.
        rows = ((line, cells) for line, cells in _rows(path, delimiter) if line >= start and cells != skipped)
        return Table(*_samples(file, _unmistakable(file, rows, delimiter), width, column, typecode), titles, column)
    except OSError as failure:
        raise error(f"cannot read {file}: {failure.strerror or failure}", "check the path of the data") from None
    except (UnicodeError, csv.Error):
        raise error(f"{file} is not a UTF-8 CSV file", "save it as 'CSV UTF-8'") from None


def _number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-")) if _NUMBER.fullmatch(cell) else math.nan


def _count_numbers(cells: Iterable[str]) -> int:
    return sum(1 for cell in map(str.strip, cells) if _NUMBER.fullmatch(cell) or cell in _MISSING)


def _rows(path: Path, delimiter: str) -> Iterator[_Row]:
    """Each with its line's number. Empty rows and columns are left out."""
    with path.open(encoding="utf-8-sig") as head, path.open(encoding="utf-8-sig") as whole:
        first, reader = (csv.reader(stream, delimiter=delimiter, skipinitialspace=True) for stream in (head, whole))
        used = {at for cells in islice(first, _HEAD_LINES) for at, cell in enumerate(cells) if cell.strip()}
        for cells in reader:
            if any(delimiter in cell.partition("\n")[2] for cell in cells if "\n" in cell):
                raise error(f"a quote above line {reader.line_num} of {str(path)!r} is not closed", "remove it")
            if any(map(str.strip, cells)):
                yield reader.line_num, [" ".join(c.split()) for at, c in enumerate(cells) if at in used or c.strip()]


def _header(file: str, rows: Iterator[_Row], width: int, label: str) -> _Row:
    """The first row that is as wide as a sample or names the label. It is given no cells if it is a sample."""
    header = None
    for line, cells in rows:
        if 2 * _count_numbers(cells) >= width:
            break
        names_label = len(cells) > 1 and not {*_LABEL_TITLES, label}.isdisjoint(map(str.casefold, cells))
        if header is None and (names_label or sum(map(bool, cells)) >= max(width, 2)):
            header = line, cells
    else:
        raise error(f"{file} has no rows of {width} numbers and a label", "part the cells with commas")
    # Features may be named by number, as in a spectrum, or counted from 0, as pandas does.
    counted = [str(place) for place in range(len(cells))]
    column = next((at for at, cell in enumerate(cells) if cell and not _count_numbers([cell])), None)
    if column is None:
        return header or ((line, cells) if len(cells) > 3 and cells == counted else (line, []))
    word = cells[column].casefold()
    below = Counter(row[column].casefold() for _, row in rows if len(row) == len(cells) and row != cells)
    is_over_numbers = _count_numbers(below) == len(below)
    is_clear = is_over_numbers or cells[:column] + cells[column + 1 :] in (counted[:-1], counted[1:])
    if word not in below and (word in ("label", "class", label) or (word in ("target", "y") and is_clear)):
        return line, cells
    if word not in below and not header and not is_over_numbers and (word == "target" or max(below.values()) > 1):
        cause = f"line {line} of {file} may be a header, or the only sample of the class {cells[column]!r}"
        raise error(cause, "if it is a header, call that column 'label'; if it is a sample, move it further down")
    return header or (line, [])


def _label_column(file: str, titles: list[str], width: int, wanted: str | None) -> int:
    # A column called y is a feature where there is one called x.
    known = {wanted.casefold()} if wanted else _LABEL_TITLES & set(titles) or (set() if "x" in titles else {"y"})
    places = [at for at, title in enumerate(titles) if title in known]
    if len(places) == 1 or not (places or wanted or titles[:1] == [""]):
        return places[0] if places else width
    if wanted and wanted.isdecimal() and 1 <= int(wanted) <= width + 1:
        return int(wanted) - 1
    cause = f"has no one column {wanted!r}" if wanted else "could have its labels in more than one column"
    raise error(f"{file} {cause}", f"give --label-column a number up to {width + 1}, or one of {quoted(titles[:20])}")


def _unmistakable(file: str, rows: Iterable[_Row], delimiter: str) -> Iterator[_Row]:
    """The rows, and then an error unless they show which of point and comma is the decimal mark."""
    found: dict[str, str] = {}
    in_doubt = {".", ","}
    for line, cells in rows:
        for mark, cell in [(m, c) for m in in_doubt for c in cells if m in c and _NUMBER.fullmatch(c)]:
            found.setdefault(mark, f"{cell!r} on line {line}")
            if mark + delimiter == ".," or not _THOUSANDS.fullmatch(cell):
                in_doubt.discard(mark)
        yield line, cells
    if len(found) > 1 or in_doubt & found.keys():
        cause = f"{file} has {' and '.join(found.values())}, so a point or comma could mark decimals or thousands"
        raise error(cause, "save it with commas between the cells, and numbers as in 1234.5")


def _samples(file: str, rows: Iterable[_Row], width: int, column: int, typecode: str) -> tuple[Array, Array]:
    features: array[float] = array(typecode)
    labels: dict[int, str] = {}
    for line, cells in rows:
        if len(cells) != width + 1:
            cause = f"line {line} of {file} has {len(cells)} cell(s), but the model takes {width} numbers and a label"
            raise error(cause, "mend or remove that line, and leave out other columns, such as an index")
        labels[line] = cells[column]
        values = array(typecode, map(_number, cells))
        values[column] = 0 if cells[column] else math.nan
        if not all(map(math.isfinite, values)):
            at = np.isfinite(values).argmin()
            cause = f"cell {at + 1} on line {line} of {file} is {cells[at]!r}, not a number that the model can take"
            raise error(cause, "write it as in 1234.5, remove the line, or if it is a label, give --label-column")
        features.extend(values[:column] + values[column + 1 :])
    words = [line for line, label in labels.items() if not _NUMBER.fullmatch(label)]
    if words and (2 * len(words) < len(labels) or _count_numbers(labels.values()) == len(labels)):
        cause = f"the labels are both numbers and text: line {words[0]} of {file} has {labels[words[0]]!r}"
        raise error(cause, "mend or remove that line, or give every class a name")
    if words and _TOTAL.fullmatch(last := labels[words[-1]]) and list(labels.values()).count(last) == 1:
        raise error(f"line {words[-1]} of {file} may be a row of totals", "remove it, or if it is a sample, move it up")
    return np.asarray(features).reshape(-1, width), np.array([x if words else _number(x) for x in labels.values()])
