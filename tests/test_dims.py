"""Symbolic extents give what plain integers give, however they were simplified."""

import operator
import pickle
import random

import pytest

from dunnock.ir import dims
from dunnock.ir.dims import Sizes, symbol

NAMES = ("a", "b", "c")
A, B, C = map(symbol, NAMES)

# Each operation on extents, beside its meaning on integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    *[(dims.floor_div, operator.floordiv)] * 3,
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.at_least, operator.ge),
    (dims.equal, operator.eq),
    (lambda x, y: dims.floor_div(x * y, y), lambda x, y: x * y // y),
    (lambda x, y: dims.select(dims.at_least(x, 2), x, y), lambda x, y: x if x >= 2 else y),
]


def random_expression(rng, depth):
    """An extent, and a function that computes it from the symbols' values with no simplifying."""
    if depth == 0 or rng.random() < 0.2:
        if rng.random() < 0.5:
            name = rng.choice(NAMES)
            return symbol(name), operator.itemgetter(name)
        number = rng.randint(-4, 9)
        return number, lambda _: number
    symbolic, plain = rng.choice(OPERATIONS)
    (left, left_of), (right, right_of) = random_expression(rng, depth - 1), random_expression(rng, depth - 1)
    return symbolic(left, right), lambda values: int(plain(left_of(values), right_of(values)))


@pytest.mark.parametrize("seed", range(8))
def test_simplified_expressions_are_exact_and_within_their_bounds(seed):
    rng, compared = random.Random(seed), 0
    for _ in range(400):
        extent, meaning = random_expression(rng, 4)
        low, high = dims.bounds(extent)
        for _ in range(8):
            values = {name: rng.choice([0, 1, 2, rng.randint(3, 40), dims.LARGEST_SYMBOL]) for name in NAMES}
            try:
                expected = meaning(values)
            except ZeroDivisionError:
                continue
            assert Sizes(values)(extent) == expected, (extent, values)
            assert low <= expected <= high, (extent, values)
            compared += 1
    assert compared > 1000


def test_chains_of_strided_windows_are_exact():
    rng = random.Random(0)
    for _ in range(300):
        extent, plain = A, list(range(70))
        for _ in range(5):
            factor, offset, stride = rng.choice([1, 1, 1, 2, 3]), rng.randint(-7, 7), rng.randint(1, 6)
            extent = (extent * factor + offset) // stride + 1
            plain = [(size * factor + offset) // stride + 1 for size in plain]
        assert [Sizes({"a": size})(extent) for size in range(70)] == plain


def test_broadcasting_is_exact_wherever_it_is_allowed():
    rng, compared = random.Random(0), 0
    extents = [A, B, C, 0, 1, 3, A + 1, dims.minimum(A, 1), dims.minimum(A, 3), dims.minimum(B, 2)]
    for _ in range(5000):
        first, second, third = rng.choices(extents, k=3)
        sizes = Sizes({name: rng.randint(0, 4) for name in NAMES})
        stretched = set(sizes.shape((first, second, third))) - {1}
        if len(stretched) <= 1:
            assert sizes(dims.broadcast(dims.broadcast(first, second), third)) == min(stretched, default=1)
            compared += 1
    assert compared > 1000


@pytest.mark.parametrize(
    ("extent", "simplest"),
    [
        (A * B * 384 // (B * A * 32), 12),
        ((A + 1) * (B + 2) // (B + 2), A + 1),
        (A // 2 // 2, A // 4),
        (dims.ceil_div(A * 4, 2), A * 2),
        (dims.minimum(A, dims.LARGEST_SYMBOL), A),
        (dims.maximum(A, B, A + 1), dims.maximum(B, A + 1)),
        (dims.equal(A, -1), 0),
        (dims.broadcast(A, dims.minimum(A, 512)), A),
    ],
    ids=str,
)
def test_the_forms_that_models_need_simplify(extent, simplest):
    assert extent == simplest


def test_an_extent_is_itself_after_pickling():
    extent = dims.maximum(A * B // 3, C - 1) + A
    assert pickle.loads(pickle.dumps(extent)) == extent


def test_an_undecided_condition_has_no_truth():
    with pytest.raises(TypeError, match="not known"):
        bool(dims.equal(A, B))
