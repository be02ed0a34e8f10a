"""Every gradient rule against central differences, in float64."""

import importlib
import math
import pkgutil
import zlib

import numpy as np
import pytest

import dunnock.ops
from dunnock.api.model import Model, module_of
from dunnock.ir.functions import FUNCTIONS
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT64, TensorType
from dunnock.ir.values import Composite, Op, Primitive, constant
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.control import WithSizes
from dunnock.ops.functions.rnn_cells import SIGMOID, LstmCell, recur
from dunnock.ops.functions.rnn_steps import unrolled
from dunnock.ops.primitives.recurrence import Recurrence
from dunnock.ops.primitives.reduction import reduce_all
from dunnock.ops.primitives.sources import Input
from dunnock.plugin.cases.gradients import FUNCTION_CASES, weighted_sum
from dunnock.train.autodiff import differentiate
from dunnock.train.gradients import SLOPES, gradient_of
from dunnock.train.losses import NAMES, Loss
from dunnock.train.modes import enter_training
from tests.onnx_import.models import fed, load, one_node

STEP = 1e-6


def evaluate(value, arrays):
    known = dict(arrays)
    for node in ancestry([value], stop=known):
        if isinstance(node.op, WithSizes):
            known[node] = known[node.inputs[0]]
        elif isinstance(node.op, Composite):
            known[node] = evaluate(node.op.decompose(*node.inputs), known)
        else:
            known[node] = node.op.evaluate(*(known[source] for source in node.inputs))
    return known[value]


def inputs_for(*arrays):
    return {Input(str(at), TensorType(FLOAT64, x.shape))(): x.astype(FLOAT64) for at, x in enumerate(arrays)}


def assert_matches_differences(loss, arrays, variables, custom_vjps=None, function=None):
    found = differentiate(loss, variables, custom_vjps)
    function = function or (lambda: evaluate(loss, arrays))
    for variable in variables:
        x, actual = arrays[variable], evaluate(found[variable], arrays)
        assert actual.shape == x.shape
        for place in np.random.default_rng(0).permutation(x.size)[:40]:
            old, ends = x.flat[place], []
            for step in (STEP, -STEP):
                x.flat[place] = old + step
                ends.append(function())
            x.flat[place] = old
            assert actual.flat[place] == pytest.approx((ends[0] - ends[1]) / (2 * STEP), rel=1e-5, abs=1e-7)


def built(name):
    each, rng = FUNCTION_CASES[name], np.random.default_rng(zlib.crc32(name.encode()))
    arrays = inputs_for(*(operand.sample(rng, each.sizes[-1]) for operand in each.operands))
    return each.build(*arrays), arrays


@pytest.mark.parametrize("name", FUNCTION_CASES)
def test_rule(name):
    result, arrays = built(name)
    assert_matches_differences(weighted_sum(result), arrays, list(arrays))


def test_the_rule_for_a_tensor_that_rests_on_data_sizes():
    """Only a whole program runs that node, so the differences are taken without it."""
    (x,) = arrays = inputs_for(np.random.default_rng(0).normal(size=(2, 3)))
    plain = weighted_sum(x * 3)
    assert_matches_differences(weighted_sum(WithSizes()(x * 3)), arrays, [x], function=lambda: evaluate(plain, arrays))


def test_every_rule_has_a_case():
    ops = {node.op for name in FUNCTION_CASES for node in ancestry([built(name)[0]])}
    assert {type(op) for op in ops} >= set(gradient_of.registry) - {object, WithSizes}
    assert {getattr(op, "function", None) for op in ops} >= set(SLOPES)


