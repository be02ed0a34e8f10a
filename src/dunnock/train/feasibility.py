"""Whether a model could be trained, before a loss, a batch or an optimiser is chosen."""

from __future__ import annotations

from dunnock.formats.imported import Imported
from dunnock.ir.errors import error
from dunnock.ir.graph import Graph, with_sizes
from dunnock.ir.types import FLOAT32, INT64, TensorType
from dunnock.ops.elementwise import cast
from dunnock.ops.reduction import reduce_all
from dunnock.ops.sources import Input
from dunnock.runtime.binding import ShapesByName, signature_of
from dunnock.train.autodiff import differentiate
from dunnock.train.step import forward_in_training
from dunnock.train.variables import lift_variables


def check_gradients(imported: Imported, shapes: ShapesByName | None) -> None:
    """Of the sum of its float outputs, for the weights that train by default."""
    outputs = {name: value for name, value in imported.outputs.items() if value.dtype.kind == "f"}
    graph, variables = lift_variables(Graph(imported.graph.inputs, outputs), imported.weights, None)
    if not variables:
        raise error("no float output depends on a float weight", "give the model a new head, or train the float model")
    graph = with_sizes(graph, imported.default_sizes | signature_of(imported).check_shapes(shapes))
    mode = forward_in_training(graph, Input("draw", TensorType(INT64, ()))())
    first, *others = (cast(reduce_all("add", x), FLOAT32) for x in mode.outputs.values())
    trained = {graph.inputs[f"weight {variable.name}"] for variable in variables if not variable.is_statistic}
    differentiate(sum(others, first), trained, mode.shortcuts)
