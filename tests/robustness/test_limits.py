import itertools
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import dunnock
from benchmarks.large_graphs import FORMS, graph_of
from dunnock.backends import planner
from dunnock.backends.cores import usable_cores
from dunnock.backends.protocol import Buffer
from dunnock.ir import limits
from dunnock.ir.dims import Sizes
from tests.onnx_import.models import from_text, load


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (f"(float[{','.join('1' * 33)}] x) => (float y) {{ y = Relu(x) }}", "more axes"),
        ("(float[4294967296,4294967296,0] x) => (float y) { y = Relu(x) }", "more elements"),
        ("(float[1] x) => (float y) <int64[2] s = {4611686018427387904, 4}> { y = Expand(x, s) }", "more elements"),
        (
            "(float[1,1,9] x) => (float y) { y = MaxPool<kernel_shape=[1], strides=[4611686018427387904]>(x) }",
            "stride",
        ),
        (
            "(float[1,1,1,2] x, int64[1,1,1,2] i) => (float y) "
            "{ y = MaxUnpool<kernel_shape=[9223372036854775807, 4]>(x, i) }",
            "more bits",
        ),
    ],
)
def test_a_file_beyond_a_limit_is_refused(text, said):
    with pytest.raises(dunnock.DunnockError, match=f"{said}.*limit"):
        load(from_text(text))


def test_sizes_beyond_a_limit_are_refused_by_node_before_anything_is_allocated():
    session = load(
        from_text("(float[n,1] a, float[n] b) => (float y) { sums = Add(a, b) y = ReduceMax(sums) }")
    ).compile()
    x = np.zeros(2**21, np.float32)
    with pytest.raises(dunnock.DunnockError, match=r"Add 'sums'.*limit"):
        session.run({"a": x[:, None], "b": x})


@pytest.mark.parametrize(("levels", "calls", "said"), [(30, 2, "more nodes"), (40, 1, "deeper")])
def test_functions_that_multiply_or_nest_are_refused_before_they_are_expanded(levels, calls, said):
    def body(operator, domain):
        return [helper.make_node(operator, [f"t{call}"], [f"t{call + 1}"], domain=domain) for call in range(calls)]

    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1)]
    bodies = [body("Relu", ""), *(body(f"f{level}", "own") for level in range(levels))]
    functions = [
        helper.make_function("own", f"f{n}", ["t0"], [f"t{calls}"], nodes, opsets)
        for n, nodes in enumerate(bodies[:-1])
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in ("t0", f"t{calls}"))
    model = helper.make_model(helper.make_graph(bodies[-1], "g", [x], [y]), opset_imports=opsets, functions=functions)
    with pytest.raises(dunnock.DunnockError, match=said):
        load(model)


def test_loops_within_loops_stop_at_the_limit(monkeypatch):
    monkeypatch.setattr("dunnock.formats.onnx.scopes.MOST_NODES", 1000)
    loop = """Loop(n, , {0}) <body = {1} (int64 i{1}, bool c{1}, float[1] a{1}) => (bool d{1}, float[1] b{1})
        {{ d{1} = Identity(c{1}) b{1} = {2} }}>"""
    nested = loop.format("x", "outer", loop.format("aouter", "inner", "Relu(ainner)"))
    with pytest.raises(dunnock.DunnockError, match="loops unrolled"):
        load(from_text(f"(float[1] x) => (float y) <int64 n = {{5000}}> {{ y = {nested} }}"))


def test_a_huge_constant_is_not_folded():
    text = """(float[1] x) => (float y) <int64[2] s = {100000, 100000}, float one = {1}>
        { wide = Expand(one, s) twice = Add(wide, wide) top = ReduceMax<keepdims=0>(twice) y = Add(x, top) }"""
    assert load(from_text(text)).compile().memory.total < 10**6


def test_compiling_takes_no_longer_for_a_longer_line():
    text = "(float[1,1,60000000000] x) => (float y) { y = MaxPool<kernel_shape=[3], pads=[1,1]>(x) }"
    assert not load(from_text(text)).compile().fallbacks


def test_external_data_that_is_a_pipe_is_refused(tmp_path):
    model = from_text("(float[0] x) => (float y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(
        name="w", data_type=TensorProto.FLOAT, dims=[0], data_location=TensorProto.EXTERNAL
    )
    weight.external_data.add(key="location", value="pipe")
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert "not a plain file" in str(dunnock.check(tmp_path / "m.onnx"))


def test_text_given_to_an_operator_that_a_function_defines():
    model = from_text(
        "(float[1,1,2,2] q, string[1,1,2,2] v) => (float y) { y = ai.onnx.preview.FlexAttention(q, q, v) }", 26
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.preview", 1))
    assert [problem.operator for problem in dunnock.check(model.SerializeToString()).problems] == ["FlexAttention"]


@pytest.mark.parametrize("form", FORMS)
def test_graphs_far_deeper_than_pythons_stack(form):
    file, x = graph_of(form, 4000), {"x": np.ones((2, 8), np.float32)}
    (found,) = dunnock.load(file).compile(backends=["cpu"]).run(x).values()
    (expected,) = dunnock.load(file).compile(backends=["reference"]).run(x).values()
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-5)


def test_the_quick_planner_never_overlaps_live_buffers(monkeypatch):
    monkeypatch.setattr(planner, "_MOST_SEARCHED_BLOCKS", 0)
    random = np.random.default_rng(0)
    buffers = [
        Buffer(size, first, first + life) for size, first, life in random.integers(0, [900, 200, 20], (400, 3)).tolist()
    ]
    layout = planner.plan_layout(buffers, Sizes({}))
    for step in range(220):
        spans = sorted(
            (layout.offsets[b], layout.offsets[b] + b.size) for b in buffers if b.size and b.first <= step <= b.last
        )
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    assert layout.size < 1.5 * layout.largest_live


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "350000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        (
            "4:cpu,cpuacct:/docker/a\n3:memory:/x",
            {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"},
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_threads_keep_within_affinity_and_quota(groups, files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    assert all(f"{value:,}" in page for name, value in vars(limits).items() if name.isupper())
