"""The header and the example program of an exported trainer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dunnock.export.c_text import Port, port_defines, size_defines, string_literal, whole_header
from dunnock.export.plan import Standalone
from dunnock.export.run_function import BAD_LOSS


class Ends(NamedTuple):
    inputs: Sequence[Port]
    labels: Sequence[Port]
    outputs: Sequence[Port]


def _weight_defines(prefix: str, weights: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    yield "/* The weights that train, as one array of floats. Each is laid out as in the model's file. */"
    yield f"#define {prefix}_WEIGHTS {len(weights)}"
    offset = 0
    for number, (name, shape) in enumerate(weights.items()):
        macro = f"#define {prefix}_WEIGHT_{number}"
        yield f"{macro}_NAME {string_literal(name)} /* {list(shape)} */"
        yield f"{macro}_OFFSET {offset}\n{macro}_COUNT {math.prod(shape)}"
        offset += math.prod(shape)
    yield f"#define {prefix}_WEIGHTS_COUNT {offset}"


def header(
    name: str, target: str, plan: Standalone, ends: Ends, weights: Mapping[str, tuple[int, ...]], state: range
) -> str:
    prefix, (batch, *others) = name.upper(), plan.ranges.open
    sections = [
        f"/* A step's loss was NaN or infinite, as it is for a class number out of range. */\n"
        f"#define {prefix}_BAD_LOSS {BAD_LOSS}",
        f"/* The most samples of a call. COUNT and BYTES below are for so many. */\n"
        f"#define {prefix}_BATCH {plan.ranges.varying[batch]}",
        *([size_defines(prefix, {each: plan.ranges.varying[each] for each in others})] if others else []),
        *(port_defines(prefix, port) for side in ends for port in side),
        "\n".join(_weight_defines(prefix, weights)),
        "/* The part of the arena with the weights, the optimiser's state and the count of steps.\n"
        "   Put it back after start, in a program linked with this same object, to go on from there. */\n"
        f"#define {prefix}_STATE_OFFSET {state.start}\n#define {prefix}_STATE_BYTES {len(state)}",
    ]
    first = ["void *arena", "int64_t count", *["const int64_t *sizes"] * bool(others)]
    inputs, labels = ([f"const {port.element} *{port.word}" for port in side] for side in ends[:2])
    outputs = [f"{port.element} *{port.word}" for port in ends.outputs]
    declarations = f"""/* One update, on `count` samples. Tensors are row-major and must not overlap.
   Gives 0, with the mean loss before the update; or an error, and then nothing has changed. */
int {name}_step({", ".join([*first, *inputs, *labels, "float *loss"])});

/* The model as trained so far, as in inference. Gives 0 or an error. */
int {name}_run({", ".join([*first, *inputs, *outputs])});

/* Each copies {prefix}_WEIGHTS_COUNT floats, and gives 0. The optimiser's state is left as it is. */
int {name}_get_weights(void *arena, float *weights);
int {name}_set_weights(void *arena, const float *weights);

/* For the steps from now on. A negative rate brings back the trainer's own, with its schedule. */
void {name}_set_learning_rate(void *arena, float rate);"""
    return whole_header(name, target, plan, "\n\n".join(sections), declarations)


def example(name: str, plan: Standalone, ends: Ends) -> str:
    prefix, ports, others = name.upper(), [*ends.inputs, *ends.labels], range(len(plan.ranges.open) - 1)
    macros = [f"{prefix}_{port.word.upper()}" for port in ports]
    arrays = [f"static {port.element} {port.word}[{macro}_COUNT + 1];" for port, macro in zip(ports, macros)]
    if others:
        capacities = ", ".join(f"{prefix}_SIZE_{at}_CAPACITY" for at in others)
        arrays.append(f"static const int64_t sizes[] = {{{capacities}}};")
    rows = "\n".join(f"    {{{port.word}, {macro}_BYTES / {prefix}_BATCH}}," for port, macro in zip(ports, macros))
    arguments = ", ".join(["arena", "count", *["sizes"] * bool(others), *(port.word for port in ports), "&loss"])
    arrays_text = "\n".join(arrays)
    return f"""/* Trains on a file of samples, in its order, and prints each step's loss.
   Give it DATA [EPOCHS [WEIGHTS]]. A sample is the raw elements of each input and then of each label.
   WEIGHTS is read first if it exists, and is written at the end. */
#include <stdio.h>
#include <stdlib.h>

#include "{name}.h"

static _Alignas({prefix}_ARENA_ALIGNMENT) char arena[{prefix}_ARENA_BYTES];
static float weights[{prefix}_WEIGHTS_COUNT + 1];
{arrays_text}

static const struct {{
    void *data;
    size_t bytes; /* Of one sample. */
}} tensors[] = {{
{rows}
}};

static int fail(const char *subject, const char *what) {{
    fprintf(stderr, "%s: %s\\n", subject, what);
    return 1;
}}

/* Gives how many samples it read, or -1 if the file ends within one. */
static int read_batch(FILE *file) {{
    for (int count = 0; count < {prefix}_BATCH; count++) {{
        for (size_t i = 0; i < sizeof tensors / sizeof *tensors; i++) {{
            size_t bytes = tensors[i].bytes, got = fread((char *)tensors[i].data + count * bytes, 1, bytes, file);
            if (got != bytes) return got || i ? -1 : count;
        }}
    }}
    return {prefix}_BATCH;
}}

int main(int argc, char **argv) {{
    int epochs = argc > 2 ? atoi(argv[2]) : 1;
    if (argc < 2 || argc > 4 || epochs < 1) return fail("Usage", "DATA [EPOCHS [WEIGHTS]]");
    FILE *data = fopen(argv[1], "rb"), *kept = argc > 3 ? fopen(argv[3], "rb") : NULL;
    if (!data) return fail(argv[1], "it cannot be opened");
    {name}_start(arena);
    if (kept) {{
        if (fread(weights, 1, sizeof weights, kept) != sizeof(float) * {prefix}_WEIGHTS_COUNT)
            return fail(argv[3], "it is not of this model's size");
        fclose(kept);
        {name}_set_weights(arena, weights);
    }}
    for (int epoch = 0; epoch < epochs; epoch++) {{
        if (epoch && fseek(data, 0, SEEK_SET)) return fail(argv[1], "it can be read only once");
        for (int count; (count = read_batch(data));) {{
            float loss;
            if (count < 0) return fail(argv[1], "it ends within a sample");
            if ({name}_step({arguments})) return fail(argv[1], "a step failed: check the samples and labels");
            printf("%.9g\\n", loss);
        }}
    }}
    {name}_get_weights(arena, weights);
    {name}_stop(arena);
    if (argc < 4) return 0;
    /* Under another name first, so that a full disk leaves the old weights whole. */
    char draft[4096];
    if (snprintf(draft, sizeof draft, "%s.partial", argv[3]) >= (int)sizeof draft || !(kept = fopen(draft, "wb")) ||
        fwrite(weights, sizeof(float), {prefix}_WEIGHTS_COUNT, kept) != {prefix}_WEIGHTS_COUNT || fclose(kept) ||
        rename(draft, argv[3]))
        return fail(argv[3], "it cannot be written");
    return 0;
}}
"""
