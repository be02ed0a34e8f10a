"""The memory of a program under construction, and when its steps touch it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dunnock.backends.lowering.views import Activation, Measured, Storage, View, Weight
from dunnock.backends.protocol import Buffer
from dunnock.backends.watching import StepInfo
from dunnock.ir.dims import Dim
from dunnock.ir.errors import Origin
from dunnock.ir.types import FLOAT32, Array, TensorType
from dunnock.ir.values import Label, Value
from dunnock.ops.composites.fused import COPY, Formula, flop_counter

_LEAST_SHARED_BYTES = 1 << 20


@dataclass(frozen=True)
class Epilogue:
    """Where a kernel's results go, and the formula on the way. `operands` have the shape of `result`."""

    result: View
    formula: Formula = COPY
    operands: tuple[View, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return (self.result, *self.operands)


@dataclass
class Slots:
    """Gives each view that a kernel uses its slot."""

    views: list[View] = field(default_factory=list)
    in_lockstep: list[int] = field(default_factory=list)
    """The slots of the result, and then of those whose every element is read before the same one is written."""

    def slot(self, view: View) -> int:
        self.views.append(view)
        return len(self.views) - 1


@dataclass(frozen=True)
class DebugTap:
    """A labelled tensor, which is whole once `steps` steps have run."""

    steps: int
    labels: tuple[Label, ...]
    view: View


class ProgramBuilder:
    """A back end adds its own list of steps, and `map`."""

    def __init__(self) -> None:
        self.origins: tuple[Origin, ...] = ()
        """Of the node that is being lowered."""
        self.infos: list[StepInfo] = []
        self.debug_taps: list[DebugTap] = []
        self._data: dict[Storage, Array] = {}
        self._packed: dict[object, View] = {}

    def map(self, epilogue: Epilogue) -> None:
        """Compute a formula that has no anchor."""
        raise NotImplementedError

    def allocate(self, type: TensorType) -> View:
        return View.whole(Activation(type.nbytes), type)

    def constant(self, data: Array) -> View:
        def fill(block: Array) -> None:
            block.view(data.dtype).reshape(data.shape)[...] = data

        is_shared = data.nbytes >= _LEAST_SHARED_BYTES and data.flags.c_contiguous and data.flags.aligned
        view = View.whole(Weight(data.nbytes, fill, data if is_shared else None), TensorType(data.dtype, data.shape))
        self._data[view.storage] = data
        return view

    def release(self) -> None:
        """Let go of the model's arrays, once all is lowered."""
        self._data.clear()

    def data_of(self, view: View) -> Array | None:
        """Of a whole constant."""
        data = self._data.get(view.storage)
        return (
            data if data is not None and view == View.whole(view.storage, TensorType(data.dtype, data.shape)) else None
        )

    def row_of(self, view: View) -> Array | None:
        """Where `view` repeats one adjacent row of a constant, that row."""
        data, start, count = self._data.get(view.storage), view.offset, view.shape[-1]
        is_repeated = all(extent == 1 or stride == 0 for extent, stride in zip(view.shape[:-1], view.strides))
        if data is None or data.dtype != view.dtype or not is_repeated or view.strides[-1] != 1:
            return None
        return data.flat[start : start + count] if isinstance(start, int) and isinstance(count, int) else None

    def packed(self, source: View, layout: object, shape: tuple[int, ...], fill: Callable[[Array], None]) -> View:
        """A constant in a kernel's own `layout`. `fill` writes it into zeroed 32-bit words of `shape`."""
        if (source, layout) not in self._packed:
            storage = Weight(
                int(np.prod(shape)) * FLOAT32.itemsize, lambda block: fill(block.view(FLOAT32).reshape(shape))
            )
            self._packed[source, layout] = View.whole(storage, TensorType(FLOAT32, shape))
        return self._packed[source, layout]

    def note(self, node: Value, view: View, first_step: int) -> None:
        """The steps from `first_step` on have put `node` in `view`. The last of them does its arithmetic."""
        if len(self.infos) > first_step:
            self.infos[-1] = replace(self.infos[-1], flops=flop_counter(node))
        if node.labels and not isinstance(view.storage, Weight | Measured):
            self.debug_taps.append(DebugTap(len(self.infos), node.labels, view))

    def touch(self, kernel: str, operands: Slots) -> View:
        """Note that a new step uses these. Gives its result."""
        now = len(self.infos)
        self.infos.append(StepInfo(kernel, self.origins))
        result = operands.views[operands.in_lockstep[0]]
        for storage in (view.storage for view in operands.views):
            if isinstance(storage, Activation):
                storage.buffer = storage.buffer or Buffer(storage.size, now, now)
                storage.buffer.last = now
        if (written := _whole_buffer(result)) is not None:
            written.overwrites.extend(_overwritable(operands, result))
        return result

    def copy(self, source: View, destination: View) -> None:
        if not source.coincides(destination):
            self.map(Epilogue(as_bits(destination), COPY, (as_bits(source.broadcast(destination.shape)),)))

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


def as_bits(view: View) -> View:
    """Moving elements needs only their width, so one kernel serves every type."""
    return replace(view, dtype=np.dtype(f"u{view.dtype.itemsize}"))


def _whole_buffer(view: View) -> Buffer | None:
    storage = view.storage
    if isinstance(storage, Activation) and view.is_dense and view.type.nbytes == storage.size:
        return storage.buffer
    return None


def _overwritable(operands: Slots, result: View) -> Iterator[Buffer]:
    for slot in operands.in_lockstep[1:]:
        view = operands.views[slot]
        uses = [(place, other) for place, other in enumerate(operands.views) if other.storage is view.storage]
        is_safe = all(place in operands.in_lockstep and other.coincides(view) for place, other in uses)
        if is_safe and view.type.nbytes == result.type.nbytes and (buffer := _whole_buffer(view)) is not None:
            yield buffer
