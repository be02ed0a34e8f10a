"""Reads and writes the names of classes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

from dunnock.cli.data.text_files import open_text
from dunnock.ir.errors import error

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]\s*|\.?\s+)(\S.*)")
_WORDNET = re.compile(r"^n[0-9]{8}[\s:,;]+(?=\S)")
_JSON_STRING = re.compile(r'"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"')
_BACKGROUNDS = ("background", "???", "dummy", "unlabeled", "none")
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class Labels:
    file: str
    names: dict[int, str]  # By line from 0, or by the file's own numbers.

    def for_classes(self, count: int) -> tuple[dict[int, str], str | None]:
        """The names of `count` classes, and a note where they are not the file's line for line."""
        span = max(self.names) + 1
        has_background = self.names.get(0, "background").strip("_").lower() in _BACKGROUNDS
        if span == count:
            return self.names, None
        if span == count + 1 and (has_background or count == _IMAGENET_CLASSES):
            names = {index - 1: name for index, name in self.names.items() if index > 0}
            return names, f"Label 1 of {self.file} is taken as class 0, since the model has {count} classes."
        if span == _IMAGENET_CLASSES == count - 1 and not has_background:
            names = {index + 1: name for index, name in self.names.items()}
            return {0: "background"} | names, f"Put a background class before the {span} labels."
        numbered = f", numbered {min(self.names)} to {span - 1}" if len(self.names) != span else ""
        cause = f"{self.file!r} has {len(self.names)} label(s){numbered}, but the model has {count} classes"
        raise error(cause, "give this model's own labels, one on each line and with no heading")


def labels_text(names: Sequence[str]) -> bytes:
    """A label file that reads back as exactly `names`. They are quoted where bare lines would not."""
    is_plain = all(name and name.isprintable() and name == _name(name) for name in names)
    if not is_plain or all(map(_NUMBERED.fullmatch, names)):
        names = [json.dumps(name, ensure_ascii=False) for name in names]
    # A folder name's undecodable bytes become escapes, which JSON reads back.
    return "".join(f"{name}\n" for name in names).encode(errors="backslashreplace")


def read_labels(path: Path) -> Labels:
    file = str(path)
    with open_text(path) as stream:
        text = stream.read()
    if "\0" in text or not text.strip():
        raise error(f"{file!r} is empty, or is not UTF-8 text", "save it as UTF-8, with one label on each line")
    # A blank line among the labels holds a class's place. Not splitlines(), which would also break within a label.
    lines = [line.strip() for line in text.rstrip().split("\n")]
    names = _by_own_numbers([line for line in lines if line], file)
    return Labels(file, names or dict(enumerate(map(_name, lines))))


def _by_own_numbers(lines: list[str], file: str) -> dict[int, str] | None:
    """Where every line is numbered, and the numbers are not part of the names, as in `20 km/h` or `2 stars`."""
    matches = list(filter(None, map(_NUMBERED.fullmatch, lines)))
    if len(matches) < len(lines):
        return None
    numbers = [int(match[1]) for match in matches]
    names = [_name(match[2]) for match in matches]
    has_few_gaps = min(numbers) <= 1 and max(numbers) < 1.5 * len(numbers) + 1
    names_differ = len(set(names)) >= 0.75 * len(names)
    if not (has_few_gaps and names_differ):
        return None
    if len(set(numbers)) < len(numbers):
        raise error(f"{file!r} has more than one label numbered {mode(numbers)}", "give each class one line")
    if lines == sorted(lines) and numbers != sorted(numbers):
        cause = f"{file!r} is sorted as text (1, 10, 2), so a class could go by its line or by its number"
        raise error(cause, 'sort it by number, or if the numbers are part of the names, quote each line: "1 ant"')
    return dict(zip(numbers, names))


def _name(text: str) -> str:
    return str(json.loads(text)) if _JSON_STRING.fullmatch(text) else _WORDNET.sub("", " ".join(text.split()))
