"""The functions of layers, optimisers and schedulers."""

from __future__ import annotations

from dunnock.compat.codes import member
from dunnock.compat.ml_train.enums import LayerType, LrSchedulerType, OptimizerType
from dunnock.compat.ml_train.errors import c_function
from dunnock.compat.ml_train.handles import Layer, Optimizer, Scheduler, alive, free, taken
from dunnock.formats.nntrainer.description import OPTIMIZERS, SCHEDULES, new_layer, new_part
from dunnock.formats.nntrainer.properties import entries_of
from dunnock.ir.errors import error

_SPELLED_OTHERWISE = {
    LayerType.FC: "fully_connected",
    LayerType.BN: "batch_normalization",
    LayerType.ZONEOUTLSTMCELL: "zoneout_lstmcell",
    LayerType.CONV2D_TRANSPOSE: "conv2dtranspose",
    LayerType.SINE: "sin",
    LayerType.COSINE: "cos",
    LayerType.TANGENT: "tan",
    LayerType.NEG: "negative",
    LayerType.LOSS_MSE: "mse",
    LayerType.LOSS_CROSS_ENTROPY_SIGMOID: "cross_sigmoid",
    LayerType.LOSS_CROSS_ENTROPY_SOFTMAX: "cross_softmax",
}


def entries(properties: tuple[str | None, ...]) -> list[tuple[str, str]]:
    """A ported call may keep the None that ends the list in C."""
    return list(entries_of(properties[:-1] if properties[-1:] == (None,) else properties))


@c_function
def layer_create(type: int) -> Layer:
    kind = member(LayerType, type)
    return Layer(new_layer(_SPELLED_OTHERWISE.get(kind, kind.name.lower())))


@c_function
def layer_set_property(layer: Layer, *properties: str | None) -> None:
    part, changes = alive(layer, Layer).part, entries(properties)
    if layer.is_owned and dict(changes).get("name", part.name).lower() != part.name:
        raise error(f"the layer is in a model as {part.name!r}", "name it before adding it")
    part.properties.update(changes)


@c_function
def layer_destroy(layer: Layer) -> None:
    free(layer, Layer).destroy()


@c_function
def optimizer_create(type: int) -> Optimizer:
    return Optimizer(new_part(OPTIMIZERS, member(OptimizerType, type).name.lower()))


@c_function
def optimizer_set_property(optimizer: Optimizer, *properties: str | None) -> None:
    alive(optimizer, Optimizer).part.properties.update(entries(properties))


@c_function
def optimizer_set_lr_scheduler(optimizer: Optimizer, scheduler: Scheduler) -> None:
    replaced = alive(optimizer, Optimizer).scheduler
    optimizer.scheduler = taken(free(scheduler, Scheduler), replaced)


@c_function
def optimizer_destroy(optimizer: Optimizer) -> None:
    free(optimizer, Optimizer).destroy()


@c_function
def lr_scheduler_create(type: int) -> Scheduler:
    return Scheduler(new_part(SCHEDULES, member(LrSchedulerType, type).name.lower()))


@c_function
def lr_scheduler_set_property(scheduler: Scheduler, *properties: str | None) -> None:
    alive(scheduler, Scheduler).part.properties.update(entries(properties))


@c_function
def lr_scheduler_destroy(scheduler: Scheduler) -> None:
    free(scheduler, Scheduler).destroy()
