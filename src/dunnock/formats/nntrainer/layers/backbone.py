"""A TFLite file as one frozen layer."""

from __future__ import annotations

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.registry import MANY, Layer, builds
from dunnock.formats.nntrainer.properties import REQUIRED
from dunnock.ir.graph import copied, with_sizes
from dunnock.ir.problems import unsupported
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Constant, Value, constant
from dunnock.ops.primitives.movement import reshape
from dunnock.passes.vmap import vmap


@builds("backbone_tflite", {"model_path": (p.path, REQUIRED)}, inputs=(1, MANY))
def _backbone_tflite(layer: Layer) -> list[Value]:
    from dunnock.formats.tflite import importing as tflite  # It costs 80 ms, so only its users import it.

    module = tflite.read(layer["model_path"])
    graph = with_sizes(module.graph, module.default_sizes)
    ends = [*graph.inputs.values(), *graph.outputs.values()]
    if module.states or any(end.dtype != FLOAT32 or end.shape[:1] != (1,) or end.rank > 4 for end in ends):
        remedy = "give one whose inputs and outputs are float32, with a batch of 1 and at most four axes"
        raise unsupported("a backbone with variable tensors, or with such inputs and outputs,", remedy)
    wanted = [(1, 1, 1, *value.shape[1:])[-3:] for value in graph.inputs.values()]
    if wanted != [value.shape[1:] for value in layer.inputs]:
        raise layer.misfit(" and ".join(":".join(map(str, shape)) for shape in wanted))
    graph = vmap(graph, list(graph.inputs), layer.batch)
    arguments = {own: reshape(given, own.shape) for own, given in zip(graph.inputs.values(), layer.inputs)}
    # Its weights lose their names, since they are none of the model's.
    unnamed = {node: constant(node.op.data) for node in graph.nodes if isinstance(node.op, Constant)}
    copies = copied(graph.nodes, arguments | unnamed)
    return [reshape(copies[end], (layer.batch, *(1, 1, 1, *end.shape[1:])[-3:])) for end in graph.outputs.values()]
