"""Random operators: their distributions, and which draws repeat."""

import math

import numpy as np
import pytest

from tests.onnx_import.models import fed, from_text, load, one_node
from tests.saving.files import open_runner

COUNT = 40_000
FIVE_SIGMA = 5 / math.sqrt(COUNT)


def session_of(model, backends=("cpu",)):
    return load(model).compile(backends=list(backends), threads=1)


def assert_distributed(drawn, cumulative):
    """By Kolmogorov and Smirnov's test, which a true sample fails once in 10^7."""
    levels = np.vectorize(cumulative)(np.sort(drawn.astype(np.float64), None))
    assert np.abs(levels - np.arange(drawn.size) / drawn.size).max() < 2.9 / math.sqrt(drawn.size)
    assert abs(np.corrcoef(drawn.ravel()[1:], drawn.ravel()[:-1])[0, 1]) < FIVE_SIGMA


def test_uniform():
    drawn = session_of(one_node("RandomUniform", shape=[COUNT], low=-1.0, high=3.0)).run({})["y0"]
    assert_distributed(drawn, lambda x: (x + 1) / 4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_normal(dtype):
    session = session_of(one_node("RandomNormalLike", fed("n", 2, dtype=dtype), mean=3.0, scale=2.0))
    drawn = session.run({"x0": np.zeros((COUNT // 2, 2), dtype)})["y0"]
    assert (drawn.dtype, drawn.shape) == (dtype, (COUNT // 2, 2))
    assert_distributed(drawn, lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2)


def test_bernoulli():
    chances = np.float32([0, 0.1, 0.7, 1])
    shares = session_of(one_node("Bernoulli", fed(COUNT, 4))).run({"x0": np.tile(chances, (COUNT, 1))})["y0"].mean(0)
    np.testing.assert_allclose(shares, chances, atol=FIVE_SIGMA / 2)
    assert (shares[0], shares[-1]) == (0, 1)


def test_multinomial():
    logits = np.float32([[-np.inf, 500, 500 + math.log(3), -np.inf]])
    drawn = session_of(one_node("Multinomial", fed(1, 4), sample_size=COUNT)).run({"x0": logits})["y0"]
    assert set(drawn.ravel()) == {1, 2}
    assert abs((drawn == 2).mean() - 0.75) < FIVE_SIGMA / 2


def test_dropout_in_training():
    session = session_of(one_node("Dropout", fed(COUNT), np.float32(0.2), np.True_, outputs=2))
    result, mask = session.run({"x0": np.full(COUNT, 4, np.float32)}).values()
    np.testing.assert_allclose(result, mask * 5)
    assert abs(mask.mean() - 0.8) < FIVE_SIGMA / 2


def test_nodes_runs_and_loads_draw_apart():
    model = from_text(
        "() => (float[9] a, float[9] b) { a = RandomUniform <shape = [9]> ()  b = RandomUniform <shape = [9]> () }"
    )
    sessions = session_of(model), session_of(model)
    draws = [x.tobytes() for session in sessions for _ in range(2) for x in session.run({}).values()]
    assert len(set(draws)) == 8


def test_a_seed_repeats_the_sequence_of_runs_on_every_back_end():
    model = one_node("RandomUniform", shape=[9], seed=3.0)
    sessions = session_of(model), session_of(model, ["reference"])
    first, second = ([session.run({})["y0"].tobytes() for _ in range(3)] for session in sessions)
    assert first == second
    assert len(set(first)) == 3


def test_a_saved_model_still_draws_anew(tmp_path):
    load(one_node("RandomNormalLike", fed(9))).save(tmp_path / "saved.onnx")
    run, inputs = open_runner((tmp_path / "saved.onnx").read_bytes()), {"x0": np.zeros(9, np.float32)}
    assert not np.array_equal(run(inputs)["y0"], run(inputs)["y0"])
