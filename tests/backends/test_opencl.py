"""The OpenCL back end on whole models, its cache and tuner, and its faults."""

import dataclasses
import os
import re
import subprocess
import sys

import numpy as np
import pyopencl as cl
import pytest
from typer.testing import CliRunner

import dunnock
from benchmarks import published
from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.models import NAMES
from dunnock import DunnockError, GraphBuilder, train
from dunnock.backends.opencl import building, launches, tuner
from dunnock.backends.opencl.device import choose_device
from dunnock.backends.opencl.kernels import tiles
from dunnock.backends.protocol import Options, Stopped
from dunnock.backends.registry import create_backends
from dunnock.cli.app import app
from dunnock.plugin import self_test
from dunnock.plugin.cases import ALL_CASES
from dunnock.plugin.cases.harness import check
from tests.test_cli import report_of
from tests.training.models import convolutional, pictures

pytestmark = pytest.mark.slow

ALONE = ("resnet50", "mobilenetv2", "minilm", "ultraface", "deeplabv3", "mobilenetv2_int8", "kws_int8")
RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.standard_normal((40, 24), np.float32), RANDOM.standard_normal((24, 40), np.float32)


def dense():
    g = GraphBuilder()
    return g.build({"y": g.relu(g.matmul(g.input("x", np.float32, ("n", 24)), WEIGHTS))})


def assert_runs(session, x=X, tolerance=1e-5):
    assert output_error(session.run({"x": x}), {"y": (x @ WEIGHTS).clip(0)}) < tolerance


def with_limits(monkeypatch, **changes):
    device = choose_device("")
    monkeypatch.setattr(device, "limits", dataclasses.replace(device.limits, **changes))


# A last bit moves minilm_int8 by several percent, since it quantises by each tensor's own range.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ALONE else pytest.mark.long)
        for name in (*NAMES, *published.OTHER_NAMES)
        if name != "minilm_int8"
    ],
)
def test_a_real_model_agrees_with_the_cpu(name):
    if (path := published.path_of(name)) is None:
        pytest.skip("its file is absent")
    model, inputs = dunnock.load(path), published.inputs_of(name)
    session = model.compile(backends=["opencl"] if name in ALONE else ["opencl", "cpu", "reference"])
    error = output_error(session.run(inputs), model.compile().run(inputs))
    print(f"{name}: {error:.1e}")
    assert error <= (0 if name.endswith("int8") and "lstm" not in name and name != published.DETECTOR else TOLERANCE)


def test_training_gives_the_losses_of_the_cpu():
    (images, labels), optimizer = pictures(8), train.SGD(learning_rate=0.1, momentum=0.5)
    trainers = (train.Trainer(convolutional(), optimizer=optimizer, backends=[name]) for name in ("opencl", "cpu"))
    ours, theirs = ([trainer.step({"x": images}, labels) for _ in range(5)] for trainer in trainers)
    assert ours == pytest.approx(theirs, abs=1e-4) and ours[4] < ours[0]


def host_bytes_copied(monkeypatch):
    sizes, copy = [], cl.enqueue_copy

    def counted(queue, *ends, **options):
        sizes.extend(end.nbytes for end in ends if isinstance(end, np.ndarray))
        return copy(queue, *ends, **options)

    monkeypatch.setattr(cl, "enqueue_copy", counted)
    return sizes


def test_a_step_copies_only_the_batch_and_the_loss(monkeypatch, tmp_path):
    g = GraphBuilder()
    model = train.with_head(g.build({"y": g.relu(g.matmul(g.input("x", np.float32, ("n", 24)), WEIGHTS))}), classes=50)
    data = {"x": X[:4]}, np.arange(4)
    ours, theirs = (train.Trainer(model, optimizer=train.Adam(0.05), backends=[name]) for name in ("opencl", "cpu"))

    def assert_step_alike():
        assert ours.step(*data) == pytest.approx(theirs.step(*data), abs=1e-4)

    assert_step_alike()
    sizes = host_bytes_copied(monkeypatch)
    assert_step_alike()
    assert X[:4].nbytes < sum(sizes) < 2000  # The weights alone are 8,000.
    samples = list(zip(X[:4], range(4)))
    assert ours.evaluate(samples).loss == pytest.approx(theirs.evaluate(samples).loss, abs=1e-4)
    assert_step_alike()
    assert output_error(ours.model.weights, theirs.model.weights) < 1e-3
    for name, trainer in (("ours", ours), ("theirs", theirs)):
        trainer.fit(samples, epochs=2, validation=samples, keep_best=True, checkpoint=tmp_path / name)
    assert_step_alike()


