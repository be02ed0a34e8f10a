"""Products in bfloat16. Where the CPU lacks the instruction, the same kernels run on its portable form."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest

from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.generic import generalize
from dunnock.backends.cpu.jit import compiler
from dunnock.backends.cpu.jit.targets import host_target
from dunnock.backends.cpu.lowering.graph import lower
from dunnock.backends.cpu.target import AVX512, Dot, Target
from dunnock.backends.protocol import Options
from dunnock.ops.primitives.matmul import matmul
from dunnock.ops.primitives.movement import transpose
from dunnock.plugin.cases.edges import conv, over, relu
from dunnock.plugin.cases.harness import case, check, fixed, given
from dunnock.runtime.compiled_graph import CompiledGraph
from tests.backends.fences import FencedBackend

EXACT = np.random.default_rng(0).standard_normal(999).astype(ml_dtypes.bfloat16).astype(np.float32).tolist()
exact_input, exact_weights = (functools.partial(make, values=EXACT) for make in (given, fixed))
CASES = {
    "rows": case(
        lambda a, b, c: relu(matmul(a, b) + c),
        exact_input("m", 70),
        exact_weights(70, 50),
        fixed(50),
        sizes=over(m=[1, 7, 20]),
    ),
    "columns": case(lambda a, b: matmul(transpose(a, (1, 0)), b), exact_input(64, 9), exact_weights(64, 17)),
    "padded": case(
        functools.partial(conv, stride=2, pads=(1, 1)), exact_input(2, 7, 9, 66), exact_weights(3, 3, 66, 33)
    ),
    "unpadded": case(functools.partial(conv, stride=2), exact_input(2, 7, 33, 64), exact_weights(2, 2, 64, 16)),
    "small image": case(functools.partial(conv, pads=(1, 1)), exact_input(1, 7, 7, 256), exact_weights(3, 3, 256, 256)),
}


def backend(precision="bfloat16"):
    target = host_target()
    if not target.unit.has_bfloat_dot:
        target = dataclasses.replace(target, unit=dataclasses.replace(AVX512, dot=Dot.PORTABLE, has_bfloat_dot=True))
    return CpuBackend(Options(threads=2, precision=precision), target)


def kernels(example, precision):
    compiled = CompiledGraph(example.graph(np.random.default_rng(0)), [backend(precision)], is_draft=True)
    return [step.kernel for _, step in compiled.steps]


@pytest.mark.parametrize("name", CASES)
def test_operands_that_bfloat16_holds_give_the_float32_result(name):
    assert "bfloat16 gemm" in kernels(CASES[name], "bfloat16")
    check(name, CASES[name], [FencedBackend(backend())])


def test_other_operands_are_rounded():
    ordinary = case(matmul, given(9, 128), fixed(128, 20))
    check("ordinary", dataclasses.replace(ordinary, tolerance=2e-2), [backend()])
    with pytest.raises(AssertionError):
        check("ordinary", ordinary, [backend()])


def test_an_output_may_be_repeated():
    repeated = case(lambda a, b: [matmul(a, b)] * 3, exact_input(7, 70), exact_weights(70, 50))
    check("repeated", repeated, [backend()])


def test_float32_never_drops():
    assert kernels(CASES["rows"], "float32") == ["gemm"]


def test_winograd_stays_only_where_it_saves_more_than_bfloat16():
    large = case(functools.partial(conv, pads=(1, 1)), given(1, 28, 28, 128), fixed(3, 3, 128, 128))
    assert kernels(large, "bfloat16") == kernels(CASES["small image"], "float32") == ["winograd"]
    assert "winograd" not in kernels(CASES["small image"], "bfloat16")


def test_the_instruction_is_generated():
    unit = dataclasses.replace(AVX512, dot=Dot.VNNI, has_bfloat_dot=True)
    target = Target("x86_64-unknown-linux-gnu", "znver4", "", unit)
    step = lower(CASES["rows"].graph(np.random.default_rng(0)), unit, 1, "bfloat16").steps[-1]
    machine = compiler._machine(target)
    module = compiler._optimized(generalize(step.kernel, len(step.operands)).source("k", unit), target, machine)
    assert "vdpbf16ps" in machine.emit_assembly(module)
