"""Models whose graph depends on their inputs: branches, loops, sequences, and sizes that are values."""

import gc
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import numpy_helper

import dunnock
from dunnock.backends.cpu.backend import CpuBackend
from dunnock.runtime import graph_cache, staged_execution
from tests.onnx_import.models import floats, from_text, ints, load, run_oracle, weights

YES, NO = np.array(True), np.array(False)

BRANCHES = """(float[n, m] x, bool outer) => (float[] y) {
    y = If(outer) <
        then_branch = a () => (float[] r) {
            total = ReduceSum<keepdims = 0>(x)
            zero = Constant<value_float = 0.0>()
            positive = Greater(total, zero)
            r = If(positive) <
                then_branch = b () => (float[] s) { axes = Constant<value_ints = [0]>() s = Unsqueeze(x, axes) },
                else_branch = c () => (float[] t) { t = Neg(total) }>
        },
        else_branch = d () => (float[] u) { six = Constant<value_ints = [6]>() [flatten] u = Reshape(x, six) }>
}"""
DOUBLING = """(float[n] x, int64 most, bool go) => (float[] last, float[] sums) {
    limit = Constant<value_float = 20.0>()
    last, sums = Loop(most, go, x) <body = b (int64 i, bool c, float[n] v) => (bool more, float[n] w, float total) {
        step = Cast<to = 1>(i)
        twice = Add(v, v)
        w = Add(twice, step)
        total = ReduceSum<keepdims = 0>(w)
        more = Less(total, limit)
    }>
}"""
RESIZED = """(float[n] x, int64[2] shape) => (float[] y) { [fold] folded = Reshape(x, shape) y = Softmax(folded) }"""


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def check(text, *feeds):
    """One session takes each feed, and then each again from what it has kept."""
    model = from_text(text)
    session = load(model).compile(backends=["cpu"], threads=1)
    for feed in feeds * 2:
        assert_same(list(session.run(feed).values()), run_oracle(model, feed))
    return session


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that reach the CPU back end."""
    graphs, original = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, graph: graphs.append(graph) or original(self, graph))
    return graphs


def test_nested_branches_of_different_rank():
    """Five elements would fail in the arm that is not taken."""
    x = np.abs(weights(1, 5))
    check(BRANCHES, {"x": x, "outer": YES}, {"x": -x, "outer": YES}, {"x": weights(2, 3), "outer": NO})


def test_an_error_in_an_arm_names_its_node_and_leaves_the_session_usable():
    session = check(BRANCHES, {"x": weights(2, 3), "outer": NO})
    with pytest.raises(dunnock.DunnockError, match=r"Reshape 'flatten'.*5 elements"):
        session.run({"x": weights(1, 5), "outer": NO})
    assert session.run({"x": weights(3, 2), "outer": NO})["y"].shape == (6,)


def test_an_unknown_operator_in_an_arm_is_refused_on_loading():
    with pytest.raises(dunnock.DunnockError, match="Nonsense"):
        load(from_text(BRANCHES.replace("Neg", "Nonsense")))


def test_a_branch_on_a_size():
    text = """(float[n] x) => (float[] y) {
        count = Size(x) three = Constant<value_int = 3>() long = Greater(count, three)
        y = If(long) <then_branch = a () => (float[] r) { r = ReduceMax(x) },
                      else_branch = b () => (float[] s) { s = Concat<axis = 0>(x, x) }>
    }"""
    check(text, *({"x": weights(n)} for n in (2, 7, 3, 4, 0)))


def test_a_loop_that_its_data_ends():
    cases = [(floats(1, 2), 100), (floats(0.01), 100), (floats(30, 1, 1), 100), (floats(0.01, 0), 3)]
    check(DOUBLING, *({"x": x, "most": np.array(most), "go": YES} for x, most in cases))


def test_a_loop_of_no_turns():
    check(
        DOUBLING, *({"x": floats(1), "most": np.array(most), "go": go} for most, go in ((0, YES), (5, NO), (-1, YES)))
    )


def test_a_new_limit_on_the_turns_compiles_nothing(compiled):
    session = check(DOUBLING, {"x": floats(3), "most": np.array(50), "go": YES})
    compiled.clear()
    for most in (51, 1000, 2**63 - 1):
        assert session.run({"x": floats(3), "most": np.array(most), "go": YES})["sums"].tolist() == [6, 13, 28]
    assert not compiled


STAGED_IDENTITY = """w = If(c) <then_branch = p () => (float[] r) { r = Identity(small) },
                               else_branch = q () => (float[] s) { s = ReduceSum<keepdims = 0>(small) }>"""
"""Its arms differ in rank, so the loop around it cannot stay in the graph."""


def counting(body):
    """A loop that ends once its data says so, which is after `stop` turns. Its body makes w of v and a matrix."""
    model = from_text(f"""(float[1, 64] x, float stop, int64 most) => (float[] last, float[] tops) {{
        go = Constant<value = bool {{1}}>()
        last, tops = Loop(most, go, x) <body = b (int64 i, bool c, float[] v) => (bool more, float[] w, float top) {{
            product = MatMul(v, matrix) small = Tanh(product) {body}
            top = ReduceMax<keepdims = 0>(w) turn = Cast<to = 1>(i) level = Add(top, turn) more = Less(level, stop)
        }}>
    }}""")
    model.graph.initializer.append(numpy_helper.from_array(weights(64, 64) / 50, "matrix"))
    session = load(model).compile(backends=["cpu"], threads=1)

    def run(stop):
        feed = {"x": weights(1, 64), "stop": np.array(stop, np.float32), "most": np.array(9999)}
        assert_same(list(session.run(feed).values()), run_oracle(model, feed))

    return session, run


def test_the_turns_of_a_loop_share_their_code_and_weights(compiled):
    session, run = counting(STAGED_IDENTITY)
    run(60.5)
    assert len(compiled) <= 4 and session.memory.weights < 3 * weights(64, 64).nbytes


def test_a_loop_may_outlast_the_cache(monkeypatch):
    monkeypatch.setattr(staged_execution, "_MOST_PIECES", 4)
    _, run = counting(STAGED_IDENTITY)
    for stop in (11.5, 2.5, 11.5):
        run(stop)


def test_copies_of_weights_stay_bounded_where_each_turn_has_new_shapes(monkeypatch):
    monkeypatch.setattr(graph_cache, "_SPARE_BYTES", 0)
    session, run = counting("at = Constant<value_ints = [0]>() row = Gather(small, at) w = Concat<axis = 0>(v, row)")
    run(12.5)
    assert session.memory.weights < 7 * weights(64, 64).nbytes


def test_a_loop_whose_value_grows():
    text = """(float[n] x, int64 turns) => (float[] y) {
        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c) top = ReduceMax(v) more = Add(x, top) w = Concat<axis = 0>(v, more)
        }>
    }"""
    check(text, *({"x": weights(n), "turns": np.array(turns)} for n, turns in ((2, 3), (3, 1), (1, 4), (4, 3))))


def test_a_branch_and_a_loop_within_a_loop():
    text = """(float[2] x, int64 turns) => (float[] y) {
        zero = Constant<value_float = 0.0>()
        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c) total = ReduceSum<keepdims = 0>(v) positive = Greater(total, zero)
            u = If(positive) <then_branch = p () => (float[2] r) { r = Sub(x, total) },
                              else_branch = q () => (float[2] s) { s = Exp(v) }>
            w = Loop(i, "", u) <body = k (int64 j, bool e, float[2] f) => (bool g, float[2] h) {
                g = Identity(e) h = Tanh(f)
            }>
        }>
    }"""
    check(text, {"x": floats(1, 2), "turns": np.array(4)}, {"x": floats(-1, -2), "turns": np.array(3)})


def test_a_loop_that_never_ends_is_refused_by_name(monkeypatch):
    monkeypatch.setattr("dunnock.formats.onnx.converters.control.MOST_TURNS", 5)
    with pytest.raises(dunnock.DunnockError, match=r"Loop 'last'.*more than 5 turns"):
        growing = DOUBLING.replace("Add(v, v)", "Concat<axis = 0>(v, x)").replace("float[n] v", "float[] v")
        load(from_text(growing)).compile().run({"x": floats(-100), "most": np.array(2**40), "go": YES})


@pytest.mark.parametrize(
    "options", ["", ", scan_input_directions = [1]", ", scan_output_axes = [-1], scan_output_directions = [1]"]
)
def test_scan(options):
    text = f"""(float[3] first, float[3, n] x) => (float[] last, float[] all) {{
        last, all = Scan(first, x) <num_scan_inputs = 1, scan_input_axes = [1]{options},
            body = b (float[3] s, float[3] row) => (float[3] t, float[3] out) {{
                u = Tanh(s) t = Add(u, row) out = Neg(t)
            }}>
    }}"""
    check(text, *({"first": weights(3), "x": weights(3, n)} for n in (4, 1, 2)))


def test_sequences_in_and_out():
    text = """(seq(float[]) items, float[n] x, int64 place) => (seq(float[]) longer, float[] picked, int64 count) {
        y = Exp(x) longer = SequenceInsert(items, y, place) picked = SequenceAt(longer, place)
        count = SequenceLength(longer)
    }"""
    cases = [([weights(2), weights(3, 1)], 1), ([weights(4), weights(1, 5)], -1), ([weights(2)], 0)]
    check(text, *({"items": items, "x": weights(3), "place": np.array(place)} for items, place in cases))


def test_a_sequence_that_a_loop_fills():
    text = """(float[n, 2] x, int64 turns) => (seq(float[]) rows) {
        none = SequenceEmpty()
        rows = Loop(turns, "", none) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
            d = Identity(c) row = Gather(x, i) t = SequenceInsert(s, row)
        }>
    }"""
    check(text, *({"x": weights(4, 2), "turns": np.array(turns)} for turns in (3, 0, 1)))


def test_optionals_in_and_out():
    text = """(optional(float[n]) maybe, float[n] x) => (float[] y, optional(float[n]) same) {
        has = OptionalHasElement(maybe) same = Identity(maybe)
        y = If(has) <then_branch = a () => (float[] r) { got = OptionalGetElement(maybe) r = Add(got, x) },
                     else_branch = b () => (float[] s) { s = Neg(x) }>
    }"""
    check(text, {"maybe": floats(1, 2), "x": weights(2)}, {"maybe": None, "x": weights(3)})


def test_outputs_belong_to_the_caller():
    text = """(float[n] x, bool c) => (float[] same, seq(float[]) twice) {
        same = If(c) <then_branch = a () => (float[] r) { r = Identity(x) },
                      else_branch = b () => (float[] s) { s = Neg(x) }>
        twice = SequenceConstruct(same, same)
    }"""
    x = weights(3)
    same, twice = check(text, {"x": x, "c": YES}).run({"x": x, "c": YES}).values()
    arrays = [x, same, *twice]
    assert not any(np.shares_memory(a, b) for place, a in enumerate(arrays) for b in arrays[:place])


def test_an_input_of_unknown_rank():
    text = "(float[] x) => (float[] y, int64[] shape) { y = Transpose(x) shape = Shape(y) }"
    check(
        text, *({"x": x} for x in (weights(2, 3), weights(4), np.array(2, np.float32), weights(1, 2, 3), weights(5, 1)))
    )


def test_a_new_value_of_a_size_compiles_nothing(compiled):
    model = from_text(RESIZED)
    session = check(RESIZED, {"x": weights(6), "shape": ints(2, 3)}, {"x": weights(6), "shape": ints(-1, 2)})
    compiled.clear()
    for shape in (ints(3, 2), ints(5, 7), ints(-1, 5), ints(20, 2)):
        feed = {"x": weights(abs(shape.prod())), "shape": shape}
        assert_same(list(session.run(feed).values()), run_oracle(model, feed))
    assert not compiled
    with pytest.raises(dunnock.DunnockError, match=r"Reshape 'fold'.*6 elements"):
        session.run({"x": weights(6), "shape": ints(4, 4)})


def test_sizes_with_meanings_of_their_own():
    shapes = [(2, 3), (0, 1), (1, 6), (-1, 1), (0, -1), (3, -1)]
    check(RESIZED, *({"x": weights(6), "shape": ints(*shape)} for shape in shapes))


def test_bounds_that_arrive_at_run_time():
    text = """(float[n] x, int64[1] start, int64[1] end, int64[1] axis, int64[1] step) => (float[] y) {
        y = Slice(x, start, end, axis, step)
    }"""
    bounds = [(2, 5, 1), (3, 99, 1), (5, 2, 1), (-3, -2, 1), (-99, -4, 1), (5, 2, -1), (-2, -99, -2), (0, 2**63 - 1, 2)]
    check(
        text,
        *({"x": weights(7), "start": ints(a), "end": ints(b), "axis": ints(0), "step": ints(c)} for a, b, c in bounds),
    )


def test_the_cache_of_pieces_stays_bounded(monkeypatch):
    monkeypatch.setattr(staged_execution, "_MOST_PIECES", 8)
    text = """(float[n] x, int64[1] step) => (float[] y) {
        zero = Constant<value_ints = [0]>() end = Constant<value_ints = [99]>() y = Slice(x, zero, end, zero, step)
    }"""

    def living_pieces():
        gc.collect()
        return sum(type(thing) is staged_execution._Turning for thing in gc.get_objects())

    before, session, x = living_pieces(), load(from_text(text)).compile(backends=["reference"]), weights(50)
    for step in range(1, 40):
        assert_same(session.run({"x": x, "step": ints(step)})["y"], x[::step])
    assert 0 < living_pieces() - before <= 10


def test_nothing_is_computed_twice_across_stages(compiled):
    text = """(float[n, n] x) => (float[] y, float[] early) {
        zero = Constant<value_float = 0.0>()
        square = MatMul(x, x) early = Softmax(square) total = ReduceSum<keepdims = 0>(square)
        first = Greater(total, zero)
        z = If(first) <then_branch = a () => (float[] r) { r = MatMul(square, early) },
                       else_branch = b () => (float[] s) { s = Flatten<axis = 0>(x) }>
        least = ReduceMin<keepdims = 0>(z) second = Greater(least, zero)
        y = If(second) <then_branch = c () => (float[] t) { t = Add(z, square) },
                        else_branch = d () => (float[] u) { u = Flatten<axis = 0>(x) }>
    }"""
    check(text, {"x": np.abs(weights(3, 3))})
    counts = Counter(type(node.op).__name__ for graph in compiled for node in graph.nodes)
    assert (len(compiled), counts["MatMul"], counts["Softmax"], counts["Reduce"]) == (3, 2, 1, 2)


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({"x": weights(6)}, "'shape' is missing"),
        ({"x": weights(6), "shape": ints(2, 3), "z": ints(1)}, "no input 'z'"),
        ({"x": weights(6), "shape": floats(2, 3)}, "'shape' must be int64"),
        ({"x": weights(2, 3), "shape": ints(2, 3)}, "'x' must have the shape"),
        ({"x": weights(6), "shape": ints(-1, -1)}, "Reshape 'fold'"),
        ({"x": weights(6), "shape": ints(-2, 3)}, "Reshape 'fold'"),
    ],
)
def test_bad_inputs(feed, cause):
    with pytest.raises(dunnock.DunnockError, match=cause):
        load(from_text(RESIZED)).compile().run(feed)


def test_pickling():
    feed, model = {"x": floats(1, 2), "most": np.array(9), "go": YES}, from_text(DOUBLING)
    copy = pickle.loads(pickle.dumps(load(model)))
    assert_same(list(copy.compile().run(feed).values()), run_oracle(model, feed))


def test_threads_share_a_session_and_a_model():
    model = from_text(DOUBLING)
    loaded = load(model)
    sessions = [loaded.compile(threads=1) for _ in range(2)]
    feeds = [{"x": floats(*[0.3 * n] * (1 + n % 3)), "most": np.array(9), "go": YES} for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda place: sessions[place % 2].run(feeds[place]), range(len(feeds))))
    for outputs, feed in zip(results, feeds):
        assert_same(list(outputs.values()), run_oracle(model, feed))
