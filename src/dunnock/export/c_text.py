"""The header and the example program."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dunnock.backends.cpu.kernels.overflow import OVERFLOW
from dunnock.backends.protocol import ALIGNMENT
from dunnock.export.plan import Standalone
from dunnock.export.run_function import BAD_INDEX, BAD_SIZE
from dunnock.formats.scaling import Scaling
from dunnock.ir import dims
from dunnock.ir.types import TensorType, is_half

_READ_SIZES = """    const char *names[] = {{{names}}};
    const long long capacities[] = {{{capacities}}};
    int64_t sizes[{count}];
    for (int i = 0; i < {count}; i++, argc--, argv++) {{
        char *end;
        if (argc < 2 || (sizes[i] = strtoll(argv[1], &end, 10)) < 0 || *end || sizes[i] > capacities[i]) {{
            fprintf(stderr, "Give %s, from 0 to %lld, as argument %d.\\n", names[i], capacities[i], i + 1);
            return {status};
        }}
    }}
"""


@dataclass(frozen=True)
class Port:
    """An input or an output of at most `count` elements. `word` is its name in C, such as input_0."""

    name: str
    word: str
    type: TensorType
    count: int
    scaling: Scaling | None = None

    @property
    def element(self) -> str:
        dtype = self.type.dtype
        if dtype.kind == "f" and not is_half(dtype):
            return {4: "float", 8: "double"}[dtype.itemsize]
        return f"{'' if dtype.kind == 'i' else 'u'}int{8 * dtype.itemsize}_t"


def identifier(text: str) -> str:
    word = re.sub("[^A-Za-z0-9]+", "_", text).strip("_")
    return word if word[:1].isalpha() else f"model_{word}".rstrip("_")


def string_literal(text: str) -> str:
    """Octal escapes have a fixed length. A question mark could begin a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def _in_comment(text: str) -> str:
    """The names of dimensions come from the user's file."""
    return re.sub(r"\*/|/\*|\?\?|[^ -\[\]-~]", " ", text)


def size_defines(prefix: str, capacities: Mapping[str, int]) -> str:
    lines = ["/* The dimensions that each run is given, in this order. COUNT and BYTES below are at the capacity. */"]
    lines.append(f"#define {prefix}_SIZES {len(capacities)}")
    for number, name in enumerate(capacities):
        lines.append(f"#define {prefix}_SIZE_{number}_NAME {string_literal(name)}")
        lines.append(f"#define {prefix}_SIZE_{number}_CAPACITY {capacities[name]}")
    return "\n".join(lines)


def port_defines(prefix: str, port: Port) -> str:
    name, quantization = f"#define {prefix}_{port.word.upper()}", port.type.quantization
    lines = [f"/* {_in_comment(str(port.type))} */", f"{name}_NAME {string_literal(port.name)}"]
    lines += [f"{name}_COUNT {port.count}", f"{name}_BYTES {port.count * port.type.dtype.itemsize}"]
    if quantization is not None and np.size(quantization.scale) == np.size(quantization.zero_point) == 1:
        scale, zero_point = np.ravel(quantization.scale)[0], np.ravel(quantization.zero_point)[0]
        lines += [f"{name}_SCALE {scale:.9e}f", f"{name}_ZERO_POINT ({zero_point})"]
    if port.scaling is not None:
        lines.append("/* A pixel of 0 to 255 becomes (pixel - mean) / std, for red, green and blue. */")
        for word, numbers in (("MEAN", port.scaling.mean), ("STD", port.scaling.std)):
            listed = ", ".join(f"{number:.9e}f" for number in np.broadcast_to(numbers, 3))
            lines.append(f"{name}_PIXEL_{word} {{{listed}}}")
        lines.append(f"{name}_PIXEL_BGR {int(port.scaling.is_bgr)}")
    return "\n".join(lines)


