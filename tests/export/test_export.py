import json
import platform
import subprocess

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import dunnock
from benchmarks.agreement import output_error
from benchmarks.published import inputs_of, path_of
from dunnock.cli.app import app
from tests.debugging.nets import AWKWARD, IMAGE, branching, network
from tests.debugging.test_check import with_doubles
from tests.export.tools import run_program

SHAPES = {"image": (1, 3, 12, 12)}


def like(expected, data):
    sizes = np.cumsum([0, *(array.nbytes for array in expected.values())])
    assert len(data) == sizes[-1]
    return {
        name: np.frombuffer(data, y.dtype, y.size, at).reshape(y.shape)
        for (name, y), at in zip(expected.items(), sizes)
    }


def published(name):
    return path_of(name) or pytest.skip("the shared models are absent")


@pytest.mark.parametrize(
    ("name", "target", "threads"),
    [
        ("kws_int8", "aarch64", 1),
        ("kws_int8", "aarch64-dotprod", 3),
        ("mobilenetv2_int8", "aarch64", 1),
        ("ultraface", "aarch64", 1),
    ],
)
@pytest.mark.slow
def test_published_models_under_emulation(name, target, threads, tmp_path):
    command = [
        "export",
        str(published(name)),
        "--target",
        target,
        "-o",
        str(tmp_path),
        "--threads",
        str(threads),
        "--json",
    ]
    report, inputs = json.loads(CliRunner().invoke(app, command).stdout), inputs_of(name)
    done = run_program(target, sorted(tmp_path.glob("*.[co]")), b"".join(x.tobytes() for x in inputs.values()))
    expected = dunnock.load(published(name)).compile().run(inputs)
    assert output_error(like(expected, done.stdout), expected) <= (0 if "int8" in name else 1e-4)
    assert name != "kws_int8" or report["object_bytes"] < 22_000 + 150_000


@pytest.mark.parametrize(
    ("target", "threads"),
    [("host", 1), ("host", 3), ("x86-64-avx2", 1), pytest.param("aarch64", 2, marks=pytest.mark.slow)],
)
def test_the_example_reads_and_writes_files(target, threads, tmp_path):
    if target.startswith("x86") and platform.machine() != "x86_64":
        pytest.skip("the host is not x86-64")
    model, inputs = dunnock.load(network(AWKWARD).SerializeToString()), {AWKWARD: IMAGE["image"]}
    made = dunnock.export_c(model, tmp_path, target=target, threads=threads, shapes={AWKWARD: SHAPES["image"]})
    IMAGE["image"].tofile(tmp_path / "x.raw")
    files = [made.example, made.object_file]
    assert (
        run_program(
            target, files, arguments=[tmp_path / "x.raw", tmp_path / "y.raw"], flags=["-std=c11", "-pedantic"]
        ).returncode
        == 0
    )
    expected = model.compile().run(inputs)
    assert output_error(like(expected, (tmp_path / "y.raw").read_bytes()), expected) <= (
        0 if target == "host" else 1e-5
    )
    short = run_program(target, files, b"123")
    assert short.returncode == 1 and short.stderr.decode().startswith(AWKWARD)


def test_with_one_thread_it_calls_nothing(tmp_path):
    made = dunnock.export_c(dunnock.load(network().SerializeToString()), tmp_path, shapes=SHAPES)
    run_program("host", [made.example, made.object_file])
    symbols = subprocess.run(["nm", "-g", made.object_file], capture_output=True, text=True, check=True).stdout
    names = {line.split()[-1] for line in symbols.splitlines()} - {"memcpy", "memset"}
    assert names == {f"model_{function}" for function in ("start", "reset", "run", "stop")}


