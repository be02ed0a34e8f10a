"""Saving a graph, and running the file in ONNX Runtime."""

import functools
from collections import Counter

import numpy as np
import onnx
import onnxruntime

import dunnock
from dunnock.api.model import module_of
from dunnock.api.saving import written
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.values import Constant
from tests.onnx_import.models import fed, one_node, run_oracle


def model_of(graph: Graph, **details) -> dunnock.Model:
    weights = {node.op.name: node.op.data for node in graph.nodes if isinstance(node.op, Constant) and node.op.name}
    return dunnock.Model(Module(graph, weights, {}, **details))


def to_bytes(model: dunnock.Model) -> bytes:
    """As the writer puts it, even where `save` would keep the file's own nodes."""
    return written(module_of(model)).to_bytes()


def checked_bytes(model: dunnock.Model) -> bytes:
    contents = to_bytes(model)
    onnx.checker.check_model(contents, full_check=True)
    return contents


def saved_bytes(model: dunnock.Model, folder) -> bytes:
    model.save(folder / "saved.onnx")
    onnx.checker.check_model(folder / "saved.onnx", full_check=True)
    return (folder / "saved.onnx").read_bytes()


@functools.cache
def products_saturate() -> bool:
    """Whether ONNX Runtime's products of uint8 by int8 are inexact here, as they are on x86 without VNNI."""
    model = one_node("MatMulInteger", fed(16, 64, dtype="uint8"), np.full((64, 16), 127, np.int8))
    (total,) = run_oracle(model, {"x0": np.full((16, 64), 255, np.uint8)})
    return bool((total != 255 * 127 * 64).any())


def open_session(contents: bytes, *, optimize: bool = True, optimized_path=None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif products_saturate():  # This level fuses no QDQ group into an integer product.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    if optimized_path is not None:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(contents, options)


def open_runner(contents: bytes, *, optimize: bool = True):
    session = open_session(contents, optimize=optimize)
    return lambda inputs: dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs)))


def operators(contents: bytes) -> Counter:
    return Counter(node.op_type for node in onnx.ModelProto.FromString(contents).graph.node)
