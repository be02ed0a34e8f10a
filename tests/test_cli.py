"""The commands, on tiny models."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from typer.testing import CliRunner, Result

from dunnock.backends import registry
from dunnock.backends.reference import ReferenceBackend
from dunnock.cli.app import app
from dunnock.ir.values import Value

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) - 5
X = np.float32([[1, 2, 3], [-1, 0, 2]])
AWKWARD_NAMES = ("file", "allow_pickle", "/head/out:0", "[bold]a[/bold]", "[/oops]", ":smile:", "../up")


def floats(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def write_model(
    file: str,
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
    **weights: np.ndarray,
) -> None:
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "tiny", inputs, outputs, initializers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), file)


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    node = helper.make_node
    dense = [node("MatMul", ["x", "w"], ["product"]), node("Relu", ["product"], ["y"])]
    write_model("dense.onnx", dense, [floats("x", "batch", 3)], [floats("y", "batch", 4)], w=WEIGHTS)
    pair = [node("Sub", ["a", "b"], ["difference"]), node("Div", ["a", "b"], ["ratio"])]
    write_model(
        "pair.onnx", pair, [floats("a", 2, 3), floats("b", 2, 3)], [floats("difference", 2, 3), floats("ratio", 2, 3)]
    )
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, [50])
    lookup = [node("Gather", ["table", "ids"], ["rows"], name="lookup")]
    write_model("lookup.onnx", lookup, [ids], [floats("rows", 50, 4)], table=WEIGHTS[:1])
    write_model("unknown.onnx", [node("Frobnicate", ["x"], ["y"], name="odd")], [floats("x", 1)], [floats("y", 1)])

    np.save("x.npy", X)
    np.save("ones.npy", np.ones_like(X))
    np.save("doubles.npy", X.astype(np.float64))
    np.save("wide.npy", np.ones((2, 7), np.float32))
    np.save("ids.npy", np.full(50, 9, np.int64))
    np.savez("pair.npz", b=np.ones_like(X), a=X)
    Path("notes.txt").write_text("neither a model nor an array")
    Path("empty.npy").touch()
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-5])
    Path("short.npz").write_bytes(Path("pair.npz").read_bytes()[:-30])
    Path("folder.npz").mkdir()


def invoke(command: str, status: int = 0) -> Result:
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report_of(command: str, status: int = 0) -> dict[str, Any]:
    printed = invoke(f"{command} --json", status).stdout
    return json.loads(printed, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@pytest.mark.parametrize("given", ["x=x.npy", "x.npy", "x.npy --backend reference", "x.npy --backend cpu --threads 2"])
def test_run_summarises_and_saves(given: str) -> None:
    expected = np.maximum(X @ WEIGHTS, 0)
    (output,) = report_of(f"run dense.onnx {given} -o y.npy")["outputs"]
    np.testing.assert_array_equal(np.load("y.npy"), expected, strict=True)
    assert output == {
        "name": "y",
        "dtype": "float32",
        "shape": [2, 4],
        "min": expected.min(),
        "max": expected.max(),
        "mean": expected.mean(),
        "argmax": expected.argmax(),
        "first_values": expected[0].tolist(),
    }


@pytest.mark.parametrize("given", ["pair.npz", "b=ones.npy a=x.npy"])
def test_run_matches_inputs_by_name(given: str) -> None:
    assert "Saved to out.npz" in invoke(f"run pair.onnx {given} -o out.npz").stdout
    with np.load("out.npz") as saved:
        assert saved.files == ["difference", "ratio"]
        np.testing.assert_array_equal(saved["difference"], X - 1)


def test_equals_signs_in_names_and_paths() -> None:
    write_model("neg.onnx", [helper.make_node("Neg", ["k=1"], ["y"])], [floats("k=1", "n", 3)], [floats("y", "n", 3)])
    np.save("lr=3.npy", X)
    for given in ("lr=3.npy", "k=1=lr=3.npy --shape k=1=2,3"):
        assert report_of(f"run neg.onnx {given}")["outputs"][0]["min"] == -X.max()


def test_any_output_name_is_printed_and_saved_as_it_is() -> None:
    nodes = [helper.make_node("Neg", ["x"], [name]) for name in AWKWARD_NAMES]
    write_model("names.onnx", nodes, [floats("x", 2, 3)], [floats(name, 2, 3) for name in AWKWARD_NAMES])
    for command in ("run names.onnx x.npy -o out.npz", "inspect names.onnx"):
        printed = invoke(command).stdout
        assert [name for name in AWKWARD_NAMES if name not in printed] == []
    with np.load("out.npz") as saved:
        assert {name: saved[name].tolist() for name in saved} == dict.fromkeys(AWKWARD_NAMES, (-X).tolist())


def test_control_characters_in_a_name_do_not_reach_the_terminal() -> None:
    write_model("escape.onnx", [helper.make_node("Neg", ["x"], ["\x1b[2J"])], [floats("x", 1)], [floats("\x1b[2J", 1)])
    assert r"\x1b[2J" in invoke("inspect escape.onnx").stdout


def test_json_stays_valid_with_nan_and_infinity() -> None:
    np.savez("zeros.npz", a=np.float32([[1, -1, 0]] * 2), b=np.zeros_like(X))
    _, ratio = report_of("run pair.onnx zeros.npz")["outputs"]
    assert ratio["first_values"][:3] == ["Infinity", "-Infinity", "NaN"]


def test_an_empty_output_has_no_statistics() -> None:
    np.save("none.npy", X[:0])
    (output,) = report_of("run dense.onnx none.npy")["outputs"]
    assert (output["shape"], output["mean"], output["first_values"]) == ([0, 4], None, [])
    assert "[0, 4]" in invoke("run dense.onnx none.npy").stdout


class MakesFileWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("file", ["objects.npy", "objects.npz"])
def test_arrays_are_never_unpickled(file: str) -> None:
    objects = np.array([MakesFileWhenUnpickled()])
    np.save("objects.npy", objects)
    np.savez("objects.npz", x=objects)
    assert file in invoke(f"run dense.onnx {file}", status=1).stderr
    assert not Path("unpickled").exists()


def test_inspect_counts() -> None:
    report = report_of("inspect dense.onnx --shape x=5,3")
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 3]}]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 4]}]
    assert report["operator_counts"] == {"MatMul": 1, "Relu": 1}
    assert (report["parameters"], report["parameter_bytes"]) == (WEIGHTS.size, WEIGHTS.nbytes)
    assert report["flops"] == 2 * 5 * 3 * 4 + 5 * 4
    assert report["memory"]["total"] >= report["memory"]["weights"] >= WEIGHTS.nbytes
    assert report["fallbacks"] == []


def test_inspect_counts_the_flops_inside_a_composite() -> None:
    write_model("softmax.onnx", [helper.make_node("Softmax", ["x"], ["y"])], [floats("x", 2, 3)], [floats("y", 2, 3)])
    steps = ("maximum", "subtract", "exp", "sum", "divide")
    assert report_of("inspect softmax.onnx")["flops"] == len(steps) * 2 * 3


def test_inspect_without_a_shape_shows_the_rest_and_asks_for_one() -> None:
    printed = invoke("inspect dense.onnx").stdout
    assert "[batch, 3]" in printed
    assert "--shape x=<batch>,3" in printed
    report = report_of("inspect dense.onnx")
    assert (report["parameters"], report["flops"], report["memory"]) == (WEIGHTS.size, None, None)


def test_inspect_needs_no_shape_for_a_static_model() -> None:
    printed = invoke("inspect pair.onnx").stdout
    assert "Planned memory" in printed
    assert "--shape" not in printed


class BackendWithoutLookups(ReferenceBackend):
    name = "picky"

    def refusal(self, node: Value) -> str | None:
        reads_integers = any(source.dtype.kind == "i" for source in node.inputs)
        return "it reads no integers" if reads_integers else super().refusal(node)


def test_fallbacks_are_reported_with_their_reason(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setitem(registry._FACTORIES, "picky", BackendWithoutLookups)
    options = "lookup.onnx --backend picky --backend reference"
    (fallback,) = report_of(f"inspect {options}")["fallbacks"]
    assert (fallback["node"], fallback["operator"], fallback["backend"]) == ("lookup", "Gather", "reference")
    assert "it reads no integers" in fallback["reason"]
    assert fallback["reason"] in invoke(f"inspect {options}").stdout
    assert "fell back" in invoke(f"bench {options} --runs 1").stdout
    assert "it reads no integers" in invoke("inspect lookup.onnx --backend picky", status=1).stderr


@pytest.mark.parametrize(("given", "seeded"), [("--shape x=2,3", True), ("x.npy", False)])
def test_bench_reports_times(given: str, seeded: bool) -> None:
    report = report_of(f"bench dense.onnx {given} --runs 7 --threads 1")
    assert report["inputs"] == [{"name": "x", "shape": [2, 3], "seeded": seeded}]
    assert (report["runs"], report["threads"]) == (7, 1)
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"] <= report["p99_ms"] <= report["max_ms"]
    assert min(report["load_ms"], report["compile_ms"], report["first_run_ms"]) > 0


def test_bench_makes_up_indices_that_fit_a_table_of_one_row() -> None:
    assert "ids [50] (random)" in invoke("bench lookup.onnx --seconds 0").stdout


def test_devices() -> None:
    found = report_of("devices")["devices"]
    assert {"cpu", "reference"} <= {device["backend"] for device in found}
    printed = invoke("devices").stdout
    assert all(f"{device['backend']}: {device['name']}" in printed for device in found)


@pytest.mark.parametrize(
    ("command", "mentions"),
    [
        ("run absent.onnx x.npy", ["absent.onnx"]),
        ("inspect notes.txt", ["notes.txt"]),
        ("inspect unknown.onnx", ["Frobnicate", "odd"]),
        ("run dense.onnx", ["x=file.npy"]),
        ("run dense.onnx x=absent.npy", ["absent.npy", "No such file"]),
        ("run dense.onnx notes.txt", ["notes.txt", "numpy.save"]),
        ("run dense.onnx empty.npy", ["empty.npy", "numpy.save"]),
        ("run dense.onnx short.npy", ["short.npy", "numpy.save"]),
        ("run pair.onnx short.npz", ["short.npz", "numpy.save"]),
        ("run dense.onnx folder.npz", ["folder.npz"]),
        ("run dense.onnx image=x.npy", ["'image'", "'x'"]),
        ("run dense.onnx x.npy x=x.npy", ["'x'", "twice"]),
        ("run pair.onnx x.npy", ["'a', 'b'", "name=x.npy"]),
        ("run pair.onnx a=pair.npz", ["pair.npz", "'a='"]),
        ("run dense.onnx doubles.npy", ["'x'", "float32", "float64"]),
        ("run dense.onnx wide.npy", ["'x'", "3", "7"]),
        ("run lookup.onnx ids.npy", ["lookup", "index"]),
        ("run dense.onnx x.npy --backend abacus", ["abacus", "cpu"]),
        ("run dense.onnx x.npy --threads 0", ["threads"]),
        ("run dense.onnx x.npy -o y.csv", ["y.csv", ".npz"]),
        ("run pair.onnx pair.npz -o y.npy", ["'difference', 'ratio'", ".npz"]),
        # These inputs would fail too, so the destination is seen to be checked first.
        ("run dense.onnx wide.npy -o absent/y.npz", ["absent/y.npz"]),
        ("run dense.onnx wide.npy -o folder.npz", ["folder.npz"]),
        ("inspect dense.onnx --shape 2,3", ["'2,3'", "--shape image=1,3,224,224"]),
        ("inspect dense.onnx --shape x=-1,3", ["'x=-1,3'"]),
        ("inspect dense.onnx --shape x=2,3 --shape x=1,3", ["'x'", "twice"]),
        ("inspect dense.onnx --shape image=2,3", ["'image'", "'x'"]),
        ("inspect dense.onnx --shape x=2,7", ["'x'", "3", "7"]),
        ("bench dense.onnx", ["--shape"]),
        ("bench dense.onnx x.npy --shape x=5,3", ["[5, 3]", "[2, 3]"]),
        ("bench pair.onnx --runs 0", ["--runs"]),
        ("bench pair.onnx --seconds nan", ["--seconds"]),
    ],
)
def test_bad_input_is_explained(command: str, mentions: list[str]) -> None:
    result = invoke(command, status=1)
    assert result.stdout == ""
    assert [word for word in (*mentions, "To fix") if word not in result.stderr] == []
    report = report_of(command, status=1)
    assert report["error"] in result.stderr
    assert {bool(problem["cause"] and problem["remedy"]) for problem in report["problems"]} == {True}


def test_as_a_process() -> None:
    command = [sys.executable, "-m", "dunnock"]
    assert subprocess.check_output([*command, "--version"], text=True) == f"dunnock {version('dunnock')}\n"
    failed = subprocess.run([*command, "run", "absent.onnx"], capture_output=True, text=True)
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: ")
    assert "Traceback" not in failed.stderr
