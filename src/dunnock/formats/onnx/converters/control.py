"""Branches and loops. One whose course is known is converted as it would run, and a loop turn by turn.

Any other stays in the graph if it can. Otherwise the import stops, and resumes when a run has found the course.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import ValueInfoProto

from dunnock.formats.onnx.converters.recurrent import scan_as_recurrence
from dunnock.formats.onnx.converters.registry import converts
from dunnock.formats.onnx.node import Node, Progress, Tracing, Untraceable
from dunnock.formats.onnx.tensors import dtype_of
from dunnock.ir import dims
from dunnock.ir.problems import unsupported
from dunnock.ir.rules import check_kind, invalid, mismatch, normalize_axis, with_extent
from dunnock.ir.types import BOOL, INT64
from dunnock.ir.values import Value, apply, cast, constant
from dunnock.ops.composites.shape_assertions import expect_shape
from dunnock.ops.data_sizes import scalar
from dunnock.ops.functions.counted_loops import CountedLoop
from dunnock.ops.functions.rearranging import pick
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.movement import Concat, flip, move_axis, reshape, unsqueeze
from dunnock.passes.staging import Item, Turn

MOST_TURNS = 10_000
_MOST_TURNS_OF_A_LONG_LOOP = 512
"""A loop that its trip count does not hold to `MOST_TURNS` stays in the graph once it has taken so many."""
_BRANCHES = ("then_branch", "else_branch")


def _holds(node: Node, condition: Item) -> bool:
    if not isinstance(condition, Value) or condition.dtype != BOOL:
        raise invalid("its condition must be a boolean tensor")
    data = node.exactly(condition)
    if data.size != 1:
        raise invalid(f"its condition must be one value, but is {condition.type}")
    return bool(data.item())


@converts("If")
def _if(node: Node) -> Sequence[Item]:
    for branch in _BRANCHES:
        node.graph(branch)

    def build(tracing: Tracing) -> list[Value]:
        arms = [tracing.call(branch, []) for branch in _BRANCHES]
        return tracing.tracer.branch(node.input(), arms, tracing.outer, node.sizes)

    if node.constant_data(node.input()) is None and (results := node.traced(build)) is not None:
        return results
    return node.call("then_branch" if _holds(node, node.input()) else "else_branch", [])


def _stack(parts: Sequence[Item], declared: ValueInfoProto) -> Value:
    """One row for each turn. With no turns, the body's declaration gives what it can of the shape."""
    if not parts:
        tensor = declared.type.tensor_type
        shape = (0, *(max(dim.dim_value, 0) for dim in tensor.shape.dim))
        return constant(np.zeros(shape, dtype_of(tensor.elem_type, f"the output {declared.name!r} of its body")))
    tensors = [part for part in parts if isinstance(part, Value)]
    if len(tensors) < len(parts):
        raise invalid(f"the output {declared.name!r} of its body must be a tensor")
    return Concat(0)(*(unsqueeze(tensor, [0]) for tensor in tensors))


def _check_turns(turns: int) -> None:
    if turns > MOST_TURNS:
        raise unsupported(f"a loop of more than {MOST_TURNS} turns", "run the loop outside the model")


def _counter(turn: int) -> Value:
    return Turn(np.array(turn, INT64))()


def _goes_on(node: Node, turn: int, condition: Item) -> bool:
    """A loop that its data ends has the same graphs whatever its limit. One that only counts has one for each count."""
    if node.optional(0) is None:
        return _holds(node, condition)
    limit, is_conditional = node.input(0), node.optional(1) is not None
    check_kind("i", **{"its trip count": limit.type})
    is_within = cast(reshape(limit, ()), INT64) > _counter(turn)
    if turn == 0:
        return (not is_conditional or _holds(node, condition)) and _holds(node, is_within)
    if not is_conditional or not isinstance(condition, Value) or node.constant_data(condition) is not None:
        return (not is_conditional or _holds(node, condition)) and turn < node.scalar(0, "trip count", fixed=True)
    return _holds(node, apply("and", condition, is_within) if condition.dtype == BOOL else condition)


