"""What is particular to the CPU back end: its functions, its choices, its cache and its other targets."""

import re

import numpy as np
import pytest

import dunnock
from dunnock.api.model import module_of
from dunnock.backends.cpu.gemm.float32 import drop_subnormals
from dunnock.backends.cpu.gemm.int8_weights import Int8Weights
from dunnock.backends.cpu.generic import generalize
from dunnock.backends.cpu.jit import cache, compiler
from dunnock.backends.cpu.kernels.winograd import WinogradKernel
from dunnock.backends.cpu.lowering.graph import lower
from dunnock.backends.cpu.target import AVX512, NEON, SSE, Target
from dunnock.backends.protocol import Options
from dunnock.backends.registry import create_backends
from dunnock.ir.functions import FUNCTIONS
from dunnock.passes.pipeline import optimize
from dunnock.plugin.cases import CASES
from dunnock.runtime.compiled_graph import CompiledGraph
from tests.backends.conftest import UNITS
from tests.onnx_import.models import fed, load, one_node, weights

ELF_AARCH64 = 183


def steps_of(name, unit):
    (cpu,) = create_backends(["cpu"], Options(threads=1))
    graph = optimize(CASES[name].graph(np.random.default_rng(0)), lambda node: cpu.refusal(node) is None)
    return lower(graph, unit, threads=1).steps


@pytest.mark.parametrize(
    ("operator", "low", "high"), [("Exp", -87, 88.7), ("Log", 0, 3e38), ("Tanh", -30, 30), ("Erf", -30, 30)]
)
def test_generated_functions_are_accurate_over_their_whole_range(operator, low, high):
    spread = np.arange(1, 0x7F800000, 2039, np.int32).view(np.float32)
    x = np.concatenate([spread, -spread, np.linspace(low, high, 200_000, dtype=np.float32)])
    x = x[(x > low) & (x < high)]
    (actual,) = load(one_node(operator, fed("n"))).compile(backends=["cpu"]).run({"x0": x}).values()
    exact = FUNCTIONS[operator.lower()].meaning(x.astype(np.float64))
    np.testing.assert_allclose(actual, exact, rtol=5e-7, atol=2e-45)


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_the_table_reaches_both_winograd_forms(unit):
    kernels = [step.kernel for name in CASES if name.startswith("3x3") for step in steps_of(name, unit)]
    assert {kernel.side for kernel in kernels if isinstance(kernel, WinogradKernel)} == {2, 4}


@pytest.mark.parametrize(
    ("name", "count"),
    [("packed-33-columns", 1), ("batch-norm-folds", 6), ("pad-joins-conv", 1), ("layer-norm", 1), ("attention", 3)],
)
def test_fusion_and_views_leave_few_steps(name, count):
    assert len(steps_of(name, NEON)) == count


@pytest.mark.parametrize("name", ["attention", "concat-within-concat", "3x3-any-size-padded-(1,1)", "pool-of-bytes"])
def test_kernels_compile_for_aarch64(name):
    target = Target("aarch64-unknown-linux-gnu", "cortex-a72", "", NEON)
    for step in steps_of(name, NEON):
        code = compiler.compile_object(generalize(step.kernel, len(step.operands)).source("kernel", NEON), target)
        assert int.from_bytes(code[18:20], "little") == ELF_AARCH64


@pytest.mark.parametrize(
    "triple, cpu", [("aarch64-unknown-linux-gnu", "cortex-a53"), ("x86_64-pc-linux-gnu", "x86-64")]
)
@pytest.mark.parametrize("name", ["cast-to-float16", "cast-from-float16", "cast-to-bfloat16", "product-of-bfloat16"])
def test_halves_call_no_helper_where_the_processor_lacks_them(name, triple, cpu):
    unit = NEON if "aarch64" in triple else SSE
    for step in steps_of(name, unit):
        source = generalize(step.kernel, len(step.operands)).source("kernel", unit)
        assert not re.search(
            rb"__(trunc|extend|gnu_|float|fix)", compiler.compile_object(source, Target(triple, cpu, "", unit))
        )


@pytest.fixture
def product(tmp_path, monkeypatch):
    """Compiles and checks a small model, and gives the number of kernels that had to be generated."""
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path / "cache"))
    # Built from a module, it has no file, and so only its kernels are cached.
    model, generated = dunnock.Model(module_of(load(one_node("MatMul", fed("n", 5), weights(5, 7))))), []
    monkeypatch.setattr(cache, "compile_object", lambda *both: generated.append(1) or compiler.compile_object(*both))

    def compile_and_check():
        generated.clear()
        session = model.compile(backends=["cpu"])
        for rows in (1, 30):
            x = weights(rows, 5)
            np.testing.assert_allclose(session.run({"x0": x})["y0"], x @ weights(5, 7), rtol=1e-5, atol=1e-5)
        return len(generated)

    return compile_and_check


def test_a_warm_cache_compiles_nothing(product):
    assert product() > 0
    assert product() == 0


@pytest.mark.parametrize("damage", [lambda code: b"", lambda code: code[:200], lambda code: code[:-9] + b"\xcc" * 9])
def test_a_damaged_entry_is_compiled_again(product, tmp_path, damage):
    product()
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert product() == 2  # The kernel, and the function that fills in its sizes.
    assert product() == 0


def test_a_cache_that_cannot_be_written_only_costs_time(product, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert product() > 0
    assert product() == 2  # The kernel, and the function that fills in its sizes.


def test_an_unknown_cpu_is_refused_with_the_known_ones(monkeypatch):
    monkeypatch.setenv("DUNNOCK_CPU", "pentium-9000")
    with pytest.raises(dunnock.DunnockError, match=r"(?s)DUNNOCK_CPU is 'pentium-9000'.*choose one of '"):
        load(one_node("Relu", fed(3))).compile()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, "line-buffered depthwise") for name in CASES if name.startswith(("inverted-block", "depthwise-then"))),
        ("stem-then-pool", "line-buffered pool"),
        *((name, "attention") for name in CASES if name.startswith("attention-") and "matrices" not in name),
    ],
)
def test_the_cases_of_chains_reach_their_kernels(name, kernel):
    compiled = CompiledGraph(
        CASES[name].graph(np.random.default_rng(0)), create_backends(["cpu"], Options(threads=2)), is_draft=True
    )
    assert [step.kernel for _, step in compiled.steps if step.kernel != "map"] == [kernel]


@pytest.mark.parametrize(
    ("name", "holds"),
    [
        ("deep-product-of-23-rows", lambda kernel: kernel.passes > 1),
        ("deep-convolution", lambda kernel: kernel.passes > 1),
        ("row-by-scaled-bytes", lambda kernel: isinstance(kernel.micro, Int8Weights)),
    ],
)
def test_the_cases_of_long_products_reach_their_forms(name, holds):
    graph = optimize(CASES[name].graph(np.random.default_rng(0)), lambda node: True)
    (step,) = lower(graph, AVX512, 1).steps
    assert holds(step.kernel)


def test_subnormal_weights_are_dropped_only_beside_ordinary_ones():
    beside, alone = np.float32([0, -1e-39, 1.2e-38, 1]), np.float32([1e-39, 1e-30])
    drop_subnormals(beside), drop_subnormals(alone)
    assert (beside == np.float32([0, 0, 1.2e-38, 1])).all() and alone.all()
