"""The installed package on emulated Arm boards. DUNNOCK_AARCH64 names the Python of benchmarks/arm/setup.sh."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import dunnock
from benchmarks.published import inputs_of, ocr_inputs, path_of
from dunnock import generate, train
from tests.generate.models import write_folder
from tests.needs import are_tools_required, needs
from tests.test_cli import invoke

pytestmark = pytest.mark.slow

RUN = """
import sys, numpy as np, dunnock
path, precision, inputs, outputs = sys.argv[1:]
given = dict(np.load(inputs))
session = dunnock.load(path).compile(backends=["cpu"], threads=2, precision=precision)
np.savez(outputs, *session.run(given).values())
"""
TRAIN = """
import sys, numpy as np, dunnock
from dunnock import train
data = np.load(sys.argv[2])
trainer = train.Trainer(dunnock.load(sys.argv[1]), batch_size=4, threads=2, optimizer=train.SGD(learning_rate=0.1))
print([trainer.step({"x": data["x"]}, data["y"]) for _ in range(3)])
"""


@pytest.fixture(params=["cortex-a72", "cortex-a76"])
def core(request):
    return request.param


@pytest.fixture
def python(core):
    if not (program := os.environ.get("DUNNOCK_AARCH64")):
        (pytest.fail if are_tools_required() else pytest.skip)("DUNNOCK_AARCH64 names no emulated Python")

    def run(*arguments, status=0, **settings):
        environment = os.environ | {"CORE": core, **settings}
        done = subprocess.run([program, "-P", *arguments], env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def outputs_of(python, path, inputs, folder, precision="float32"):
    """On the board, each beside the reference back end's."""
    np.savez(folder / "in.npz", **inputs)
    python("-W", "error", "-c", RUN, path, precision, folder / "in.npz", folder / "out.npz")
    expected = dunnock.load(path).compile(backends=["reference"]).run(inputs).values()
    return zip(np.load(folder / "out.npz").values(), expected, strict=True)


def test_an_8_bit_model_gives_the_same_bytes(python, tmp_path):
    if (path := path_of("kws_int8")) is None:
        pytest.skip("the shared models are absent")
    for actual, expected in outputs_of(python, path, inputs_of("kws_int8"), tmp_path):
        np.testing.assert_array_equal(actual, expected)


def test_a_float_model_in_the_cores_narrowest_precision(python, core, tmp_path):
    needs("rapidocr_onnxruntime")
    path = path_of("ppocr_v4_det").with_name("ch_ppocr_mobile_v2.0_cls_infer.onnx")
    for actual, expected in outputs_of(python, path, ocr_inputs(48, 192, (0, 15, 400, 70)), tmp_path, "float16"):
        np.testing.assert_allclose(actual, expected, atol=1e-2 if core == "cortex-a76" else 1e-5)


@pytest.fixture
def files(tmp_path):
    random, g = np.random.default_rng(0), dunnock.GraphBuilder()
    shapes = {"filters": (16, 3, 3, 3), "matrix": (16, 3)}
    filters, matrix = (g.constant(np.float32(random.normal(0, 0.3, shapes[name])), name=name) for name in shapes)
    features = g.mean(g.relu(g.conv(g.input("x", np.float32, ("batch", 8, 8, 3)), filters)), axis=(1, 2))
    g.build({"y": g.matmul(features, matrix)}).save(tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=random.normal(size=(4, 8, 8, 3)).astype(np.float32), y=np.array([0, 1, 2, 1]))
    return tmp_path / "model.onnx", tmp_path / "data.npz"


def test_training_steps(python, files):
    data = np.load(files[1])
    trainer = train.Trainer(
        dunnock.load(files[0]), batch_size=4, backends=["reference"], optimizer=train.SGD(learning_rate=0.1)
    )
    expected = [trainer.step({"x": data["x"]}, data["y"]) for _ in range(3)]
    np.testing.assert_allclose(json.loads(python("-c", TRAIN, *files)), expected, rtol=1e-4)


def test_generation_in_4_bits(python, tmp_path):
    folder = write_folder(tmp_path / "model")
    options = "--weights", "int4", "--max-tokens", "6", "--json"
    report = json.loads(python("-m", "dunnock", "generate", folder, "Hello", *options))
    stream = generate.load(folder, weights="int4").stream([{"role": "user", "content": "Hello"}], max_tokens=6)
    assert (report["text"], report["tokens"]) == ("".join(stream), 6)


def test_the_commands(python, core, files, tmp_path):
    features = "asimd, asimddp, asimdhp" if core == "cortex-a76" else "asimd"
    assert f'"features": "{features}"' in python("-m", "dunnock", "devices", "--json")
    np.savez(samples := tmp_path / "samples.npz", x=np.load(files[1])["x"])
    python("-m", "dunnock", "quantize", files[0], samples, "-o", narrow := tmp_path / "int8.onnx")
    python("-m", "dunnock", "verify", narrow, samples)
    python("-m", "dunnock", "export", narrow, "--shape", "x=1,8,8,3", "-o", tmp_path / "out")
    assert list(Path(tmp_path / "out").glob("*.o"))


def test_a_core_with_more_features_is_refused(python, core, files):
    later = "cortex-a76" if core == "cortex-a72" else "neoverse-v1"
    code = "import sys, dunnock; dunnock.load(sys.argv[1]).compile()"
    assert f"DUNNOCK_CPU is '{later}'" in python("-c", code, files[0], status=1, DUNNOCK_CPU=later)


def test_a_cache_from_this_machine_runs_read_only_in_the_smallest_install(python, core, files, tmp_path):
    data = np.load(files[1])
    dunnock.quantize(dunnock.load(files[0]), [{"x": data["x"]}]).save(path := tmp_path / "int8.onnx")
    jobs = {path: {"x": data["x"]}} | ({real: inputs_of("vww_int8")} if (real := path_of("vww_int8")) else {})
    invoke(f"compile {' '.join(map(str, jobs))} --cpu {core} -o {tmp_path / 'fleet'}")
    entries = set((tmp_path / "fleet").iterdir())
    (tmp_path / "fleet").chmod(0o555)
    (smallest := tmp_path / "site").mkdir()
    for name in ("dunnock", "numpy", "numpy.libs"):
        (smallest / name).symlink_to(Path(os.environ["DUNNOCK_AARCH64"]).with_name("site") / name)
    code = f"import sys; sys.path[0] = {str(smallest)!r}{RUN}assert 'site' not in str(sys.path[1:])"
    for path, inputs in jobs.items():
        np.savez(given := tmp_path / "in.npz", **inputs)
        python("-c", code, path, "float32", given, tmp_path / "out.npz", DUNNOCK_CACHE_DIR=str(tmp_path / "fleet"))
        (expected,) = dunnock.load(path).compile().run(inputs).values()
        np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["arr_0"], expected)
    assert set((tmp_path / "fleet").iterdir()) == entries
