"""A model as an INI file, or a program's calls, describe it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dunnock.formats.nntrainer import properties as p
from dunnock.formats.nntrainer.layers import layer_type
from dunnock.formats.nntrainer.properties import REQUIRED, Properties, Schema
from dunnock.ir.errors import Origin, error, quoted

RUN_KEYS: Schema = {
    "batch_size": (p.count, 1),
    "epochs": (p.count, 1),
    "save_path": (p.path, None),
    "save_best_path": (p.path, None),
    "continue_train": (p.flag, False),
    "memory_optimization": (p.flag, True),
    "model_tensor_type": (p.one_of("fp32-fp32", because="other precisions are not supported"), None),
    **dict.fromkeys(("fsu", "memory_swap"), (p.flag, False)),
    **{f"{name}_path": (p.path, None) for name in ("fsu", "memory_swap")},
    **{f"{name}_lookahead": (p.whole(0), 0) for name in ("fsu", "memory_swap")},
}
MODEL_KEYS: Schema = {
    **RUN_KEYS,
    "loss": (p.one_of("mse", "cross", "none"), "none"),
    "input_layers": (p.several(p.port), None),
    "label_layers": (p.several(p.port), None),
    "clip_grad_by_norm": (p.positive, None),
    "loss_scale": (p.positive, 1.0),
    "tensor_format": (p.one_of("nchw", because="other layouts are not supported"), None),
}

DECAY_KEYS: Schema = {"decay_rate": (p.amount, None), "decay_steps": (p.count, None)}
_ADAM: Schema = {
    "learning_rate": (p.amount, 0.001),
    "beta1": (p.proper_fraction, 0.9),
    "beta2": (p.proper_fraction, 0.999),
    "epsilon": (p.amount, 1e-7),
    "torch_ref": (p.flag, False),
    **DECAY_KEYS,
}
OPTIMIZERS: dict[str, Schema] = {
    "sgd": {"learning_rate": (p.amount, 0.0001), **DECAY_KEYS},
    "adam": _ADAM,
    "adamw": {**_ADAM, "epsilon": (p.amount, 1e-8), "weight_decay": (p.amount, 0.0)},
}

_RANGE: Schema = {
    "max_learning_rate": (p.amount, REQUIRED),
    "min_learning_rate": (p.amount, REQUIRED),
    "decay_steps": (p.count, REQUIRED),
}
SCHEDULES: dict[str, Schema] = {
    "constant": {"learning_rate": (p.amount, REQUIRED)},
    "exponential": {
        "learning_rate": (p.amount, REQUIRED),
        "decay_rate": (p.amount, REQUIRED),
        "decay_steps": (p.count, REQUIRED),
    },
    "step": {"learning_rate": (p.several(p.amount), REQUIRED), "iteration": (p.several(p.whole(0)), REQUIRED)},
    "cosine": _RANGE,
    "linear": _RANGE,
}

DATA_PARTS = ("train", "valid", "test")
DATA_KEYS: Schema = {"path": (p.path, REQUIRED), "buffer_size": (p.count, 1)}


@dataclass(eq=False)
class Part:
    """A layer, an optimiser or a schedule."""

    type: str
    properties: Properties

    @property
    def name(self) -> str:
        return str(self.properties["name"])

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.type)


def new_layer(type: str, entries: Iterable[tuple[str, str]] = ()) -> Part:
    return Part(type, Properties(layer_type(type).schema, entries))


def new_part(schemas: dict[str, Schema], type: str, entries: Iterable[tuple[str, str]] = ()) -> Part:
    if type not in schemas:
        raise error(f"there is no type {type!r}", f"choose one of {quoted(schemas)}")
    return Part(type, Properties(schemas[type], entries))


@dataclass
class Description:
    settings: Properties = field(default_factory=lambda: Properties(MODEL_KEYS))
    layers: list[Part] = field(default_factory=list)
    optimizer: Part | None = None
    schedule: Part | None = None
    data: dict[str, Properties] = field(default_factory=dict)
    """By the names in `DATA_PARTS`."""
    ignored: tuple[str, ...] = ()
    """The optimiser's keys that stand in [Model] with no `optimizer` beside them."""
    backbones: list[Path] = field(default_factory=list, compare=False)
    """The INI files whose layers were spliced in."""
