"""From a parsed ONNX model to a graph, gathering every problem on the way."""

from __future__ import annotations

from collections import Counter

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from dunnock.formats.imported import Imported
from dunnock.formats.onnx.converters import DOMAINS, STANDARD_DOMAINS, convert
from dunnock.formats.onnx.node import Node
from dunnock.formats.onnx.quantized_ends import mark_quantized_ends
from dunnock.formats.onnx.signature import InputTypes
from dunnock.formats.onnx.tensors import TensorReader, dtype_of
from dunnock.formats.onnx.wire import Parsed
from dunnock.formats.onnx.wiring import Wiring, origin_of
from dunnock.formats.problems import gathering, unsupported
from dunnock.ir.errors import DunnockError, Problem, error, raise_any
from dunnock.ir.graph import Graph, Value, ancestry
from dunnock.ops.known import KnownValues
from dunnock.ops.sources import Constant, Input

OPSETS = range(7, 30)


def import_model(parsed: Parsed, tensors: TensorReader) -> Imported:
    model = parsed.model
    counts = Counter(node.op_type for node in model.graph.node)
    if model.functions:
        model = _inline_functions(model)
    importer = _Importer(model, parsed.raw_weights, tensors)
    graph = mark_quantized_ends(importer.build())
    weights = {
        name: value.op.data
        for name, value in importer.values.items()
        if isinstance(value.op, Constant) and value.op.name == name
    }
    return Imported(graph, weights, dict(counts))


def _inline_functions(model: ModelProto) -> ModelProto:
    from onnx import checker, inliner

    try:
        return inliner.inline_local_functions(model)
    except (RuntimeError, ValueError, checker.ValidationError) as failure:
        raise error(
            f"the model's own functions cannot be expanded ({failure})", "export the model without functions"
        ) from None


class _Importer:
    """A name whose source failed is absent from `values`, and nodes that read it are passed over in silence."""

    def __init__(self, model: ModelProto, raw_weights: dict[str, bytes], tensors: TensorReader) -> None:
        self.values: dict[str, Value] = {}
        self._graph: GraphProto = model.graph
        self._opset = max(
            (entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=None
        )
        self._raw_weights = raw_weights
        self._tensors = tensors
        self._wiring = Wiring(self._graph)
        self._problems: list[Problem] = list(self._wiring.problems)
        self._known = KnownValues()
        self._made: set[Value] = set()

    def build(self) -> Graph:
        with gathering(self._problems):
            self._check_opset()
        self._add_weights()
        inputs = self._add_inputs()
        self._made.update(self.values.values())
        for node in self._wiring.nodes:
            with gathering(self._problems, origin_of(node)):
                self._convert(node)
        self._check_outputs()
        raise_any(self._problems)
        return Graph(inputs, {info.name: self.values[info.name] for info in self._graph.output})

    def _check_opset(self) -> None:
        remedy = f"export the model, or convert it with onnx.version_converter, to opset {OPSETS[0]} to {OPSETS[-1]}"
        if self._opset is None:
            raise error("the model names no version of the standard operators", remedy)
        if self._opset not in OPSETS:
            raise unsupported(f"opset {self._opset}", remedy)

    def _add_weights(self) -> None:
        for tensor in self._graph.initializer:
            try:
                data = self._tensors(tensor, tensor.name, self._raw_weights.get(tensor.name))
                self.values[tensor.name] = Constant(data, tensor.name)()
            except DunnockError as failure:
                if tensor.name in self._wiring.needed:
                    self._problems.extend(failure.problems)
        for sparse in self._graph.sparse_initializer:
            if sparse.values.name in self._wiring.needed:
                self._problems.extend(
                    unsupported(f"the sparse weight {sparse.values.name!r}", "store it dense").problems
                )

    def _add_inputs(self) -> dict[str, Value]:
        weights = {tensor.name for tensor in self._graph.initializer}
        type_of = InputTypes(self._graph.input)
        inputs = {}
        for info in self._graph.input:
            if info.name not in weights:
                with gathering(self._problems):
                    inputs[info.name] = self.values[info.name] = Input(info.name, type_of(info))()
        return inputs

    def _convert(self, proto: NodeProto) -> None:
        is_known = proto.op_type in DOMAINS.get(proto.domain, ())
        if not is_known and proto.domain not in STANDARD_DOMAINS:
            raise unsupported(
                f"this operator of the domain {proto.domain!r}",
                "export the model with standard ONNX operators only, before any runtime optimises it",
            )
        if not is_known:
            raise unsupported("this operator", "export the model without it; docs/operators.md lists those that are")
        if (
            self._opset is None
            or self._opset not in OPSETS
            or any(name and name not in self.values for name in proto.input)
        ):
            return
        inputs = [self.values[name] if name else None for name in proto.input]
        results = convert(Node(proto, inputs, self._opset, self._known, self._tensors))
        for name in proto.output[len(results) :]:
            if name in self._wiring.needed:
                raise unsupported(f"its extra output {name!r}")
        origins = (origin_of(proto),)
        for value in ancestry(results, stop=self._made):
            value.origins = origins
            self._made.add(value)
        for name, value in zip(proto.output, results):
            self.values.setdefault(name, value)

    def _check_outputs(self) -> None:
        for info in self._graph.output:
            code, value = info.type.tensor_type.elem_type, self.values.get(info.name)
            if value is None or code == TensorProto.UNDEFINED:
                continue
            with gathering(self._problems):
                if (declared := dtype_of(code, f"the output {info.name!r}")) != value.dtype:
                    raise error(
                        f"the output {info.name!r} is declared as {declared}, but is computed as {value.dtype}",
                        "correct the output's type in the model, or export the model again",
                        value.origin,
                    )