def test_two_models_link_into_one_program_and_a_bad_index_is_reported(tmp_path):
    files = [tmp_path / "main.c"]
    for name, table, threads in [("first", [1, 2, 3], 1), ("second", [10, 20, 30], 2)]:
        g = dunnock.GraphBuilder()
        model = g.build({"y": g.take(g.constant(np.float32(table)), g.input("at", np.int32, (1,)), axis=0)})
        files.append(dunnock.export_c(model, tmp_path, name=name, threads=threads).object_file)
    files[0].write_text("""#include <stdio.h>
        #include "first.h"
        #include "second.h"
        static _Alignas(64) char a[FIRST_ARENA_BYTES], b[SECOND_ARENA_BYTES];
        int main(void) {
            first_start(a), second_start(b);
            for (int32_t at = 3; at > 1; at--) {
                float x = 0, y = 0;
                int faults = first_run(a, &at, &x) + second_run(b, &at, &y);
                printf("%d %g %g;", faults, x, y);
            }
            first_stop(a), second_stop(b);
        }""")
    assert run_program("host", files).stdout == b"2 0 0;0 3 30;"


def test_variable_tensors_keep_their_state_until_a_reset(tmp_path):
    model, inputs = dunnock.load(published("mnist_lstm_float")), inputs_of("mnist_lstm_float")
    (name,) = inputs
    inputs[name] = np.float32(inputs[name] / inputs[name].max())
    made, session = dunnock.export_c(model, tmp_path), model.compile()
    (tmp_path / "main.c").write_text("""#include <stdio.h>
        #include "model.h"
        static _Alignas(64) char arena[MODEL_ARENA_BYTES];
        static float x[MODEL_INPUT_0_COUNT], y[MODEL_OUTPUT_0_COUNT];
        int main(void) {
            if (!fread(x, sizeof x, 1, stdin)) return 1;
            model_start(arena);
            for (int run = 0; run < 3; run++) {
                if (run == 2) model_reset(arena);
                model_run(arena, x, y);
                fwrite(y, sizeof y, 1, stdout);
            }
        }""")
    first, second = (b"".join(y.tobytes() for y in session.run(inputs).values()) for _ in range(2))
    assert first != second
    assert (
        run_program("host", [tmp_path / "main.c", made.object_file], inputs[name].tobytes()).stdout
        == first + second + first
    )


def test_every_reason_against_it_is_given_and_nothing_is_written(tmp_path):
    with pytest.raises(dunnock.DunnockError) as caught:
        dunnock.export_c(dunnock.load(with_doubles()), tmp_path / "out")
    unbound, refused = caught.value.problems
    assert "--shape image=" in unbound.remedy and refused.node == "square" and "reference" not in refused.remedy
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [(branching(), {}, "whole graph"), (None, {"target": "mips"}, "'aarch64'"), (None, {"name": "a-b"}, "name in C")],
)
def test_bad_requests(source, options, message, tmp_path):
    with pytest.raises(dunnock.DunnockError, match=message):
        dunnock.export_c(dunnock.load(source or network().SerializeToString()), tmp_path, shapes=SHAPES, **options)


def test_the_command_makes_a_c_name_of_the_files(tmp_path):
    onnx.save(network(), tmp_path / "3 é-net.onnx")
    CliRunner().invoke(
        app, ["export", str(tmp_path / "3 é-net.onnx"), "-o", str(tmp_path / "out"), "--shape", "image=1,3,12,12"]
    )
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "model_3_net.h",
        "model_3_net.o",
        "model_3_net_main.c",
    ]


def test_a_state_of_one_word_starts_at_its_own_value(tmp_path):
    """So small a copy is one that a compiler would like to fold."""
    node = onnx.helper.make_node("RandomUniform", [], ["y"], shape=[3], seed=1.0)
    graph = onnx.helper.make_graph(
        [node], "g", [], [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [3])]
    )
    model = dunnock.load(onnx.helper.make_model(graph).SerializeToString())
    made = dunnock.export_c(model, tmp_path)
    assert run_program("host", [made.example, made.object_file]).stdout == model.compile().run({})["y"].tobytes()