def test_the_primitives_without_a_gradient_are_those_that_cannot_need_one():
    for module in pkgutil.walk_packages(dunnock.ops.__path__, "dunnock.ops."):
        importlib.import_module(module.name)

    def below(kind: type[Op]):
        return {each for child in kind.__subclasses__() for each in (child, *below(child))}

    ours = {kind for kind in below(Primitive) if kind.__module__.startswith(("dunnock.ops.", "dunnock.ir."))}
    lacking = {kind.__name__ for kind in ours - set(gradient_of.registry)} - {"Pointwise", "Movement"}
    no_float_input = {"Constant", "Extents", "Iota", "Lookup", "DecodePicture", "DecodeBlocks"}
    text = {"Join", "ChangeCase", "FullMatch", "SplitText", "Find", "CountGrams", "CoupleProbabilities", "Tokenize"}
    discrete = {"ArgSort", "Bitcast", "Saturate", "NonMaxSuppression", "PoolChoice"}
    gradients_themselves = {"ConvWeightGradient", "Unpool"}
    unrolled_first = {"Recurrence"}
    assert lacking == no_float_input | text | discrete | gradients_themselves | unrolled_first
    assert {name for name, f in FUNCTIONS.items() if "f" in f.kinds and not f.compares} == set(SLOPES)


@pytest.mark.parametrize("name", NAMES)
def test_losses(name):
    rng = np.random.default_rng(1)
    arrays = inputs_for(rng.standard_normal((3, 5, 2)) * 3, rng.dirichlet(np.ones(5), (3, 2)).swapaxes(1, 2))
    scores, labels = arrays
    loss, custom_vjps = Loss(name, 1)(scores, labels)
    assert_matches_differences(loss, arrays, [scores], custom_vjps)


def test_batch_norm_by_the_statistics_of_the_batch():
    rng = np.random.default_rng(2)
    arrays = inputs_for(rng.standard_normal((3, 4, 2, 5)) + 2, *rng.uniform(0.5, 1.5, (4, 5)))
    mode = enter_training(Graph({}, {"y": BatchNorm(3, 1e-3)(*arrays)}), constant(0))
    assert mode.custom_vjps
    assert_matches_differences(weighted_sum(mode.outputs["y"]), arrays, list(arrays)[:3], mode.custom_vjps)


def test_a_recurrence_is_differentiated_as_it_runs():
    rng = np.random.default_rng(3)
    shapes = [(3, 2, 12), (2, 12), (3, 2), (3,), (2, 2), (2, 3)]
    rows, recurrent, projection, gain, *firsts = arrays = inputs_for(*(rng.standard_normal(s) / 2 for s in shapes))
    cell = LstmCell(
        recurrent=recurrent, activations=[SIGMOID] * 3, gates="ifco", norms={"f": (gain, gain)}, projection=projection
    )
    outputs = recur(cell, rows, firsts)[0]
    (layer,) = (node for node in ancestry([outputs]) if isinstance(node.op, Recurrence))
    whole = weighted_sum(layer)
    loss = weighted_sum(unrolled(layer.op, *layer.inputs))
    assert_matches_differences(loss, arrays, list(arrays), function=lambda: evaluate(whole, arrays))


POINTS = np.array([0, 1e-3, 0.3, 0.9, 1.5, 9, 18, 21, 40, 80, 100, 200, 1e4, 1e9], np.float32)
SMOOTH = {
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Celu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("operator", SMOOTH)
def test_activations_at_zero_and_far_out_in_float32(operator, backend):
    x, meaning = np.concatenate([POINTS, -POINTS]).astype(FLOAT64), SMOOTH[operator]
    with np.errstate(all="ignore"):
        step = STEP * np.maximum(abs(x), 1)
        expected = (meaning(x + step) - meaning(x - step)) / (2 * step)
    x, expected = x[abs(expected) < 1e37], expected[abs(expected) < 1e37]
    graph = module_of(load(one_node(operator, fed(x.size), opset=22))).graph
    (given,), (result,) = graph.inputs.values(), graph.outputs.values()
    slope = differentiate(reduce_all("add", result), [given])[given]
    session = Model(Module(Graph(graph.inputs, {"slope": slope}), {}, {})).compile(backends=[backend])
    found = session.run({"x0": x.astype(np.float32)})["slope"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-6)
