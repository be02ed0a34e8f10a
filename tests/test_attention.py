"""Attention from each source: the right values, in one step of the CPU back end."""

import numpy as np
import pytest

import dunnock
from dunnock import train
from dunnock.api.model import module_of
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.runtime.compiled_graph import CompiledGraph
from tests.nntrainer.files import write_layers
from tests.onnx_import.models import from_text, load, run_oracle
from tests.onnx_import.test_microsoft import HEADS, build, grouped_operands, noise, tokens
from tests.tflite_import.files import Operator, Subgraph, Tensor, options, weight, write

FEED = {"q": noise(0, 2, 4, 5, 8), "k": noise(1, 2, 2, 7, 8), "v": noise(2, 2, 2, 7, 3)}
SEEN = noise(3, 2, 1, 5, 7) > 0
SEEN[1, 0, 2] = False


def expected(q, k, v, bias=0.0, scale=None, cap=None):
    """A wholly masked row gives zeros."""
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = np.float64(q) @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    powers = np.exp((scores if cap is None else cap * np.tanh(scores / cap)) + bias)
    return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ v


def bias_of(seen):
    return np.where(seen, 0, -np.inf).astype(np.float32)


def kernels_of(model):
    graph = module_of(model).graph
    compiled = CompiledGraph(graph, create_backends(["cpu"], Options(threads=2)), is_draft=True)
    return [step.kernel for _, step in compiled.steps]


def check(model, feed, wanted, products=0):
    found, *_ = model.compile(backends=["cpu"], threads=2).run(feed).values()
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    kernels = kernels_of(model)
    assert [kernels.count(name) for name in ("attention", "softmax", "gemm")] == [1, 0, products]


def built(feed, **settings):
    g = dunnock.GraphBuilder()
    q, k, v, *mask = (g.input(name, x.dtype, x.shape) for name, x in feed.items())
    return g.build({"y": g.attention(q, k, v, mask=mask[0] if mask else None, **settings)})


def test_the_builder_makes_one_step_and_copies_no_head():
    check(built(FEED), FEED, expected(**FEED))
    assert kernels_of(built(FEED)) == ["attention"]


@pytest.mark.parametrize("mask", [SEEN, bias_of(SEEN)], ids=["boolean", "additive"])
def test_the_builder_masks_and_is_saved_and_loaded(mask, tmp_path):
    feed = FEED | {"mask": mask}
    model = built(feed, causal=True, scale=0.4, soft_cap=1.5)
    wanted = expected(**FEED, bias=bias_of(SEEN & np.tri(5, 7, 2, bool)), scale=0.4, cap=1.5)
    check(model, feed, wanted)
    model.save(tmp_path / "m.onnx")
    check(dunnock.load(tmp_path / "m.onnx"), feed, wanted)


def test_causal_queries_before_the_first_key_give_zeros():
    feed = FEED | {"q": noise(0, 2, 4, 9, 8)}
    check(built(feed, causal=True), feed, expected(**feed, bias=bias_of(np.tri(9, 7, -2, bool))))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"k": noise(1, 2, 3, 7, 8)}, "4 heads, which is no multiple of the key's 3"),
        ({"k": noise(1, 2, 2, 7, 9)}, "must have one head size"),
        ({"v": noise(1, 2, 2, 6, 3)}, "7 keys, but 6 values"),
        ({"mask": SEEN[..., :6]}, "do not broadcast"),
        ({"mask": np.int32(SEEN)}, "mask must be"),
    ],
)
def test_the_builder_refuses(changed, message):
    with pytest.raises(dunnock.DunnockError, match=message):
        built(FEED | changed)


