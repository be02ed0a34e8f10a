"""Small ONNX models, and their comparison with ONNX Runtime."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import helper, numpy_helper

import dunnock

IR_VERSION = 10
SIZES = ({"n": 1, "h": 7, "w": 10}, {"n": 3, "h": 12, "w": 5}, {"n": 2, "h": 8, "w": 9})


@dataclass(frozen=True)
class Fed:
    """A run-time input. A name in its shape stands for each of `SIZES` in turn."""

    shape: tuple[int | str, ...]
    dtype: str = "float32"


def fed(*shape, **options) -> Fed:
    return Fed(shape, **options)


def weights(*shape) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def ints(*numbers) -> np.ndarray:
    return np.array(numbers, np.int64)


def floats(*numbers) -> np.ndarray:
    return np.array(numbers, np.float32)


def one_node(operator: str, *operands, opset: int = 21, outputs: int = 1, **attributes) -> onnx.ModelProto:
    """An operand is a `Fed`, an array for a weight, or None to leave it out."""
    named = {f"x{index}": operand for index, operand in enumerate(operands)}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(
        operator, ["" if x is None else name for name, x in named.items()], results, "tested", **attributes
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape)
        for name, x in named.items()
        if isinstance(x, Fed)
    ]
    stored = [
        numpy_helper.from_array(np.asarray(x), name)
        for name, x in named.items()
        if isinstance(x, np.ndarray | np.generic)
    ]
    graph = helper.make_graph([node], "test", inputs, list(map(helper.make_empty_tensor_value_info, results)), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=IR_VERSION)


def from_text(text: str, opset: int = 18) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "local": 1]> test {text}')


def load(model: onnx.ModelProto) -> dunnock.Model:
    return dunnock.load(model.SerializeToString())


def with_fixed_sizes(model: onnx.ModelProto, sizes: dict[str, int]) -> onnx.ModelProto:
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    for info in fixed.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = sizes.get(dim.dim_param, dim.dim_value)
    return fixed


def sample_inputs(model: dunnock.Model, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    """Integers lie from -3 to 2, so that they can index any axis of at least 3."""
    rng, inputs = np.random.default_rng(0), {}
    for info in model.inputs:
        shape = [sizes.get(extent, extent) for extent in info.shape]
        drawn = rng.standard_normal(shape) if info.dtype.kind == "f" else rng.integers(-3, 3, shape)
        inputs[info.name] = np.asarray(drawn).astype(info.dtype)
    return inputs


def run_oracle(model: onnx.ModelProto, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_matches_oracle(model: onnx.ModelProto, backends: list[str]) -> None:
    """One session runs at each of `SIZES`, and then a copy of the model that has the first of them fixed."""
    for variant, all_sizes in ((model, SIZES), (with_fixed_sizes(model, SIZES[0]), SIZES[:1])):
        loaded = load(variant)
        session = loaded.compile(backends=backends, threads=1)
        for sizes in all_sizes:
            inputs = sample_inputs(loaded, sizes)
            for actual, expected in zip(session.run(inputs).values(), run_oracle(variant, inputs), strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True, err_msg=str(sizes))