def header(name: str, target: str, plan: Standalone, inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
    """The C header. Its run function takes `sizes` only if some are open, and `counts` only if outputs report them."""
    prefix = name.upper()
    parameters = [f"const {port.element} *{port.word}" for port in inputs]
    parameters += [f"{port.element} *{port.word}" for port in outputs]
    sections = [port_defines(prefix, port) for port in (*inputs, *outputs)]
    notes = ""
    if plan.ranges.open:
        parameters.insert(0, "const int64_t *sizes")
        sections.insert(0, size_defines(prefix, {name: plan.ranges.varying[name] for name in plan.ranges.open}))
    if plan.reports_counts:
        parameters.append("int64_t *counts")
        notes = "\n   Each output needs room for its COUNT. `counts` is given how many elements of each were filled."
    defines = "\n\n".join(sections)
    declarations = f"""/* Tensors are row-major and must not overlap. A boolean is 0 or 1.{notes}
   Gives 0 or an error: the outputs then mean nothing, and the variable tensors are as they were. */
int {name}_run({", ".join(["void *arena", *parameters])});"""
    return whole_header(name, target, plan, defines, declarations)


def whole_header(name: str, target: str, plan: Standalone, defines: str, declarations: str) -> str:
    prefix = name.upper()
    libraries = "-lm -lpthread" if plan.threads > 1 else "-lm"
    return f"""/* Made by Dunnock for the target {target}. Link with {name}.o and {libraries}. */
#ifndef DUNNOCK_{prefix}_H
#define DUNNOCK_{prefix}_H

#include <stdint.h>

/* The arena is all the memory that the model writes. It serves one call at a time. */
#define {prefix}_ARENA_BYTES {plan.arena_bytes}
#define {prefix}_ARENA_ALIGNMENT {ALIGNMENT}
#define {prefix}_THREADS {plan.threads}

/* The errors of a run: an index out of range, a size past its capacity or one that the model cannot take,
   and a number too large for float16. */
#define {prefix}_BAD_INDEX {BAD_INDEX}
#define {prefix}_BAD_SIZE {BAD_SIZE}
#define {prefix}_OVERFLOW {OVERFLOW}

{defines}

#ifdef __cplusplus
extern "C" {{
#endif

/* Call it once before the first run. It sets the variable tensors, and starts any further threads. */
void {name}_start(void *arena);

{declarations}

/* Gives the variable tensors their first values again. */
void {name}_reset(void *arena);

/* Ends the threads. The arena may then be freed, or started again. */
void {name}_stop(void *arena);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _bytes_in_c(port: Port, plan: Standalone) -> str:
    """Of an input, at the sizes that the example is given."""
    factors = [
        str(extent) if isinstance(extent, int) else f"sizes[{plan.ranges.open.index(str(dims.symbol_name(extent)))}]"
        for extent in port.type.shape
    ]
    return " * ".join([f"sizeof *{port.word}", *factors])


def example(name: str, plan: Standalone, inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
    """A whole program, whose arguments are any sizes and then a file for each tensor."""
    prefix, ports = name.upper(), [*inputs, *outputs]
    macros = [f"{prefix}_{port.word.upper()}" for port in ports]
    arrays = "\n".join(f"static {port.element} {port.word}[{macro}_COUNT + 1];" for port, macro in zip(ports, macros))
    rows = "\n".join(f"    {{{macro}_NAME, {port.word}, {macro}_BYTES}}," for port, macro in zip(ports, macros))
    arguments = [port.word for port in ports]
    usage = before = after = ""
    if count := len(plan.ranges.open):
        arguments.insert(0, "sizes")
        usage = f"\n   Ahead of any file, give the {count} size(s) that {name}.h lists."
        before = _READ_SIZES.format(
            count=count,
            names=", ".join(f"{prefix}_SIZE_{number}_NAME" for number in range(count)),
            capacities=", ".join(f"{prefix}_SIZE_{number}_CAPACITY" for number in range(count)),
            status=f"{prefix}_BAD_SIZE",
        )
        before += "".join(f"    tensors[{at}].bytes = {_bytes_in_c(port, plan)};\n" for at, port in enumerate(inputs))
    if plan.reports_counts:
        arguments.append("counts")
        before += f"    int64_t counts[{len(outputs)}];\n"
        for number, port in enumerate(outputs):
            after += f"    tensors[INPUTS + {number}].bytes = counts[{number}] * sizeof *{port.word};\n"
    return f"""/* Runs the model once. Give a file of raw elements for each input, and then for each output.
   With no files, the inputs are read from standard input and the outputs written to standard output.{usage} */
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"

enum {{ INPUTS = {len(inputs)}, TENSORS = {len(ports)} }};

/* One element is spare, since C has no empty arrays. */
{arrays}

static struct {{
    const char *name;
    void *data;
    size_t bytes;
}} tensors[TENSORS] = {{
{rows}
}};

static int fail(int tensor, const char *what) {{
    fprintf(stderr, "%s (%zu bytes): %s\\n", tensors[tensor].name, tensors[tensor].bytes, what);
    return 1;
}}

int main(int argc, char **argv) {{
{before}    if (argc != 1 && argc != 1 + TENSORS) {{
        fprintf(stderr, "Give a file for each of these, or none at all:\\n");
        for (int i = 0; i < TENSORS; i++) fail(i, i < INPUTS ? "input" : "output");
        return 2;
    }}
    for (int i = 0; i < INPUTS; i++) {{
        FILE *file = argc > 1 ? fopen(argv[1 + i], "rb") : stdin;
        if (!file) return fail(i, "its file cannot be opened");
        if (fread(tensors[i].data, 1, tensors[i].bytes, file) != tensors[i].bytes) return fail(i, "too little data");
        if ((argc > 1 || i == INPUTS - 1) && fgetc(file) != EOF) return fail(i, "too much data");
        if (argc > 1) fclose(file);
    }}

    void *arena = aligned_alloc({prefix}_ARENA_ALIGNMENT, {prefix}_ARENA_BYTES);
    if (!arena) {{
        perror("arena");
        return 1;
    }}
    {name}_start(arena);
    int status = {name}_run({", ".join(["arena", *arguments])});
    {name}_stop(arena);
    free(arena);
    if (status) {{
        const char *what = status == {prefix}_BAD_SIZE ? "A size" : "An index";
        fprintf(stderr, "%s was out of range: check the inputs.\\n", what);
        return status;
    }}
{after}
    for (int i = INPUTS; i < TENSORS; i++) {{
        FILE *file = argc > 1 ? fopen(argv[1 + i], "wb") : stdout;
        if (!file || fwrite(tensors[i].data, 1, tensors[i].bytes, file) != tensors[i].bytes ||
            (argc > 1 ? fclose(file) : fflush(file)))
            return fail(i, "its file cannot be written");
    }}
    return 0;
}}
"""
