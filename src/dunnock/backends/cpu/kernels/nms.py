"""Non-maximum suppression.

Most boxes fail the score threshold, and most of the rest are never reached, so nothing is sorted. Those that pass wait
in a tournament tree, which is built in linear time and gives up its best without a branch that could be mispredicted.
Each is then compared with the boxes kept so far, a vector of them at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dunnock.backends.cpu.codegen import functions
from dunnock.backends.cpu.codegen.builder import Builder
from dunnock.backends.cpu.codegen.memory import Pointer, fault, first_lanes, on_stack, operand, scratch
from dunnock.backends.cpu.codegen.vectors import Variable, Vec, literal, splat
from dunnock.backends.cpu.kernels.base import Access, Kernel
from dunnock.backends.lowering.axes import unflatten
from dunnock.ir import dims
from dunnock.ir.dims import Dim, Sizes
from dunnock.ir.errors import DunnockError
from dunnock.ir.types import FLOAT32, INT32, INT64
from dunnock.ops.primitives.nms import SCORE, settings_error

_UINT32 = np.dtype(np.uint32)
_NATURAL = (0, math.inf)
_SLOTS = 2**31
"""A key holds the rank of a score above the number of its slot, counted down so that the first of equals wins."""
_GONE = -1
_WORDS_A_BOX = 4
"""Of scratch: two for the tree, one for the box's position, and one that soft NMS needs."""


class _Boxes(NamedTuple):
    top: Vec
    left: Vec
    bottom: Vec
    right: Vec
    area: Vec


def _iou(a: _Boxes, b: _Boxes) -> Vec:
    """Rounded step by step as ONNX Runtime and LiteRT do, so that a tie with the threshold goes their way."""

    def shared(low: Vec, other_low: Vec, high: Vec, other_high: Vec) -> Vec:
        # A NaN side gives a NaN area, and so needs no care here.
        side = (high < other_high).choose(high, other_high) - (low > other_low).choose(low, other_low)
        return (side > 0).choose(side, side.like(0))

    area = shared(a.top, b.top, a.bottom, b.bottom) * shared(a.left, b.left, a.right, b.right)
    return (a.area > 0).apply("and", b.area > 0).choose(area / (a.area + b.area - area), area.like(0))


def _bits(flags: Vec) -> Dim:
    """A bit for each lane."""
    k = flags.k
    return k.integer(k.pure(f"zext i{k.lanes} {k.pure(f'bitcast {flags} to i{k.lanes}')} to i64"), _NATURAL)


def _set_lanes(k: Builder, bits: Dim) -> Iterator[Dim]:
    """A loop over the positions of the bits that are 1."""
    rest = on_stack(k, 1, INT64)
    rest.set_integer(bits)
    for _ in k.repeat_while(rest.integer):
        now = rest.integer()
        rest.set_scalar(k.pure(f"and i64 {k.index(now)}, {k.index(now - 1)}"))
        yield k.integer(k.call("i64", "llvm.cttz.i64", ("i64", k.index(now)), ("i1", "true")), _NATURAL)


def _ranks(scores: Vec) -> Vec:
    """Unsigned integers in the order of the scores. NaN is the least, and adding zero makes -0.0 equal to 0.0."""
    bits = (scores + 0.0).convert("bitcast", INT32)
    ranks = (bits < 0).choose(bits.apply("xor", -1), bits.apply("xor", -(2**31)))
    return scores.apply("unequal", scores).choose(0, ranks).convert("bitcast", _UINT32)


def _key(k: Builder, rank: str, slot: Dim) -> Dim:
    return k.integer(k.pure(f"zext i32 {rank} to i64"), _NATURAL) * _SLOTS + (_SLOTS - 1 - slot)


def _write_integers(row: Pointer, stride: Dim, numbers: Sequence[Dim]) -> None:
    k = row.k
    for column, number in enumerate(numbers):
        (row + column * stride).set_scalar(functions.cast(splat(k, k.index(number), INT64), row.dtype).lane(0))


