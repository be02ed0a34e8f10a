"""Trades time for memory: the backward pass computes forward values again, so that they need not be kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence

from dunnock.ir import dims
from dunnock.ir.dims import Sizes
from dunnock.ir.graph import ancestry, copied
from dunnock.ir.values import Pointwise, Value, is_call
from dunnock.ops.composites.block_matmul import BlockMatMul
from dunnock.ops.composites.normalization import Softmax
from dunnock.ops.composites.quantization import Dequantize
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Reshape, Slice, Transpose
from dunnock.passes.data_sizes import at_bounds
from dunnock.train.modes import BATCH
from dunnock.train.uses import descendants

_LEAST_BYTES = 4096
_LEAST_DEEP_LAYERS, _STEM_PART = 16, 5
_MINOR_SHARE = 4
"""An operand this many times smaller than a result, such as a mean, is simply kept."""


def _is_cheap(node: Value) -> bool:
    return isinstance(node.op, Pointwise | Dequantize | OptimizationBarrier | BroadcastTo | Reshape | Slice | Transpose)


def _may_be_large(node: Value, sizes: Sizes) -> bool:
    """Later samples may be longer than those that `sizes` came from."""
    return sizes(node.type.nbytes) >= _LEAST_BYTES or bool(dims.names_in(node.type.size) - {BATCH})


class Recomputer:
    """`forward` are the results of the forward pass, `backward` those that follow, and `data` the batch's inputs.

    What the `frozen` weights are unpacked to is never kept.
    """

    def __init__(
        self,
        forward: Sequence[Value],
        backward: Sequence[Value],
        data: Collection[Value],
        frozen: Collection[Value],
        sizes: Sizes,
    ) -> None:
        self._nodes = ancestry(forward)
        self._roots = backward
        self._sizes = sizes = at_bounds(ancestry(forward), sizes)
        self._backward = ancestry(backward, stop=set(self._nodes))
        varying = descendants(self._nodes, data)
        self._large = {node for node in self._nodes if node in varying and _may_be_large(node, sizes)}
        self._unpacked = descendants(self._nodes, frozen) - varying
        self._sources = self._find_sources()
        read = {source for node in self._backward for source in node.inputs if source in self._large}
        self._redone = self._choose_redone(read)
        self._saved = {self._sources[value] if value in self._redone else value for value in read}
        self._gated = self._choose_gated()
        self._redone |= {value for value in read if self._sources[value] in self._gated}
        self._saved -= self._gated
        self._always = self._attention_scores() | self._packed_gates() | self._stems()
        self._saved -= self._always.keys()

    def _major_inputs(self, node: Value) -> list[Value]:
        least = self._sizes(node.type.size) / _MINOR_SHARE
        return [x for x in node.inputs if x in self._large and self._sizes(x.type.size) > least]

    def _find_sources(self) -> dict[Value, Value]:
        """For each large value, the one that it follows from by cheap steps alone, which may be itself."""
        sources: dict[Value, Value] = {}
        for node in (node for node in self._nodes if node in self._large):
            own = {sources[x] for x in self._major_inputs(node)}
            sources[node] = own.pop() if _is_cheap(node) and len(own) == 1 else node
        return sources

    def _choose_redone(self, read: set[Value]) -> set[Value]:
        """Where several values that the backward pass reads have one source, or a narrower one, only that is kept."""
        families: dict[Value, list[Value]] = defaultdict(list)
        for value in read:
            families[self._sources[value]].append(value)
        return {
            value
            for source, family in families.items()
            if len(family) > 1 or not source.inputs or source.dtype.itemsize < family[0].dtype.itemsize
            for value in family
        }

    def _choose_gated(self) -> set[Value]:
        """The products of values that are kept anyway, as in a gated linear unit."""
        gated: set[Value] = set()
        for node in self._nodes:
            if node in self._saved and is_call(node, "multiply") and self._sources[node] is node:
                sources = {self._sources[x] for x in self._major_inputs(node)}
                gated.update([node] if sources <= self._saved and sources.isdisjoint(gated) else [])
        return gated

    def _attention_scores(self) -> dict[Value, int]:
        """Where they outgrow the queries, each layer's are a segment, which costs one product more."""
        scores: dict[Value, int] = {}
        for number, node in enumerate(self._nodes, 1):
            if not isinstance(node.op, Softmax) or node.inputs[0] not in self._large:
                continue
            product = self._sources[node.inputs[0]]
            if not isinstance(product.op, MatMul) or not self._large.issuperset(product.inputs):
                continue
            if self._sizes(product.type.size) > 2 * self._sizes(product.inputs[0].type.size):
                own = (each for each in ancestry([node], stop=product.inputs) if self._sources.get(each) is product)
                scores |= dict.fromkeys([*own, node], -number)
        return scores

    def _packed_gates(self) -> dict[Value, int]:
        """A gated unit's two factors are half of all that is kept, and packed weights tell that memory is short."""
        gates: dict[Value, int] = {}
        for number, node in enumerate(self._nodes, 1):
            if node in self._gated and is_call(node, "multiply"):
                factors = {self._sources[x] for x in self._major_inputs(node)}
                own = [each for each in ancestry(factors, stop=self._saved - factors) if each in self._large]
                if sum(isinstance(each.op, BlockMatMul) for each in own) == len(factors):
                    gates |= dict.fromkeys((each for each in own if each.inputs), -number)
        return gates

    def _stems(self) -> dict[Value, int]:
        """A deep network's first convolution reads a picture that is there anyway, and gives its largest tensor."""
        convs = [node for node in self._nodes if isinstance(node.op, Conv) and node in self._large]
        if len(convs) < _LEAST_DEEP_LAYERS or any(isinstance(each.op, Conv) for each in ancestry(convs[0].inputs)):
            return {}
        kept = [value for value in self._saved if self._sources[value] is convs[0]]
        if sum(self._sizes(value.type.nbytes) for value in kept) * _STEM_PART < self.saved_bytes:
            return {}
        own = (each for each in ancestry(kept, stop=convs[0].inputs) if self._sources.get(each) is convs[0])
        return dict.fromkeys(own, -len(self._nodes) - 1)

    @property
    def saved_bytes(self) -> int:
        return sum(self._sizes(value.type.nbytes) for value in self._saved if value.inputs)

    def segments(self, most_bytes: float) -> dict[Value, int]:
        """Cut the forward pass wherever about `most_bytes` have been saved, at a place that few bytes cross.

        Gives the segment of each value that is dropped, and computed again from its segment's start. The last has none.
        """
        place = {node: number for number, node in enumerate(self._nodes)}
        last_use = {source: place[node] for node in self._nodes for source in node.inputs if source in self._large}
        changes = [0] * (len(place) + 1)
        saved = [0] * len(place)
        for value, last in last_use.items():
            size = self._sizes(value.type.nbytes) if value.inputs else 0
            changes[place[value]] += size
            changes[last] -= size
        for value in self._saved:
            saved[place[value]] = self._sizes(value.type.nbytes) if value.inputs else 0
        cuts = []
        crossing = 0
        gathered = 0
        options = []
        for number in range(len(place)):
            crossing = crossing + changes[number]
            gathered = gathered + saved[number]
            if gathered >= most_bytes / 2:
                options.append((crossing, -number, gathered))
            if gathered > most_bytes and saved[number] and len(options) > 1:
                _, before, spent = min(options[:-1])
                cuts.append(-before)
                gathered = gathered - spent
                options = []
        segment = {node: sum(cut < number for cut in cuts) for node, number in place.items()}
        return {
            value: segment[value]
            for value, last in last_use.items()
            if value.inputs and segment[self._nodes[last]] == segment[value] < len(cuts)
        }

    def rewrite(self, dropped: Mapping[Value, int]) -> list[Value]:
        """The backward results, reading only what is kept."""
        again = self._computed_again(self._always | dict(dropped))
        groups = self._fusion_groups()
        made: dict[tuple[Hashable, Value], Value] = {}

        def redo(value: Value, tag: Hashable) -> Value:
            if (tag, value) not in made:
                if self._sources[value] is value and value not in self._gated:
                    made[tag, value] = OptimizationBarrier(tag)(again.get(value, value))
                else:
                    major = self._major_inputs(value)
                    made[tag, value] = value.with_inputs(
                        tuple(redo(x, tag) if x in major else again.get(x, x) for x in value.inputs)
                    )
            return made[tag, value]

        def read_redone(node: Value, copy: Value) -> Value:
            pairs = zip(node.inputs, copy.inputs)
            inputs = (redo(old, groups[node]) if old in self._redone else new for old, new in pairs)
            return copy.with_inputs(tuple(inputs))

        copies = copied(self._backward, again, read_redone)
        return self._unpacking_again([root if root in again else copies.get(root, root) for root in self._roots])

    def _unpacking_again(self, roots: list[Value]) -> list[Value]:
        barrier = OptimizationBarrier("unpacked")
        frozen = {node: barrier(node) for node in self._unpacked if not node.inputs}
        again = copied((node for node in self._nodes if node in self._unpacked), frozen)
        copies = copied(ancestry(roots, stop=set(self._nodes)), again)
        return [copies.get(root, root) for root in roots]

    def _computed_again(self, dropped: Mapping[Value, int]) -> dict[Value, Value]:
        """A copy of each dropped value. It reads what is kept through a barrier, or a pass would merge the two."""
        kept = self._large.difference(dropped)

        def read_through_barrier(node: Value, copy: Value) -> Value:
            barrier = OptimizationBarrier(("segment", dropped[node]))
            return copy.with_inputs(tuple(barrier(source) if source in kept else source for source in copy.inputs))

        return copied((node for node in self._nodes if node in dropped), rule=read_through_barrier)

    def _fusion_groups(self) -> dict[Value, int]:
        """Nodes that will become one formula share a number, and so share what is redone for them."""
        groups: dict[Value, int] = {}
        readers: dict[Value, set[int]] = defaultdict(set)
        for number, node in reversed(list(enumerate(self._backward))):
            groups[node] = readers[node].pop() if _is_cheap(node) and len(readers[node]) == 1 else number
            for source in node.inputs:
                readers[source].add(groups[node])
        return groups