def test_a_bias_trains_beside_a_wholly_masked_row():
    g = dunnock.GraphBuilder()
    q, k, v = (g.input(name, x.dtype, (1, *x.shape[1:])) for name, x in FEED.items())
    start = noise(4, 4, 5, 7)
    bias = g.constant(start, name="bias")
    model = g.build({"y": g.attention(q, k, v, mask=g.add(bias, bias_of(SEEN[1])))})
    trainer = train.Trainer(model, loss="mse", optimizer=train.SGD(learning_rate=1.0))
    trainer.step(FEED, np.zeros((2, 4, 5, 3), np.float32))
    nudge = noise(5, *start.shape).astype(np.float64) * 1e-5
    up, down = (np.mean(expected(**FEED, bias=start + bias_of(SEEN[1]) + x) ** 2) for x in (nudge, -nudge))
    gradient = start - trainer.model.weights["bias"]
    np.testing.assert_allclose(np.sum(gradient * nudge), (up - down) / 2, rtol=1e-2)


def test_onnx_attention():
    ends = "(float[b,4,n,8] q, float[b,2,t,8] k, float[b,2,t,3] v, bool[b,1,n,t] mask) => (float[b,4,n,3] y)"
    model = load(from_text(ends + "{ y = Attention <is_causal = 1, softcap = 2.0> (q, k, v, mask) }", 23))
    check(model, FEED | {"mask": SEEN}, expected(**FEED, bias=bias_of(SEEN & np.tri(5, 7, 0, bool)), cap=2))
    plain = load(from_text(ends + "{ y = Attention (q, k, v) }", 23))
    assert "map" not in kernels_of(plain)  # No head is repeated or scaled in memory.


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("MultiHeadAttention", [tokens(0), tokens(1), tokens(2)], {"unidirectional": 1}),
        (
            "GroupQueryAttention",
            [*grouped_operands(5, None, [5, 5])[:6], np.int32(5)],
            {"kv_num_heads": 2, "outputs": 3},
        ),
    ],
)
def test_microsofts_operators(operator, operands, attributes):
    proto, feed = build(operator, operands, num_heads=HEADS, **attributes)
    check(load(proto), feed, run_oracle(proto, feed)[0])


def spelled(rest, outputs="float[b,4,n,3] y"):
    return from_text(
        f"""(float[b,4,n,8] q, float[b,4,t,8] k, float[b,4,t,3] v, float[b,1,n,t] mask) => ({outputs})
        <float gain = {{0.6}}, float zero = {{0}}> {{
            turned = Transpose <perm = [0, 1, 3, 2]> (k)
            left = Mul (q, gain)
            right = Mul (turned, gain)
            products = MatMul (left, right)
            scores = Add (products, mask)
            {rest}
        }}"""
    )


SPELLED_FEED = FEED | {"k": noise(1, 2, 4, 7, 8), "v": noise(2, 2, 4, 7, 3), "mask": bias_of(SEEN)}


@pytest.mark.parametrize("guard", ["w = Identity (p)", "lost = IsNaN (p) w = Where (lost, zero, p)"])
def test_a_graph_that_spells_it_out_keeps_its_rule_for_masked_rows(guard):
    proto = spelled(f"p = Softmax (scores) {guard} y = MatMul (w, v)")
    (wanted,) = run_oracle(proto, SPELLED_FEED)
    assert np.isnan(wanted).any() == ("IsNaN" not in guard)
    check(load(proto), SPELLED_FEED, wanted)
    assert kernels_of(load(proto)) == ["attention"]


@pytest.mark.parametrize(("axis", "outputs"), [(2, "float[b,4,n,3] y"), (3, "float[b,4,n,3] y, float[b,4,n,t] p")])
def test_what_only_resembles_it_stays_apart(axis, outputs):
    proto = spelled(f"p = Softmax <axis = {axis}> (scores) y = MatMul (p, v)", outputs)
    feed = SPELLED_FEED | {"mask": noise(6, 2, 1, 5, 7)}
    for found, wanted in zip(load(proto).compile().run(feed).values(), run_oracle(proto, feed), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)
    assert "attention" not in kernels_of(load(proto))


