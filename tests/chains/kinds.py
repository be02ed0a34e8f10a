"""One small classifier in each kind of model: 16 features, 4 hidden units and 8 outputs, with its own oracle."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

import dunnock
from tests.nntrainer.files import write_layers
from tests.onnx_import.models import from_text
from tests.quantizer.models import normal
from tests.saving.files import open_session
from tests.tflite_import.files import Operator, Subgraph, Tensor, options, resource, weight, write
from tests.tflite_import.peers import litert_results
from tests.tflite_import.test_control import IF, accumulation, call_once

WEIGHTS = {"w1": normal(1, 16, 4) / 4, "b1": normal(2, 4) / 4, "w2": normal(3, 4, 8) / 2, "b2": normal(4, 8) / 4}
ROWS = normal(5, 32, 1, 16)
FIRST = "p = MatMul(x, w1) a = Add(p, b1) h = Tanh(a)"
LAST = "q = MatMul({}, w2) y = Add(q, b2)"


@dataclass(frozen=True)
class Kind:
    """`oracle` gives the outputs of runs in a row. `noise` is how far two right answers may lie apart."""

    model: dunnock.Model
    oracle: Callable
    noise: float = 1e-5
    is_random: bool = False


def onnx_runs(content, runs, carries_state=True):
    """In ONNX Runtime, or for the bfloat16 arithmetic that it lacks, in ONNX's reference."""
    proto = onnx.load_from_string(content)
    is_bfloat = proto.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16
    proto.opset_import[0].version = 21  # The reference has no DequantizeLinear of opset 18, which means the same.
    session = ReferenceEvaluator(proto) if is_bfloat else open_session(content)
    pairs = json.loads({entry.key: entry.value for entry in proto.metadata_props}.get("dunnock.states", "{}"))
    states, results = {}, []
    for inputs in runs:
        first, *others = session.run([proto.graph.output[0].name, *pairs.values()], inputs | states)
        states = dict(zip(pairs, others)) if carries_state else {}
        results.append(first)
    return results


def of_onnx(nodes, kind="float", dtype=np.float32, extras=None, **others):
    proto = from_text(f"({kind}[1,16] x) => ({kind}[1,8] y) {{ {nodes} }}", opset=21)
    arrays = {name: array.astype(dtype) for name, array in WEIGHTS.items()} | (extras or {})
    used = {name: np.asarray(array) for name, array in arrays.items() if name in nodes}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in used.items())
    content = proto.SerializeToString()
    return Kind(dunnock.load(content), lambda runs: onnx_runs(content, runs), **others)


def of_tflite(*subgraphs, **others):
    content = write(*subgraphs)
    return Kind(dunnock.load(content), lambda runs: [y["y"] for y in litert_results(content, runs)], **others)


def in_numpy(runs):
    w1, b1, w2, b2 = WEIGHTS.values()
    return [np.tanh(x @ w1 + b1) @ w2 + b2 for inputs in runs for x in inputs.values()]


def float32(folder):
    return of_onnx(f"{FIRST} {LAST.format('h')}")


def float16(folder):
    return of_onnx(f"{FIRST} {LAST.format('h')}", "float16", np.float16, noise=2e-3)


def bfloat16(folder):
    return of_onnx(f"{FIRST} {LAST.format('h')}", "bfloat16", ml_dtypes.bfloat16, noise=2e-2)


def qdq(folder):
    """Its first layer is in 8 bits, and its last in float."""
    extras = {"stored": np.rint(WEIGHTS["w1"] * 128).astype(np.int8), "fine": np.float32(1 / 128)}
    extras |= {"step": np.float32(1 / 32), "middle": np.uint8(128)}
    first = """qx = QuantizeLinear(x, step, middle) dx = DequantizeLinear(qx, step, middle)
        dw = DequantizeLinear(stored, fine) p = MatMul(dx, dw)
        qp = QuantizeLinear(p, step, middle) dp = DequantizeLinear(qp, step, middle) h = Tanh(dp)"""
    return of_onnx(f"{first} {LAST.format('h')}", extras=extras, noise=1e-2)


