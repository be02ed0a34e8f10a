"""Finds the `Recurrence` that repeats one step, given as an ordinary graph."""

from __future__ import annotations

from collections.abc import Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Dim
from dunnock.ir.graph import ancestry
from dunnock.ir.types import is_half
from dunnock.ir.values import Composite, Constant, Pointwise, Value, constant
from dunnock.ops.composites.dropout import Dropout, UniformNoise
from dunnock.ops.composites.fused import Call, Formula, Literal, Read
from dunnock.ops.composites.normalization import Standardize
from dunnock.ops.constant_folding import ConstantFolder
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Reshape, Slice, broadcast_to, reshape, resized
from dunnock.ops.primitives.recurrence import Phase, Recurrence, Update


class _UnfitError(Exception):
    """The step does something that a `Recurrence` cannot."""


def _require(holds: object) -> None:
    if not holds:
        raise _UnfitError


def _width(x: Value) -> int:
    if not x.rank or not isinstance(width := x.shape[-1], int) or not width:
        raise _UnfitError
    return width


def is_zero(x: Value) -> bool:
    """Whether it is made of zeros that are no weight of the user's."""
    while isinstance(x.op, Reshape | BroadcastTo | Slice):
        x = x.inputs[0]
    return isinstance(x.op, Constant) and x.op.name is None and not x.op.data.any()


def joined(parts: Sequence[Value], axis: int) -> Value:
    """Their concatenation, or the tensor that was split into them."""
    if len(parts) == 1:
        return parts[0]
    whole = Concat(axis)(*parts)
    start: Dim = 0
    source = parts[0].inputs[:1]
    for part in parts:
        if part.op != Slice(axis, start, part.shape[axis], 1) or part.inputs != source:
            return whole
        start += part.shape[axis]
    return source[0] if source[0].shape == whole.shape else whole


def _in_primitives(results: Sequence[Value], leaves: Sequence[Value]) -> list[Value]:
    """What depends on `leaves` loses its composites but for layer norm, and the reshapes that keep each row."""
    copies = {leaf: leaf for leaf in leaves}

    def visit(outputs: Sequence[Value]) -> list[Value]:
        for node in ancestry(outputs, stop=copies):
            if copies.keys().isdisjoint(node.inputs):
                continue
            _require(not node.requirements and not isinstance(node.op, Dropout | UniformNoise))
            copy = node.with_inputs(tuple(copies.get(source, source) for source in node.inputs))
            if isinstance(node.op, Reshape) and _width(node) == _width(node.inputs[0]):
                copy = copy.inputs[0]
            elif isinstance(node.op, Composite) and not isinstance(node.op, Standardize):
                (copy,) = visit([node.op.decompose(*copy.inputs)])
            copies[node] = copies[copy] = copy
        return [copies.get(output, output) for output in outputs]

    return visit(results)


