"""The operators that ONNX Runtime's optimiser and quantiser write, each against ONNX Runtime."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import dunnock
from tests.onnx_import.models import Fed, load, one_node, run_oracle, weights

BATCH, LENGTH, PAST, HEADS, SIZE = 2, 5, 3, 4, 16
HIDDEN = HEADS * SIZE


class Given:
    """An array that arrives at run time. `names` stand for its first extents."""

    def __init__(self, array, *names):
        self.array = np.asarray(array)
        self.fed = Fed((*names, *self.array.shape[len(names) :]), str(self.array.dtype))


def noise(seed, *shape):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def tokens(seed, width=HIDDEN, length=LENGTH, batch=BATCH, name="s"):
    return Given(noise(seed, batch, length, width), "b", name)


def whole(high, *shape, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(0, high, shape).astype(dtype)


def build(operator, operands, outputs=1, domain="com.microsoft", opset=21, **attributes):
    listed = [x.fed if isinstance(x, Given) else x for x in operands]
    model = one_node(operator, *listed, outputs=outputs, opset=opset, domain=domain, **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, {f"x{place}": x.array for place, x in enumerate(operands) if isinstance(x, Given)}


def compare(model, inputs, backends=("cpu",)):
    outputs = load(model).compile(backends=list(backends), threads=1).run(inputs)
    for actual, expected in zip(outputs.values(), run_oracle(model, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)


def check(operator, *operands, **options):
    compare(*build(operator, operands, **options))


@pytest.mark.parametrize(
    ("operator", "bias", "attributes"),
    [
        ("Gelu", None, {}),
        ("BiasGelu", weights(HIDDEN), {}),
        ("FastGelu", None, {}),
        ("FastGelu", weights(HIDDEN), {}),
        ("QuickGelu", None, {}),
        ("QuickGelu", None, {"alpha": 1.0}),
    ],
)
def test_gelu(operator, bias, attributes):
    check(operator, tokens(0), *([] if bias is None else [bias]), **attributes)


@pytest.mark.parametrize(
    ("name", "numbers"),
    [("Relu", []), ("Tanh", []), ("LeakyRelu", [0.3]), ("HardSigmoid", [0.1, 0.4]), ("Clip", [-1.0, 2.0])],
)
def test_fused_conv(name, numbers):
    operands = Given(noise(0, 2, 3, 5, 5)), weights(4, 3, 3, 3), weights(4), Given(noise(1, 2, 4, 5, 5))
    settings = {"activation_params": numbers} if numbers else {}
    check("FusedConv", *operands, activation=name, pads=[1, 1, 1, 1], **settings)


@pytest.mark.parametrize(
    "settings",
    [{"activation": "Relu"}, {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4}],
)
def test_fused_gemm(settings):
    check("FusedGemm", Given(noise(0, 3, 5)), weights(4, 5), weights(4), transB=1, alpha=0.5, **settings)


@pytest.mark.parametrize("has_segments", [True, False])
def test_quantized_embed_layer_normalization(has_segments):
    def own(place, operand):
        return operand if has_segments or place != 2 else None

    tables = [whole(256, *shape, dtype=np.uint8) for shape in ((9, 8), (7, 8), (2, 8), (8,))]
    groups = (
        [*tables, tables[3][::-1]],
        [np.float32(0.01 * (1 + place)) for place in range(5)],
        [np.uint8(100 + 9 * place) for place in range(5)],
    )
    stored, scales, zero_points = ([own(*pair) for pair in enumerate(group)] for group in groups)
    ids, segments, mask = Given(whole(9, 2, 5)), Given(whole(2, 2, 5)), Given(np.int32([[1] * 5, [1, 1, 0, 0, 0]]))
    operands = ids, own(2, segments), *stored, mask, *scales, *zero_points
    check("QEmbedLayerNormalization", *operands, outputs=2, epsilon=1e-5)


@pytest.mark.parametrize(
    "flags", [(), ("transA",), ("transB", "transBatchA"), ("transA", "transBatchA", "transBatchB")]
)
def test_fused_matmul(flags):
    operands = Given(noise(0, 3, 3, 3, 3)), Given(noise(1, 3, 3, 3, 3))
    check("FusedMatMul", *operands, alpha=0.5, **dict.fromkeys(flags, 1))


def test_fused_matmul_does_not_transpose_a_vector():
    check("FusedMatMul", Given(noise(0, 4)), weights(3, 4), transA=1, transB=1)


@pytest.mark.parametrize("axis", [-1, 1])
def test_layer_norms_in_the_standard_domain(axis):
    x, gain = Given(noise(0, 2, 3, 8) + 3), weights(*(2, 3, 8)[axis:])
    check("SimplifiedLayerNormalization", x, gain, domain="", opset=14, axis=axis, epsilon=0.1, outputs=2)
    check("LayerNormalization", x, gain, gain * 2, domain="", opset=11, axis=axis)


@pytest.mark.parametrize("skip", [tokens(1), noise(1, 1, LENGTH, HIDDEN), noise(1, LENGTH, HIDDEN)])
@pytest.mark.parametrize(
    ("operator", "vectors"),
    [*(("SkipLayerNormalization", n) for n in (1, 2, 3)), *(("SkipSimplifiedLayerNormalization", n) for n in (1, 2))],
)
def test_skip_layer_norm(operator, vectors, skip):
    model, inputs = build(operator, [tokens(0), skip, *(noise(n, HIDDEN) for n in range(vectors))], 4, epsilon=0.01)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    compare(model, inputs)


def embedding_operands(segments=True, mask=None, positions=None, ids=None):
    return [
        Given(whole(20, BATCH, LENGTH) if ids is None else ids, "b", "s"),
        Given(whole(2, BATCH, LENGTH), "b", "s") if segments else None,
        *(weights(20, 8), weights(9, 8), weights(2, 8) if segments else None, noise(0, 8), noise(1, 8)),
        *(None if x is None else Given(x) for x in (mask, positions)),
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"segments": False, "mask": np.int32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]])},
        {"positions": whole(9, BATCH, LENGTH)},
        {"positions": whole(9, 1, LENGTH)},
    ],
)
def test_embed_layer_norm(options):
    check("EmbedLayerNormalization", *embedding_operands(**options), outputs=3)


@pytest.mark.parametrize("token", [-1, 20])
def test_a_token_outside_the_vocabulary_is_an_error(token):
    model, inputs = build("EmbedLayerNormalization", embedding_operands(ids=np.full((BATCH, LENGTH), token, np.int32)))
    with pytest.raises(dunnock.DunnockError, match=r"'tested'.*out of range"):
        load(model).compile().run(inputs)


def mask_of(form, total):
    raw = whole(2, BATCH, LENGTH, total)
    raw[..., 0] = 1
    forms = {"ends": [total - 2, total], "ends and starts": [total - 1, total, 0, 1], "keys": raw[:, 0], "pairs": raw}
    return None if form is None else Given(np.int32(forms[form]))


MASKS = [None, "ends", "ends and starts", "keys", "pairs"]


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("past", "unidirectional"), [(0, 0), (0, 1), (PAST, 1)])
def test_attention(mask, past, unidirectional):
    cache = Given(noise(3, 2, BATCH, HEADS, past, SIZE)) if past else None
    operands = tokens(0, 24), weights(24, 3 * HIDDEN) / 5, weights(3 * HIDDEN), mask_of(mask, past + LENGTH), cache
    check("Attention", *operands, num_heads=HEADS, unidirectional=unidirectional, outputs=1 + bool(past))


@pytest.mark.parametrize("bias_axes", [(1, HEADS), (BATCH, 1)])
def test_attention_with_a_bias_and_narrower_values(bias_axes):
    operands = tokens(0, 24), weights(24, 40) / 5, weights(40), mask_of("keys", LENGTH), None
    options = {"num_heads": HEADS, "qkv_hidden_sizes": [16, 16, 8], "scale": 0.3, "mask_filter_value": -2.0}
    check("Attention", *operands, Given(noise(1, *bias_axes, LENGTH, LENGTH)), **options)


@pytest.mark.parametrize("by_column", [False, True])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_quantized_attention(dtype, by_column):
    shape = (3 * HIDDEN,) if by_column else ()
    scales = np.asarray(whole(5, *shape) / 1000 + 0.002, np.float32)
    shift = 50 * (dtype == np.int8)  # Without VNNI, the oracle saturates on signed weights beyond 64.
    matrix, zero_points = (np.asarray(whole(100, *axes) - shift, dtype) for axes in ((24, 3 * HIDDEN), shape))
    x = Given(whole(256, BATCH, LENGTH, 24, dtype=np.uint8), "b", "s")
    operands = x, matrix, weights(3 * HIDDEN), Given(np.float32(0.005)), scales, mask_of("keys", LENGTH)
    check("QAttention", *operands, Given(np.uint8(120)), zero_points, num_heads=HEADS)


@pytest.mark.parametrize("mask", [None, "ends", "keys", "pairs"])
@pytest.mark.parametrize(("past", "unidirectional"), [(0, 0), (0, 1), (PAST, 0), (PAST, 1)])
def test_multi_head_attention(mask, past, unidirectional):
    caches = [Given(noise(seed, BATCH, HEADS, past, SIZE), "b", HEADS, "p") if past else None for seed in (4, 5)]
    bias = Given(noise(6, 1, HEADS, LENGTH, past + LENGTH))
    operands = *map(tokens, range(3)), weights(3 * HIDDEN), mask_of(mask, past + LENGTH), bias, *caches
    check("MultiHeadAttention", *operands, num_heads=HEADS, unidirectional=unidirectional, outputs=3 if past else 1)


@pytest.mark.parametrize(("length", "unidirectional"), [(LENGTH, 0), (1, 1)])
def test_cross_attention(length, unidirectional):
    operands = tokens(0, length=length), tokens(1, length=7, name="t"), tokens(2, 8, length=7, name="t")
    check("MultiHeadAttention", *operands, num_heads=HEADS, scale=0.1, unidirectional=unidirectional)


def test_cross_attention_over_a_cache():
    caches = (Given(noise(seed, BATCH, HEADS, 7, SIZE)) for seed in (1, 2))
    check("MultiHeadAttention", tokens(0), *caches, weights(3 * HIDDEN), num_heads=HEADS)


@pytest.mark.parametrize("first_packed", [0, 1])
def test_packed_attention_equals_the_plain_form(first_packed):
    """ONNX Runtime has no CPU kernel for packed inputs."""
    parts = [tokens(seed) for seed in range(3)]
    packed = np.stack([x.array.reshape(BATCH, LENGTH, HEADS, SIZE) for x in parts[first_packed:]], 3)
    model, inputs = build("MultiHeadAttention", [*parts[:first_packed], Given(packed)], num_heads=HEADS)
    (expected,) = run_oracle(*build("MultiHeadAttention", parts, num_heads=HEADS))
    np.testing.assert_allclose(load(model).compile().run(inputs)["y0"], expected, rtol=1e-4, atol=2e-5)


def angles(pairs):
    return np.cos(weights(20, pairs)), np.sin(weights(20, pairs))


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.int64([3]), whole(20, BATCH, LENGTH, dtype=np.int64)], ids=["first", "each"])
@pytest.mark.parametrize(
    ("x", "pairs", "attributes"),
    [
        (tokens(0), SIZE // 2, {}),
        (tokens(0), 2, {"num_heads": HEADS, "rotary_embedding_dim": 4}),
        (Given(noise(0, BATCH, HEADS, LENGTH, SIZE)), SIZE // 2, {}),
    ],
)
def test_rotary_embedding(x, pairs, attributes, positions, interleaved):
    check("RotaryEmbedding", x, Given(positions), *angles(pairs), interleaved=interleaved, **attributes)


def grouped_operands(length, held, totals, packed=False, size=SIZE):
    batch = len(totals)
    parts = [tokens(seed, heads * size, length, batch) for seed, heads in enumerate((HEADS, 2, 2))]
    if packed:
        parts = [tokens(0, (HEADS + 4) * size, length, batch), None, None]
    caches = [None if held is None else Given(noise(seed, batch, 2, held, size), "b", 2, "p") for seed in (4, 5)]
    return [*parts, *caches, Given(np.int32(totals) - 1, "b"), Given(np.int32(max(totals)))]


def check_grouped(*operands, **options):
    check("GroupQueryAttention", *operands, num_heads=HEADS, kv_num_heads=2, outputs=3, **options)


STEPS = {
    "prompt": (5, None, [5, 5]),
    "prompt and an empty cache": (5, 0, [5, 5]),
    "token": (1, 6, [7, 7]),
    "tokens at different places": (1, 6, [4, 7]),
    "token into a roomy cache": (1, 12, [3, 6]),
    "second prompt": (3, 4, [7]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("rotary", [None, 0, 1])
def test_group_query_attention(step, rotary):
    operands = grouped_operands(*STEPS[step], packed=rotary == 1)
    if rotary is None:
        check_grouped(*operands)
    else:
        check_grouped(*operands, *angles(SIZE // 2), do_rotary=1, rotary_interleaved=rotary)


@pytest.mark.parametrize("step", ["prompt", "tokens at different places", "second prompt"])
@pytest.mark.parametrize("option", ["window", "cap", "smooth", "sink", "positions", "partly turned"])
def test_group_query_attention_options(step, option):
    length, _, totals = STEPS[step]
    bias = Given(noise(7, 1, HEADS, length, max(totals)))
    positions = Given(whole(20, len(totals), length, dtype=np.int64))
    extra, attributes = {
        "window": ([], {"local_window_size": 2}),
        "cap": ([None, None, None, bias], {"softcap": 1.5, "scale": 0.5}),
        "smooth": ([], {"smooth_softmax": 1}),
        "sink": ([None] * 4 + [weights(HEADS)], {}),
        "positions": ([*angles(16), positions], {"do_rotary": 1}),
        "partly turned": (angles(8), {"do_rotary": 1}),
    }[option]
    check_grouped(*grouped_operands(*STEPS[step], size=32), *extra, **attributes)


def test_a_padded_prompt_is_right_within_its_length():
    model, inputs = build("GroupQueryAttention", grouped_operands(5, None, [3, 5]), 3, num_heads=HEADS, kv_num_heads=2)
    actual, expected = load(model).compile().run(inputs)["y0"], run_oracle(model, inputs)[0]
    is_token = np.arange(5) < [[3], [5]]
    np.testing.assert_allclose(actual[is_token], expected[is_token], rtol=1e-4, atol=2e-5)


def test_a_length_beyond_the_cache_is_an_error():
    model, inputs = build("GroupQueryAttention", grouped_operands(1, 3, [9]), 3, num_heads=HEADS, kv_num_heads=2)
    with pytest.raises(dunnock.DunnockError, match=r"'tested'.*out of range"):
        load(model).compile().run(inputs)


def nbits_operands(bits, depth, block, zero_points, columns=21):
    blocks = -(-depth // block)
    forms = {
        None: None,
        "packed": whole(256, columns, -(-blocks * bits // 8), dtype=np.uint8),
        "float": noise(1, columns, blocks) + 2 ** (bits - 1),
    }
    packed = whole(256, columns, blocks, block * bits // 8, dtype=np.uint8)
    operands = [packed, weights(columns, blocks) / 2**bits, forms[zero_points]]
    return operands, {"K": depth, "N": columns, "bits": bits, "block_size": block}


@pytest.mark.parametrize(("depth", "block"), [(64, 32), (40, 16), (24, 128)])
@pytest.mark.parametrize(("bits", "zero_points"), [*itertools.product([2, 4, 8], [None, "packed"]), (4, "float")])
def test_matmul_nbits(bits, zero_points, depth, block):
    operands, attributes = nbits_operands(bits, depth, block, zero_points)
    check("MatMulNBits", tokens(0, depth), *operands, None, weights(21), **attributes)


@pytest.mark.parametrize("bits", [4, 8])
def test_matmul_nbits_rounds_activations_where_it_may_and_is_saved(bits, tmp_path):
    operands, attributes = nbits_operands(bits, 64, 32, "packed")
    exact = run_oracle(*build("MatMulNBits", [tokens(0, 64), *operands], **attributes))[0]
    model, inputs = build("MatMulNBits", [tokens(0, 64), *operands], accuracy_level=4, **attributes)
    assert 1e-4 < np.linalg.norm(load(model).compile().run(inputs)["y0"] - exact) / np.linalg.norm(exact) < 1e-2
    assert dunnock.verify(load(model), inputs).ok
    load(model).specialize(shapes={"x0": inputs["x0"].shape}).save(tmp_path / "m.onnx")
    saved = dunnock.load(tmp_path / "m.onnx").compile(backends=["reference"]).run(inputs)["y0"]
    np.testing.assert_allclose(saved, exact, rtol=1e-4, atol=2e-5)


def test_matmul_nbits_of_a_vector_on_the_reference():
    operands, attributes = nbits_operands(4, 40, 16, "packed")
    compare(*build("MatMulNBits", [Given(noise(0, 40)), *operands], **attributes), ["reference"])


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_of_packed_bytes(bits, has_zero_points):
    data, zero_points = (whole(256, 9, -(-count * bits // 8), dtype=np.uint8) for count in (48, 3))
    operands = data, Given([[0, -1, 4], [9, 8, -10]], "b"), weights(9, 3), zero_points if has_zero_points else None
    check("GatherBlockQuantized", *operands, bits=bits, block_size=16)


@pytest.mark.parametrize(("gathered", "blocked"), [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_gather_of_four_bit_types(dtype, gathered, blocked):
    shape = [2 if axis == blocked else 20 for axis in range(2)]
    operands = (
        whole(16, 20, 20).astype(dtype),
        Given([[0, -1], [17, 3]]),
        weights(*shape),
        whole(16, *shape).astype(dtype),
    )
    attributes = {"gather_axis": gathered, "quantize_axis": blocked, "block_size": 16}
    compare(*build("GatherBlockQuantized", operands, **attributes), ["cpu", "reference"])


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "named"),
    [
        ("Attention", [tokens(0), weights(HIDDEN, 12)], {"num_heads": 2, "do_rotary": 1}, "do_rotary=1"),
        ("Attention", [tokens(0), weights(HIDDEN, 12), None, whole(2, 2, 1, 8, 8)], {"num_heads": 2}, "mask of 4 axes"),
        ("GroupQueryAttention", grouped_operands(5, None, [5]), {"sliding_window_cache": 1}, "sliding_window_cache"),
        ("GroupQueryAttention", [*grouped_operands(5, None, [5]), *[None] * 5, weights(1)], {}, "k_scale"),
        ("MatMulNBits", [tokens(0)], {"bits": 3}, "bits=3"),
        ("MatMulNBits", [tokens(0), None, None, None, whole(2, 4)], {}, "g_idx"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(operator, operands, attributes, named):
    with pytest.raises(dunnock.DunnockError, match=f"'tested'.*{named}.* is not supported"):
        load(build(operator, operands, **attributes)[0])