def _is_conditional(node: Node) -> bool:
    return node.optional(1) is not None or node.optional(0) is None


def _is_unrolled(node: Node, now: Progress) -> bool:
    """Whether the weights alone tell if there is another turn, and it is worth taking now."""
    holds = node.constant_data(now.condition) if _is_conditional(node) and isinstance(now.condition, Value) else True
    limit = math.inf if node.optional(0) is None else node.constant_data(node.input(0))
    if now.turn == _MOST_TURNS_OF_A_LONG_LOOP and limit is not None and np.all(limit > MOST_TURNS):
        return False
    return holds is not None and (limit is not None or not np.all(holds))


@converts("Loop")
def _loop(node: Node) -> Sequence[Item]:
    body, carried = node.graph("body"), node.items(2)
    if len(body.output) < 1 + len(carried):
        raise invalid(f"its body has {len(body.output)} outputs, too few for a condition and {len(carried)} values")
    start = Progress(0, node.optional(1) or constant(True), tuple(carried))
    now = node.progress or start
    while True:
        if not _is_unrolled(node, now) and (last := node.traced(partial(_traced_loop, node, start))) is not None:
            return last
        if not _goes_on(node, now.turn, now.condition):
            break
        _check_turns(now.turn + 1)
        condition, *results = node.call("body", [_counter(now.turn), now.condition, *now.carried], now.turn)
        rows = tuple(results[len(carried) :])
        now = Progress(now.turn + 1, condition, tuple(results[: len(carried)]), (*now.scanned, rows) if rows else ())
        node.advance(now)
    declared = body.output[1 + len(carried) :]
    return [*now.carried, *(_stack([rows[place] for rows in now.scanned], info) for place, info in enumerate(declared))]


def _traced_loop(node: Node, start: Progress, tracing: Tracing) -> list[Value]:
    initial = [item for item in (start.condition, *start.carried) if isinstance(item, Value)]
    if len(initial) <= len(start.carried):
        raise Untraceable
    loop = CountedLoop(tracing.tracer, initial, tracing.outer, node.sizes)
    condition, *_ = loop.carried
    (next_condition, *results), inner = tracing.call("body", [loop.turn, *loop.carried])
    limit = node.optional(0)
    if limit is not None:
        check_kind("i", **{"its trip count": limit.type})
        limit = cast(reshape(limit, ()), INT64)
    # Exporters write a loop that only counts with a condition that stays true.
    stays_true = _is_true(node, initial[0]) and (next_condition is condition or _is_true(node, next_condition))
    goes_on = condition if _is_conditional(node) and not stays_true else None
    if goes_on is None and limit is None:
        raise Untraceable
    following = [reshape(next_condition, condition.shape), *results[: len(start.carried)]]
    return loop.finish(limit, goes_on, following, results[len(start.carried) :], inner)[1:]


def _is_true(node: Node, condition: Value) -> bool:
    data = node.constant_data(condition)
    return data is not None and data.dtype == BOOL and data.ravel().tolist() == [True]


def _per_tensor(node: Node, name: str, count: int) -> tuple[int, ...]:
    numbers = node.integers(name, (0,) * count)
    if len(numbers) != count:
        raise invalid(f"its {name} must have {count} entries, but has {len(numbers)}")
    return numbers


def _scan_rows(
    node: Node, states: list[Item], rows: Sequence[Sequence[Value]], first_turn: int = 0
) -> tuple[list[Item], list[list[Item]]]:
    """The last states, and for each scanned output, its value at every turn."""
    _check_turns(first_turn + len(rows))
    scanned: list[list[Item]] = [[] for _ in node.graph("body").output[len(states) :]]
    for turn, row in enumerate(rows, first_turn):
        results = node.call("body", [*states, *row], turn)
        states = results[: len(states)]
        for column, result in zip(scanned, results[len(states) :]):
            column.append(result)
    return states, scanned


