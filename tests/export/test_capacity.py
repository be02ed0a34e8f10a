"""Exports that take any size up to a capacity, and that report how much of each output they filled."""

import itertools

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import TOLERANCE, output_error
from benchmarks.changing import random_tokens
from benchmarks.models import model_path
from benchmarks.oracles import open_oracle
from dunnock import DunnockError
from tests.export.test_export import like
from tests.export.tools import build_program, run_built
from tests.onnx_import.models import from_text, load, run_oracle
from tests.quantizer.models import normal
from tests.runtime.graphs import GRAPHS, counting, filtered
from tests.test_cli import invoke

BAD_SIZE = 2


def exported(model, folder, target="host", **options):
    """Gives what runs the example program on some sizes and inputs."""
    made = dunnock.export_c(model, folder, target=target, **options)
    command = build_program(target, [made.example, made.object_file])
    return lambda sizes, *arrays: run_built(command, b"".join(x.tobytes() for x in arrays), map(str, sizes))


@pytest.mark.parametrize(
    ("target", "threads"), [("host", 1), ("host", 3), pytest.param("aarch64", 1, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("make", "in_numpy"), GRAPHS)
def test_branches_loops_and_data_sizes_at_any_size_within_the_capacity(make, in_numpy, target, threads, tmp_path):
    run = exported(make(), tmp_path, target, capacity={"x": (300, 4)}, threads=threads)
    for rows, shift in itertools.product([0, 1, 7, 300], [-9, 0, 9]):
        x = normal(rows, rows, 4) + np.float32([shift, 0, 0, 0])
        expected = dict(enumerate(np.float32(y) for y in in_numpy(x)))
        for ours, right in zip(like(expected, run([rows], x).stdout).values(), expected.values()):
            np.testing.assert_allclose(ours, right, rtol=1e-4, atol=1e-4)


def test_a_size_past_the_capacity_gives_the_error_code_and_writes_nothing(tmp_path):
    made = dunnock.export_c(filtered(), tmp_path, capacity={"x": (5, 4)})
    made.example.write_text("""#include <stdio.h>
        #include <stdlib.h>
        #include "model.h"
        int main(void) {
            void *arena = aligned_alloc(MODEL_ARENA_ALIGNMENT, MODEL_ARENA_BYTES);
            model_start(arena);
            float x[MODEL_INPUT_0_COUNT] = {1, 0, 0, 0, -1, 0, 0, 0, 2}, y[4][MODEL_OUTPUT_0_COUNT];
            int64_t counts[4], tried[] = {6, -1, (int64_t)1 << 40, 3};
            for (int i = 0; i < 3; i++) printf("%d ", model_run(arena, &tried[i], 0, 0, 0, 0, 0, 0) == MODEL_BAD_SIZE);
            printf("%d ", model_run(arena, &tried[3], x, y[0], y[1], y[2], y[3], counts));
            printf("%d %d %s %d", (int)counts[0], (int)counts[3], MODEL_SIZE_0_NAME, MODEL_SIZE_0_CAPACITY);
        }""")
    assert run_built(build_program("host", [made.example, made.object_file])).stdout == b"1 1 1 0 8 12 n 5"


def test_sizes_that_break_a_rule_or_need_float_arithmetic(tmp_path):
    proto = from_text("""(float[b,1,h,w] x) => (float[?,?,?,?] y) { scales = Constant<value_floats=[1.0,1.0,0.7,1.5]>()
        p = MaxPool<kernel_shape=[3,3]>(x) y = Resize<mode="linear">(p, , scales) }""")
    run = exported(load(proto), tmp_path, capacity={"x": (2, 1, 30, 20)})
    for shape in [(1, 1, 12, 5), (2, 1, 30, 20), (2, 1, 5, 3)]:
        x = normal(0, *shape)
        expected = {"y": run_oracle(proto, {"x": x})[0]}
        assert output_error(like(expected, run(np.delete(shape, 1), x).stdout), expected) <= TOLERANCE
    assert run([1, 1, 9], normal(0, 9)).returncode == run([1, 31, 9], normal(0, 31, 9)).returncode == BAD_SIZE


def test_a_size_with_no_bound_is_refused(tmp_path):
    with pytest.raises(DunnockError, match="no bound"):
        dunnock.export_c(counting(), tmp_path)
    assert not dunnock.check(counting(), exporting=True).ok


@pytest.mark.slow
def test_one_export_of_minilm_serves_every_length_from_1_to_128(tmp_path):
    path = model_path("minilm")
    model, oracle = dunnock.load(path), open_oracle(path)
    run = exported(model, tmp_path, capacity={"input_ids": (1, 128)})
    for length in range(1, 129):
        inputs = random_tokens(length)
        expected = oracle(inputs)
        done = run([1, length], *(inputs[info.name] for info in model.inputs))
        assert output_error(like(expected, done.stdout), expected) <= TOLERANCE, length
    assert run([1, 129]).returncode == BAD_SIZE


def test_the_command_takes_a_capacity_beside_a_shape(tmp_path):
    proto = from_text(
        "(float[b,n] x, float[b] s) => (float[b,n] y) { t = Transpose(x) p = Mul(t, s) y = Transpose(p) }"
    )
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    invoke(f"export {tmp_path / 'm.onnx'} -o {tmp_path} --shape s=2 --capacity x=2,9")
    x, s = normal(0, 2, 5), normal(1, 2)
    done = run_built(build_program("host", sorted(tmp_path.glob("*.[co]"))), x.tobytes() + s.tobytes(), ["5"])
    assert done.stdout == (x * s[:, None]).tobytes()
