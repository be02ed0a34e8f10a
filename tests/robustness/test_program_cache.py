"""The cache of whole programs: what a warm start does without, and that it never gives another model's answer."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

import dunnock
from dunnock.backends import cache
from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.identity import matching_names
from dunnock.backends.cpu.named_cpus import X86_CPUS
from dunnock.cli.compiling import CompileProgress
from dunnock.compat import litert, onnxruntime
from tests.robustness.test_storage import in_child
from tests.test_cli import invoke
from tests.tflite_import import files

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SIZE = 400
X = np.random.default_rng(0).standard_normal((2, SIZE), np.float32)
HEAVY = ("llvmlite", "onnx", "tflite", "flatbuffers", "google", "dunnock.ops", "dunnock.passes")
# As in the smallest install.
WITHOUT_PACKAGES = "import sys; sys.modules.update(dict.fromkeys(['llvmlite', 'onnx', 'tflite', 'flatbuffers']))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DUNNOCK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Grows with each graph that reaches the CPU back end."""
    graphs, original = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, graph: graphs.append(1) or original(self, graph))
    return graphs


def matrix(seed):
    return np.random.default_rng(seed).standard_normal((SIZE, SIZE), np.float32)


def from_text(body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> m {body}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def save(path="m.onnx", seed=1, **options):
    body = f"(float[n, {SIZE}] x) => (float[n, {SIZE}] y) {{ y = MatMul(x, w) }}"
    onnx.save(from_text(body, w=matrix(seed)), path, **options)


def assert_answers(session, seed=1):
    np.testing.assert_allclose(session.run({"x": X})["y"], X @ matrix(seed), atol=1e-3)


def start(path="m.onnx", seed=1, **options):
    assert_answers(session := dunnock.load(path).compile(**options), seed)
    return session


def in_process(code, *, status=0, **settings):
    """Gives what it printed, and the heavy modules that it imported."""
    report = f"\nimport sys, json; print(json.dumps([x for x in sys.modules if x.startswith({HEAVY})]))"
    command = [sys.executable, "-c", f"import numpy as np; x = np.load('x.npy')\n{code}{report}"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.returncode == status, done.stderr
    *printed, imported = done.stdout.splitlines() or ["[]"]
    return done.stderr if status else printed, json.loads(imported)


PROGRAMS = {
    "load": "import dunnock; print(dunnock.load('m.onnx').compile().run({'x': x})['y'].sum())",
    "bytes": "import dunnock; print(dunnock.load(open('m.onnx', 'rb').read()).compile().run({'x': x})['y'].sum())",
    "specialised": "import dunnock; model = dunnock.load('m.onnx').specialize(shapes={'x': x.shape})\n"
    "print(model.compile().memory, model.compile().run({'x': x})['y'].sum())",
    "onnxruntime": "from dunnock.compat import onnxruntime as ort; session = ort.InferenceSession('m.onnx')\n"
    "print(session.get_inputs(), session.run(None, {'x': x})[0].sum())",
    "litert": "from dunnock.compat.litert import Interpreter; it = Interpreter('m.tflite'); it.allocate_tensors()\n"
    "it.set_tensor(it.get_input_details()[0]['index'], x); it.invoke()\n"
    "print(it.get_tensor(it.get_output_details()[0]['index']).sum())",
    "staged": "import dunnock; session = dunnock.load('staged.onnx').compile()\n"
    "print([session.run({'x': x, 'axis': np.array([axis])})['y'].shape for axis in (0, 1, 0)])",
    "command": "from dunnock.cli.app import app; app(['run', 'm.onnx', 'x.npy', '--json'], standalone_mode=False)",
}
STAGED = "(float[a, b] x, int64[1] axis) => (float[n] y) { y = ReduceSum<keepdims = 0>(x, axis) }"


def save_all():
    save()
    onnx.save(from_text(STAGED), "staged.onnx")
    with open("m.tflite", "wb") as file:
        operands = [files.fed(X), files.weight(matrix(1))]
        file.write(
            files.write(
                files.around(
                    files.Operator(
                        "FULLY_CONNECTED",
                        operands,
                        [files.Tensor(X.shape)],
                        files.options("FullyConnected"),
                    )
                )
            )
        )


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_warm_start_imports_no_compiler_and_no_parser(program):
    save_all()
    (cold, heavy), (warm, none) = in_process(PROGRAMS[program]), in_process(PROGRAMS[program])
    assert heavy and not none and warm == cold


def test_importing_the_package_loads_nothing():
    assert in_process("import dunnock, sys; print([x for x in sys.modules if 'dunnock.' in x])")[0] == ["[]"]
    assert all(getattr(dunnock, name).__name__ == name for name in dunnock.__all__)


def test_a_copy_at_another_path_is_known(compiles):
    save()
    start()
    shutil.copy("m.onnx", "other name")
    start("other name")
    assert len(compiles) == 1


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "w.bin"}], ids=["own", "external"])
def test_a_change_at_the_same_size_and_time_is_seen(options, compiles):
    """Two words change places, which no sum notices."""
    save(**options)
    start()
    changed = options.get("location", "m.onnx")
    old, weights = os.stat(changed), matrix(1)
    with open(changed, "r+b") as file:
        file.seek(file.read().index(weights.tobytes()))
        weights[7, [0, 2]] = weights[7, [2, 0]]
        file.write(weights.tobytes())
    os.utime(changed, ns=(old.st_atime_ns, old.st_mtime_ns))
    for _ in range(2):
        np.testing.assert_allclose(dunnock.load("m.onnx").compile().run({"x": X})["y"], X @ weights, atol=1e-3)
    assert len(compiles) == 2


