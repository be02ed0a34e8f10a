"""The order of the passes."""

from __future__ import annotations

from collections.abc import Callable

from dunnock.ir.graph import Graph
from dunnock.ir.values import Composite, Value
from dunnock.passes import algebra, layout
from dunnock.passes.batch_norm_folding import fold_batch_norm
from dunnock.passes.float16_promotion import promote_float16
from dunnock.passes.quantized import settle_quantization
from dunnock.passes.rewrite import Rewriter, Rule


def _decomposer(is_claimed: Callable[[Value], bool]) -> Rule:
    def decompose(node: Value) -> Value | None:
        return node.op.decompose(*node.inputs) if isinstance(node.op, Composite) and not is_claimed(node) else None

    return decompose


def _settled(graph: Graph) -> Graph:
    """After the passes that define the results, and so run for every back end."""
    return settle_quantization(promote_float16(graph))


def decompose_all(graph: Graph) -> Graph:
    """Primitives alone, and otherwise as the file has it."""
    return Rewriter(_settled(graph)).apply([_decomposer(lambda _: False)])


def optimize(graph: Graph, is_claimed: Callable[[Value], bool]) -> Graph:
    return simplify(_settled(graph), is_claimed)


def simplify(graph: Graph, is_claimed: Callable[[Value], bool]) -> Graph:
    """Keeps whole those composites for which `is_claimed` holds."""

    def find_claimed(node: Value) -> Value | None:
        found = algebra.find_standardize(node)
        return found if found is not None and is_claimed(found) else None

    rules = [
        algebra.fold_constants,
        algebra.drop_no_ops,
        *layout.RULES,
        _decomposer(is_claimed),
        algebra.expand_small_powers,
        algebra.absorb_padding,
        find_claimed,
    ]
    # Folding into weights comes apart from the rest: it must know each node's readers, which transposes hide.
    return fold_batch_norm(Rewriter(graph).apply(rules))
