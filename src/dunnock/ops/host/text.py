"""Operators on text, and on the tokens made from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from dunnock.ir.dims import Dim
from dunnock.ir.extras import import_extra
from dunnock.ir.rules import Checker, broadcast_shapes, check_kind, check_same_dtype, invalid
from dunnock.ir.types import BOOL, FLOAT32, INT64, TEXT, Array, DType, TensorType
from dunnock.ir.values import Primitive


def _each(function: Callable[[Any], object], x: Array, dtype: DType) -> Array:
    return np.array(list(map(function, x.ravel().tolist())), dtype).reshape(x.shape)


def _compiled(pattern: str, *, longest: bool = False) -> Any:
    re2 = import_extra("re2", "text", "a regular expression")
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest
    try:
        return re2.compile(pattern, options)
    except re2.error as failure:
        raise invalid(f"its pattern {pattern!r} is not in RE2's syntax ({failure.args[0]!r})") from None


@dataclass(frozen=True)
class Join(Primitive):
    def infer(self, check: Checker, first: TensorType, second: TensorType) -> TensorType:
        check_kind("T", **{"the first input": first, "the second input": second})
        return TensorType(TEXT, broadcast_shapes(check, first.shape, second.shape))

    def evaluate(self, first: Array, second: Array) -> Array:
        return np.asarray(np.add(first, second), TEXT)


@dataclass(frozen=True)
class ChangeCase(Primitive):
    """Character for character, so one whose other case is longer, as with the German sharp s, stays as it is."""

    case: Literal["lower", "upper"]

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("T", input=x)
        return x

    def evaluate(self, x: Array) -> Array:
        change = getattr(str, self.case)
        return _each(lambda text: "".join(new if len(new := change(old)) == 1 else old for old in text), x, TEXT)


@dataclass(frozen=True)
class FullMatch(Primitive):
    """`pattern` is in the syntax of RE2, which takes linear time."""

    pattern: str

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("T", input=x)
        _compiled(self.pattern)
        return TensorType(BOOL, x.shape)

    def evaluate(self, x: Array) -> Array:
        pattern = _compiled(self.pattern)
        return _each(lambda text: pattern.fullmatch(text) is not None, x, BOOL)


@dataclass(frozen=True)
class SplitText(Primitive):
    """The parts of each text on a new last axis, filled up to `width`; or with no width, their number.

    An empty `delimiter` stands for any run of white space, and a negative `most_splits` sets no limit.
    """

    delimiter: str
    most_splits: int
    width: Dim | None = None
    filling: str = ""

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        check_kind("T", input=x)
        return TensorType(INT64, x.shape) if self.width is None else TensorType(TEXT, (*x.shape, self.width))

    def evaluate(self, x: Array) -> Array:
        if self.width is None:
            return _each(lambda text: len(self._parts(text)), x, INT64)
        assert isinstance(self.width, int)
        rows = [parts + [self.filling] * (self.width - len(parts)) for parts in map(self._parts, x.ravel().tolist())]
        return np.array(rows, TEXT).reshape(*x.shape, self.width)

    def _parts(self, text: str) -> list[str]:
        if not self.delimiter:
            return text.strip().split(None, self.most_splits)
        return text.split(self.delimiter, self.most_splits) if text else []


@dataclass(frozen=True)
class Tokenize(SplitText):
    """The parts are what `pattern` matches, or with none, what is left between `separators`. Those are patterns too."""

    pattern: str = ""
    separators: tuple[str, ...] = ()
    shortest: int = 1
    is_marked: bool = False

    def infer(self, check: Checker, x: TensorType) -> TensorType:
        for pattern in (self.pattern, *self.separators):
            _compiled(pattern)
        return super().infer(check, x)

    def _parts(self, text: str) -> list[str]:
        parts = (
            [match.group() for match in _compiled(self.pattern, longest=True).finditer(text)]
            if self.pattern
            else [text]
        )
        for separator in self.separators:
            parts = [piece for part in parts for piece in _between(separator, part)]
        parts = [part for part in parts if len(part) >= self.shortest]
        return ["\x02", *parts, "\x03"] if self.is_marked else parts


def _between(separator: str, text: str) -> list[str]:
    """An empty one parts every character."""
    matches = _compiled(separator, longest=True).finditer(text)
    edges = [0, *(edge for match in matches for edge in match.span()), len(text)]
    return [text[start:stop] for start, stop in zip(edges[::2], edges[1::2])]


@dataclass(frozen=True)
class Find(Primitive):
    """The last position of each element in a vector of keys, or -1. NaN finds NaN."""

    def infer(self, check: Checker, x: TensorType, keys: TensorType) -> TensorType:
        check_same_dtype(x, keys)
        if keys.rank != 1:
            raise invalid(f"its keys must be a vector, but are {keys}")
        return TensorType(INT64, x.shape)

    def evaluate(self, x: Array, keys: Array) -> Array:
        places = {key if key == key else None: place for place, key in enumerate(keys.tolist())}
        return _each(lambda key: places.get(key if key == key else None, -1), x, INT64)


@dataclass(frozen=True)
class CountGrams(Primitive):
    """How often each of `grams` is in each row of tokens, with its members evenly spaced and up to `most_skips` apart.

    Each gram comes with the column of the result that counts it.
    """

    grams: tuple[tuple[tuple[int, ...], int], ...]
    most_skips: int
    columns: int

    def infer(self, check: Checker, tokens: TensorType) -> TensorType:
        check_kind("i", tokens=tokens)
        return TensorType(FLOAT32, (*tokens.shape[:-1], self.columns))

    def evaluate(self, tokens: Array) -> Array:
        counts, columns = np.zeros((*tokens.shape[:-1], self.columns), FLOAT32), dict(self.grams)
        steps = range(1, min(self.most_skips + 1, tokens.shape[-1]) + 1)
        spacings = [(size, step) for size in set(map(len, columns)) for step in (steps if size > 1 else [1])]
        for place in np.ndindex(tokens.shape[:-1]):
            row = tokens[place].tolist()
            for size, step in spacings:
                for gram in zip(*(row[member * step :] for member in range(size))):
                    if gram in columns:
                        counts[(*place, columns[gram])] += 1
        return counts