def test_files_whose_checksums_agree_are_told_apart(monkeypatch):
    monkeypatch.setattr("dunnock.api.model_files.checksum", lambda *_: 0)
    for seed in (1, 2, 1):
        save(seed=seed)
        start(seed=seed)


def test_a_file_that_changes_before_its_first_compile_poisons_nothing():
    save()
    model = dunnock.load("m.onnx")
    save(seed=2)
    assert_answers(model.compile())
    start(seed=2)
    save()
    start()


def test_other_options_cpus_and_releases_are_compiled_apart(compiles, monkeypatch):
    save()
    start(threads=1)
    start(threads=1, shapes={"x": (5, SIZE)}, backends=["cpu"])
    assert len(compiles) == 1
    dunnock.load("m.onnx").compile(threads=1, precision="bfloat16")
    monkeypatch.setenv("DUNNOCK_CPU", "cortex-a53" if os.uname().machine == "aarch64" else "x86-64")
    start(threads=1)
    monkeypatch.setattr("dunnock.api.model_files.release_mark", lambda: "next")
    start(threads=1)
    assert len(compiles) == 4


def test_a_program_with_fallbacks_is_not_given_to_the_cpu_alone():
    onnx.save(from_text("(int64[2] x) => (int64[2] y) { y = Pow(x, x) }"), "m.onnx")
    for _ in range(2):
        session = dunnock.load("m.onnx").compile()
        assert session.fallbacks and session.run({"x": np.array([2, 3])})["y"].tolist() == [4, 27]
    with pytest.raises(dunnock.DunnockError, match="power of integers"):
        dunnock.load("m.onnx").compile(backends=["cpu"])


