"""Reads the names of classes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from dunnock.ir.errors import error

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\.?\s+)(\S.*)")
_WORDNET = re.compile(r"n[0-9]{8}[\s:,;]+(\S.*)")
_BACKGROUNDS = ("background", "???", "dummy", "unlabeled", "none")
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Labels:
    file: str
    names: dict[int, str]
    """By line from 0, or by the file's own numbers."""

    @property
    def starts_with_background(self) -> bool:
        return self.names.get(0, "").strip("_").lower() in _BACKGROUNDS

    def for_classes(self, count: int) -> tuple[dict[int, str], str | None]:
        """The names of `count` classes, and a note where they are not the file's line for line."""
        names, first = self.names, min(self.names)
        span = max(names) + 1
        if span == count and (first == 0 or len(names) < count - 1):
            return names, None
        if span == count and first == 1:
            return {0: "background"} | names, f"{self.file} starts at 1, so class 0 is taken as the background."
        if span == count + 1 and first == 1:
            return _shifted(names, -1), f"{self.file} starts at 1, which is taken as class 0."
        if span == count + 1 and first == 0 and (self.starts_with_background or count == _IMAGENET_CLASSES):
            return _shifted(names, -1), f"Skipped the first of {span} labels, {names[0]!r}, for {count} classes."
        if span == _IMAGENET_CLASSES == count - 1 and first == 0 and not self.starts_with_background:
            return {0: "background"} | _shifted(names, 1), f"Put a background class before the {span} labels."
        numbered = f", numbered {first} to {span - 1}" if len(names) != span else ""
        raise error(
            f"{self.file!r} has {len(names)} label(s){numbered}, but the model has {count} classes",
            "give this model's own labels, one on each line and with no heading",
        )


def _shifted(names: dict[int, str], by: int) -> dict[int, str]:
    return {index + by: name for index, name in names.items() if index + by >= 0}


def read_labels(path: Path) -> Labels:
    file = str(path)
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as failure:
        raise error(f"cannot read {file!r}: {failure.strerror or failure}", "check the path of the labels") from None
    except UnicodeError:
        raise error(f"{file!r} is not UTF-8 text", "save it as UTF-8, with one label on each line") from None
    if "\0" in text or not text.strip():
        raise error(f"{file!r} is empty, or is not UTF-8 text", "save it as UTF-8, with one label on each line")
    # A blank line among the labels holds a class's place. Not splitlines(), which would also break within a label.
    lines = [" ".join(line.split()) for line in text.rstrip().split("\n")]
    if numbered := _by_own_numbers(lines, file):
        return Labels(file, numbered)
    return Labels(file, {index: _without_wordnet_id(line) for index, line in enumerate(lines)})


def _by_own_numbers(lines: list[str], file: str) -> dict[int, str] | None:
    """Where every line is numbered, and the numbers are not part of the names, as in `20 km/h` or `2 stars`."""
    matches = [match for line in lines if (match := _NUMBERED.fullmatch(line))]
    if len(matches) != sum(map(bool, lines)):
        return None
    numbers = [int(match[1]) for match in matches]
    names = [_without_wordnet_id(match[2]) for match in matches]
    is_dense = min(numbers) <= 1 and max(numbers) < 1.5 * len(numbers) + 1
    if not is_dense or len(set(names)) < 0.75 * len(names):
        return None
    if len(set(numbers)) < len(numbers):
        repeated = next(number for number in numbers if numbers.count(number) > 1)
        raise error(f"{file!r} has more than one label numbered {repeated}", "give each class one line")
    return dict(zip(numbers, names))


def _without_wordnet_id(line: str) -> str:
    return match[1] if (match := _WORDNET.fullmatch(line)) else line