def test_state_stays_on_the_device_and_outlasts_a_failed_run(monkeypatch):
    g = GraphBuilder()
    total = g.add(g.input("total", np.float32, X.shape), g.take(X, g.input("i", np.int64, ()), axis=0))
    model = g.build({"y": g.take(total, np.int64(0), axis=0), "next": total}).with_state({"total": "next"})
    session = model.compile(backends=["opencl"])
    session.run({"i": np.int64(1)})
    sizes = host_bytes_copied(monkeypatch)
    with pytest.raises(DunnockError, match="out of range"):
        session.run({"i": np.int64(99)})
    np.testing.assert_array_equal(session.run({"i": np.int64(2)})["y"], X[1] + X[2])
    assert sum(sizes) < X.nbytes
    session.reset()
    np.testing.assert_array_equal(session.run({"i": np.int64(3)})["y"], X[3])


@pytest.mark.parametrize(
    "name", ["conv-padded-fixed", "recurrence-of-7-fixed", "scatter-add", "softmax", "nms-few", "top-k"]
)
def test_a_step_in_many_launches_gives_the_same_results(name, monkeypatch):
    launched, launch = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(launches, "WORK_OF_A_UNIT", 64)
    with_limits(monkeypatch, group=16, units=1)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *given: launched.append(given[1]) or launch(*given))
    check(name, ALL_CASES[name], create_backends(["opencl"], Options(threads=1)))
    assert len(launched) > len(set(map(id, launched)))


def test_weights_and_activations_span_several_buffers(monkeypatch):
    monkeypatch.setattr(choose_device(""), "most_block_bytes", 7000)
    g = GraphBuilder()
    x = g.input("x", np.float32, ("n", 24))
    hidden = [g.relu(g.matmul(x, WEIGHTS + number)) for number in range(3)]
    model = g.build({f"y{n}": g.matmul(g.multiply(each, hidden[n - 1]), X) for n, each in enumerate(hidden)})
    session = model.compile(backends=["opencl"])
    for rows in (3, 40, 3):
        assert output_error(session.run({"x": X[:rows]}), model.compile().run({"x": X[:rows]})) < 1e-5


def test_a_stop_waits_for_little_queued_work(monkeypatch):
    monkeypatch.setattr(launches, "WORK_OF_A_UNIT", 64)
    session, events, launch = dense().compile(backends=["opencl"]), [], cl.enqueue_nd_range_kernel

    def watched(*given):
        assert all(each.command_execution_status == cl.command_execution_status.COMPLETE for each in events[:-2])
        events.append(launch(*given))
        session._stop.word[0] = len(events) == 4
        return events[-1]

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", watched)
    with pytest.raises(Stopped):
        session.run({"x": np.tile(X, (200, 1))})
    assert len(events) == 4


def test_the_report_of_a_device_names_what_fails(monkeypatch):
    monkeypatch.setattr(self_test, "SHORT_TABLE", ["fixed-7x32", "take-1-int64"])
    monkeypatch.setattr(building, "PRELUDE", building.PRELUDE + "#undef MAD\n#define MAD(a, b, c) (c)\n")
    ran = CliRunner().invoke(app, ["devices", "--test"])
    assert ran.exit_code == 1 and "2 of 2 cases agree" in ran.stdout and "1 of 2 cases agree" in ran.stdout
    assert re.search(r"fixed-7x32 .* FAILS: Not equal", ran.stdout)


def test_a_run_is_one_upload_and_one_download(monkeypatch):
    session, copies, copy = dense().compile(backends=["opencl"], shapes={"x": X.shape}), [], cl.enqueue_copy
    assert session.memory.activations >= X.nbytes + 40 * 40 * 4 and session.memory.weights == WEIGHTS.nbytes
    monkeypatch.setattr(cl, "enqueue_copy", lambda *a, **k: copies.append(isinstance(a[1], cl.Buffer)) or copy(*a, **k))
    for rows in (3, 40, 3):  # The arena grows in between.
        assert_runs(session, X[:rows])
    assert copies == [True, False] * 3


def test_a_tensor_stays_on_the_device_between_its_programs():
    g = GraphBuilder()
    first = g.multiply(x := g.input("x", np.float32, ("n",)), 2, name="first")
    model = g.build({"y": g.add(g.add(g.sin(g.negative(first, name="minus"), name="wave"), first), x)})
    session = model.compile(backends=["opencl", "cpu"], hints={"wave": "cpu"})
    assert [copy.tensor for copy in session.placement.copies][:3] == ["x", "minus", "wave"]
    for x in (X[0], X.ravel()):
        np.testing.assert_allclose(session.run({"x": x})["y"], np.sin(-2 * x) + 3 * x, atol=1e-5)


def test_float16_precision_halves_the_weights():
    session = dense().compile(backends=["opencl"], precision="float16", shapes={"x": X.shape})
    assert session.memory.weights == WEIGHTS.nbytes // 2
    assert_runs(session, tolerance=1e-3)


