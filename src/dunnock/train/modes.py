"""The operators that behave differently in training."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field

import numpy as np

from dunnock.ir import dims
from dunnock.ir.graph import Graph, ancestry
from dunnock.ir.rules import Checker
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ir.values import Composite, Value, apply, cast, constant, extents, where
from dunnock.ops.composites.dropout import Dropout, UniformNoise
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.movement import along, reshape
from dunnock.ops.primitives.sources import Input, Iota
from dunnock.train.autodiff import CustomVjp
from dunnock.train.gradients import total

BATCH = "(batch)"
"""The name of the batch's dimension."""
_WORD = np.dtype(np.uint32)


@dataclass(frozen=True)
class Draw(Composite):
    """What a model's random operators take for the number of the run: another at every step, and 0 in evaluation."""

    def infer(self, check: Checker) -> TensorType:
        return TensorType(np.dtype(np.uint64), ())

    def decompose(self) -> Value:
        return constant(0, np.uint64)


@dataclass
class TrainingMode:
    outputs: dict[str, Value] = field(default_factory=dict)
    custom_vjps: dict[Value, CustomVjp] = field(default_factory=dict)
    statistics: dict[Value, Value] = field(default_factory=dict)
    """The new value of each running statistic."""
    mixes_samples: bool = False
    """Whether the result depends on which samples make up a batch."""


def uses_batch_statistics(node: Value) -> bool:
    return isinstance(node.op, BatchNorm) and all(isinstance(source.op, Input) for source in node.inputs[3:])


def _is_single(count: dims.Dim) -> Value | None:
    """None where a channel has several values even in a batch of one."""
    least = dims.substitute(count, {BATCH: 1})
    return None if isinstance(least, int) and least > 1 else extents((count,), ()) < 2


def _batch_norm(op: BatchNorm, inputs: tuple[Value, ...], mode: TrainingMode) -> Value:
    x = inputs[0]
    gain, bias = (along(cast(value, x.dtype), op.axis, x.rank) for value in inputs[1:3])
    axes = tuple(axis for axis in range(x.rank) if axis != op.axis)
    count = dims.product(x.shape[axis] for axis in axes)
    mean = total(x, axes) / count
    spread = OptimizationBarrier("variance")(x) - mean
    variance = total(spread * spread, axes) / count
    stored_variance = variance * count / dims.maximum(count - 1, 1) if op.stores_unbiased_variance else variance
    # One value has no variance, so such a batch is normalised by the stored statistics, and leaves them alone.
    is_single = _is_single(count)

    def unless_single(usual: Value, otherwise: Value | float) -> Value:
        return usual if is_single is None else where(is_single, otherwise, usual)

    for stored, seen in zip(inputs[3:], (mean, stored_variance)):
        old = mode.statistics.get(stored, stored)
        new = old * op.momentum + cast(reshape(seen, old.shape), old.dtype) * (1 - op.momentum)
        mode.statistics[stored] = unless_single(new, old)
    mean = unless_single(mean, along(cast(inputs[3], x.dtype), op.axis, x.rank))
    variance = unless_single(variance, along(cast(inputs[4], x.dtype), op.axis, x.rank))
    scale = 1 / apply("sqrt", variance + op.epsilon)
    scaled = (x - mean) * (scale * gain)

    def gradient(g: Value, index: int) -> Value:
        slope = total(g * (x - mean), axes) * scale
        if index == 1:
            return slope
        through_mean = unless_single(total(g, axes) / count, 0)
        through_variance = unless_single(slope * scale / count, 0)
        return (g - through_mean - (x - mean) * through_variance) * (scale * gain)

    mode.custom_vjps[scaled] = CustomVjp((x, gain), gradient)
    return scaled + bias


def _scramble(word: Value) -> Value:
    """Each bit of the result depends on every bit of `word`."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        word = apply("xor", word, word / 2**shift) * factor
    return apply("xor", word, word / 2**16)


def _uniform_noise(name: str, shape: dims.Shape, draw: Value) -> Value:
    """A hash of the place and the step, so the backward pass and a resumed run both find them again."""
    key = _scramble(cast(draw, _WORD) + constant(zlib.crc32(name.encode()), _WORD))
    places = reshape(cast(Iota(dims.product(shape))(), _WORD), shape)
    return cast(_scramble(_scramble(places) + key) / 2**8, FLOAT32) / 2**24


def _dropout(op: Dropout, x: Value, draw: Value) -> Value:
    return where(_uniform_noise(op.name, x.shape, draw) < op.rate, 0, x / (1 - op.rate))


def enter_training(graph: Graph, draw: Value) -> TrainingMode:
    """`draw` is an integer scalar that differs at every step."""
    mode = TrainingMode()

    def train(node: Value, copy: Value) -> Value | None:
        match op := node.op:
            case BatchNorm():
                result = _batch_norm(op, copy.inputs, mode)
            case Dropout():
                result = _dropout(op, copy.inputs[0], draw)
            case UniformNoise():
                result = cast(_uniform_noise(op.name, node.shape, draw), node.dtype)
            case Draw():
                result = cast(draw, node.dtype)
            case _:
                return None
        mode.mixes_samples = True
        for part in ancestry([result], stop=copy.inputs):
            part.origins = part.origins or node.origins
        return result

    mode.outputs = graph.mapped(train).outputs
    return mode
