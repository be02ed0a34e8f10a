"""The list of steps under construction, and the lifetimes of the memory that they touch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.cpu.kernels.elementwise import MapKernel
from dunnock.backends.cpu.kernels.output import Output
from dunnock.backends.cpu.lowering.views import Activation, View, Weight
from dunnock.backends.cpu.target import VectorUnit
from dunnock.backends.protocol import Buffer
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Shape
from dunnock.ir.errors import Origin
from dunnock.ir.types import FLOAT32, Array, DType, TensorType
from dunnock.ops.fused import COPY, Formula

_LEAST_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Sink:
    """Where a kernel's results go, and the formula on the way. `operands` have the shape of `result`."""

    result: View
    formula: Formula = COPY
    operands: tuple[View, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return (self.result, *self.operands)


@dataclass
class Operands:
    """Gives each view that a kernel uses its slot."""

    views: list[View] = field(default_factory=list)
    in_lockstep: list[int] = field(default_factory=list)
    """The slots of the result, and then of those whose every element is read before the same one is written."""

    def slot(self, view: View) -> int:
        self.views.append(view)
        return len(self.views) - 1

    def access(self, view: View, split: int) -> Access:
        """The axes before `split` are rows, and the rest columns."""
        assert view.is_matrix(split)
        return Access(self.slot(view), view.dtype, view.axes(0, split), view.axes(split).split_last()[2])

    def output(self, sink: Sink, split: int) -> Output:
        result, *operands = (self.access(view, split) for view in sink.views)
        self.in_lockstep = [access.slot for access in (result, *operands)]
        return Output(sink.formula, result, tuple(operands))


@dataclass(frozen=True)
class Step:
    kernel: Kernel
    operands: list[View]
    elements: Dim
    """That it writes. A step with none is not run."""
    origin: Origin | None


class Steps:
    def __init__(self, unit: VectorUnit, threads: int) -> None:
        self.unit, self.threads = unit, threads
        self.steps: list[Step] = []
        self.origin: Origin | None = None
        """Of the node that is being lowered."""
        self._data: dict[View, Array] = {}
        self._packed: dict[object, View] = {}

    def allocate(self, type: TensorType) -> View:
        return View.whole(Activation(type.nbytes), type)

    def constant(self, data: Array) -> View:
        def fill(block: Array) -> None:
            block.view(data.dtype).reshape(data.shape)[...] = data

        is_shared = data.nbytes >= _LEAST_SHARED_BYTES and data.flags.c_contiguous and data.flags.aligned
        view = View.whole(Weight(data.nbytes, fill, data if is_shared else None), TensorType(data.dtype, data.shape))
        self._data[view] = data
        return view

    def data_of(self, view: View) -> Array | None:
        return self._data.get(view)

    def packed(self, source: View, layout: object, shape: tuple[int, ...], fill: Callable[[Array], None]) -> View:
        """A constant in a kernel's own `layout`. `fill` writes it into zeroed 32-bit words of `shape`."""
        if (source, layout) not in self._packed:
            storage = Weight(
                int(np.prod(shape)) * FLOAT32.itemsize, lambda block: fill(block.view(FLOAT32).reshape(shape))
            )
            self._packed[source, layout] = View.whole(storage, TensorType(FLOAT32, shape))
        return self._packed[source, layout]

    def add(self, kernel: Kernel, operands: Operands, elements: Dim | None = None) -> None:
        result, now = operands.views[operands.in_lockstep[0]], len(self.steps)
        for storage in (view.storage for view in operands.views):
            if isinstance(storage, Activation):
                storage.buffer = storage.buffer or Buffer(storage.size, now, now)
                storage.buffer.last = now
        if (written := _whole_buffer(result)) is not None:
            written.overwrites.extend(_overwritable(operands, result))
        self.steps.append(Step(kernel, operands.views, result.type.size if elements is None else elements, self.origin))

    def map(self, sink: Sink) -> None:
        """Compute a formula that has no anchor. Its columns are as many of the last axes as can be walked as one."""
        shape, operands = sink.result.shape, Operands()
        split = next(split for split in range(len(shape) + 1) if all(view.is_matrix(split) for view in sink.views))
        self.add(MapKernel(*matrix_shape(shape, split), operands.output(sink, split)), operands)

    def copy(self, source: View, destination: View) -> None:
        if not source.coincides(destination):
            self.map(Sink(as_bits(destination), COPY, (as_bits(source.broadcast(destination.shape)),)))

    def dense(self, view: View) -> View:
        return view if view.is_dense else self.duplicate(view)

    def duplicate(self, view: View) -> View:
        fresh = self.allocate(view.type)
        self.copy(view, fresh)
        return fresh

    def with_adjacent_columns(self, view: View) -> View:
        if view.shape[-1] == 1:
            return replace(view, strides=(*view.strides[:-1], 1))
        return view if view.strides[-1] == 1 else self.dense(view)

    def pad(self, source: View, fill: View, before: Sequence[Dim], destination: View) -> None:
        inner = destination
        for axis, (start, extent) in enumerate(zip(before, source.shape)):
            for edge, count in ((0, start), (start + extent, inner.shape[axis] - start - extent)):
                if count != 0:
                    self.copy(fill, inner.narrow(axis, edge, count))
            inner = inner.narrow(axis, start, extent)
        self.copy(source, inner)

    @contextlib.contextmanager
    def as_matrix(self, sink: Sink, split: int, computed: DType) -> Iterator[Sink]:
        """`sink`, if its axes from `split` on can be walked as one. Otherwise the formula becomes a step of its own."""
        if all(view.is_matrix(split) for view in sink.views):
            yield sink
        else:
            between = self.allocate(TensorType(computed, sink.result.shape))
            yield Sink(between)
            self.map(replace(sink, operands=(between, *sink.operands)))


def matrix_shape(shape: Shape, split: int) -> tuple[Dim, Dim]:
    return dims.product(shape[:split]), dims.product(shape[split:])


def as_bits(view: View) -> View:
    """Moving elements needs only their width, so one kernel serves every type."""
    return replace(view, dtype=np.dtype(f"u{view.dtype.itemsize}"))


def _whole_buffer(view: View) -> Buffer | None:
    storage = view.storage
    if isinstance(storage, Activation) and view.is_dense and view.type.nbytes == storage.size:
        return storage.buffer
    return None


def _overwritable(operands: Operands, result: View) -> Iterator[Buffer]:
    for slot in operands.in_lockstep[1:]:
        view = operands.views[slot]
        uses = [(place, other) for place, other in enumerate(operands.views) if other.storage is view.storage]
        is_safe = all(place in operands.in_lockstep and other.coincides(view) for place, other in uses)
        if is_safe and view.type.nbytes == result.type.nbytes and (buffer := _whole_buffer(view)) is not None:
            yield buffer
