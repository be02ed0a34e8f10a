"""A loss that the user writes with a `GraphBuilder`, over any of the outputs and labels of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import numpy as np
import numpy.typing as npt

from dunnock.api.builder import GraphBuilder
from dunnock.api.builder.tensor import Tensor, draft_of, value_of
from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.errors import DunnockError, error, quoted
from dunnock.ir.graph import Graph, ancestry, copied
from dunnock.ir.types import FLOAT32, Array, TensorType, kind_of
from dunnock.ir.values import Value, cast
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import mean
from dunnock.ops.primitives.sources import Input
from dunnock.train.labels import as_numbers
from dunnock.train.mixing import mixes_samples
from dunnock.train.modes import BATCH
from dunnock.train.step import Data, Objective
from dunnock.train.uses import descendants, is_float
from dunnock.train.variables import Variable

LossFunction: TypeAlias = Callable[[GraphBuilder, dict[str, Tensor], dict[str, Tensor]], Tensor]
LabelTypes: TypeAlias = Mapping[str, tuple[npt.DTypeLike, Sequence[int | str | None]]]
_EXAMPLE = "write it as labels={'mask': (np.float32, (64, 64))}, with the type and shape of one sample's"


def label_key(name: str) -> str:
    """Apart from the names of the model's inputs."""
    return f"(label) {name}"


class _Tensors(dict[str, Tensor]):
    def __init__(self, kind: str, refusals: Mapping[str, DunnockError]) -> None:
        self._kind, self._refusals = kind, refusals

    def __missing__(self, name: str) -> NoReturn:
        if name in self._refusals:
            raise self._refusals[name]
        remedy = f"choose among {quoted(self)}" if self else f"declare it: {_EXAMPLE}"
        raise error(f"the loss reads the {self._kind} {name!r}, but there is none of that name", remedy)


def _label_inputs(g: GraphBuilder, types: LabelTypes) -> dict[str, Tensor]:
    if not isinstance(types, Mapping):
        raise error(f"labels is {types!r}", _EXAMPLE)
    tensors = _Tensors("label", {})
    for name, pair in types.items():
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[1], tuple | list)):
            raise error(f"the label {name!r} is declared as {pair!r}", _EXAMPLE)
        tensors[name] = g.input(label_key(name), pair[0], (BATCH, *pair[1]))
        if kind_of(tensors[name].dtype) not in "biuf":
            raise error(f"the label {name!r} is declared as {tensors[name].dtype}", "declare a type of number")
    return tensors


@dataclass(frozen=True)
class OwnLoss:
    """`losses` has a row for each sample. It is made from `labels`, and stand-ins for the `outputs` it reads."""

    name: str
    losses: Value
    outputs: dict[str, Value]
    labels: dict[str, Value]

    @staticmethod
    def traced(function: LossFunction, outputs: Mapping[str, TensorType | DunnockError], labels: LabelTypes) -> OwnLoss:
        """An output that cannot be batched comes as the reason, which is raised if the loss reads it."""
        g, name = GraphBuilder(), getattr(function, "__name__", type(function).__name__)
        given = _label_inputs(g, labels)
        tensors = _Tensors("output", {key: each for key, each in outputs.items() if isinstance(each, DunnockError)})
        for key, each in outputs.items():
            if isinstance(each, TensorType):
                g._draft.made.add(value := Input(key, each)())
                tensors[key] = Tensor(g._draft, value, None, key)
        stand_ins, label_inputs = ({key: value_of(x) for key, x in each.items()} for each in (tensors, given))
        result = function(g, tensors, given)
        if not isinstance(result, Tensor) or draft_of(result) is not g._draft:
            raise error(f"the loss {name!r} gave {result!r}", "return a tensor that its builder made")
        losses = value_of(result)
        if losses.shape[:1] != (dims.symbol(BATCH),) or not is_float(losses):
            remedy = (
                "give a float for each sample: reduce over every axis but the first, and the trainer takes the mean"
            )
            raise error(f"the loss {name!r} gave {losses.type}", remedy)
        nodes = set(ancestry([losses]))
        if not (read := {key: value for key, value in stand_ins.items() if value in nodes}):
            raise error(f"the loss {name!r} reads no output of the model", f"compute it from {quoted(stand_ins)}")
        if others := [
            node.op.name
            for node in nodes
            if isinstance(node.op, Input) and node not in {*read.values(), *label_inputs.values()}
        ]:
            raise error(f"the loss {name!r} adds the input {quoted(others)}", f"declare it as a label: {_EXAMPLE}")
        return OwnLoss(name, losses, read, label_inputs)

    @property
    def types(self) -> dict[str, TensorType]:
        return {name: value.type for name, value in self.labels.items()}

    def objective(self, graph: Graph, inputs: Sequence[str], variables: Sequence[Variable]) -> Objective:
        """`graph` gives the `outputs`."""
        nodes = ancestry([self.losses])
        ends = {value: reshape(graph.outputs[name], value.shape) for name, value in self.outputs.items()}
        losses = cast(copied(nodes, ends)[self.losses], FLOAT32)
        data = {name: graph.inputs[name] for name in inputs} | {label_key(n): x for n, x in self.labels.items()}
        own = descendants(nodes, [*self.outputs.values(), *self.labels.values()])
        return Objective(
            Graph(data | graph.inputs, {"losses": losses}),
            tuple(data),
            tuple(variables),
            lambda outputs: (reshape(mean(outputs["losses"], range(losses.rank)), ()), {}),
            report=lambda _: {},
            mixes_samples=any(mixes_samples(node) for node in nodes if node in own or node.inputs == ()),
        )

    def count_right(self, reported: Data, data: Data) -> None:
        """It has no accuracy."""

    def checked(self, labels: Any, sizes: Sizes, samples: Sequence[int]) -> dict[str, Array]:
        """One label may come bare. With none declared, whatever is given is passed over."""
        if not isinstance(labels, Mapping) and len(self.labels) <= 1:
            labels = dict.fromkeys(self.labels, labels)
        if not isinstance(labels, Mapping) or labels.keys() != self.labels.keys():
            given = f"the labels {quoted(labels)}" if isinstance(labels, Mapping) else "labels that are no dict"
            raise error(f"sample {samples[0]} has {given}", f"give a dict with the keys {quoted(self.labels)}")
        return {label_key(name): self._converted(name, labels[name], sizes, samples) for name in self.labels}

    def _converted(self, name: str, label: Any, sizes: Sizes, samples: Sequence[int]) -> Array:
        type = self.labels[name].type
        given = as_numbers(label, f"the labels {name!r}", f"give an array of {type.dtype}")
        wanted = [dims.substitute(extent, sizes.symbols) for extent in type.shape]
        if given.ndim != type.rank or any(isinstance(n, int) and n != m for n, m in zip(wanted, given.shape)):
            cause = f"the label {name!r} has the shape {list(given.shape)}, in the batch of sample {samples[0]}"
            raise error(
                cause, f"give each sample's the shape {wanted[1:]}, as labels= declares, and so a batch's {wanted}"
            )
        with np.errstate(all="ignore"):
            converted = given.astype(type.dtype, order="C")
        is_kept = np.isfinite(converted) if kind_of(type.dtype) == "f" else converted == given
        if not is_kept.all():
            place = tuple(np.argwhere(~is_kept)[0])
            cause = f"the label {name!r} of sample {samples[place[0]]} holds {given[place]}"
            raise error(cause, f"give finite numbers that {type.dtype} can hold")
        return converted
