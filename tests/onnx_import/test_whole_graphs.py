"""Sizes that data decides, branches and loops stay in one graph, which runs, saves and loads again."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx import numpy_helper

import dunnock
from dunnock import DunnockError, train
from dunnock.api.model import module_of
from tests.onnx_import.models import floats, from_text, ints, load, run_oracle, weights
from tests.saving.files import checked_bytes, open_runner

YES, NO = np.array(True), np.array(False)
CONSTANTS = """<float zero = {0}, int64 i0 = {0}, int64 i1 = {1}, int64[1] v0 = {0}, int64[1] v1 = {1},
    int64[1] v2 = {2}, bool yes = {1}>"""
KEPT = "is = Greater(x, zero) at = NonZero(is) i = Squeeze(at, v0) kept = Gather(x, i) n = Shape(kept)"
SOME = [{"x": floats(*x)} for x in ([1, -2, 3, 4, -5], [-1] * 5, [-1, 2, -1, -1, -1], [5, 4, 3, 2, 1])]
DOUBLING = """<body = b (int64 t, bool c, float[] v) => (bool more, float[] w, float total) {
    w = Add(v, v) total = ReduceSum<keepdims = 0>(w) more = Less(total, stop) }>"""


class Case(NamedTuple):
    ends: str
    nodes: str
    feeds: list[dict]
    is_bounded: bool = True

    @property
    def model(self):
        return from_text(f"{self.ends} {CONSTANTS} {{ {self.nodes} }}")


def each(x, **columns):
    return [{"x": x} | dict(zip(columns, map(np.array, row))) for row in zip(*columns.values())]


CASES = {
    "shapes of a count": Case(
        "(float[5] x) => (float[] y, int64[] r, float[] top, int64[] n)",
        f"""{KEPT} s = Concat<axis = 0>(v1, n) row = Reshape<allowzero = 1>(kept, s)
        ones = ConstantOfShape<value = float[1] {{1}}>(s) y = Add(row, ones)
        count = Gather(n, i0) r = Range(i0, count, i1) k = Min(n, v2) top, _ = TopK(kept, k)""",
        SOME,
    ),
    "two counts broadcast": Case(
        "(float[5] x) => (float[] y, float[] table)",
        f"""{KEPT} again = Compress(x, is) y = Mul(kept, again) others = Not(is) rest = Compress(x, others)
        column = Unsqueeze(rest, v1) table = Sub(column, kept)""",
        SOME,
    ),
    "a count of a count": Case(
        "(float[m] x) => (float[] y, int64[] counts)",
        f"{KEPT} low = Floor(kept) y, a, b, counts = Unique(low)",
        [*SOME[::2], {"x": floats(2.5, 1, 2, -1, 1.5, 2.25, 7)}],
    ),
    "a run-time K": Case(
        "(float[2, 5] x, int64[1] k) => (float[] y, int64[] i)",
        "y, i = TopK(x, k)",
        each(weights(2, 5), k=[[2], [0], [5]]),
    ),
    "slices": Case(
        "(float[3, 5] x, int64[1] a, int64[1] b) => (float[] y, float[] back, float[] front)",
        """y = Slice(x, a, b, v1) step = Constant<value_ints = [-2]>() back = Slice(x, a, b, v1, step)
        front = Slice(x, v1, b, v0)""",
        each(weights(3, 5), a=[[1], [-2], [4], [-99], [99], [2]], b=[[4], [2**62], [0], [-(2**63)], [-4], [2]]),
    ),
    "a mask's length": Case(
        "(float[5] x) => (float[] y)",
        """is = Greater(x, zero) bits = Cast<to = 7>(is) n = ReduceSum(bits) s = Concat<axis = 0>(n, v2)
        first = Slice(x, v0, n) column = Unsqueeze(first, v1) y = Expand(column, s)""",
        SOME,
    ),
    "ranges": Case(
        "(float x, float to, int64 a, int64 by) => (float[] y, int64[] r)",
        "y = Range(zero, to, x) r = Range(a, i1, by)",
        each(np.array(0.75, np.float32), to=floats(3, 3.5, -1), a=[-6, 8, 8], by=[3, -2, 1]),
        is_bounded=False,
    ),
    "tiles and pads": Case(
        "(float[2, 3] x, int64[2] times, int64[4] pads) => (float[] y, float[] p)",
        "y = Tile(x, times) p = Pad(x, pads)",
        each(weights(2, 3), times=[[2, 1], [0, 3]], pads=[[0, 2, 1, 0], [1, -1, -1, 3]]),
        is_bounded=False,
    ),
    "a resize before a convolution": Case(
        "(float[1, 2, 3, 3] x, int64[2] size) => (float[] y)",
        """s = Concat<axis = 0>(v1, v2, size) big = Resize<mode = "linear">(x, , , s)
        w = Constant<value = float[1, 2, 1, 2] {1, 2, 3, 4}>() y = Conv(big, w)""",
        each(weights(1, 2, 3, 3), size=[[5, 4], [1, 2], [3, 3]]),
        is_bounded=False,
    ),
    "pads before a convolution": Case(
        "(float[1, 2, 3, 3] x, int64[8] pads) => (float[] y)",
        "big = Pad(x, pads) w = Constant<value = float[1, 2, 1, 2] {1, 2, 3, 4}>() y = Conv(big, w)",
        each(weights(1, 2, 3, 3), pads=[[0, 0, 1, 2, 0, 0, 0, 1], [0] * 8]),
        is_bounded=False,
    ),
    "a branch on a size": Case(
        "(float[m] x) => (float[] y)",
        """n = Size(x) long = Greater(n, i1)
        y = If(long) <then_branch = a () => (float[] r) { second = Gather(x, v1) r = Reshape(second, v1) },
                      else_branch = b () => (float[] s) { s = Reshape(x, v1) }>""",
        [{"x": floats(1, 2, 3)}, {"x": floats(4)}],
    ),
    "a branch that gives nothing or a selection": Case(
        "(float[5] x) => (float[] y)",
        f"""top = ReduceMax<keepdims = 0>(x) any = Greater(top, zero)
        z = If(any) <then_branch = a () => (float[] kept) {{ {KEPT} }},
                     else_branch = b () => (float[] s) {{ s = Slice(x, v0, v0) }}> y = Neg(z)""",
        SOME,
    ),
    "a branch that reads an outer count": Case(
        "(float[5] x) => (float[] y)",
        f"""{KEPT} many = Greater(n, v1)
        y = If(many) <then_branch = a () => (float[] r) {{ r = Slice(x, v0, n) }},
                      else_branch = b () => (float[] s) {{ s = ConstantOfShape(n) }}>""",
        SOME,
    ),
    "a loop with a limit": Case(
        "(float[m] x, float stop) => (float[] y, float[] totals)",
        f"most = Constant<value_int = 6>() y, totals = Loop(most, yes, x) {DOUBLING}",
        each(floats(1, 2), stop=floats(20, 0, 1e6)),
    ),
    "a loop with no limit": Case(
        "(float[m] x, float stop, bool go) => (float[] y, float[] totals)",
        f"y, totals = Loop(, go, x) {DOUBLING}",
        each(floats(1, 2), stop=floats(20, 0, 1e6, 5), go=[True, True, True, False]),
        is_bounded=False,
    ),
    "a loop over a selection": Case(
        "(float[5] x) => (float[] y, float[] sums)",
        f"""{KEPT} count = Gather(n, i0)
        y, sums = Loop(count, yes, zero) <body = b (int64 t, bool c, float v) => (bool d, float w, float out) {{
            d = Identity(c) item = Gather(kept, t) w = Add(v, item) out = Identity(w) }}>""",
        SOME,
    ),
    "a selection within a loop": Case(
        "(float[5] x, float stop) => (float[] y, float[] totals)",
        """y, totals = Loop(, yes, x) <body = b (int64 t, bool c, float[5] v) => (bool d, float[5] w, float total) {
            is = Greater(v, zero) kept = Compress(v, is) total = ReduceSum<keepdims = 0>(kept)
            one = Constant<value_float = 1.0>() w = Add(v, one) d = Less(total, stop) }>""",
        each(floats(-2, -1, -3, -1, -4), stop=floats(6, 0)),
        is_bounded=False,
    ),
    "a scan of any length": Case(
        "(float[m, 2] x) => (float[] y, float[] all)",
        """first = ReduceMax<keepdims = 0>(x, v0)
        y, all = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[2] s, float[2] row) => (float[2] t, float[2] out) {
                u = Tanh(s) t = Add(u, row) out = Neg(t) }>""",
        [{"x": weights(4, 2)}, {"x": weights(1, 2)}],
    ),
}


def assert_runs(run, case):
    for feed in case.feeds:
        for ours, theirs in zip(run(feed).values(), run_oracle(case.model, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)


def on_cpu(model, case):
    """A bounded model is held to the memory that it states ahead."""
    assert module_of(model).is_whole
    shapes = max(({name: x.shape for name, x in feed.items()} for feed in case.feeds), key=lambda s: s["x"])
    session = model.compile(backends=["cpu"], threads=1, shapes=shapes)
    stated = session.memory if case.is_bounded else None
    assert_runs(session.run, case)
    assert stated is None or session.memory == stated


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_it_runs_as_one_graph(case):
    on_cpu(load(case.model), case)


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_the_writer_keeps_it_one_graph(case):
    contents = checked_bytes(load(case.model))
    assert_runs(open_runner(contents), case)
    again = dunnock.load(contents)
    assert module_of(again).is_whole
    assert_runs(again.compile(backends=["reference"]).run, case)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_bounded])
def test_a_written_model_keeps_its_bounds(name):
    case = CASES[name]
    on_cpu(dunnock.load(checked_bytes(load(case.model))), case)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("a run-time K", {"k": ints(6)}, "TopK 'y'"),
        ("a run-time K", {"k": ints(-1)}, "TopK 'y'"),
        ("tiles and pads", {"times": ints(1, -1)}, "Tile 'y'"),
        ("ranges", {"by": np.array(0)}, "Range 'r'.*delta is 0"),
    ],
)
def test_a_wrong_size_names_its_node(name, changes, cause):
    case = CASES[name]
    with pytest.raises(DunnockError, match=cause):
        load(case.model).compile(backends=["reference"]).run(case.feeds[0] | changes)


@pytest.mark.parametrize("faulty", ["s = Reshape(x, v2)", "t = Gather(v2, v2) u = Cast<to = 1>(t) s = Add(x, u)"])
def test_a_fault_in_an_arm_waits_until_that_arm_is_taken(faulty):
    nodes = f"""y = If(c) <then_branch = a () => (float[] r) {{ r = Neg(x) }},
                           else_branch = b () => (float[] s) {{ {faulty} }}>"""
    session = load(Case("(float[3] x, bool c) => (float[] y)", nodes, []).model).compile(threads=1)
    assert session.run({"x": floats(1, 2, 3), "c": YES})["y"].tolist() == [-1, -2, -3]
    with pytest.raises(DunnockError, match=r"Reshape 's'|Gather 't'"):
        session.run({"x": floats(1, 2, 3), "c": NO})


def test_a_count_passes_from_stage_to_stage():
    nodes = f"{KEPT} row = Unsqueeze(kept, axis) flat = Squeeze(row) ones = ConstantOfShape(n) y = Add(flat, ones)"
    feeds = [feed | {"axis": ints(axis)} for axis in (0, 1) for feed in SOME]
    case = Case("(float[5] x, int64[1] axis) => (float[] y)", nodes, feeds)
    assert_runs(load(case.model).compile(threads=1).run, case)


def test_a_turn_writes_its_row_into_the_stack_itself():
    case = CASES["a scan of any length"]
    session = load(case.model).compile(backends=["cpu"], threads=1, shapes={"x": (1000, 2)})
    feed = {"x": weights(1000, 2)}
    assert_runs(session.run, case._replace(feeds=[feed]))
    (turn,) = (stage for stage in session._engine._compiled.stages if set(stage.inputs) & set(stage.outputs))
    assert len(turn.program.steps) <= 5  # A copy of the stack would be a sixth.


def test_text_passes_through_the_branches_of_a_loop():
    nodes = """y, all = Loop(n, yes, first) <
        body = b (int64 t, bool c, string[1] v) => (bool d, string[1] w, string[1] row) {
        d = Identity(c) two = Add(i1, i1) rest = Mod(t, two) even = Equal(rest, i0)
        w = If(even) <then_branch = p () => (string[1] r) { r = StringConcat(v, first) },
                      else_branch = q () => (string[1] s) { s = StringConcat(v, second) }>
        row = Identity(w) }>"""
    ends = "(int64 n, string[1] first, string[1] second) => (string[] y, string[] all)"
    model = from_text(f"{ends} {CONSTANTS} {{ {nodes} }}", opset=20)
    feed = {"n": np.array(4), "first": np.array(["a"], object), "second": np.array(["b"], object)}
    assert load(model).compile(threads=1).run(feed)["all"].ravel().tolist() == ["aa", "aab", "aaba", "aabab"]


def test_the_turns_of_a_loop_draw_apart():
    nodes = """y = Loop(n, yes) <body = b (int64 t, bool c) => (bool d, float[2] r) {
        d = Identity(c) r = RandomUniform<shape = [2]>() }>"""
    session = load(Case("(int64 n) => (float[] y)", nodes, []).model).compile(backends=["reference"])
    assert np.unique(session.run({"n": np.array(3)})["y"]).size == 6


def layered(middle):
    """Two dense layers, and between them what makes g of h, perhaps with the weight `inner`."""
    model = Case("(float[m, 3] x) => (float[m, 3] y)", f"h = MatMul(x, first) {middle} y = MatMul(g, last)", []).model
    for scale, name in enumerate(("first", "inner", "last"), 1):
        model.graph.initializer.append(numpy_helper.from_array(weights(3, 3) / scale, name))
    return model


BRANCH = """total = ReduceSum<keepdims = 0>(x) rises = Greater(total, zero)
    [choice] b = If(rises) <then_branch = p () => (float[] u) { u = MatMul(h, inner) },
                            else_branch = q () => (float[] d) { d = Neg(h) }> g = Add(b, h)"""
X = np.abs(weights(4, 3))


def test_weights_within_a_branch_can_be_changed():
    model, changed = layered(BRANCH), layered(BRANCH)
    changed.graph.initializer[-2].CopyFrom(numpy_helper.from_array(np.eye(3, dtype=np.float32), "inner"))
    tuned = train.with_weights(load(model), {"inner": np.eye(3, dtype=np.float32)})
    for run in (tuned.compile(threads=1).run, open_runner(checked_bytes(tuned))):
        np.testing.assert_allclose(run({"x": X})["y"], run_oracle(changed, {"x": X})[0], atol=1e-5)


@pytest.mark.parametrize("trainable", [None, ["first"], ["inner"]])
def test_a_gradient_that_must_pass_a_branch_is_refused_by_name(trainable):
    model = load(layered(BRANCH))
    with pytest.raises(DunnockError, match="If 'choice': it has no gradient"):
        train.Trainer(model, loss="mse", trainable=trainable)
    assert "If 'choice'" in str(dunnock.check(model, training=True, shapes={"x": X.shape}))


SELECTION = """is = Greater(h, zero) flat = Flatten<axis = 0>(is) flags = Squeeze(flat, v0) kept = Compress(h, flags)
    total = ReduceSum(kept) g = Add(h, total)"""


@pytest.mark.slow
@pytest.mark.parametrize(("middle", "name"), [(BRANCH, "last"), (SELECTION, "first")], ids=["branch", "selection"])
def test_a_step_follows_the_oracles_gradient(middle, name):
    model = layered(middle)
    trainer = train.Trainer(load(model), loss="mse", trainable=[name], optimizer=train.SGD(learning_rate=1), threads=1)
    trainer.step({"x": X}, np.zeros_like(X))
    (stored,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    old, direction = numpy_helper.to_array(stored), weights(9).reshape(3, 3) / 1000

    def loss(weight):
        stored.CopyFrom(numpy_helper.from_array(weight, name))
        return np.mean(np.float64(run_oracle(model, {"x": X})[0]) ** 2)

    slope = (loss(old + direction) - loss(old - direction)) / 2
    assert np.sum((old - trainer.model.weights[name]) * direction) == pytest.approx(slope, rel=2e-3)
