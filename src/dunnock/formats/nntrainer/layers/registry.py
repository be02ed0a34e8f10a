"""The table of layer types, and what a type's function is given."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers.activations import ACTIVATIONS
from dunnock.formats.nntrainer.properties import Properties, Schema
from dunnock.formats.nntrainer.weights import INITIALIZERS, Weight
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.errors import DunnockError, error
from dunnock.ir.values import Value
from dunnock.ops.composites.dropout import UniformNoise, dropped

activation, initializer = p.one_of(*ACTIVATIONS), p.one_of(*INITIALIZERS)
FLOAT_TYPE = p.one_of("fp32", because="other precisions are not supported"), None
MANY = p.LARGEST_COUNT

_COMMON: Schema = {
    "name": (p.layer_name, ""),
    "input_layers": (p.several(p.port), None),
    "input_shape": (p.several(p.shape), None),
    "activation": (activation, "none"),
    "flatten": (p.flag, False),
    "trainable": (p.flag, True),
    "distribute": (p.flag, False),
    "shared_from": (p.layer_name, None),
    "clip_grad_by_norm": (p.positive, None),
    "loss_scale": (p.positive, 1.0),
    "packed": (p.flag, True),
    "weight_dtype": FLOAT_TYPE,
    "engine": (p.one_of("cpu", "gpu", "qnn"), "cpu"),
}
DECAYS: Schema = {"weight_decay": (p.amount, 0.0), "bias_decay": (p.amount, 0.0)}
WEIGHTED: Schema = {
    "weight_initializer": (initializer, "xavier_uniform"),
    "bias_initializer": (initializer, "zeros"),
    "disable_bias": (p.flag, False),
    "weight_regularizer": (p.one_of("none", "l2norm"), "none"),
    "weight_regularizer_constant": (p.amount, 1.0),
    "print": (p.flag, False),
    **DECAYS,
}


@dataclass(frozen=True)
class Layer:
    """`read` holds the numbers of the outputs that other layers read. Weights are asked for in the file's order."""

    name: str
    properties: Properties
    inputs: list[Value]
    batch: Dim
    read: Collection[int]
    declare: Callable[[Weight], Value]

    def __getitem__(self, key: str) -> Any:
        return self.properties[key]

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def weight(self, name: str, used_shape: Shape, **changes: Any) -> Value:
        """In the file it has `used_shape` aligned to the right, unless `changes` gives a shape."""
        penalty = self["weight_regularizer_constant"] if self["weight_regularizer"] == "l2norm" else 0.0
        usual = {"initializer": self["weight_initializer"], "decay": self["weight_decay"], "regularizer": penalty}
        return self.parameter(name, used_shape, **(usual | changes))

    def bias(self, name: str, size: Dim, **changes: Any) -> Value:
        usual = {"initializer": self["bias_initializer"], "decay": self["bias_decay"]}
        return self.parameter(name, (size,), **(usual | changes))

    def biased(self, x: Value, name: str = "bias", **changes: Any) -> Value:
        return x if self["disable_bias"] else x + self.bias(name, x.shape[-1], **changes)

    def parameter(self, name: str, used_shape: Shape, **fields: Any) -> Value:
        usual: dict[str, Any] = {"shape": (1, 1, 1, *used_shape)[-4:], "used_shape": used_shape, "is_trained": True}
        return self.declare(Weight(name=name, **(usual | fields)))

    def statistic(self, name: str, used_shape: Shape, **fields: Any) -> Value:
        return self.parameter(name, used_shape, is_trained=False, is_statistic=True, **fields)

    def uniform_noise(self, shape: Shape, purpose: str) -> Value:
        return UniformNoise(shape, f"{self.name} {purpose}")(self.x)

    def dropout(self, x: Value, purpose: str = "") -> Value:
        return dropped(x, self["dropout_rate"], f"{self.name} {purpose}")

    def misfit(self, needs: str) -> DunnockError:
        shapes = " and ".join(":".join(map(str, value.shape[1:])) for value in self.inputs)
        return error(f"it needs {needs}, but reads {shapes}", "correct its keys, or the layers before it")


Build: TypeAlias = Callable[[Layer], Value | list[Value]]
B = TypeVar("B", bound=Build)


@dataclass(frozen=True)
class LayerType:
    schema: Schema
    build: Build
    least_inputs: int
    most_inputs: int
    has_label: bool


LAYER_TYPES: dict[str, LayerType] = {}


def builds(
    name: str, keys: Schema | None = None, *, inputs: tuple[int, int] = (1, 1), has_label: bool = False
) -> Callable[[B], B]:
    def register(build: B) -> B:
        LAYER_TYPES[name] = LayerType({**_COMMON, **(keys or {})}, build, *inputs, has_label)
        return build

    return register


def layer_type(name: str) -> LayerType:
    if name not in LAYER_TYPES:
        remedy = "write 'multiout'" if name == "output" else f"the nearest types are {p.nearest(name, LAYER_TYPES)}"
        raise error(f"there is no type of layer called {name!r}", remedy)
    return LAYER_TYPES[name]
