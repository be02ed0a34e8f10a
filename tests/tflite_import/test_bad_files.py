"""Files that cannot be run give one error of ours, which names all that is wrong."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import dunnock
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import Operator, Subgraph, Tensor, around, build, fed, ints, options, pack, weight, write
from tests.tflite_import.peers import our_results
from tests.tflite_import.test_files import WEIGHTS, dense_layer, signed_file


def problems_of(content: bytes) -> list[str]:
    with pytest.raises(dunnock.DunnockError) as raised:
        dunnock.load(content)
    return list(map(str, raised.value.problems))


def sample(*shape: int) -> Tensor:
    return fed(np.ones(shape, np.float32))


def test_every_refusal_is_in_one_message():
    x, words = Tensor((4,)), Tensor((4,), name="words", fields={"type": schema.TensorType.STRING})
    a, b, c, d, e = (Tensor(name=name) for name in "abcde")
    operators = [
        Operator("MyFilter", [x], [a]),
        Operator("FlexErf", [a], [b]),
        Operator("HASHTABLE_LOOKUP", [b], [c, Tensor()]),
        Operator("RESHAPE", [x, ints(3)], [d]),
        Operator("ADD", [c, d], [e]),
    ]
    expected = [
        "MyFilter 'a': this custom operator",
        "FlexErf 'b': this Flex",
        "HASHTABLE_LOOKUP 'c': this operator",
        "the type STRING is not supported, and is used by 'words'",
        "RESHAPE 'd': float32[4] has 4 elements",
    ]
    problems = problems_of(write(Subgraph([x, words], operators, [e])))
    assert [problem[: len(start)] for problem, start in zip(problems, expected, strict=True)] == expected


def test_a_custom_operator_is_refused_even_in_a_branch_not_taken():
    x, y, kept, given, result = (Tensor((4,)) for _ in range(5))
    choice = Operator("IF", [weight([True]), x], [y], options("If", thenSubgraphIndex=1, elseSubgraphIndex=2))
    branches = Subgraph([kept], [], [kept]), Subgraph([given], [Operator("Rare", [given], [result])], [result])
    (problem,) = problems_of(write(Subgraph([x], [choice], [y]), *branches))
    assert problem.startswith("Rare ")


BLOCKWISE = schema.QuantizationParametersT(detailsType=2, details=schema.BlockwiseQuantizationT(blockSize=4))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(
            ({"type": getattr(schema.TensorType, name)}, f"the type {name}")
            for name in ("INT2", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2", "BFLOAT16", "COMPLEX128", "VARIANT")
        ),
        ({"type": 99}, "the type numbered 99"),
        ({"quantization": BLOCKWISE}, "block-wise quantisation, other than of a signed matrix with no zero points"),
        ({"externalBuffer": 1, "buffer": 0}, "an external buffer"),
    ],
)
def test_newer_kinds_of_tensor_are_refused_by_name(fields, named):
    (problem,) = problems_of(write(dense_layer(weight(WEIGHTS, name="w", fields=fields))))
    assert problem.startswith(f"{named} is not supported, and is used by 'w'")


def layer(**fields) -> Operator:
    return Operator("FULLY_CONNECTED", [sample(1, 4), weight(WEIGHTS)], [Tensor()], options("FullyConnected", **fields))


@pytest.mark.parametrize(
    ("operator", "cause"),
    [
        (layer(quantSpec=[1, 2]), "a field of a newer schema"),
        (Operator("FULLY_CONNECTED", [sample(1, 4), sample(2, 0)], [Tensor()], options("FullyConnected")), "open"),
        (
            Operator("RANGE", [weight(0, np.int32), weight(np.nan, np.float32), weight(1, np.int32)], [Tensor()]),
            "float32",
        ),
        (layer(weightsFormat=1), "weights_format=1"),
        (layer(fusedActivationFunction=5), "fused_activation_function=5"),
        (Operator("ABS", [sample(2)], [Tensor()], options("LeakyRelu", alpha=0.5)), "its option 'alpha'"),
        (Operator("ABS", [sample(2), sample(2)], [Tensor()]), "more than it takes"),
        (Operator("ADD", [sample(2)], [Tensor()]), "input 1 is required"),
        (Operator("ABS", [sample(2)], [Tensor(), Tensor()]), "has 2 outputs, but gives 1"),
        (Operator("ABS", [sample(2)], [Tensor(dtype=np.int32)]), "declared as int32, but is computed as float32"),
        (Operator("ABS", [Tensor((2,))], [Tensor()]), "nothing before computes it"),
        (Operator("EXPAND_DIMS", [sample(2), fed([0], np.int32)], [Tensor()]), "axis must be known before a run"),
        (Operator("MAX_POOL_2D", [sample(1, 2, 2, 1)], [Tensor()], options("Pool2D")), "must be at least 1"),
        (Operator("DEQUANTIZE", [fed([1], np.int8, scale=-1)], [Tensor()]), "scales must be finite and not negative"),
        (Operator("DEQUANTIZE", [fed([1], np.int8, scale=[1, 2])], [Tensor()]), "2 scales"),
        (Operator("TFLite_Detection_PostProcess", [], [Tensor()], b"\x07"), "its options are damaged"),
        (Operator("ABS", [Tensor((3,), data=np.float32([1, 2]))], [Tensor()]), "needs 12 bytes, but has 8"),
    ],
)
def test_a_faulty_operator(operator, cause):
    (problem,) = problems_of(write(around(operator)))
    assert cause in problem


@pytest.mark.parametrize(
    ("operator", "rest"), [("GATHER", []), ("GATHER_ND", []), ("SCATTER_ND", [sample(1, 3), ints(4, 3)])]
)
@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_fails_the_run(operator, rest, index):
    indices = fed([[index]], np.int32)
    subgraph = around(Operator(operator, [indices, *rest] if rest else [sample(4, 3), indices], [Tensor()]))
    content = write(subgraph)
    inputs = {info.name: tensor.sample for info, tensor in zip(dunnock.load(content).inputs, subgraph.inputs)}
    with pytest.raises(dunnock.DunnockError, match=f"{operator} .*out of range"):
        our_results(content, [inputs], ["cpu", "reference"])


def test_an_index_beyond_a_table_of_the_file():
    model = build(dense_layer(weight(WEIGHTS)))
    model.subgraphs[0].operators[0].inputs[1] = 9
    assert "it refers to tensor 9, but has 3" in problems_of(pack(model))[0]


def test_every_truncation_is_refused(tmp_path):
    content, path = signed_file(), tmp_path / "cut.tflite"
    # Only the zeros that pad the end can be lost unnoticed.
    for length in range(len(content.rstrip(b"\0"))):
        path.write_bytes(content[:length])
        with pytest.raises(dunnock.DunnockError, match=r"cut\.tflite.*truncated"):
            dunnock.load(path)


@pytest.mark.slow
def test_a_changed_byte_gives_our_error_or_a_model():
    random, refused = np.random.default_rng(0), 0
    for case in CASES:
        content = bytearray(write(case.subgraph()))
        content[random.integers(8, len(content))] ^= 1 << random.integers(8)
        try:
            dunnock.load(bytes(content))
        except dunnock.DunnockError:
            refused += 1
    assert refused > len(CASES) / 5
