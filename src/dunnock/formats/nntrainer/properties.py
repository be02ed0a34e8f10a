"""`key = value` settings, and the kinds of value. A kind is a function from text that raises `Expected`."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.problems import gathering

Kind: TypeAlias = Callable[[str], Any]
Schema: TypeAlias = Mapping[str, tuple[Kind, Any]]
"""Each key's kind and default."""

REQUIRED = object()
LARGEST_COUNT = 2**31 - 1
NAME = r"[a-z0-9][a-z0-9_./-]*"
_TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Expected(Exception):
    """Says what the value should have been."""


def _word(text: str) -> str:
    return re.sub(r"[\s\[\]]", "", text).lower()


def anything(text: str) -> str:
    return _word(text)


def path(text: str) -> Path:
    if re.search("[\0\r\n]", text):
        raise Expected("a path")
    return Path(text)


def flag(text: str) -> bool:
    if _word(text) not in _TRUTHS:
        raise Expected("true or false")
    return _TRUTHS[_word(text)]


def whole(least: int, most: int = LARGEST_COUNT) -> Kind:
    def parse(text: str) -> int:
        digits = re.fullmatch(r"([+-]?[0-9]{1,10})(\.0*)?", _word(text))
        if digits is None or not least <= int(digits[1]) <= most:
            raise Expected(f"a whole number from {least} to {most}")
        return int(digits[1])

    return parse


count, axis = whole(1), whole(1, 3)


def real(wanted: str, holds: Callable[[float], bool]) -> Kind:
    def parse(text: str) -> float:
        digits = re.fullmatch(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]+)?)f?", _word(text))
        if digits is None or abs(float(digits[1])) > float(np.finfo(np.float32).max) or not holds(float(digits[1])):
            raise Expected(f"{wanted}, written as 0.5 or 1e-3")
        return float(digits[1])

    return parse


number = real("a number", lambda _: True)
amount = real("a number of at least 0", lambda x: x >= 0)
positive = real("a number above 0", lambda x: x > 0)
fraction = real("a number from 0 to 1", lambda x: 0 <= x <= 1)
proper_fraction = real("a number of at least 0 and below 1", lambda x: 0 <= x < 1)


def one_of(*words: str, because: str = "") -> Kind:
    def parse(text: str) -> str:
        if _word(text) not in words:
            raise Expected(f"{'one of ' if len(words) > 1 else ''}{quoted(words)}{because and f', since {because}'}")
        return _word(text)

    return parse


def several(kind: Kind, *lengths: int, separator: str = ",") -> Kind:
    def parse(text: str) -> tuple[Any, ...]:
        parts = text.split(separator)
        if lengths and len(parts) not in lengths:
            raise Expected(f"{' or '.join(map(str, lengths))} values joined by {separator!r}")
        return tuple(map(kind, parts))

    return parse


def shape(text: str, extent: Kind = count) -> tuple[int, ...]:
    """C, H and W, aligned to the right. A batch size before them is dropped."""
    return (1, 1, *several(extent, 1, 2, 3, 4, separator=":")(text))[-3:]


class Port(NamedTuple):
    """One output of a layer."""

    layer: str
    output: int = 0

    def __str__(self) -> str:
        return f"{self.layer}({self.output})" if self.output else self.layer


def layer_name(text: str) -> str:
    if not re.fullmatch(NAME, _word(text)):
        raise Expected("a name that starts with a letter or digit, and holds only those and '-_./'")
    return _word(text)


def port(text: str) -> Port:
    if (parts := re.fullmatch(rf"({NAME})(?:\(([0-9]{{1,4}})\))?", _word(text))) is None:
        raise Expected("names of layers, each as 'name' or 'name(1)'")
    return Port(parts[1], int(parts[2] or 0))


def entries_of(texts: Iterable[object]) -> Iterator[tuple[str, str]]:
    """From "key=value" strings, each of which may hold several joined by "|"."""
    for text in texts:
        for entry in text.split("|") if isinstance(text, str) else [text]:
            if not isinstance(entry, str) or "=" not in entry:
                raise error(f"{entry!r} is no property", "write it as 'key=value'")
            key, value = entry.split("=", 1)
            yield _word(key), value.strip()


def nearest(word: str, words: Iterable[str]) -> str:
    return quoted(difflib.get_close_matches(word[:80], list(words), 3, cutoff=0))


class Properties:
    """The settings of one layer, model or optimiser. `texts` holds those that were given."""

    def __init__(self, schema: Schema, entries: Iterable[tuple[str, str]] = ()) -> None:
        self.schema = schema
        self.texts: dict[str, str] = {}
        self.update(entries)

    def update(self, entries: Iterable[tuple[str, str]]) -> None:
        """All are taken, or none."""
        texts: dict[str, str] = {}
        problems: list[Problem] = []
        for key, text in entries:
            with gathering(problems):
                texts[key] = self._checked(key, text)
        raise_any(problems)
        self.texts |= texts

    def _checked(self, key: str, text: str) -> str:
        if key not in self.schema:
            raise error(f"it has no key {key!r}", f"remove it; the nearest keys are {nearest(key, self.schema)}")
        if not text:
            raise error(f"{key} has no value", "give one, or remove the key")
        try:
            value = self.schema[key][0](text)
        except Expected as expected:
            raise error(f"{key} is {text!r}", f"give {expected}") from None
        return text if isinstance(value, Path) else _word(str(value) if isinstance(value, bool) else text)

    def __contains__(self, key: str) -> bool:
        return key in self.texts

    def __getitem__(self, key: str) -> Any:
        kind, default = self.schema[key]
        if key in self.texts:
            return kind(self.texts[key])
        if default is REQUIRED:
            self.check_complete()
        return default

    def check_complete(self) -> None:
        raise_any(
            Problem(cause=f"it needs the key {key!r}", remedy="add it")
            for key, (_, default) in self.schema.items()
            if default is REQUIRED and key not in self.texts
        )

    def copy(self) -> Properties:
        return Properties(self.schema, self.texts.items())
