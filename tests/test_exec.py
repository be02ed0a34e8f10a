"""`dunnock exec`, in processes of their own."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import dunnock
from tests.onnx_import.models import from_text

PROGRAM = """
import subprocess, sys
from importlib import metadata, util
import numpy as np

assert util.find_spec("onnxruntime") and util.find_spec("tflite_runtime")
import onnxruntime, ai_edge_litert, tflite_runtime.interpreter
from ai_edge_litert.interpreter import Interpreter
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.quantization import QuantType, quantize_dynamic

for module in (onnxruntime, ai_edge_litert, tflite_runtime):
    assert metadata.version(module.__name__.replace("_", "-")) == module.__version__
assert tflite_runtime.interpreter.Interpreter is Interpreter
session = onnxruntime.InferenceSession("m.onnx")
try:
    session.run(None, {"x": np.zeros(3, "f")})
except InvalidArgument:
    print(session.run(None, {"x": np.float32([-1, 2])})[0], sys.argv[1:])
print(Interpreter.__module__.split(".")[0], quantize_dynamic.__module__.split(".")[0], flush=True)
subprocess.run([sys.executable, "-c", "import onnxruntime; print(onnxruntime.get_build_info()[:7])"])
sys.exit(7)
"""


def run(*command, python=sys.executable, **options):
    return subprocess.run(
        [python, "-m", "dunnock", "exec", *map(str, command)], capture_output=True, text=True, **options
    )


def python_without_rivals(folder):
    """An environment that has links to all our packages but theirs."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("onnxruntime", "ai_edge_litert")):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.parametrize("has_rivals", [True, False])
def test_a_program_and_its_children_find_us(has_rivals, tmp_path):
    (tmp_path / "m.onnx").write_bytes(from_text("(float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString())
    (tmp_path / "program.py").write_text(PROGRAM)
    python = sys.executable if has_rivals else python_without_rivals(tmp_path / "venv")
    ran = run("--", python, "program.py", "--help", python=python, cwd=tmp_path)
    tools = "onnxruntime" if has_rivals else "dunnock"
    assert ran.stdout.splitlines() == ["[0. 2.] ['--help']", f"dunnock {tools}", "Dunnock"], ran.stderr
    assert ran.returncode == 7


def test_onnx_runtimes_own_quantiser_calibrates_on_us(tmp_path):
    text = "(float[1, 2] x) => (float[1, 2] y) <float[2, 2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }"
    (tmp_path / "m.onnx").write_bytes(from_text(text).SerializeToString())
    program = """import numpy as np
from onnxruntime import quantization as q
class Reader(q.CalibrationDataReader):
    samples = iter([{"x": np.float32([[-1, 1]])}, {"x": np.float32([[1, 1]])}])
    def get_next(self): return next(self.samples, None)
q.quantize_static("m.onnx", "q.onnx", Reader())"""
    ran = run(sys.executable, "-c", program, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    (y,) = dunnock.load(tmp_path / "q.onnx").compile().run({"x": np.float32([[1, 1]])}).values()
    np.testing.assert_allclose(y, [[4, 6]], atol=0.1)


def test_the_programs_own_path_is_kept():
    ran = run("sh", "-c", "echo $PYTHONPATH", env=os.environ | {"PYTHONPATH": "mine"})
    assert ran.stdout.endswith(f"{os.pathsep}mine\n")


@pytest.mark.parametrize(
    ("command", "words"),
    [(["absent-program"], "check its name"), (["plain.py"], "python plain.py"), (["./isolated"], "-I or -E")],
)
def test_what_cannot_run_on_us_is_refused(command, words, tmp_path):
    (tmp_path / "plain.py").touch()
    (tmp_path / "isolated").write_text(f"#!{sys.executable} -E\n")
    (tmp_path / "isolated").chmod(0o755)
    ran = run("--", *command, cwd=tmp_path)
    assert ran.returncode == 1 and words in ran.stderr
