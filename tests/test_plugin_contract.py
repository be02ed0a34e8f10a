"""What plug-ins are handed stays as docs/backends.md gives it, whatever our own classes come to be called."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from dunnock import plugin
from dunnock.backends.plugins import PluginBackend
from dunnock.backends.protocol import Options
from dunnock.ir.types import FLOAT32, INT64, TensorType
from dunnock.ir.values import Cast, apply, constant, where
from dunnock.ops.primitives.backward import OptimizationBarrier
from dunnock.ops.primitives.convolution import Conv
from dunnock.ops.primitives.indexing import Take
from dunnock.ops.primitives.matmul import MatMul
from dunnock.ops.primitives.movement import BroadcastTo, Concat, Pad, Reshape, Slice, Transpose
from dunnock.ops.primitives.pooling import Pool
from dunnock.ops.primitives.reduction import Reduce
from dunnock.ops.primitives.sources import Input
from dunnock.ops.window import WindowAxis

X = Input("x", TensorType(FLOAT32, (1, 4, 4)))()
INDICES = Input("indices", TensorType(INT64, (2,)))()
WINDOW = (WindowAxis(1),)
HANDED_WINDOW = ({"size": 1, "stride": 1, "dilation": 1, "before": 0, "after": 0},)

DOCUMENTED = {
    **{name: (apply(name, X, X), {}) for name in ("add", "subtract", "multiply", "divide", "maximum")},
    "exp": (apply("exp", X), {}),
    "where": (where(X < 0, X, X), {}),
    "MatMul": (MatMul()(X, X), {"zero_point": 0}),
    "Conv": (Conv(WINDOW)(X, X), {"window": HANDED_WINDOW, "groups": 1, "zero_point": 0}),
    "Pool": (Pool("maximum", WINDOW)(X), {"function": "maximum", "window": HANDED_WINDOW}),
    "Reduce": (Reduce("add", (1,))(X), {"function": "add", "axes": (1,)}),
    "Cast": (Cast(INT64)(X), {"dtype": np.dtype(np.int64)}),
    "Reshape": (Reshape((16,))(X), {"shape": (16,)}),
    "BroadcastTo": (BroadcastTo((2, 4, 4))(X), {"shape": (2, 4, 4)}),
    "Transpose": (Transpose((0, 2, 1))(X), {"order": (0, 2, 1)}),
    "Slice": (Slice(1, 0, 2, 2)(X), {"axis": 1, "start": 0, "count": 2, "step": 2}),
    "Concat": (Concat(1)(X, X), {"axis": 1}),
    "Take": (Take(2)(X, INDICES), {"axis": 2}),
    "Pad": (Pad((0, 1, 0), (0, 0, 2))(X, constant(0, FLOAT32)), {"before": (0, 1, 0), "after": (0, 0, 2)}),
}


def handed(value):
    nodes = []
    device = SimpleNamespace(refusal=nodes.append)
    entry = SimpleNamespace(name="spy", load=lambda: lambda: device)
    PluginBackend(entry, Options(threads=1)).refusal(value)
    (node,) = nodes
    return node.operator, node.attributes


@pytest.mark.parametrize("operator", DOCUMENTED)
def test_a_documented_operator(operator):
    value, attributes = DOCUMENTED[operator]
    assert handed(value) == (operator, attributes)


def test_every_operator_of_the_manual_is_pinned():
    page = (Path(__file__).parents[1] / "docs" / "backends.md").read_text(encoding="utf-8")
    table = page.partition("| `operator` | `attributes` |")[2].partition("\n\n")[0]
    names = [name for row in table.split("\n")[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])]
    assert sorted(names) == sorted(DOCUMENTED)


def test_a_renamed_primitive_keeps_its_name():
    assert handed(OptimizationBarrier(7)(X)) == ("Again", {"tag": 7})


def test_cases_keep_the_names_that_authors_skip_them_by():
    names = {"packed-17-columns", "add-of-specials", "gradient-of-matmul", "inverted-block-with-shortcuts", "top-k"}
    assert names <= set(plugin.case_names())
