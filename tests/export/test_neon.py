"""The table of cases, exported for AArch64 and run under emulation. Many cases share one program."""

import itertools
import zlib
from dataclasses import replace

import numpy as np
import pytest

from dunnock.backends.cpu.backend import CpuBackend
from dunnock.backends.cpu.gemm.int8_neon import DotProduct, MatrixProduct, Widening
from dunnock.backends.cpu.jit.targets import named_target
from dunnock.backends.cpu.lowering.graph import lower
from dunnock.backends.cpu.target import Dot
from dunnock.backends.protocol import Options
from dunnock.backends.reference import ReferenceBackend
from dunnock.export.bundle import Bundle
from dunnock.export.plan import stand_alone
from dunnock.ir.dims import Sizes
from dunnock.ops.primitives.matmul import MatMul
from dunnock.plugin.cases import ALL_CASES, QUANTIZED_CASES
from dunnock.plugin.cases.float16 import FLOAT16_CASES
from dunnock.plugin.cases.harness import POISON, _run, assert_agrees
from dunnock.runtime.compiled_graph import CompiledGraph
from tests.export.tools import run_program

pytestmark = pytest.mark.slow

PARTS = 6
MAIN = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
/* A copy that ends at a page which cannot be read. */
static char *fenced(const char *input, size_t size) {
    size_t room = (size / 4096 + 1) * 4096;
    char *start = mmap(0, room + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + room, 4096, PROT_NONE);
    return memcpy(start + room - size, input, size);
}
int main(void) {
    char *data = aligned_alloc(64, %d), *arena = aligned_alloc(64, %d);
    size_t size = fread(data, 1, %d, stdin);
    %s
    return fwrite(data, 1, size, stdout) != size;
}
"""


def check_cases(target_name, names, folder, cases=ALL_CASES, precision="float32"):
    target, data, calls, checks, most = named_target(target_name), bytearray(), [], [], 64
    bundle = Bundle(target)

    def place(contents):
        data.extend(bytes(-len(data) % 64) + contents)
        return len(data) - len(contents)

    for name in names:
        case, rng = cases[name], np.random.default_rng(zlib.crc32(name.encode()))
        graph = case.graph(rng)
        compiled = CompiledGraph(graph, [CpuBackend(Options(threads=1, precision=precision), target)], is_draft=True)
        reference = CompiledGraph(graph, [ReferenceBackend(Options(threads=1))])
        for symbols in case.sizes:
            inputs = [operand.sample(rng, symbols) for operand in case.operands if not operand.is_constant]
            expected, function = _run(graph, reference, inputs), f"case{len(calls)}"
            plan = stand_alone(compiled, Sizes(symbols), [], [], 1)
            bundle.add(function, plan)
            starts = [place(x.tobytes()) for x in inputs] + [place(bytes([POISON]) * y.nbytes) for y in expected]
            checks += [(name, symbols, *each) for each in zip(starts[len(inputs) :], expected)]
            ends = [f"fenced(data + {start}, {x.nbytes})" for start, x in zip(starts, inputs)]
            ends += [f"data + {start}" for start in starts[len(inputs) :]]
            calls.append(
                f"int {function}_run({', '.join(['void *'] * (1 + len(starts)))});"
                f"memset(arena, {POISON}, {plan.arena_bytes});"
                f"if ({function}_run(arena, {', '.join(ends)})) return 1;"
            )
            most = max(most, plan.arena_bytes)
    place(b"")
    (folder / "cases.o").write_bytes(bundle.compile())
    (folder / "main.c").write_text(MAIN % (len(data), most, len(data), "\n".join(calls)))
    done = run_program(target_name, [folder / "main.c", folder / "cases.o"], bytes(data), flags=["-O0"])
    assert done.returncode == 0, done.stderr
    for name, symbols, start, expected in checks:
        found = np.frombuffer(done.stdout, expected.dtype, expected.size, start).reshape(expected.shape)
        try:
            assert_agrees(found, expected, cases[name].tolerance, cases[name].least_scale)
        except AssertionError as failure:
            raise AssertionError(f"{name} at {symbols}") from failure


@pytest.mark.parametrize("part", range(PARTS))
def test_the_table(part, tmp_path):
    names = list(ALL_CASES)
    check_cases("aarch64", names[len(names) * part // PARTS : len(names) * (part + 1) // PARTS], tmp_path)


@pytest.mark.parametrize("target", ["cortex-a55", "cortex-a76", "neoverse-v1"])
def test_the_8_bit_cases_with_later_instructions(target, tmp_path):
    check_cases(
        target,
        [*QUANTIZED_CASES, "inverted-block-of-bytes", *(name for name in ALL_CASES if "by-bytes" in name)],
        tmp_path,
    )


def test_the_float16_cases(tmp_path):
    check_cases("cortex-a76", FLOAT16_CASES, tmp_path, FLOAT16_CASES, "float16")


def test_the_8_bit_cases_reach_every_micro_kernel():
    reached = set()
    for core, case in itertools.product(["cortex-a72", "neoverse-v1"], QUANTIZED_CASES.values()):
        if isinstance(case.build, MatMul):
            steps = lower(case.graph(np.random.default_rng(0)), named_target(core).unit, 1).steps
            reached |= {replace(step.kernel.micro, zero_point=0) for step in steps if hasattr(step.kernel, "micro")}
    widening = {Widening(Dot.WIDENING, 0, *options) for options in ((True, True), (False, True), (False, False))}
    assert reached == {*widening, DotProduct(Dot.SDOT, 0), MatrixProduct(Dot.I8MM, 0)}
