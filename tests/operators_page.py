"""Writes the tables of docs/operators.md, by running examples of each operator: `python -m tests.operators_page`."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import dunnock
from dunnock.api.model import module_of
from dunnock.formats.onnx.converters import DOMAINS
from dunnock.formats.tflite.converters.registry import BUILTINS, CUSTOMS
from dunnock.ir.graph import Graph
from dunnock.ir.values import Constant
from dunnock.ops.primitives.movement import reshape
from dunnock.ops.primitives.reduction import reduce
from dunnock.ops.primitives.sources import Input
from dunnock.passes.pipeline import optimize
from dunnock.train.autodiff import differentiate
from dunnock.train.unrolling import unroll_recurrences
from tests.onnx_import import test_classical_models, test_operators, test_quantized, test_selection
from tests.onnx_import.models import SIZES, fed, from_text, load, one_node, sample_inputs, weights
from tests.onnx_import.node_cases import inputs_of, node_cases
from tests.tflite_import import cases as tflite_cases
from tests.tflite_import.files import write

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARK = "<!-- Everything below is written by `python -m tests.operators_page`. -->\n"
MOST_EXAMPLES = 4
NARROW_OR_WIDE_FLOATS = {code for name, code in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"} - {
    TensorProto.FLOAT
}


@dataclass(frozen=True)
class Example:
    contents: bytes
    inputs: dict

    @property
    def model(self) -> dunnock.Model:
        return dunnock.load(self.contents)


def runs_on_the_cpu(example: Example) -> bool:
    session = example.model.compile(backends=["cpu", "reference"], threads=1)
    session.run(example.inputs)
    return not session.fallbacks


def _with_settings_fixed(example: Example) -> dunnock.Model:
    """Node tests pass shapes, axes and scales as inputs, where a real model holds them."""
    if not module_of(example.model).is_whole:
        model = onnx.load_from_string(example.contents)
        for info in list(model.graph.input)[1:]:
            if isinstance(array := example.inputs.get(info.name), np.ndarray | np.generic):
                model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), info.name))
                model.graph.input.remove(info)
        return load(model)
    return example.model


def has_a_gradient(example: Example) -> bool | None:
    """From some float output to some float input or weight. None where the example has no floats at one end."""
    try:
        imported = module_of(_with_settings_fixed(example))
        tables = [x for x in imported.graph.nodes if isinstance(x.op, Constant) and x.op.name and x.rank > 1]
        floats = [x for x in (*imported.inputs.values(), *tables) if x.dtype.kind == "f"]
        weights = {x: Input(f"weight {number}", x.type)() for number, x in enumerate(floats)}
        graph = Graph({}, imported.outputs).mapped(replacements=weights)
        ends = [y for y in optimize(unroll_recurrences(graph), lambda _: False).outputs.values() if y.dtype.kind == "f"]
        if not (weights and ends):
            return None
        return any(differentiate(reshape(reduce("add", y, range(y.rank)), ()), set(weights.values())) for y in ends)
    except dunnock.DunnockError:
        return False


COLUMNS = {"`cpu`": runs_on_the_cpu, "Gradient": has_a_gradient}
"""A heading, and the question that is asked of each example."""


SEQUENCES = """(float[2, 3] x) => (float[] y, int64 length) <int64 zero = {0}> {
    empty = SequenceEmpty()  one = SequenceInsert(empty, x)  first = SequenceAt(one, zero)
    two = SequenceConstruct(first, x)  held = Optional(two)  again = OptionalGetElement(held)
    rest = SequenceErase(again)  length = SequenceLength(rest)  y = ConcatFromSequence <axis = 0> (two)
}"""


def _without_node_tests():
    x, row, square, heads = fed(2, 3, 16), weights(16), weights(16, 16), {"num_heads": 2}
    tokens, bytes_, one = fed(2, 3, dtype="int32"), np.ones((16, 48), np.int8), np.float32(1)
    nibbles, scales = np.ones((16, 1, 8), np.uint8), weights(16, 1)
    microsoft = test_quantized.microsoft
    return [
        *(one_node(operator, shape=[3]) for operator in ("RandomNormal", "RandomUniform")),
        *(one_node(operator, fed(2, 3)) for operator in ("RandomNormalLike", "RandomUniformLike", "Multinomial")),
        from_text(SEQUENCES),
        one_node("SimplifiedLayerNormalization", x, row),
        *(microsoft(operator, x) for operator in ("Gelu", "FastGelu", "QuickGelu")),
        microsoft("BiasGelu", x, row),
        microsoft("FusedMatMul", x, square),
        microsoft("FusedGemm", fed(2, 16), square, activation="Relu"),
        microsoft("FusedConv", x, weights(4, 3, 2), activation="Relu"),
        microsoft("Attention", x, weights(16, 48), weights(48), **heads),
        microsoft("QAttention", fed(2, 3, 16, dtype="uint8"), bytes_, weights(48), one, one, **heads),
        microsoft("MultiHeadAttention", x, x, x, **heads),
        microsoft("GroupQueryAttention", x, x, x, None, None, np.int32([2, 2]), np.int32(3), kv_num_heads=2, **heads),
        *(microsoft(f"Skip{kind}LayerNormalization", x, x, row) for kind in ("", "Simplified")),
        microsoft("EmbedLayerNormalization", tokens, None, square, square, None, row, row),
        microsoft("RotaryEmbedding", x, np.int64([0]), weights(3, 4), weights(3, 4)),
        microsoft("MatMulNBits", x, nibbles, scales, K=16, N=16, bits=4, block_size=16),
        microsoft("GatherBlockQuantized", nibbles[:, 0], tokens, scales, block_size=16),
        microsoft("QLinearReduceMean", fed(2, 3, dtype="uint8"), one, None, one, None, axes=[1], keepdims=0),
    ]


def _any_inputs(model) -> dict:
    return {name: np.abs(x) for name, x in sample_inputs(load(model), SIZES[0]).items()}


def _onnx_examples() -> dict[tuple[str, str], list[Example]]:
    """An operator alone and with no floats but float32, or failing that, in whatever test has it."""
    ranked = defaultdict(lambda: defaultdict(list))

    def add(model, inputs):
        types = {info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)}
        rank = len(model.graph.node) > 1, bool(types & NARROW_OR_WIDE_FLOATS)
        for node in model.graph.node:
            ranked[node.domain, node.op_type][rank].append(Example(model.SerializeToString(), inputs))

    for name, case in sorted(node_cases().items()):
        if "_expanded" not in name:
            add(case.model, inputs_of(case))
    tables = (
        test_operators.CASES,
        test_selection.CASES,
        test_quantized.EXACT,
        test_quantized.ROUNDED,
        test_quantized.FLOAT,
        test_classical_models.CASES,
    )
    for model in (*(m for table in tables for m in table.values()), *_without_node_tests()):
        if any((node.domain, node.op_type) not in ranked for node in model.graph.node):
            add(model, _any_inputs(model))
    floats = [one_node(name, fed(3), np.int64(0)) for name in ("CumSum", "CumProd")] + [one_node("Trilu", fed(3, 3))]
    # ONNX tests these only in other types, and casts only to and from the rarer types.
    for model in (one_node("Cast", fed(3), to=TensorProto.INT32), one_node("CastLike", fed(3), np.int64(0)), *floats):
        del ranked["", model.graph.node[0].op_type]
        add(model, _any_inputs(model))
    return {key: by_rank[min(by_rank)] for key, by_rank in ranked.items()}


def _tflite_examples(operator: str) -> list[Example]:
    cases = [case for case in tflite_cases.CASES if case.operator == operator]
    examples = []
    for case in [case for case in cases if case.form == "float32"] or cases:
        subgraph = case.subgraph()
        contents = write(subgraph)
        names = [info.name for info in dunnock.load(contents).inputs]
        examples.append(Example(contents, {name: tensor.sample for name, tensor in zip(names, subgraph.inputs)}))
    return examples


def _answer(question, examples: list[Example]) -> str:
    answers = set(map(question, examples[:: -(-len(examples) // MOST_EXAMPLES) or 1]))
    if not (answers := answers - {None}):
        return "-" if examples else "not tried"
    return "partly" if len(answers) > 1 else "yes" if answers.pop() else "no"


def _table(title: str, examples: dict[str, list[Example]]) -> str:
    rows = [["Operator", *COLUMNS], ["---"] * (1 + len(COLUMNS))]
    rows += [[f"`{name}`", *(_answer(ask, examples[name]) for ask in COLUMNS.values())] for name in sorted(examples)]
    return f"\n### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def current_page() -> str:
    examples = _onnx_examples()
    tables = [
        _table(
            f"ONNX, `{domain}`" if domain else "ONNX", {name: examples.get((domain, name), []) for name in converters}
        )
        for domain, converters in sorted(DOMAINS.items())
        if domain != "ai.onnx"
    ]
    tables.append(_table("TFLite", {name: _tflite_examples(name) for name in BUILTINS | CUSTOMS}))
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(current_page())