def tflite_attention(feed):
    q, k, v = (Tensor(x.shape, name=name) for name, x in feed.items())
    products, scores, weights = (Tensor((2, 4, 5, 7)) for _ in range(3))
    y = Tensor((2, 4, 5, 3))
    operators = [
        Operator("BATCH_MATMUL", [q, k], [products], options("BatchMatMul", adjY=True)),
        Operator("MUL", [products, weight(0.25, np.float32)], [scores], options("Mul")),
        Operator("SOFTMAX", [scores], [weights], options("Softmax", beta=2.0)),
        Operator("BATCH_MATMUL", [weights, v], [y], options("BatchMatMul")),
    ]
    return Subgraph([q, k, v], operators, [y])


def test_tflite_spelled_out_and_as_a_composite():
    feed = {name: SPELLED_FEED[name] for name in "qkv"}
    ends = tflite_attention(feed)
    table = options("StableHLOComposite", name="odml.scaled_dot_product_attention", decompositionSubgraphIndex=1)
    main = Subgraph(ends.inputs, [Operator("STABLEHLO_COMPOSITE", ends.inputs, ends.outputs, table)], ends.outputs)
    for content in (write(tflite_attention(feed)), write(main, tflite_attention(feed))):
        check(dunnock.load(content), feed, expected(**feed, scale=0.5))


def test_nntrainers_attention(tmp_path):
    model = dunnock.load(write_layers(tmp_path / "m.ini", [(1, 3, 4)] * 2, "attention|causal_mask=true"))
    feed = {info.name: noise(seed, *info.shape) for seed, info in enumerate(model.inputs)}
    q, v = feed.values()
    check(model, feed, expected(q, v, v, bias_of(np.tri(3, dtype=bool)), scale=1))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_nntrainers_multi_head_attention(dropout, tmp_path):
    layer = f"multi_head_attention|num_heads=2|disable_bias=true|dropout_rate={dropout}"
    path = write_layers(tmp_path / "m.ini", [(1, 3, 4)] * 3, layer)
    matrices = noise(9, 4, 4, 4) / 2
    matrices.tofile(tmp_path / "m.bin")
    model = dunnock.load(path, weights=tmp_path / "m.bin")
    feed = {info.name: noise(seed, *info.shape) for seed, info in enumerate(model.inputs)}
    heads = [(x @ w).reshape(-1, 3, 2, 2).swapaxes(1, 2) for x, w in zip(feed.values(), matrices)]
    check(model, feed, expected(*heads).swapaxes(1, 2).reshape(-1, 1, 3, 4) @ matrices[3], products=4)


def test_verify_sees_no_scaled_tensor_that_the_kernel_left_unscaled():
    proto = from_text(
        """(float[2,5,4,8] x, float[2,4,8,7] k, float[2,4,7,3] v) => (float[2,4,5,3] y) <float gain = {0.5}> {
            normal = Softmax (x)
            scaled = Mul (normal, gain)
            q = Transpose <perm = [0, 2, 1, 3]> (scaled)
            scores = MatMul (q, k)
            p = Softmax (scores)
            y = MatMul (p, v)
        }"""
    )
    feed = {"x": noise(0, 2, 5, 4, 8), "k": noise(1, 2, 4, 8, 7), "v": noise(2, 2, 4, 7, 3)}
    assert kernels_of(load(proto)) == ["softmax", "attention"]
    assert max(layer.error for layer in dunnock.verify(load(proto), feed).layers) < 1e-5


def test_the_quantiser_reports_its_products_and_keeps_the_kernel():
    g = dunnock.GraphBuilder()
    x = g.input("x", np.float32, (2, 4, 5, 64))
    projected = g.linear(x, g.constant(noise(7, 64, 64) / 8, name="w"))
    feed = {"x": noise(8, 2, 4, 5, 64)}
    reports = []
    model = g.build({"y": g.attention(projected, x, x, name="mix")})
    small = dunnock.quantize(model, [feed], measure_speed=False, report=reports.append)
    assert [layer.node for layer in reports[0].layers].count("mix") == 2
    assert kernels_of(small).count("attention") == 1
