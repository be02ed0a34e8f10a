"""Runs an INI's layers forward and backward, as a training step does."""

import numpy as np

from dunnock.api.model import Model
from dunnock.formats.nntrainer.network import build_network
from dunnock.formats.nntrainer.reader import read_description
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.values import constant
from dunnock.ops.composites.dropout import Dropout, UniformNoise
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input
from dunnock.passes.pipeline import optimize
from dunnock.train.autodiff import differentiate
from dunnock.train.modes import TrainingMode, enter_training, uses_batch_statistics
from dunnock.train.unrolling import unroll_recurrences


class Differentiated:
    """Gives the outputs, the new statistics, and the gradients of the outputs' sum weighted by `incoming`."""

    def __init__(self, path, backend="cpu", training=True):
        self.network = network = build_network(read_description(path), "batch")
        self.weights = {weight.name: weight for weight in network.weights}
        inputs = network.inputs | {weight.name: value for weight, value in network.weights.items()}
        graph = optimize(
            unroll_recurrences(Graph({f"weight {name}": value for name, value in inputs.items()}, network.outputs)),
            lambda node: training and (isinstance(node.op, UniformNoise | Dropout) or uses_batch_statistics(node)),
        )
        mode = enter_training(graph, constant(0, np.dtype(np.int64))) if training else TrainingMode(graph.outputs)
        incoming = {f"incoming {name}": Input(f"incoming {name}", y.type)() for name, y in mode.outputs.items()}
        sums = [reshape(reduce("add", y * g, range(4)), ()) for y, g in zip(mode.outputs.values(), incoming.values())]
        found = differentiate(sum(sums[1:], sums[0]), list(inputs.values()), mode.custom_vjps)
        outputs = {f"output {number}": value for number, value in enumerate(mode.outputs.values())}
        outputs |= {f"gradient {name}": found[value] for name, value in inputs.items() if value in found}
        outputs |= {f"new {name}": mode.statistics[v] for name, v in inputs.items() if v in mode.statistics}
        self.shapes = {name: network.sizes.shape(value.shape) for name, value in (inputs | incoming).items()}
        self.run = Model(Module(Graph(inputs | incoming, outputs), {}, {})).compile(backends=[backend]).run
