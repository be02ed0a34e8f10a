"""Arm NN's end-to-end cases, and Compute Library's test of Unstack."""

import functools
import itertools

import numpy as np
import pytest

import dunnock
from dunnock import GraphBuilder, Quantization, TensorInfo

UNIT = Quantization(scale=1.0)


@pytest.fixture(params=["cpu", "reference", pytest.param("opencl", marks=pytest.mark.slow)])
def backend(request):
    return request.param


def run(backend, build, *arrays, quantization=None):
    g = GraphBuilder()
    feed = {str(place): array for place, array in enumerate(arrays)}
    results = build(g, *(g.input(name, a.dtype, a.shape, quantization=quantization) for name, a in feed.items()))
    model = g.build({str(n): x for n, x in enumerate(results if isinstance(results, tuple) else [results])})
    return list(model.compile(backends=[backend]).run(feed).values())


def _fours(*values):
    return np.repeat(values, 4).reshape(2, 2, 2, 2)


def _true_at(*places):
    return np.isin(np.arange(12), places).reshape(1, 2, 2, 3)


SIMPLE = _fours(1, 5, 3, 4), _fours(1, 3, 5, 4)
BROADCAST = np.reshape([1, 2, 3, 1, 0, 6, *range(7, 13)], (1, 2, 2, 3)), np.reshape([1, 1, 3], (1, 1, 1, 3))
TWICE, DISTINCT = np.tile(np.arange(1, 13), 2).reshape(2, 3, 2, 2), np.arange(48).reshape(2, 2, 3, 2, 2)
TABLE, PICKS = np.arange(1, 19).reshape(3, 2, 3), np.int32([[1, 2, 1], [2, 1, 0]])
END_TO_END = {
    "equal": (GraphBuilder.equal, SIMPLE, _fours(True, False, False, True)),
    "greater": (GraphBuilder.greater, SIMPLE, _fours(False, True, False, False)),
    "equal-broadcast": (GraphBuilder.equal, BROADCAST, _true_at(0, 2, 3)),
    "greater-broadcast": (GraphBuilder.greater, BROADCAST, _true_at(1, *range(5, 12))),
    "gather": (lambda g, x: g.take(x, g.constant(np.int32([7, 6, 5]))), [np.arange(1, 9)], np.array([8, 7, 6])),
    "gather-multi-dim": (lambda g, x: g.take(x, g.constant(PICKS), axis=0), [TABLE], TABLE[PICKS]),
    **{
        f"concat-{axis}-{name}": (lambda g, *xs, axis=axis: g.concat(xs, axis=axis), xs, np.concatenate(xs, axis))
        for axis in range(4)
        for name, xs in (("upstream", [TWICE, TWICE]), ("distinct", list(DISTINCT)))
    },
}


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
@pytest.mark.parametrize("name", END_TO_END)
def test_end_to_end(name, dtype, backend):
    build, arrays, expected = END_TO_END[name]
    (found,) = run(backend, build, *(a.astype(dtype) for a in arrays), quantization=UNIT if dtype is np.uint8 else None)
    np.testing.assert_array_equal(found, expected.astype(bool if expected.dtype == bool else dtype), strict=True)


def test_constant_usage(backend):
    rising, falling = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[6, 5, 4], [3, 2, 1]])
    assert run(backend, lambda g, x: g.add(x, g.constant(falling)), rising)[0].tolist() == [[7] * 3] * 2
    odd = Quantization(scale=0.023529, zero_point=-43)

    def stored(x):
        return np.uint8(np.clip(np.floor(x / np.float32(odd.scale) + 0.5) - 43, 0, 255))

    def add(other):
        return lambda g, x: g.add(x, g.constant(stored(other), quantization=odd))

    assert run(backend, add(falling), stored(rising), quantization=odd)[0].tolist() == [[255] * 3] * 2
    # 7 saturates, so upstream's data would hide a wrong zero point.
    (found,) = run(backend, add(falling / 4 + 1), low := stored(rising / 2 + 1), quantization=odd)
    np.testing.assert_array_equal(found, low + stored(falling / 4 + 1) + 43)


def info(dtype, *shape):
    return TensorInfo(dtype=np.dtype(dtype), shape=shape)


@pytest.mark.parametrize(
    ("x", "axis", "outputs", "faults"),
    [
        (info("u1", 8, 9, 1), 2, [info("u1", 8, 9)], []),
        (info("u1", 3, 2, 1), -4, [info("u1", 3, 2)], ["axis -4 does not exist"]),
        (info("i4", 3, 2, 1), 3, [info("i4", 3, 2)], ["axis 3 does not exist"]),
        (info("i4", 5, 7, 3), 2, [info("i4", 5, 7)], []),
        (info("i2", 5, 7, 13), 1, [], ["no outputs"]),
        (info("u1", 3, 2, 1), 1, [info("i4", 8, 9)], ["shape [3, 1]", "type uint8"]),
        (info("u1", 3, 2, 1), 1, [info("i4", 3, 1)], ["type uint8"]),
        (info("u1", 3, 2, 1), 1, [info("u1", 8, 9)], ["shape [3, 1]"]),
        (info("u1", 3, 2, 1), 1, [None, info("u1", 3, 1), info("i4", 8, 9)], []),
    ],
    ids=[*"123456", "only-the-type", "only-the-shape", "surplus"],
)
def test_unstack_validates(x, axis, outputs, faults, backend):
    report = dunnock.query("unstack", x, axis=axis, outputs=outputs, backend=backend)
    assert report.ok == (not faults)
    assert [fault in problem.cause for fault, problem in zip(faults, report.problems, strict=True)] == [True] * len(
        faults
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8])
@pytest.mark.parametrize("shape", [(7, 7, 1), (4, 5, 2), (5, 7, 7), (37, 13, 27), (21, 64, 128)], ids=str)
def test_unstack_sweep(shape, dtype, backend):
    x = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    for theirs, num in itertools.product(range(-3, 3), (1, 2)):
        axis = -1 - theirs
        build = functools.partial(GraphBuilder.unstack, axis=axis, num=num)
        found = run(backend, build, x, quantization=UNIT if dtype is np.uint8 else None)
        assert len(found) == min(num, shape[axis])
        for place, part in enumerate(found):
            np.testing.assert_array_equal(part, np.take(x, place, axis), strict=True)