def branching(folder):
    branch = """total = ReduceSum<keepdims=0>(x) rises = Greater(total, zero)
        g = If(rises) <then_branch = up () => (float[1,4] u) { u = Identity(h) },
                       else_branch = down () => (float[1,4] d) { d = Neg(h) }>"""
    return of_onnx(f"{FIRST} {branch} {LAST.format('g')}", extras={"zero": np.float32(0)})


def random(folder):
    noisy = "r = RandomUniformLike<low=-0.01, high=0.01>(h) g = Add(h, r)"
    return of_onnx(f"{FIRST} {noisy} {LAST.format('g')}", noise=3e-2, is_random=True)


def dense_layer(x, number, result):
    matrix, bias = WEIGHTS[f"w{number}"].T.copy(), WEIGHTS[f"b{number}"]
    if x.scale is None:
        stored = [weight(matrix, name=f"w{number}"), weight(bias, name=f"b{number}")]
    else:
        step = float(abs(matrix).max() / 127)
        stored = [
            weight(np.rint(matrix / step), np.int8, scale=step),
            weight(np.rint(bias / step / x.scale), np.int32, scale=step * x.scale),
        ]
    return Operator("FULLY_CONNECTED", [x, *stored], [result], options("FullyConnected"))


def quantised_tflite(folder):
    x, y = (Tensor((1, width), np.int8, 1 / 32, name=name) for name, width in (("x", 16), ("y", 8)))
    a, h = (Tensor((1, 4), np.int8, scale) for scale in (1 / 32, 1 / 128))
    layers = [dense_layer(x, 1, a), Operator("TANH", [a], [h]), dense_layer(h, 2, y)]
    return of_tflite(Subgraph([x], layers, [y]), noise=2e-2)


def stateful(folder):
    """The hidden units read a running total."""
    x, y = Tensor((1, 16), name="x"), Tensor((1, 8), name="y")
    a, total, h = (Tensor((1, 4)) for _ in range(3))
    middle = [*accumulation(resource(), a, total), Operator("TANH", [total], [h])]
    handle = resource()
    start = [
        Operator("VAR_HANDLE", [], [handle], middle[0].options),
        Operator("ASSIGN_VARIABLE", [handle, weight(np.full((1, 4), 0.25, np.float32))], []),
    ]
    layers = [call_once(1), dense_layer(x, 1, a), *middle, dense_layer(h, 2, y)]
    return of_tflite(Subgraph([x], layers, [y]), Subgraph([], start, []))


def branching_tflite(folder):
    x, y = Tensor((1, 16), name="x"), Tensor((1, 8), name="y")
    a, h, up, squashed, down, negated = (Tensor((1, 4)) for _ in range(6))
    total, rises = Tensor((1,)), Tensor((1,), np.bool_)
    layers = [
        dense_layer(x, 1, a),
        Operator("SUM", [x, weight([1], np.int32)], [total], options("Reducer")),
        Operator("GREATER", [total, weight([0], np.float32)], [rises]),
        Operator("IF", [rises, a], [h], IF),
        dense_layer(h, 2, y),
    ]
    arms = (
        Subgraph([up], [Operator("TANH", [up], [squashed])], [squashed]),
        Subgraph([down], [Operator("NEG", [down], [negated])], [negated]),
    )
    return of_tflite(Subgraph([x], layers, [y]), *arms)


def ini_file(folder):
    layers = ("fully_connected|unit=4|activation=tanh", "fully_connected|unit=8")
    return write_layers(folder / "model.ini", [(1, 1, 16)], *layers, batch=1)


def ini(folder):
    np.concatenate([array.ravel() for array in WEIGHTS.values()]).tofile(folder / "model.bin")
    return Kind(dunnock.load(ini_file(folder), weights=folder / "model.bin"), in_numpy)


def by_hand(folder):
    g = dunnock.GraphBuilder()
    w1, b1, w2, b2 = (g.constant(array.T, name=name) for name, array in WEIGHTS.items())
    hidden = g.tanh(g.linear(g.input("x", np.float32, (1, 16)), w1, b1))
    return Kind(g.build({"y": g.linear(hidden, w2, b2)}), in_numpy)


KINDS = [float32, float16, bfloat16, qdq, quantised_tflite, stateful, branching, branching_tflite, random, ini, by_hand]