class _Tracer:
    """Each product of a state begins a phase, and the element-wise nodes between them become formulas.

    A formula sees only its own phase's products, and one unit. So whatever a product, a layer norm or a later phase
    needs is stored as a further state.
    """

    def __init__(self, row: Value, states: Sequence[Value], results: Sequence[Value], known: Sequence[Value]) -> None:
        self._row, self._states = row, states
        results = _in_primitives(results, [row, *states])
        self._phase = dict.fromkeys([row, *states], 0)
        """Of each node that differs from step to step."""
        self._products: list[Value] = []
        self._stored = list(results)
        self._parameters = list(known)
        self._literals: dict[Value, Literal] = {}
        self._uses_product: set[Value] = set()
        for node in ancestry(results, stop=self._phase):
            if not self._phase.keys().isdisjoint(node.inputs):
                self._add(node)
        _require(self._products and len(set(results)) == len(results) and self._phase.keys() >= set(results))
        _require({row, *states}.isdisjoint(results))
        _require(all((old.dtype, old.shape) == (new.dtype, new.shape) for old, new in zip(states, results)))
        self._units = max(map(_width, self._stored))

    def _add(self, node: Value) -> None:
        _require(node.shape[:-1] == self._row.shape[:-1] or node.rank == 1)
        first = node.inputs[0]
        self._phase[node] = max(self._phase.get(source, 0) for source in node.inputs)
        match node.op:
            case MatMul() if first in self._phase and node.inputs[1] not in self._phase and node.inputs[1].rank == 2:
                self._phase[node] = len(self._products)
                self._products.append(node)
                self._uses_product.add(node)
                if first not in self._states:
                    self._store(first)
                return
            case Slice(axis, int(), int(), 1) if axis == node.rank - 1 and first in (self._row, *self._products):
                pass
            case Standardize(axes) if axes == (node.rank - 1,):
                self._store(node)
            case Pointwise():
                for source in node.inputs:
                    self._add_operand(source, node)
            case _:
                raise _UnfitError
        if not self._uses_product.isdisjoint(node.inputs):
            self._uses_product.add(node)

    def _add_operand(self, source: Value, reader: Value) -> None:
        if source in self._phase:
            _require(_width(source) == _width(reader))
            if source in self._uses_product and self._phase[source] < self._phase[reader]:
                self._store(source)
        elif not source.rank and (data := ConstantFolder()(source)) is not None:
            self._literals[source] = Literal(data.tobytes(), data.dtype)
        elif source not in self._parameters:
            _require(source.dtype == self._row.dtype and dims.product(source.shape[:-1]) == 1)
            self._parameters.append(source)

    def _store(self, node: Value) -> None:
        _require(node.dtype == self._row.dtype and node is not self._row)
        if node not in self._stored:
            self._stored.append(node)

    def _blocks(self, whole: Value) -> tuple[int, dict[Value, int]]:
        """How many gates lie side by side in `whole`, and the one that each node stands for."""
        readers = [node for node in self._phase if whole in node.inputs]
        starts = {node: node.op.start for node in readers if isinstance(node.op, Slice)}
        if not starts:
            _require(_width(whole) <= self._units)
            return 1, {whole: 0}
        _require(len(starts) == len(readers) and whole not in self._stored)
        widest = max(map(_width, starts))
        _require(widest <= self._units)
        for stride in (self._units, widest):
            if _width(whole) % stride == 0 and all(start // stride * stride == start for start in starts.values()):
                return _width(whole) // stride, {node: int(start) // stride for node, start in starts.items()}  # type: ignore[arg-type]
        raise _UnfitError

    def _formula(self, result: Value, operands: dict[Value, int]) -> Formula:
        places: dict[Value, int] = {}
        terms: list[Read | Literal | Call] = []

        def place(node: Value) -> int:
            if node not in places:
                if node in operands:
                    terms.append(Read(operands[node]))
                elif node in self._literals:
                    terms.append(self._literals[node])
                elif isinstance(node.op, Pointwise):
                    terms.append(Call(node.op, tuple(map(place, node.inputs))))
                else:  # A state that has been overwritten by now, say.
                    raise _UnfitError
                places[node] = len(terms) - 1
            return places[node]

        place(result)
        return tuple(terms)

    def _phases(self) -> tuple[Phase, ...]:
        gate_count, gates = self._blocks(self._row)
        current: dict[int, Value] = dict(enumerate(self._states))
        phases = []
        for number, product in enumerate(self._products):
            count, blocks = self._blocks(product)
            source = next((state for state, value in current.items() if value is product.inputs[0]), None)
            updated = [node for node in self._phase if node in self._stored and self._phase[node] == number]
            if source is None or len(set(map(_width, updated))) != 1:
                raise _UnfitError
            first_state, updates = gate_count + count, []
            fixed = gates | {node: gate_count + block for node, block in blocks.items()}
            fixed |= {node: first_state + len(self._stored) + row for row, node in enumerate(self._parameters)}
            for node in updated:
                operands = fixed | {value: first_state + state for state, value in current.items()}
                state = self._stored.index(node)
                if isinstance(node.op, Standardize):
                    updates.append(Update(state, self._formula(node.inputs[0], operands), node.op.epsilon))
                else:
                    updates.append(Update(state, self._formula(node, operands)))
                current[state] = node
            sizes = (None if size == self._units else size for size in map(_width, (product.inputs[0], updated[0])))
            phases.append(Phase(source, count, tuple(updates), *sizes))
        return tuple(phases)

    def _as_gates(self, x: Value, count: int) -> Value:
        """The last axis as [gate, unit]."""
        return resized(reshape(x, (*x.shape[:-1], count, _width(x) // count)), x.rank, self._units)

    def _weights(self, product: Value) -> Value:
        weights, (count, _) = product.inputs[1], self._blocks(product)
        if _width(weights) != count * self._units:
            weights = reshape(self._as_gates(weights, count), (weights.shape[0], count * self._units))
        return resized(weights, 0, self._units)

    def history(self, rows: Value, firsts: Sequence[Value]) -> Value:
        op, units, samples = Recurrence(self._phases()), self._units, rows.shape[1]
        zero = constant(0, rows.dtype)
        starts = [reshape(resized(first, 1, units), (samples, 1, units)) for first in firsts]
        starts += [broadcast_to(zero, (samples, 1, units))] * (len(self._stored) - len(firsts))
        initial = joined(starts, 1)
        if all(map(is_zero, firsts)):  # One fill, and not one for each state.
            initial = broadcast_to(zero, initial.shape)
        vectors = [
            broadcast_to(reshape(each, ()), (units,)) if each.type.size == 1 else reshape(each, (_width(each),))
            for each in self._parameters
        ]
        parameters = broadcast_to(zero, (0, units))
        if vectors:
            parameters = reshape(joined([resized(each, 0, units) for each in vectors], 0), (len(vectors), units))
        weights = joined([self._weights(product) for product in self._products], 1)
        return op(self._as_gates(rows, self._blocks(self._row)[0]), weights, initial, parameters)


def traced(
    row: Value,
    states: Sequence[Value],
    results: Sequence[Value],
    rows: Value,
    firsts: Sequence[Value],
    parameters: Sequence[Value] = (),
) -> Value | None:
    """A `Recurrence` over `rows` [step, sample, features], whose first states are these, or None if there is none.

    One step makes `results` of the placeholders `row` and `states`, each [sample, features]. The states begin as
    `firsts`. Those vectors that the step reads and that are in `parameters` keep that order.
    """
    is_uniform = all(state.dtype == row.dtype and state.shape[:-1] == row.shape[:-1] for state in states)
    if row.rank != 2 or row.dtype.kind != "f" or is_half(row.dtype) or not is_uniform:
        return None
    try:
        return _Tracer(row, states, results, parameters).history(rows, firsts)
    except _UnfitError:
        return None