def _common_extent(node: Node, inputs: Sequence[Value], axes: Sequence[int]) -> int:
    lengths = {node.pin(x.shape[axis]) for x, axis in zip(inputs, axes)}
    if len(lengths) != 1:
        raise mismatch(f"its scanned inputs must have one length, but have {sorted(lengths)}")
    return lengths.pop()


@converts("Scan")
def _scan(node: Node) -> Sequence[Item]:
    if node.opset < 9:
        return _batched_scan(node)
    if (layer := scan_as_recurrence(node)) is not None:
        return layer
    tensors, count = node.all_inputs(), node.positive("num_scan_inputs")
    states, inputs = tensors[:-count], tensors[-count:]
    declared = node.graph("body").output[len(states) :]
    axes = [normalize_axis(axis, x.rank) for axis, x in zip(_per_tensor(node, "scan_input_axes", count), inputs)]
    backward = _per_tensor(node, "scan_input_directions", count)
    placements = list(
        zip(*(_per_tensor(node, f"scan_output_{name}", len(declared)) for name in ("axes", "directions")))
    )

    def build(tracing: Tracing) -> list[Value]:
        length = inputs[0].shape[axes[0]]
        loop = CountedLoop(tracing.tracer, states, tracing.outer, node.sizes)
        rows = [
            Take(axis)(
                expect_shape(x, with_extent(x.shape, axis, length), "scanned input"),
                apply("subtract", length - 1, loop.turn) if is_backward else loop.turn,
            )
            for x, axis, is_backward in zip(inputs, axes, backward)
        ]
        results, inner = tracing.call("body", [*loop.carried, *rows])
        return loop.finish(scalar(length), None, results[: len(states)], results[len(states) :], inner)

    is_fixed = dims.is_static(x.shape[axis] for x, axis in zip(inputs, axes))
    results = None if is_fixed else node.traced(build)
    if results is None:
        length = _common_extent(node, inputs, axes)
        rows = [
            [pick(x, axis, length - 1 - turn if back else turn) for x, axis, back in zip(inputs, axes, backward)]
            for turn in range(min(length, MOST_TURNS + 1))
        ]
        last, scanned = _scan_rows(node, list(states), rows)
        stacks = list(map(_stack, scanned, declared))
    else:
        last, stacks = list(results[: len(states)]), results[len(states) :]
    for stacked, (axis, is_backward) in zip(stacks, placements):
        last.append(move_axis(flip(stacked, 0) if is_backward else stacked, 0, normalize_axis(axis, stacked.rank)))
    return last


def _batched_scan(node: Node) -> list[Item]:
    """In opset 8 everything has a batch axis first, and the scan runs along the second."""
    if node.optional(0) is not None:
        raise unsupported("sequence_lens")
    count = node.positive("num_scan_inputs")
    tensors = [node.input(index, min_rank=1) for index in range(1, len(node.proto.input))]
    states, inputs, declared = tensors[:-count], tensors[-count:], node.graph("body").output
    if any(x.rank < 2 for x in inputs):
        raise invalid("its scanned inputs must have a batch axis and a sequence axis")
    backward, length = _per_tensor(node, "directions", count), _common_extent(node, inputs, [1] * count)
    samples: list[list[Item]] = []
    for sample in range(_common_extent(node, tensors, [0] * len(tensors))):
        rows = [
            [pick(pick(x, 0, sample), 0, length - 1 - turn if back else turn) for x, back in zip(inputs, backward)]
            for turn in range(min(length, MOST_TURNS + 1))
        ]
        last, scanned = _scan_rows(node, [pick(state, 0, sample) for state in states], rows, sample * length)
        samples.append([*last, *map(_stack, scanned, declared[len(states) :])])
    return [_stack([results[place] for results in samples], info) for place, info in enumerate(declared)]
