"""Non-maximum suppression. A work-group takes one class of one image, and keeps a box in each turn."""

from __future__ import annotations

import numpy as np

from dunnock.backends.lowering.views import View
from dunnock.backends.opencl.expressions import Term, call, literal
from dunnock.backends.opencl.source import BARRIER, Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir.types import FLOAT32, INT32, INT64, UINT8, TensorType
from dunnock.ir.values import Value, scalar_of
from dunnock.ops.primitives.nms import NonMaxSuppression

_COST_OF_A_PAIR = 64


def nms_refusal(node: Value) -> str | None:
    threshold = scalar_of(node.inputs[3])
    if node.inputs[0].dtype != FLOAT32 or node.dtype != INT64 or threshold is None or not 0 <= threshold <= 1:
        return "its suppression is hard, in float32, and by a constant overlap"
    return None


def _sides(k: Source, op: NonMaxSuppression, boxes: View, image: str, box: str) -> list[Term]:
    """Top, left, bottom and right."""
    numbers = [k.hold(k.element(boxes, k.dot([image, box, str(n)], boxes.strides))) for n in range(4)]
    first, second = numbers[:2], numbers[2:]
    if not op.is_centered:
        return [k.hold(call(end, a, b)) for end in ("minimum", "maximum") for a, b in zip(first, second)]
    halves = [k.hold(call("maximum", Term(f"({size} * 0.5f)", FLOAT32), literal(0, FLOAT32))) for size in second]
    return [k.hold(call(end, a, b)) for end in ("subtract", "add") for a, b in zip(first, halves)]


def _iou(k: Source, a: list[Term], b: list[Term]) -> Term:
    def overlap(axis: int) -> Term:
        length = k.hold(call("subtract", call("minimum", a[axis + 2], b[axis + 2]), call("maximum", a[axis], b[axis])))
        return k.hold(call("maximum", length, literal(0, FLOAT32)))

    one, other = (k.hold(Term(f"({x[2]} - {x[0]}) * ({x[3]} - {x[1]})", FLOAT32)) for x in (a, b))
    shared = k.hold(call("multiply", overlap(0), overlap(1)))
    return k.hold(Term(f"{one} > 0 && {other} > 0 ? quotient({shared}, {one} + {other} - {shared}) : 0.0f", FLOAT32))


def add_nms(steps: Steps, op: NonMaxSuppression, inputs: list[View], table: View) -> None:
    boxes, scores, limit, max_iou, *min_score = inputs
    images, classes, count = scores.shape
    lists, places = images * classes, op.places(count)
    alive = steps.allocate(TensorType(UINT8, (lists, count)))
    kept, counts = steps.allocate(TensorType(INT32, (lists, places))), steps.allocate(TensorType(INT32, (lists,)))
    for view in (counts, table):
        steps.copy(steps.constant(np.zeros((), view.dtype)), view)

    def admit(k: Source, _: object) -> None:
        k.writes(alive)
        number = k.each(lists * count)
        passes = f"{k.at(scores, number)} > {k.at(min_score[0], '0')}" if min_score else "1"
        k.do(f"{k.at(alive, number)} = {passes};")

    def choose(k: Source, _: object) -> None:
        k.writes(kept)
        k.groups, own, item = lists, k.group_number(), k.index("get_local_id(0)")
        image, leaders = k.index(f"{own} / max({k.n(classes)}, 1)"), k.local("int", k.group)

        def challenge(leader: str, rival: str) -> None:
            """NaN ranks last, and of equal scores the first box wins."""
            with k.block(f"if ({rival} >= 0)"):
                a, b = (k.hold(k.at(scores, own, k.index(f"max({box}, 0)"), 2)) for box in (rival, leader))
                is_tied = f"{a} == {b} || (isnan({a}) && isnan({b}))"
                wins = f"({is_tied}) ? {rival} < {leader} : {a} > {b} || isnan({b})"
                k.do(f"if ({leader} < 0 || ({wins})) {leader} = {rival};")

        with k.resumable_loop(places) as turn:
            best = str(k.hold(literal(-1, INT32)))
            with k.loop(count, item, k.group) as box, k.block(f"if ({k.at(alive, own, box, 1)})"):
                challenge(best, box)
            k.do(f"{leaders}[{item}] = {best};", BARRIER)
            distance = k.group
            while distance := distance // 2:
                with k.block(f"if ({item} < {distance})"):
                    challenge(f"{leaders}[{item}]", k.index(f"{leaders}[{item} + {distance}]"))
                k.do(BARRIER)
            k.do(f"{best} = {leaders}[0];", BARRIER, f"if ({best} < 0 || {turn} >= {k.at(limit, '0')}) break;")
            k.do(f"if ({item} == 0) {{ {k.at(kept, own, turn, 1)} = {best}; {k.at(counts, own)} = {turn} + 1; }}")
            chosen = _sides(k, op, boxes, image, best)
            with k.loop(count, item, k.group) as box, k.block(f"if ({k.at(alive, own, box, 1)})"):
                overlap = _iou(k, chosen, _sides(k, op, boxes, image, box))
                is_near = f"{overlap} {'>=' if op.removes_at_threshold else '>'} {k.at(max_iou, '0')}"
                k.do(f"if ({box} == {best} || {is_near}) {k.at(alive, own, box, 1)} = 0;")

    def gather(k: Source, _: object) -> None:
        """The work-item past the last list writes the count."""
        k.writes(table)
        own, first = k.each(lists + 1), k.hold(literal(0, INT32))
        with k.block(f"for (int earlier = 0; earlier < {own}; ++earlier)"):
            k.do(f"{first} += {k.at(counts, 'earlier')};")
        with k.block(f"if ({own} == {k.n(lists)})"):
            k.do(
                *(f"{k.at(table, k.n(table.shape[0] - 1), str(column), 1)} = {first};" for column in range(3)),
                "return;",
            )
        with k.block(f"for (int place = 0; place < {k.at(counts, own)}; ++place)"):
            entries, row = (
                [*k.unflatten(own, (images, classes)), k.at(kept, own, "place", 1)],
                k.index(f"{first} + place"),
            )
            k.do(*(f"{k.at(table, row, str(column), 1)} = {entry};" for column, entry in enumerate(entries)))

    steps.add("nms", admit)
    steps.add("nms", choose, depth=count * _COST_OF_A_PAIR, index_extent=count)
    steps.add("nms", gather, index_extent=count)
