"""One plan serves all sizes within its capacity, with branches, loops and sizes that data decides."""

import itertools
import pickle

import numpy as np
import pytest

import dunnock
from dunnock import DunnockError
from dunnock.backends.cpu.jit.linking import link
from dunnock.backends.cpu.jit.targets import host_target
from dunnock.backends.cpu.linked import _FILL
from dunnock.backends.cpu.native.code import Library
from dunnock.backends.cpu.step_table import StepTable
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.types import BOOL, FLOAT32, INT32
from dunnock.ir.values import Extents, constant
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import pad
from dunnock.runtime import compiled_graph
from tests.quantizer.models import normal
from tests.runtime.graphs import GRAPHS, N, W, counting, filtered, model_of, source, total

BACKENDS = ["cpu", "reference", pytest.param("opencl", marks=pytest.mark.slow)]


@pytest.fixture
def plans(monkeypatch):
    """Grows by one whenever memory is planned."""
    made, plan_layout = [], compiled_graph.plan_layout
    monkeypatch.setattr(compiled_graph, "plan_layout", lambda *both: made.append(1) or plan_layout(*both))
    return made


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("make", "in_numpy"), GRAPHS)
def test_all_sizes_within_the_declared_ones_run_in_the_memory_that_was_promised(make, in_numpy, backend):
    model = pickle.loads(pickle.dumps(make()))
    session = model.compile(backends=[backend], threads=2, shapes={"x": (40, 4)})
    promised = session.memory
    for rows, shift in itertools.product([40, 0, 1, 7, 33], [-9, 0, 9]):
        x = normal(rows, rows, 4) + np.float32([shift, 0, 0, 0])
        for ours, right in zip(session.run({"x": x}).values(), in_numpy(x), strict=True):
            np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-4)
            assert ours.shape == right.shape
    assert session._engine._arena.block.size <= promised.activations + promised.scratch
    assert not session.fallbacks and {node.backend for node in session.placement.nodes} == {backend}


def test_sizes_that_creep_up_are_seldom_planned(plans):
    x = source("x", N, 4)
    session = model_of([x], y=matmul(matmul(x, constant(W)), constant(W))).compile()
    for rows in [*range(1, 300), *range(300, 0, -7)]:
        np.testing.assert_allclose(session.run({"x": (a := normal(rows, rows, 4))})["y"], a @ W @ W, atol=1e-5)
    assert len(plans) <= np.log(300) / np.log(1.5) + 2


def test_a_buffer_that_grows_as_the_input_shrinks_is_planned_again():
    x = source("x", N, 4)
    rest = pad(constant(np.ones((1, 4), np.float32)), (0, 0), (4000 - N, 0), 1)
    session = model_of([x], y=total(matmul(rest, constant(W))) + total(x)).compile(shapes={"x": (4000, 4)})
    for rows in (4000, 1):
        y = session.run({"x": np.zeros((rows, 4), np.float32)})["y"]
        assert y == pytest.approx(W.sum() * (4001 - rows), rel=1e-4)


def test_a_size_with_no_bound_grows_the_capacity(plans):
    session = counting().compile(backends=["cpu"])
    with pytest.raises(DunnockError, match=r"no bound.*\n.*specialize"):
        _ = session.memory
    for count in (3, 0, 2000, 5, 2001, 2002):
        y = session.run({"count": np.array(count, np.int32)})["y"]
        np.testing.assert_array_equal(y, np.arange(count) - count * (count - 1) / 2)
    assert len(plans) <= 4 and session.memory.activations >= 4 * 2002
    with pytest.raises(DunnockError, match="extent of -1"):
        session.run({"count": np.array(-1, np.int32)})


def test_an_output_that_data_sizes_can_be_given_its_array():
    session, x = filtered().compile(), np.abs(normal(0, 5, 4))
    out = {"first": np.empty((5, 4), np.float32)}
    assert session.run({"x": x}, out=out)["first"] is out["first"]
    np.testing.assert_allclose(out["first"], x @ W, atol=1e-5)
    with pytest.raises(DunnockError, match=r"np.empty\(\(0, 4\)"):
        session.run({"x": -x}, out=out)


@pytest.mark.parametrize(("make", "in_numpy"), GRAPHS)
def test_a_profile_has_the_steps_that_ran(make, in_numpy):
    steps = dunnock.profile(make(), {"x": np.abs(normal(0, 6, 4))}, seconds=0).steps
    assert "gemm" in {step.kernel for step in steps}
    assert sum(step.share for step in steps) == pytest.approx(1)


def test_generated_code_evaluates_sizes_as_python_does():
    a, b = dims.symbol("a"), dims.symbol("b")
    formulas = [7, a * b - 3, (a - 5) // 3, (a - 4) // (b - 2), dims.minimum(a, b, 4), dims.maximum(a - b, 1)]
    formulas += [dims.equal(a, b), dims.at_least(a, b + 1), dims.broadcast(a, b), dims.call(pow, a, 3) + b]
    blocks = [Extents((a - 3, 5), (2,), INT32), Extents((dims.call(np.sqrt, a), 0.5), (2,), FLOAT32)]
    blocks.append(Extents((dims.equal(a, 1), 1), (2,), BOOL))
    table = StepTable(formulas, blocks)
    code = Library(link(host_target(), {table.source("fill"): table.source})[0])
    for sizes in (Sizes(dict(zip("ab", pair))) for pair in itertools.product(range(8), repeat=2)):
        filled = table.template.copy()
        leaves = np.array([sizes.of_atom(atom) for atom in table.leaves])
        _FILL(*code.addresses)(*(x.ctypes.data for x in (leaves, filled, table.stores)), len(table.stores))
        assert filled.view(np.int64)[: len(formulas)].tolist() == list(map(sizes, formulas))
        for place, block in enumerate(blocks, 2):
            assert filled[64 * place :].tobytes().startswith(sizes.bind(block).evaluate().tobytes())
