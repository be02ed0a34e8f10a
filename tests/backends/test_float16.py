"""Arithmetic in float16. Where the CPU lacks it, LLVM gives the same kernels its rounding by conversions."""

import dataclasses
import functools

import numpy as np
import pytest

import dunnock
from dunnock import train
from dunnock.backends.cpu import backend as cpu_backend
from dunnock.backends.cpu.jit.targets import host_target
from dunnock.backends.cpu.target import NEON, Dot
from dunnock.backends.protocol import Options
from dunnock.plugin.cases.float16 import FLOAT16_CASES
from dunnock.plugin.cases.harness import check
from dunnock.runtime.compiled_graph import CompiledGraph
from tests.backends.fences import FencedBackend
from tests.export.tools import run_program

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def half_arithmetic(monkeypatch):
    target = host_target()
    if not target.unit.has_half_arithmetic:
        target = dataclasses.replace(target, unit=dataclasses.replace(NEON, dot=Dot.PORTABLE, has_half_arithmetic=True))
    monkeypatch.setattr(cpu_backend, "host_target", lambda: target)


def noise(*shape, scale=1):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) * np.float32(scale)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def kernels_of(graph):
    backend = cpu_backend.CpuBackend(Options(threads=2, precision="float16"))
    return [step.kernel for _, step in CompiledGraph(graph, [backend], is_draft=True).steps]


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FLOAT16_CASES)
def test_the_table(name):
    assert any(
        "float16" in title or "line-buffered" in title
        for title in kernels_of(FLOAT16_CASES[name].graph(np.random.default_rng(0)))
    )
    check(name, FLOAT16_CASES[name], [FencedBackend(cpu_backend.CpuBackend(Options(threads=2, precision="float16")))])


def test_the_table_reaches_winograds_method():
    assert "float16 winograd" in kernels_of(FLOAT16_CASES["winograd-14"].graph(np.random.default_rng(0)))


def dense(weights, after=lambda g, y: y):
    g = dunnock.GraphBuilder()
    return g.build(
        {"y": after(g, g.matmul(g.input("x", np.float32, ("batch", len(weights))), g.constant(weights, name="w")))}
    )


def clamped_convolution():
    """The first 32 channels overflow a sum that the others bring back to 3, and the clamp would hide that."""
    weights = np.ones((8, 1, 1, 65), np.float32)
    weights[..., 32:64] = -1
    g = dunnock.GraphBuilder()
    model = g.build({"y": g.clip(g.conv(g.input("x", np.float32, (1, 4, 4, 65)), g.constant(weights)), 0, 6)})
    x = np.full((1, 4, 4, 65), 4096, np.float32)
    x[..., 64] = 3
    return model, x


def test_it_rounds_and_halves_the_weights():
    model, x = dense(noise(256, 256)), noise(3, 256)
    half, whole = (model.compile(precision=each, shapes={"x": x.shape}) for each in ("float16", "float32"))
    assert 1e-5 < error(half.run({"x": x})["y"], whole.run({"x": x})["y"]) < 3e-3
    assert half.memory.weights < 0.6 * whole.memory.weights


@pytest.mark.parametrize("spike", [0, 3000])
def test_winograds_method_on_noise_and_beside_an_outlier(spike):
    g, x = dunnock.GraphBuilder(), noise(1, 28, 28, 128)
    x[0, 9, 9] += spike
    model = g.build({"y": g.conv(g.input("x", np.float32, x.shape), g.constant(noise(64, 3, 3, 128, scale=0.03)))})
    actual, expected = (model.compile(precision=each).run({"x": x})["y"] for each in ("float16", "float32"))
    for y in (actual, expected):
        y[0, 7:10, 7:10] = 0
    assert error(actual, expected) < 1e-2


def test_a_long_sum_does_not_stall():
    """In float16, 2048 + 1 is 2048."""
    y = dense(np.ones((8192, 5), np.float32)).compile(precision="float16").run({"x": np.ones((3, 8192), np.float32)})
    np.testing.assert_array_equal(y["y"], 8192)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_weights_out_of_its_range_stay_in_float32(scale):
    model, x = dense(noise(64, 16, scale=scale)), noise(3, 64)
    np.testing.assert_array_equal(
        model.compile(precision="float16").run({"x": x})["y"], model.compile().run({"x": x})["y"]
    )


def test_squares_after_a_product_stay_in_float32():
    weights, x = noise(64, 16), noise(3, 64, scale=100)
    y = dense(weights, lambda g, y: g.multiply(y, y)).compile(precision="float16").run({"x": x})["y"]
    assert y.max() > 65504 and error(y, (x @ weights) ** 2) < 5e-3


@pytest.mark.parametrize("threads", [1, 2])
def test_a_session_that_overflows_goes_on_in_float32(threads):
    model, x = clamped_convolution()
    session = model.compile(precision="float16", threads=threads)
    np.testing.assert_array_equal(session.run({"x": x / 4096})["y"], 3 / 4096)
    with pytest.warns(RuntimeWarning, match="float32 from now on"):
        np.testing.assert_array_equal(session.run({"x": x})["y"], 3)
    np.testing.assert_array_equal(session.run({"x": x})["y"], 3)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_an_export_that_overflows_says_so(threads, tmp_path):
    model, x = clamped_convolution()
    made = dunnock.export_c(model, tmp_path, target="cortex-a76", precision="float16", threads=threads)
    run = functools.partial(run_program, "cortex-a76", [made.example, made.object_file])
    np.testing.assert_array_equal(np.frombuffer(run((x / 4096).tobytes()).stdout, np.float32), 3 / 4096)
    assert f"_OVERFLOW {run(x.tobytes()).returncode}\n" in made.header.read_text()


def test_state_and_training_stay_in_float32():
    model, x = dense(noise(64, 64, scale=0.1)), noise(3, 64)
    losses = [train.Trainer(model, loss="mse", precision=each, batch_size=3) for each in ("float16", "float32")]
    assert len({trainer.evaluate([({"x": row}, row) for row in x]).loss for trainer in losses}) == 1
    g = dunnock.GraphBuilder()
    total = g.add(g.input("x", np.float32, (3, 64)), g.input("h", np.float32, (3, 64)))
    looped = g.build({"y": total, "next": g.matmul(total, g.constant(noise(64, 64, scale=0.1)))}).with_state(
        {"h": "next"}
    )
    half, whole = looped.compile(precision="float16"), looped.compile()
    for _ in range(3):
        np.testing.assert_array_equal(half.run({"x": x})["y"], whole.run({"x": x})["y"])
