"""Threads, forks, signals and exits. Each scene is a process of its own, so that a crash is only a failure."""

import subprocess
import sys
from pathlib import Path

PRELUDE = """
import gc, os, pickle, signal, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor
import numpy as np
thresholds = gc.get_threshold()
import dunnock
from tests.debugging.nets import network
warnings.simplefilter("ignore", DeprecationWarning)
model = pickle.loads(pickle.dumps(dunnock.load(network().SerializeToString())))
session = model.compile(threads=2)
def images(number):
    return {"image": np.random.default_rng(number).standard_normal((1 + 40 * (number % 3), 3, 12, 12), np.float32)}
expected = [model.compile(threads=1).run(images(number))["pooled"] for number in range(8)]
def is_right(number, session=session):
    return np.array_equal(session.run(images(number % 8))["pooled"], expected[number % 8])
def for_ever(work):
    def loop():
        while True:
            work()
    threading.Thread(target=loop, daemon=True).start()
"""


def play(scene):
    command = [sys.executable, "-c", PRELUDE + scene]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


def test_eight_callers_of_one_session_each_get_a_lone_calls_answer():
    play("assert all(ThreadPoolExecutor(8).map(is_right, range(800)))")


def test_sessions_are_compiled_and_run_at_once():
    play("""
assert all(ThreadPoolExecutor(6).map(lambda n: is_right(n, model.compile(threads=1 + n % 3)), range(18)))
assert gc.get_threshold() == thresholds
""")


def test_children_forked_during_runs_and_compiles_get_the_answer_and_exit_cleanly():
    play("""
for_ever(lambda: is_right(2))
for_ever(lambda: model.compile(threads=2))
for number in range(12):
    time.sleep(0.013)
    if not (child := os.fork()):
        signal.alarm(100)
        sys.exit(0 if is_right(number) and is_right(number, model.compile(threads=2)) else 1)
    assert os.waitpid(child, 0)[1] == 0
""")


def test_exit_while_other_threads_are_running():
    play("""
for _ in range(3):
    for_ever(lambda own=model.compile(threads=2): is_right(2, own))
session.run_async(images(2))
time.sleep(0.3)
""")


def test_ctrl_c_ends_a_long_run_and_the_session_goes_on():
    """The run would take many minutes."""
    play("""
g = dunnock.GraphBuilder()
x, weights = g.input("x", np.float32, ("rows", 1024)), g.constant(np.eye(1024, dtype=np.float32))
for _ in range(3000):
    x = g.matmul(x, weights)
long = g.build({"y": x}).compile(threads=2)
threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    long.run({"x": np.ones((40000, 1024), np.float32)})
    sys.exit("it was not interrupted")
except KeyboardInterrupt:
    assert (long.run({"x": np.ones((1, 1024), np.float32)})["y"] == 1).all()
""")


def test_idle_workers_go_to_sleep():
    play("""
assert is_right(2)
for _ in range(100):
    before = time.process_time()
    time.sleep(0.2)
    if time.process_time() - before < 0.005:
        break
else:
    sys.exit("they never slept")
""")
