"""Shapes that a model computes from its inputs' shapes, as exporters write them."""

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import assert_matches_oracle, fed, from_text, ints, load, one_node

CHAINS = {
    "split-into-heads": """(float[n, h, 6] x) => (float y) <int64[2] heads = {-1, 3}> {
        front = Shape <end = 2> (x)
        shape = Concat <axis = 0> (front, heads)
        y = Reshape(x, shape)
    }""",
    "position-table-prefix": """(float[n, h] x) => (float y) <int64 zero = {0}, int64 one = {1}, int64 most = {16},
                                                            int64[1] start = {0}> {
        table = Range(zero, most, one)
        length = Shape <start = 1> (x)
        prefix = Slice(table, start, length)
        real = Cast <to = 1> (prefix)
        y = Add(x, real)
    }""",
    "expand-with-minus-one": """(float[n, h] x, float[1, 3] token) => (float y)
                                <int64[1] keep = {-1}, int64[1] rank = {2}> {
        batch = Shape <end = 1> (x)
        wanted = Concat <axis = 0> (batch, keep)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        minus_ones = Mul(ones, keep)
        is_kept = Equal(wanted, minus_ones)
        shape = Where(is_kept, ones, wanted)
        tokens = Expand(token, shape)
        y = Concat <axis = 1> (tokens, x)
    }""",
    "ranges": """(float[h] x) => (int64 down, float halves) <int64 stop = {1}, int64 step = {-3}, float half = {0.5}> {
        size = Size(x)
        down = Range(size, stop, step)
        limit = Cast <to = 1> (size)
        halves = Range(half, limit, half)
    }""",
    "sizes-through-floats": """(float[n, 2, h, w] x) => (float y) <float factor = {1.5}> {
        front = Shape <end = 2> (x)
        space = Shape <start = 2> (x)
        real = Cast <to = 1> (space)
        scaled = Mul(real, factor)
        whole = Floor(scaled)
        back = Cast <to = 7> (whole)
        sizes = Concat <axis = 0> (front, back)
        y = Resize <mode = "linear"> (x, "", "", sizes)
    }""",
    "scales-from-shapes": """(float[1, 2, h, w] x) => (float y) <float[4] target = {1, 2, 24, 45}> {
        shape = Shape(x)
        real = Cast <to = 1> (shape)
        scales = Div(target, real)
        y = Resize <mode = "linear"> (x, "", scales)
    }""",
    "pad-to-whole-windows": """(float[n, h] x) => (float y) <int64[1] size = {4}, int64[3] none = {0, 0, 0},
                                                           int64[3] windows = {0, -1, 4}> {
        length = Shape <start = 1> (x)
        over = Mod(length, size)
        short = Sub(size, over)
        missing = Mod(short, size)
        pads = Concat <axis = 0> (none, missing)
        padded = Pad(x, pads)
        y = Reshape(padded, windows)
    }""",
    "bounds-of-either-sign": """(float[h] x, float[w] other) => (float cut, float padded)
                                <int64[1] seven = {7}, int64[1] end = {9223372036854775807}> {
        length = Shape(other)
        amount = Sub(length, seven)
        cut = Slice(x, amount, end)
        pads = Concat <axis = 0> (amount, amount)
        padded = Pad(x, pads)
    }""",
    "flatten-by-product": """(float[n, h, w] x) => (float y, int64 shape) {
        shape = Shape(x)
        size = ReduceProd(shape)
        y = Reshape(x, size)
    }""",
    "causal-mask": """(float[h, w] x) => (float y) {
        shape = Shape(x)
        ones = ConstantOfShape <value = float[1] {1}> (shape)
        mask = Trilu(ones)
        y = Mul(x, mask)
    }""",
}


@pytest.mark.parametrize("text", CHAINS.values(), ids=list(CHAINS))
def test_chain(text, backends):
    assert_matches_oracle(from_text(text), backends)


def test_output_shapes_are_stated_in_the_inputs_names():
    assert load(from_text(CHAINS["split-into-heads"])).outputs[0].shape == ("n", "h", 2, 3)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (one_node("Squeeze", fed("n", 3), ints(0)), (2, 3)),
        (one_node("Reshape", fed("n"), ints(-1, 2)), (5,)),
        (one_node("Split", fed("n"), ints(1, 2), outputs=2), (4,)),
        (one_node("Split", fed("n"), outputs=2, opset=13), (5,)),
        (one_node("SpaceToDepth", fed(1, 1, "h", 2), blocksize=2), (1, 1, 3, 2)),
        (one_node("MaxPool", fed(1, 1, "w"), kernel_shape=[4]), (1, 1, 2)),
    ],
    ids=["squeeze", "reshape", "split-by-sizes", "split-evenly", "space-to-depth", "pool"],
)
def test_a_size_that_does_not_fit_is_refused_at_its_node(model, shape, backends):
    with pytest.raises(dunnock.DunnockError) as raised:
        load(model).compile(backends=backends).run({"x0": np.zeros(shape, np.float32)})
    assert raised.value.problems[0].node == "tested"


def test_an_index_past_its_own_axis_is_refused(backends):
    session = load(one_node("GatherElements", fed(2, 3), fed(1, 1, dtype="int64"), axis=1)).compile(backends=backends)
    with pytest.raises(dunnock.DunnockError, match="index 3 is out of range for an axis of size 3"):
        session.run({"x0": np.zeros((2, 3), np.float32), "x1": ints([3])})