class _Tournament:
    """A priority queue of the `count` keys at `leaves`. Node i, just before them, is the larger of 2i and 2i + 1."""

    def __init__(self, leaves: Pointer, count: Dim) -> None:
        self._k = k = leaves.k
        self._count = count
        self._nodes = leaves + -count
        for step in k.loop(count, 1):
            children = self._nodes + 2 * (count - step)
            (self._nodes + (count - step)).set_integer(dims.maximum(children.integer(), (children + 1).integer()))

    def has_any(self) -> Dim:
        return dims.at_least((self._nodes + 1).integer(), 0)

    def best_slot(self) -> Dim:
        k = self._k
        return k.hold(_SLOTS - 1 - k.integer(k.pure(f"and i64 {(self._nodes + 1).scalar()}, {_SLOTS - 1}")), _NATURAL)

    def replace(self, slot: Dim, key: Dim) -> None:
        """Plays again the matches from this leaf to the root."""
        k = self._k
        node, winner = on_stack(k, 1, INT64), on_stack(k, 1, INT64)
        node.set_integer(self._count + slot)
        winner.set_integer(key)
        (self._nodes + (self._count + slot)).set_integer(key)
        for _ in k.repeat_while(lambda: dims.at_least(node.integer(), 2)):
            child = k.hold(node.integer(), _NATURAL)
            sibling = k.integer(k.pure(f"xor i64 {k.index(child)}, 1"))
            larger = dims.maximum(winner.integer(), (self._nodes + sibling).integer())
            (self._nodes + child // 2).set_integer(larger)
            winner.set_integer(larger)
            node.set_integer(child // 2)


class _Kept:
    """The boxes kept so far, with an array for each side. Boxes of no area fill the vector after the last."""

    def __init__(self, start: Pointer, room: Dim) -> None:
        self._k = start.k
        self._arrays = [start + field * room for field in range(len(_Boxes._fields))]
        self._count = on_stack(start.k, 1, INT64)
        self._count.set_integer(0)

    def count(self) -> Dim:
        return self._count.integer()

    def append(self, box: _Boxes) -> None:
        count = self.count()
        for array, side in zip(self._arrays, box):
            (array + count).store(first_lanes(self._k, 1).choose(side, side.like(0)))
        self._count.set_integer(count + 1)

    def load(self, start: Dim) -> _Boxes:
        return _Boxes(*((array + start).load() for array in self._arrays))


@dataclass(frozen=True)
class NmsKernel(Kernel):
    """A task is one class of one image. It fills its own `places` rows from the top, and notes how many in `counts`."""

    result: Access
    counts: int
    boxes: Access
    """Its rows are the first box of each image."""
    box_stride: Dim
    scores: Access
    limit: int
    thresholds: tuple[int, ...]
    """The slots of the IoU threshold and, where there are any, of the score threshold and sigma."""
    images: Dim
    classes: Dim
    length: Dim
    places: Dim
    is_centered: bool
    removes_at_threshold: bool
    lanes: int

    @property
    def title(self) -> str:
        return "NMS"

    @property
    def tasks(self) -> Dim:
        return self.images * self.classes

    @property
    def work(self) -> Dim:
        return self.tasks * self.length

    @property
    def scratch_bytes(self) -> Dim:
        kept = len(_Boxes._fields) * (self.places + self.lanes)
        return _WORDS_A_BOX * self.length * INT64.itemsize + kept * FLOAT32.itemsize

    @property
    def _is_soft(self) -> bool:
        return len(self.thresholds) == 3

    def _threshold(self, k: Builder, index: int) -> Vec:
        return operand(k, self.thresholds[index], FLOAT32).load(stride=0)

    def _words(self, k: Builder, part: int) -> Pointer:
        """An array of scratch with a word for each box."""
        return scratch(k, INT64) + part * self.length

    @property
    def can_fault(self) -> bool:
        return True

    def explain_fault(self, value: int, sizes: Sizes) -> DunnockError:
        return settings_error()

    def _check_settings(self, k: Builder) -> None:
        max_iou = self._threshold(k, 0)
        is_valid = (max_iou.like(0) <= max_iou).apply("and", max_iou <= 1)
        if self._is_soft:
            is_valid = is_valid.apply("and", max_iou.like(0) <= self._threshold(k, 2))
        for _ in k.when(dims.equal(_bits(is_valid), 0)):
            fault(k).set_integer(1)

    def emit(self, k: Builder) -> None:
        self._check_settings(k)
        limit = k.hold(dims.minimum(operand(k, self.limit, INT64).integer(), self.places))
        keys, positions = self._words(k, 1), self._words(k, 2)
        for task in k.tasks(self.tasks):
            image, label = unflatten(task, (self.images, self.classes))
            kept = _Kept(Pointer(k, self._words(k, _WORDS_A_BOX).name, FLOAT32), self.places + self.lanes)
            candidates = self._find_candidates(k, self.scores.row(k, task), keys, positions)
            for _ in k.when(candidates):
                queue = _Tournament(keys, candidates)
                for _ in k.repeat_while(lambda: queue.has_any() * dims.at_least(limit - 1, kept.count())):  # noqa: B023
                    slot = queue.best_slot()
                    position = (positions + slot).integer()
                    box = self._load_box(self.boxes.row(k, image) + position * self.box_stride)
                    judge = self._judge_softly if self._is_soft else self._judge
                    for _ in judge(k, queue, slot, box, kept):
                        row = self.result.row(k, task * self.places + kept.count())
                        _write_integers(row, self.result.stride, (image, label, position))
                        if self._is_soft:
                            score = functions.cast(self._soft_state(k, slot)[0].load(1), row.dtype)
                            (row + SCORE * self.result.stride).store(score, 1)
                        kept.append(box)
            (operand(k, self.counts, INT64) + task).set_integer(kept.count())

    def _find_candidates(self, k: Builder, scores: Pointer, keys: Pointer, positions: Pointer) -> Dim:
        """Gives each box that passes the score threshold a slot, and says how many did."""
        found, ranks = on_stack(k, 1, INT64), on_stack(k, k.lanes, _UINT32)
        found.set_integer(0)
        min_score = self._threshold(k, 1) if len(self.thresholds) > 1 else None
        for start, count in k.vectors(self.length):
            vector = (scores + start).load(count)
            passes = first_lanes(k, count)
            bits = _bits(passes if min_score is None else passes.apply("and", vector > min_score))
            for _ in k.when(bits):
                ranks.store(_ranks(vector))
                for lane in _set_lanes(k, bits):
                    slot = found.integer()
                    (keys + slot).set_integer(_key(k, (ranks + lane).scalar(), slot))
                    (positions + slot).set_integer(start + lane)
                    if self._is_soft:
                        score, seen = self._soft_state(k, slot)
                        score.set_scalar((scores + (start + lane)).scalar())
                        seen.set_scalar("0")
                    found.set_integer(slot + 1)
        return k.hold(found.integer(), _NATURAL)

    def _load_box(self, start: Pointer) -> _Boxes:
        """In every lane."""
        numbers = [(start + side * self.boxes.stride).load(stride=0) for side in range(4)]
        low, high = [], []
        for first, second in zip(numbers[:2], numbers[2:]):
            if self.is_centered:
                half = functions.call("maximum", second * 0.5, second.like(0))
                low.append(first - half)
                high.append(first + half)
            else:
                low.append(functions.call("minimum", first, second))
                high.append(functions.call("maximum", first, second))
        return _Boxes(low[0], low[1], high[0], high[1], (high[0] - low[0]) * (high[1] - low[1]))

    def _overlaps(self, k: Builder, box: _Boxes, kept: _Kept, first: Dim, removed: Pointer) -> Iterator[Vec]:
        """A loop over the IoU with the kept boxes from `first` on. It ends early, with `removed` set, at a high one."""
        max_iou, start = self._threshold(k, 0), on_stack(k, 1, INT64)
        start.set_integer(first)
        removed.set_integer(0)
        count = kept.count()
        for _ in k.repeat_while(lambda: dims.at_least(count - 1, start.integer()) * dims.equal(removed.integer(), 0)):
            iou = _iou(box, kept.load(start.integer()))
            removed.set_integer(_bits(max_iou <= iou if self.removes_at_threshold else max_iou < iou))
            start.set_integer(start.integer() + k.lanes)
            yield iou

    def _judge(self, k: Builder, queue: _Tournament, slot: Dim, box: _Boxes, kept: _Kept) -> Iterator[None]:
        """Takes the box from the queue. The body runs if it is to be kept."""
        removed = on_stack(k, 1, INT64)
        queue.replace(slot, _GONE)
        for _ in self._overlaps(k, box, kept, 0, removed):
            pass
        yield from k.when(dims.equal(removed.integer(), 0))

    def _soft_state(self, k: Builder, slot: Dim) -> tuple[Pointer, Pointer]:
        """A candidate's score, and how many of the kept boxes have lowered it."""
        word = (self._words(k, 3) + slot).name
        return Pointer(k, word, FLOAT32), Pointer(k, word, INT32) + 1

    def _judge_softly(self, k: Builder, queue: _Tournament, slot: Dim, box: _Boxes, kept: _Kept) -> Iterator[None]:
        """Like `_judge`, but a box whose score has fallen since its last turn goes back into the queue."""
        score, seen = self._soft_state(k, slot)
        sigma, removed = self._threshold(k, 2), on_stack(k, 1, INT64)
        rate = (sigma > 0).choose(sigma.like(-0.5) / sigma, sigma.like(0))
        decay = Variable(literal(k, 1, FLOAT32))
        for iou in self._overlaps(k, box, kept, k.integer(k.pure(f"zext i32 {seen.scalar()} to i64")), removed):
            decay.value = decay.value * (sigma > 0).choose(functions.call("exp", rate * iou * iou), iou.like(1))
        old = score.load(stride=0)
        new = old * decay.value.across(Vec.__mul__)
        score.set_scalar(new.lane(0))
        seen.set_scalar(k.pure(f"trunc i64 {k.index(kept.count())} to i32"))

        stays = dims.equal(removed.integer(), 0) * dims.at_least(_bits(new > self._threshold(k, 1)), 1)
        has_fallen = dims.at_least(_bits(new.apply("unequal", old)), 1)
        queue.replace(slot, k.hold(dims.select(stays * has_fallen, _key(k, _ranks(new).lane(0), slot), _GONE)))
        yield from k.when(stays * (1 - has_fallen))


@dataclass(frozen=True)
class NmsPackKernel(Kernel):
    """Moves up the rows that `NmsKernel` filled until they touch, and writes their count in the last row of all."""

    result: Access
    counts: int
    groups: Dim
    places: Dim
    columns: int

    @property
    def title(self) -> str:
        return "NMS pack"

    @property
    def tasks(self) -> Dim:
        return 1

    @property
    def work(self) -> Dim:
        return self.groups

    def emit(self, k: Builder) -> None:
        total, stride = on_stack(k, 1, INT64), self.result.stride
        total.set_integer(0)
        for group in k.loop(self.groups):
            start, count = total.integer(), (operand(k, self.counts, INT64) + group).integer()
            for place in k.loop(count):
                entries = self.result.row(k, group * self.places + place).load(self.columns, stride)
                self.result.row(k, start + place).store(entries, self.columns, stride)
            total.set_integer(start + count)
        _write_integers(self.result.row(k, self.groups * self.places), stride, [total.integer()] * self.columns)
