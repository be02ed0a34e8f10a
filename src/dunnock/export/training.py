"""An exported trainer: four programs that share one arena, and the state at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dunnock.backends.cpu.codegen.plain import Function
from dunnock.backends.cpu.jit.targets import named_target
from dunnock.backends.protocol import aligned
from dunnock.export import training_text
from dunnock.export.bundle import Bundle
from dunnock.export.c_text import Port
from dunnock.export.plan import Standalone, State, stand_alone
from dunnock.export.run_function import BAD_LOSS, BAD_SIZE, RunFunction
from dunnock.ir.dims import Sizes, map_dims
from dunnock.ir.graph import Graph
from dunnock.ir.types import Array
from dunnock.ir.values import Value
from dunnock.runtime.compiled_graph import CompiledGraph


@dataclass(frozen=True, kw_only=True)
class TrainingPrograms:
    """Drafts of "step", "run", "get_weights" and "set_weights". Their last inputs are among `state` and `frozen`."""

    drafts: Mapping[str, tuple[Graph, CompiledGraph]]
    state: Mapping[str, Array]
    frozen: Mapping[str, Array]
    rate: str
    """The float32 of the state that takes the place of the schedule, unless it is negative."""
    input_count: int
    """The step's other data are labels."""
    weights: Mapping[str, tuple[int, ...]]
    """The shapes of those in the flat array, in order."""
    largest: Sizes
    open: Sequence[str]
    """The dimensions that each call chooses. The first is the batch."""


def _plans(programs: TrainingPrograms, threads: int) -> tuple[dict[str, Standalone], dict[str, int], range]:
    """Also the offset of each part of the state, and the span of all."""
    plans = {
        name: stand_alone(compiled, programs.largest, () if "weights" in name else programs.open, [], threads)
        for name, (_, compiled) in programs.drafts.items()
    }
    start = end = aligned(max(plan.pool for plan in plans.values()))
    offsets = {}
    for name, array in programs.state.items():
        offsets[name], end = end, end + aligned(array.nbytes)
    homes: dict[str, int | bytes] = {**offsets, **{name: array.tobytes() for name, array in programs.frozen.items()}}
    size = end + aligned(plans["step"].arena_bytes - plans["step"].pool)
    for name, (graph, _) in programs.drafts.items():
        held = [homes[key] for key in graph.inputs if key in homes]
        plans[name] = replace(plans[name], pool=end, arena_bytes=size, held=held)
    return plans, offsets, range(start, end)


def _with_count(name: str, plan: Standalone, *, checks_loss: bool) -> str:
    """The public function, which puts the count of samples before any other sizes."""
    ends = [f"ptr %end{place}" for place in (*plan.input_places, *plan.output_places)]
    others = len(plan.ranges.open) - 1
    f = Function(f"i32 @{name}({', '.join(['ptr %arena', 'i64 %count', *['ptr %sizes'] * bool(others), *ends])})")
    for _ in f.when("icmp slt i64 %count, 1"):
        f.do(f"ret i32 {BAD_SIZE}")
    f.store("i64 %count", sizes := f.words(1 + others), 0)
    for number in range(others):
        f.store(f"i64 {f.load('%sizes', number)}", sizes, 1 + number)
    status = f.emit(f"call i32 @{name}.program({', '.join(['ptr %arena', f'ptr {sizes}', *ends])})")
    for _ in f.when(f"icmp eq i32 {status}, 0") if checks_loss else ():
        loss = f.emit(f"load float, {ends[-1]}")
        for _unused in f.when(f"fcmp uno float {f.emit(f'fsub float {loss}, {loss}')}, 0.0"):
            f.do(f"ret i32 {BAD_LOSS}")
    return f.ending(f"ret i32 {status}")


def training_files(
    programs: TrainingPrograms, name: str, target_name: str, threads: int
) -> tuple[dict[str, bytes], int, int]:
    """As `exported_files`."""
    plans, offsets, span = _plans(programs, threads)
    bundle, step = Bundle(named_target(target_name)), plans["step"]
    bundle.add_lifetime(
        name, step, [State(x.tobytes(), offsets[key], offsets[key]) for key, x in programs.state.items()]
    )
    for function, plan in plans.items():
        public, is_wrapped = f"{name}_{function}", bool(plan.ranges.open)
        inner = f"{public}.program" if is_wrapped else public
        bundle.define(inner, RunFunction(inner, plan, bundle).source(), is_public=not is_wrapped)
        if is_wrapped:
            bundle.define(public, _with_count(public, plan, checks_loss=plan is step))
    f = Function(f"void @{name}_set_learning_rate(ptr %arena, float %rate)")
    f.do(f"store float %rate, ptr {f.at('%arena', offsets[programs.rate])}")
    bundle.define(f"{name}_set_learning_rate", f.ending("ret void"))

    def ports(side: str, ends: Sequence[tuple[str, Value]]) -> list[Port]:
        ranges = step.ranges
        return [
            Port(key, f"{side}_{place}", map_dims(end.type, ranges.bind), ranges.most(end.type.size))
            for place, (key, end) in enumerate(ends)
        ]

    data = list(programs.drafts["step"][0].inputs.items())[: step.input_places.stop]
    ends = training_text.Ends(
        ports("input", data[: programs.input_count]),
        ports("label", data[programs.input_count :]),
        ports("output", list(programs.drafts["run"][0].outputs.items())),
    )
    files = {
        f"{name}.o": bytes(bundle.compile()),
        f"{name}.h": training_text.header(name, target_name, step, ends, programs.weights, span).encode(),
        f"{name}_main.c": training_text.example(name, step, ends).encode(),
    }
    constants = sum(len(image.weights) for plan in plans.values() for image in plan.images.values())
    firsts = sum(x.nbytes for x in (*programs.state.values(), *programs.frozen.values()) if x.any())
    return files, step.arena_bytes, constants + firsts
