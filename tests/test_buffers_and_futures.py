"""Running into the caller's arrays, and in the background."""

import concurrent.futures
import time

import numpy as np
import pytest

from dunnock import DunnockError, GraphBuilder

SHORT, LONG = np.ones((2, 256), np.float32), np.ones((8192, 256), np.float32)


def chain(steps, backend="cpu"):
    """Each step rotates the columns, so the work is heavy and the answer known."""
    g = GraphBuilder()
    y = x = g.input("x", np.float32, ("rows", 256))
    turn = g.input("turn", np.float32, (256, 256))
    for _ in range(steps):
        y = g.matmul(y, turn)
    return g.build({"y": y, "twice": g.add(x, x)}).compile(backends=[backend], threads=1)


def feed(x):
    return {"x": x, "turn": np.roll(np.eye(256, dtype=np.float32), 1, 1)}


def test_a_run_fills_the_arrays_that_it_is_given():
    session, x, mine = chain(3), np.arange(512, dtype=np.float32).reshape(2, 256), np.empty((2, 256), np.float32)
    found = session.run(feed(x), out={"y": mine})
    assert found["y"] is mine and np.array_equal(mine, np.roll(x, 3, 1)) and np.array_equal(found["twice"], 2 * x)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"z": SHORT.copy()}, "no numeric output 'z'"),
        ({"y": np.empty((3, 256), np.float32)}, r"np.empty\(\(2, 256\)"),
        ({"y": np.empty((2, 256))}, "float64"),
        ({"y": np.empty((256, 2), np.float32).T}, "strided"),
        ({"y": np.broadcast_to(SHORT.copy(), (2, 256))}, "read-only"),
        ({"y": SHORT}, "overlaps"),
        (dict.fromkeys(("y", "twice"), SHORT.copy()), "overlaps"),
    ],
)
def test_an_unfit_array_is_refused(out, message):
    with pytest.raises(DunnockError, match=message):
        chain(1).run(feed(SHORT), out=out)


def test_futures_give_their_own_results_and_errors():
    session, x = chain(1), SHORT.copy()
    futures = []
    for number in range(5):
        x[...] = number
        futures.append(session.run_async(feed(x), timeout=600))
    assert [future.result()["twice"][0, 0] for future in futures] == [0, 2, 4, 6, 8]
    assert not futures[0].cancel()
    assert isinstance(session.run_async({}).exception(), DunnockError)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("by_timeout", [False, True])
def test_a_run_is_stopped_midway_and_the_session_goes_on(backend, by_timeout):
    session, untouched = chain(1000, backend), np.zeros_like(LONG)
    future = session.run_async(feed(LONG), out={"y": untouched}, timeout=0.5 if by_timeout else None)
    waiting = session.run_async(feed(LONG))
    assert waiting.cancel()
    if by_timeout:
        assert isinstance(future.exception(), TimeoutError) and isinstance(future.exception(), DunnockError)
        assert "within 0.5 s" in str(future.exception())
    else:
        while not future.running():
            time.sleep(0.01)
        assert future.cancel() and future.cancelled()
    assert not concurrent.futures.wait([future, waiting], 0).not_done and not untouched.any()
    assert session.run_async(feed(SHORT)).result()["y"].all() and session.run(feed(SHORT))["y"].all()


def test_an_output_is_never_written_again_while_any_view_of_it_lives():
    session, kept = chain(1), []
    for rows in (300, 301, 302, 303, 304, 305):
        kept.append(memoryview(session.run(feed(LONG[:rows] * rows))["twice"][5:][-1]))
    assert [view[0] for view in kept] == [600, 602, 604, 606, 608, 610]
