"""The five kinds of handle, and who owns which."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from dunnock.formats.nntrainer.description import Description, Part
from dunnock.formats.nntrainer.properties import Properties
from dunnock.ir.errors import error
from dunnock.train.nntrainer.learner import Learner


class Handle:
    is_alive = True
    is_owned = False

    def owned(self) -> list[Handle | None]:
        return []

    def destroy(self) -> None:
        for each in self.owned():
            if each is not None:
                each.destroy()
        vars(self).clear()  # The caller may keep the handle, which must not keep the weights.
        self.is_alive = False


@dataclass(eq=False, repr=False)
class Layer(Handle):
    part: Part


@dataclass(eq=False, repr=False)
class Scheduler(Handle):
    part: Part


@dataclass(eq=False, repr=False)
class Optimizer(Handle):
    part: Part
    scheduler: Scheduler | None = None

    def owned(self) -> list[Handle | None]:
        return [self.scheduler]


@dataclass(eq=False)
class DataPart:
    """A file, whose path is among `properties`, or else a callback."""

    properties: Properties
    callback: Any = None
    user_data: Any = None


@dataclass(eq=False, repr=False)
class Dataset(Handle):
    parts: dict[str, DataPart] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Model(Handle):
    description: Description = field(default_factory=Description)
    layers: list[Layer] = field(default_factory=list)
    optimizer: Optimizer | None = None
    dataset: Dataset | None = None
    has_ini: bool = False
    first_weights: Path | None = None
    learner: Learner | None = None
    """Set by compiling."""

    def owned(self) -> list[Handle | None]:
        return [*self.layers, self.optimizer, self.dataset]

    def described(self) -> Description:
        """As its handles now stand."""
        description, parts = self.description, self.dataset.parts if self.dataset else {}
        description.layers = [layer.part for layer in self.layers]
        description.data = {name: part.properties for name, part in parts.items() if part.callback is None}
        if self.optimizer is not None:
            description.optimizer = self.optimizer.part
            description.schedule = self.optimizer.scheduler.part if self.optimizer.scheduler else None
        return description


H = TypeVar("H", bound=Handle)


def alive(handle: object, kind: type[H]) -> H:
    name = kind.__name__.lower()
    if not isinstance(handle, kind):
        raise error(f"a {type(handle).__name__} was given in place of the {name}", f"give the handle of the {name}")
    if not handle.is_alive:
        raise error(f"the {name} has been destroyed", "create another")
    return handle


def free(handle: object, kind: type[H]) -> H:
    if (checked := alive(handle, kind)).is_owned:
        raise error(f"the {kind.__name__.lower()} has an owner", "leave it to its owner, or create another")
    return checked


def taken(handle: H, replaced: Handle | None = None) -> H:
    """What it replaces is free again."""
    if replaced is not None:
        replaced.is_owned = False
    handle.is_owned = True
    return handle