@pytest.mark.parametrize("place", [0, 0.001, 0.3, 0.7, 0.999, "cut"])
def test_a_damaged_entry_is_found_and_made_again(place, folder, compiles):
    save()
    start()
    for entry in folder.iterdir():
        contents = bytearray(entry.read_bytes())
        if place == "cut":
            del contents[len(contents) // 2 :]
        else:
            contents[int(place * len(contents))] ^= 0x40
        entry.unlink()
        entry.write_bytes(contents)
    start()
    start()
    assert len(compiles) == 2


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("harm", ["overwritten", "deleted"])
def test_a_live_model_outlasts_its_file_and_the_cache(harm, is_external, folder):
    options = {"save_as_external_data": True, "location": "w.bin"} if is_external else {}
    save(**options)
    start()
    model = dunnock.load("m.onnx")
    session = model.compile()
    for path in ("m.onnx", "w.bin")[: 1 + is_external]:
        os.remove(path) if harm == "deleted" else open(path, "wb").close()
    shutil.rmtree(folder)
    assert_answers(session)
    np.testing.assert_array_equal(model.weights["w"], matrix(1))
    assert_answers(model.compile(threads=3))
    model.save("saved.onnx")
    start("saved.onnx")


def test_a_bad_model_is_refused_every_time():
    onnx.save(from_text("(float[2] x) => (float[2] y) { y = Unheard(x) }"), "bad.onnx")
    save(save_as_external_data=True, location="w.bin")
    start()
    os.remove("w.bin")
    for path, cause in [("bad.onnx", "Unheard"), ("m.onnx", "does not exist")] * 2:
        with pytest.raises(dunnock.DunnockError, match=cause):
            dunnock.load(path)


def test_errors_of_a_run_are_worded_from_the_cache_too():
    onnx.save(
        from_text("(float[n] x, float[m] z, int64[1] i) => (float[1] y) { s = Add(x, z) y = Gather(s, i) }"), "m.onnx"
    )
    for _ in range(2):
        session, x = dunnock.load("m.onnx").compile(), X[0, :3].copy()
        with pytest.raises(dunnock.DunnockError, match=r"Gather.* 9"):
            session.run({"x": x, "z": x, "i": np.array([9])})
        with pytest.raises(dunnock.DunnockError, match="Add"):
            session.run({"x": x, "z": x[:2], "i": np.array([0])})


def test_noise_without_a_seed_differs_from_start_to_start(compiles):
    body = "(float[8] x) => (float[8] a, float[8] b) { a = RandomNormalLike(x) b = RandomNormalLike<seed = 3.0>(x) }"
    onnx.save(from_text(body), "m.onnx")
    first, second = (dunnock.load("m.onnx").compile().run({"x": X[0, :8].copy()}) for _ in range(2))
    assert len(compiles) == 1 and (first["a"] != second["a"]).all() and (first["b"] == second["b"]).all()


@pytest.mark.parametrize("most", [100_000, 641_000])
def test_a_full_disk_only_costs_time(most, folder):
    """The larger limit lets the model's copy through, and stops its program."""
    save()

    def start_twice():
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
        start()
        start()

    assert os.waitpid(in_child(start_twice), 0)[1] == 0
    assert not list(folder.glob("*.draft"))
    start()


@pytest.mark.slow
def test_writers_that_race_and_are_killed_do_no_harm(folder):
    save()
    start()

    def start_for_ever():
        while True:
            for entry in (entry for entry in folder.glob("*.entry") if entry.stat().st_size > SIZE**2):
                entry.unlink(missing_ok=True)
            start()

    for turn in range(20):
        writers = [in_child(start_for_ever) for _ in range(3)]
        time.sleep(0.01 * turn)
        for child in writers:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        start()


def test_whole_models_keep_within_the_bound(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3_000_000)
    for seed in range(6):
        save(seed=seed)
        start(seed=seed)
        assert sum(entry.stat().st_size for entry in folder.iterdir()) <= 3_000_000
    assert not any(entry.stat().st_mode & 0o077 for entry in (folder, *folder.iterdir()))


def test_weights_are_mapped_and_hold_no_descriptor(folder):
    save()
    before = len(os.listdir("/proc/self/fd"))
    sessions = [start() for _ in range(3)]
    with open("/proc/self/maps") as lines:
        assert sum(str(folder) in line and "r--s" in line for line in lines) >= len(sessions)
    assert len(os.listdir("/proc/self/fd")) <= before


def this_cpu():
    level = next(matching_names())
    return X86_CPUS.get(level, level).split()[0]


@pytest.mark.parametrize("is_named", [False, True])
def test_a_shipped_cache_serves_the_smallest_install(is_named, tmp_path):
    save_all()
    invoke(f"compile m.onnx m.tflite -o fleet {f'--cpu {this_cpu()}' * is_named}")
    entries = {entry: entry.stat().st_mode & 0o777 for entry in (tmp_path / "fleet").iterdir()}
    assert set(entries.values()) == {0o644}
    threads = "import dunnock; print(dunnock.load('m.onnx').compile(threads=7).run({'x': x})['y'].sum())"
    for code in (threads, PROGRAMS["onnxruntime"], PROGRAMS["litert"]):
        assert in_process(WITHOUT_PACKAGES + code, DUNNOCK_CACHE_DIR="fleet")[0] == in_process(code)[0]
    assert set((tmp_path / "fleet").iterdir()) == set(entries)


def test_a_graph_that_depends_on_its_inputs_is_shipped_for_the_values_that_are_given():
    save_all()
    invoke(f"compile staged.onnx --shape x=2,3 --value axis=1 -o fleet --cpu {this_cpu()}")
    code = "import dunnock; print(dunnock.load('staged.onnx').compile().run({'x': x, 'axis': np.array([1])})['y'])"
    assert in_process(WITHOUT_PACKAGES + code, DUNNOCK_CACHE_DIR="fleet")[0] == in_process(code)[0]


@pytest.mark.parametrize("lacking", ["model", "cpu"])
def test_the_smallest_install_says_what_to_do_about_a_miss(lacking):
    save()
    invoke(f"compile m.onnx -o fleet --cpu {'haswell' if os.uname().machine == 'aarch64' else 'cortex-a72'}")
    save(seed=1 + (lacking == "model"))
    message = in_process(WITHOUT_PACKAGES + PROGRAMS["load"], status=1, DUNNOCK_CACHE_DIR="fleet")[0].split(
        "DunnockError"
    )
    assert "dunnock compile" in message[-1] and "pip install dunnock" in message[-1]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("m.onnx --cpu pentium -o fleet", "no CPU called 'pentium'"),
        ("m.onnx absent.onnx -o fleet", "does not exist"),
        ("staged.onnx -o fleet", "--value axis="),
        ("m.onnx -o x.npy", "cannot be written"),
    ],
)
def test_the_command_refuses_before_it_writes(arguments, cause):
    save_all()
    assert cause in invoke(f"compile {arguments}", status=1).stderr and not os.path.exists("fleet")


def test_the_front_doors_give_the_same_when_warm(compiles):
    save_all()
    for _ in range(2):
        np.testing.assert_allclose(
            onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})[0], X @ matrix(1), atol=1e-3
        )
        interpreter = litert.Interpreter("m.tflite")
        interpreter.allocate_tensors()
        constants = [x["index"] for x in interpreter.get_tensor_details() if tuple(x["shape"]) == (SIZE, SIZE)]
        np.testing.assert_array_equal(interpreter.get_tensor(constants[0]), matrix(1))
    assert len(compiles) == 2


def test_progress_shows_only_after_a_second(monkeypatch, capsys):
    show = CompileProgress()
    show(1, 9)
    assert not capsys.readouterr().err
    later = time.monotonic() + 2
    monkeypatch.setattr(time, "monotonic", lambda: later)
    show(3, 9)
    show(9, 9)
    assert capsys.readouterr().err == "\rCompiling: 3 of 9 kernels\x1b[K\r\x1b[K"
