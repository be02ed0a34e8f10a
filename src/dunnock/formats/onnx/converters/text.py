"""Text, and pictures that arrive encoded."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dunnock.formats.onnx.converters.registry import MICROSOFT, converts
from dunnock.formats.onnx.node import Node
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid
from dunnock.ir.types import FLOAT32, INT64, TEXT, Array
from dunnock.ir.values import Value, apply, cast, constant, where
from dunnock.ops.host.pictures import DecodePicture
from dunnock.ops.host.text import ChangeCase, CountGrams, Find, FullMatch, Join, SplitText, Tokenize
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import narrow, pad, reshape
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sorting import ArgSort

_LANGUAGES_WITH_DOTLESS_I = ("az", "tr")


@converts("StringConcat")
def _string_concat(node: Node) -> Value:
    return Join()(node.input(0), node.input(1))


@converts("RegexFullMatch")
def _regex_full_match(node: Node) -> Value:
    return FullMatch(node.text("pattern", ""))(node.input())


def _split(node: Node, split: SplitText) -> list[Value]:
    x = node.input()
    counts = split(x)
    width = node.sizes.at_least_zero(reduce("maximum", counts, range(x.rank)))
    return [replace(split, width=width)(x), counts]


@converts("StringSplit")
def _string_split(node: Node) -> list[Value]:
    return _split(node, SplitText(node.text("delimiter", ""), node.integer("maxsplit", -1)))


@converts("Tokenizer", domain=MICROSOFT)
def _tokenizer(node: Node) -> Value:
    """scikit-learn's text vectorisers are exported with it."""
    tokenize = Tokenize(
        "",
        -1,
        filling=node.text("pad_value"),
        pattern=node.text("tokenexp", ""),
        separators=node.texts("separators", ()),
        shortest=node.positive("mincharnum"),
        is_marked=node.flag("mark"),
    )
    if bool(tokenize.pattern) == bool(tokenize.separators):
        raise invalid("it needs either tokenexp or separators")
    return _split(node, tokenize)[0]


def _without_stop_words(node: Node, words: Value, stop_words: Value, is_case_sensitive: bool) -> Value:
    """Where none is left, the result is one empty word."""
    compared = (words, stop_words) if is_case_sensitive else map(ChangeCase("lower"), (words, stop_words))
    is_kept = Find()(*compared) < 0
    kept_first = Take(0)(where(is_kept, words, 0), ArgSort(0, descending=True)(cast(is_kept, INT64)))
    count = apply("maximum", reduce("add", cast(is_kept, INT64), [0]), 1)
    return node.sizes.truncate(count, (pad(kept_first, [0], [1]), 0))[0]


@converts("StringNormalizer")
def _string_normalizer(node: Node) -> Value:
    x, locale = node.input(min_rank=1), node.text("locale", "")
    action, is_case_sensitive = (
        node.choice("case_change_action", ("NONE", "LOWER", "UPPER")),
        node.flag("is_case_sensitive"),
    )
    check_kind("T", input=x.type)
    if x.rank > 2 or dims.equal(dims.product(x.shape[:-1]), 1) == 0:
        raise invalid(f"its input must be one row of words, but is {x.type}")
    if locale.lower().startswith(_LANGUAGES_WITH_DOTLESS_I):
        raise unsupported(f"the locale {locale!r}")
    words = reshape(x, x.shape[-1:])
    if stop_words := node.texts("stopwords", ()):
        words = _without_stop_words(node, words, constant(stop_words, TEXT), is_case_sensitive)
    if action != "NONE":
        words = ChangeCase("lower" if action == "LOWER" else "upper")(words)
    return reshape(words, (*[1] * (x.rank - 1), *words.shape))


def _grams(node: Node, pool: list[int]) -> list[tuple[int, ...]]:
    """The pool holds all grams of one token, then all of two, and so on."""
    starts, grams = node.integers("ngram_counts"), list[tuple[int, ...]]()
    for size, (start, stop) in enumerate(zip(starts, [*starts[1:], len(pool)]), 1):
        if not 0 <= start <= stop <= len(pool) or (stop - start) % size:
            raise invalid(f"its ngram_counts {list(starts)} do not divide its pool of {len(pool)} into grams")
        grams += [tuple(pool[place : place + size]) for place in range(start, stop, size)]
    return grams


def _column_weights(node: Node, columns: tuple[int, ...]) -> Array:
    """The weights are listed by column of the result, which is how converters write and runtimes read them."""
    weights = node.numbers("weights")
    if len(weights) != len(columns) or len(weights) <= max(columns):
        raise invalid(f"it has {len(weights)} weights for {len(columns)} grams in {max(columns) + 1} columns")
    return np.array(weights[: max(columns) + 1], FLOAT32)


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node) -> Value:
    x, columns, mode = (
        node.input(min_rank=1),
        node.integers("ngram_indexes"),
        node.choice("mode", ("TF", "IDF", "TFIDF")),
    )
    check_kind("iT", input=x.type)
    pool = (
        np.array(node.texts("pool_strings"), TEXT) if x.dtype == TEXT else np.array(node.integers("pool_int64s"), INT64)
    )
    grams, skips = _grams(node, Find().evaluate(pool, pool).tolist()), node.integer("max_skip_count")
    if x.rank > 2 or len(grams) != len(columns) or min(columns, default=-1) < 0 or skips < 0:
        raise invalid(f"its {len(grams)} grams, {len(columns)} ngram_indexes and {skips} skips do not fit {x.type}")
    sizes = range(node.positive("min_gram_length"), node.positive("max_gram_length") + 1)
    counted = tuple((gram, column) for gram, column in zip(grams, columns) if len(gram) in sizes)
    counts = CountGrams(counted, skips, max(columns) + 1)(Find()(cast(x, pool.dtype), constant(pool)))
    if mode == "IDF":
        counts = apply("minimum", counts, 1)
    if mode == "TF" or not node.has("weights"):
        node.ignore("weights")
        return counts
    return counts * constant(_column_weights(node, columns))


@converts("ImageDecoder")
def _image_decoder(node: Node) -> Value:
    encoded, layout = node.input(), node.choice("pixel_format", ("RGB", "BGR", "Grayscale"))
    channels = 1 if layout == "Grayscale" else 3
    size = tuple(map(node.sizes.size, node.sizes.integers(DecodePicture(channels)(encoded))))
    pixels = DecodePicture(channels, size)(encoded)
    return narrow(pixels, 2, 2, 3, -1) if layout == "BGR" else pixels