def test_with_a_warm_cache_nothing_is_built_or_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("DUNNOCK_OPENCL_TUNE", "1")
    times = iter([5, 4, 1, 3, 3, 3, 3])
    monkeypatch.setattr(tuner, "_seconds", lambda launch: launch() or next(times))
    assert_runs(first := dense().compile(backends=["opencl"]))
    monkeypatch.setattr(building, "_from_source", lambda *_: pytest.fail("it built from source"))
    for setting in "10":
        monkeypatch.setenv("DUNNOCK_OPENCL_TUNE", setting)
        assert_runs(again := dense().compile(backends=["opencl"]))
    for session in (first, again):
        program = session._engine._compiled.stages[0].program
        assert program._sources == [step.sources(step.choices[2]) for step in program._steps]


@pytest.mark.parametrize(
    "name", ["attention", "per-channel", "divide-of-specials", "add-over-(0,2)", "int8-conv-padded"]
)
@pytest.mark.parametrize(
    "limits",
    [{"has_local_memory": True, "units": 20}, {"group": 32, "local_bytes": 1024, "divides_exactly": False}],
    ids=["large-gpu", "small-gpu"],
)
def test_other_devices_limits_give_the_same_results(name, limits, monkeypatch):
    with_limits(monkeypatch, **limits)
    check(name, ALL_CASES[name], create_backends(["opencl"], Options(threads=1)))


def test_a_kernel_that_does_not_fit_its_group_gets_a_smaller_one(monkeypatch):
    monkeypatch.setattr(building.Built, "fits", lambda _, source: source.group <= 16)
    monkeypatch.setattr(tiles, "_ranked", lambda *_: tiles.STAGED + tiles.DIRECT)
    assert_runs(session := dense().compile(backends=["opencl"]))
    assert session._engine._compiled.stages[0].program._sources[0].group == 16


def test_devices_are_listed_and_chosen():
    (listed,) = (each for each in report_of("devices")["devices"] if each["backend"] == "opencl")
    for name in (f"opencl:{listed['number']}", f"opencl:{listed['name'][:9].upper()}"):
        assert_runs(dense().compile(backends=[name]))
    with pytest.raises(DunnockError, match=r"no OpenCL device '99'.*\n.*opencl:0"):
        dense().compile(backends=["opencl:99"])


def test_what_a_device_lacks_goes_to_the_next_back_end(monkeypatch):
    with_limits(monkeypatch, has_doubles=False)
    g = GraphBuilder()
    session = g.build({"y": g.exp(g.input("x", np.float64, (3,)))}).compile(backends=["opencl", "cpu"])
    assert "has no float64" in session.fallbacks[0].reason


def test_faults_of_the_driver_are_errors_and_give_no_numbers(monkeypatch):
    session, launch = dense().compile(backends=["opencl"]), cl.enqueue_nd_range_kernel
    with monkeypatch.context() as patch, pytest.raises(DunnockError, match=r"failed in a run.*WORK_"):
        patch.setattr(cl, "enqueue_nd_range_kernel", lambda queue, kernel, *_: launch(queue, kernel, (7,), (3,)))
        session.run({"x": X})
    assert_runs(session)
    monkeypatch.setattr(choose_device(""), "most_block_bytes", 1000)
    with pytest.raises(DunnockError, match=r"weights take 3,840 bytes.*\n.*'cpu'"):
        dense().compile(backends=["opencl"])
    with pytest.raises(DunnockError, match="activations take"):
        session.run({"x": np.tile(X, (9, 1))})
    monkeypatch.undo()
    monkeypatch.setattr(building, "PRELUDE", "not C")
    with pytest.raises(DunnockError, match="failed to build"):
        dense().compile(backends=["opencl"])


def test_an_index_out_of_range_is_named():
    g = GraphBuilder()
    session = g.build({"y": g.take(X, g.input("i", np.int64, (2,)), axis=0, name="rows")}).compile(backends=["opencl"])
    with pytest.raises(DunnockError, match="'rows': index 40 is out of range"):
        session.run({"i": np.int64([1, 40])})
    np.testing.assert_array_equal(session.run({"i": np.int64([1, -1])})["y"], X[[1, -1]])


WITHOUT = """
import sys, numpy as np, dunnock
if sys.argv[1] == "pyopencl":
    sys.modules["pyopencl"] = None
g = dunnock.GraphBuilder()
model = g.build({"y": g.relu(g.input("x", np.float32, ()))})
print(model.compile(backends=["opencl", "cpu"]).run({"x": np.float32(2)})["y"])
model.compile(backends=["opencl"])
"""


@pytest.mark.parametrize(("lacking", "remedy"), [("pyopencl", "dunnock[opencl]"), ("platform", "pocl-opencl-icd")])
def test_without_opencl_a_later_back_end_goes_on_and_says_so(lacking, remedy, tmp_path):
    environment = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", WITHOUT, lacking], env=environment, capture_output=True, text=True)
    assert done.stdout == "2.0\n" and "going on without the 'opencl' back end" in done.stderr
    assert "DunnockError" in done.stderr and remedy in done.stderr.splitlines()[-1]
