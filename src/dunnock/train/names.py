"""The names that users know weights by, and the patterns that choose among them."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Collection, Mapping, Sequence

from dunnock.ir.errors import Problem, error, quoted, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.values import Value, is_call
from dunnock.ops.composites.normalization import BatchNorm
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.matmul import MatMul
from dunnock.train.uses import Use, Uses, keeps_values


def layer_names(graph: Graph) -> dict[str, str]:
    """For each weight that an exporter renamed, such as `onnx::MatMul_7`, its name in the source: `fc.weight`."""
    uses = Uses(graph)
    # Exporters store equal biases once, and a shared one names only one of its layers.
    biases = {found[0].node: name for name, found in uses.by_weight.items() if len(found) == 1 and _is_bias_name(name)}
    names = {}
    for name, found in uses.by_weight.items():
        if found and _is_made_up(name) and (recovered := recovered_name(found[0], uses, biases)):
            names[name] = recovered
    return names


def _is_made_up(name: str) -> bool:
    """A module's parameter has the module's path and a dot in its name."""
    return "." not in name or name.startswith("/")


def _is_bias_name(name: str) -> bool:
    return name.endswith("bias") and not _is_made_up(name)


def recovered_name(use: Use, uses: Uses, biases: Mapping[Value, str]) -> str | None:
    node = use.node
    if isinstance(node.op, Conv | MatMul):
        while len(readers := uses.readers[node]) == 1 and keeps_values(readers[0]):
            node = readers[0]
        if len(readers) == 1 and is_call(readers[0], "add") and readers[0] in biases:
            return biases[readers[0]].removesuffix("bias") + "weight"
    if use.node.origin is None or not use.node.origin.module:
        return None
    is_bias = is_call(use.node, "add") or (isinstance(use.node.op, BatchNorm) and use.operand is use.node.inputs[2])
    return f"{use.node.origin.module}.{'bias' if is_bias else 'weight'}"


class Names:
    """All of a model's `weights` by the file's names, and the `aliases` of some."""

    def __init__(self, weights: Collection[str], aliases: Mapping[str, str]) -> None:
        self._weights = list(weights)
        self.aliases = aliases

    def shown(self, name: str) -> str:
        return self.aliases.get(name, name)

    def matches(self, pattern: str, names: Sequence[str]) -> list[str]:
        def is_match(name: str) -> bool:
            return name == pattern or fnmatch.fnmatchcase(name, pattern)

        return [name for name in names if is_match(name) or is_match(self.shown(name))]

    def choose(self, patterns: Sequence[str], candidates: list[str], unfit: str, remedy: str) -> list[str]:
        """`unfit` says what is amiss with the weights that are no candidates, and `remedy` what to do about it."""
        problems = []
        for pattern in (pattern for pattern in patterns if not self.matches(pattern, candidates)):
            if fixed := self.matches(pattern, self._weights):
                cause = f"the pattern {pattern!r} matches only weights that {unfit}: {quoted(fixed[:5])}"
                problems.append(Problem(cause=cause, remedy=remedy))
            else:
                near = difflib.get_close_matches(pattern.strip("*"), list(map(self.shown, candidates)), 5, cutoff=0)
                cause = f"the pattern {pattern!r} matches no weight"
                problems.append(Problem(cause=cause, remedy=f"the nearest names are {quoted(near)}"))
        raise_any(problems)
        chosen = {name for pattern in patterns for name in self.matches(pattern, candidates)}
        return [name for name in candidates if name in chosen]


def check_patterns(patterns: Sequence[str]) -> None:
    if isinstance(patterns, str) or not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise error(f"weights are chosen by a list of patterns, not by {patterns!r}", "write it as ['fc.*']")
