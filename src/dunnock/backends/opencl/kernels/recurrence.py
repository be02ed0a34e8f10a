"""A recurrent layer. A work-group takes one sample through every step."""

from __future__ import annotations

from dunnock.backends.lowering.views import View
from dunnock.backends.opencl.expressions import Term, literal
from dunnock.backends.opencl.source import Source
from dunnock.backends.opencl.steps import Steps
from dunnock.ir.dims import Dim
from dunnock.ir.types import FLOAT32, TensorType
from dunnock.ops.primitives.recurrence import Recurrence

_COST_OF_A_TERM = 8
"""In multiply-adds of a GEMM, since each needs two loads."""
_BARRIER = "barrier(CLK_GLOBAL_MEM_FENCE);"


def add_recurrence(steps: Steps, op: Recurrence, inputs: list[View], history: View) -> None:
    """A work-group takes one sample through all the time steps, since only its items can wait for one another."""
    gates, weights, initial, parameters = inputs
    length, samples, _, units = history.shape
    states = steps.duplicate(initial)
    products = steps.allocate(TensorType(FLOAT32, (samples, max(phase.gates for phase in op.phases) * units)))

    def write(k: Source, _: object) -> None:
        """In each phase the items share out the GEMM's columns, meet at a barrier, and share out the units."""

        def at(view: View, *coordinates: str | int) -> Term:
            return k.element(view, k.dot([f"({each})" for each in coordinates], view.strides))

        def fixed(count: Dim) -> range:
            assert isinstance(count, int)
            return range(count)

        def standardize(state: int, width: Dim, epsilon: float) -> None:
            """Each work-item measures the whole row for itself."""
            k.do(_BARRIER)
            mean = k.hold(literal(0, FLOAT32))
            variance = k.hold(literal(0, FLOAT32))
            with k.loop(width) as unit:
                k.do(f"{mean} += {at(states, sample, state, unit)};")
            k.do(f"{mean} /= {k.n(width)};")
            with k.loop(width) as unit:
                centered = f"({at(states, sample, state, unit)} - {mean})"
                k.do(f"{variance} += {centered} * {centered};")
            k.do(f"{variance} = {variance} / {k.n(width)} + {literal(epsilon, FLOAT32)};", _BARRIER)
            with k.loop(width, item, k.group) as unit:
                own = at(states, sample, state, unit)
                k.do(f"{at(history, time, sample, state, unit)} = {own} = ({own} - {mean}) / sqrt({variance});")

        k.writes(history)
        k.groups = samples
        sample = k.group_number()
        item = k.index("get_local_id(0)")
        with k.resumable_loop(length) as time:
            first = 0
            for phase in op.phases:
                with k.loop(phase.gates * units, item, k.group) as column:
                    total = k.hold(literal(0, FLOAT32))
                    with k.loop(phase.depth or units) as depth:
                        weight = at(weights, depth, f"{column} + {k.n(first * units)}")
                        k.do(f"{total} = MAD({at(states, sample, phase.source, depth)}, {weight}, {total});")
                    k.do(f"{at(products, sample, column)} = {total};")
                k.do(_BARRIER)
                for update in phase.updates:
                    with k.loop(units, item, k.group) as unit:
                        operands = [
                            *(at(gates, time, sample, gate, unit) for gate in fixed(gates.shape[2])),
                            *(at(products, sample, f"{unit} + {k.n(gate * units)}") for gate in range(phase.gates)),
                            *(at(states, sample, state, unit) for state in fixed(states.shape[1])),
                            *(at(parameters, row, unit) for row in fixed(parameters.shape[0])),
                        ]
                        new = str(k.formula(update.formula, operands))
                        new = new if phase.width is None else f"({unit} < {phase.width} ? {new} : 0.0f)"
                        kept = at(history, time, sample, update.state, unit)
                        k.do(f"{kept} = {at(states, sample, update.state, unit)} = {new};")
                    if update.epsilon is not None:
                        standardize(update.state, phase.width or units, update.epsilon)
                k.do(_BARRIER)
                first += phase.gates

    steps.add("recurrence", write, depth=weights.shape[-1] * _COST_OF_A_TERM)
