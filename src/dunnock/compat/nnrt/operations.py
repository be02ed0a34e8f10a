"""Checks an operation against the table, and reads its parameters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dunnock.api.builder.rules import as_list
from dunnock.compat.codes import member
from dunnock.compat.nnrt.enums import DataType, OperationType, TensorType
from dunnock.compat.nnrt.table import MOST_OPERANDS, REQUIRED, TABLE, Parameter
from dunnock.compat.nnrt.tensors import Entry
from dunnock.ir.counts import is_whole
from dunnock.ir.errors import Origin, Problem, error, raise_any
from dunnock.ir.problems import gathering

Op = OperationType
_POOLS = (Op.MAX_POOL, Op.AVG_POOL)


@dataclass(frozen=True)
class Operation:
    """`given` holds only the parameters that were listed, by their names in the table."""

    type: OperationType
    given: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name, TABLE[self.type].parameters[name].default)


@dataclass(frozen=True)
class Network:
    """A finished model."""

    tensors: Sequence[Entry]
    operations: Sequence[Operation]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def origin(self, number: int) -> Origin:
        return Origin(f"operation {number}", self.operations[number].type.name)


def checked_index(tensors: Sequence[Entry], index: Any) -> int:
    if not is_whole(index) or not 0 <= index < len(tensors):
        raise error(f"there is no tensor {index!r}", f"give an index below {len(tensors)}, as add_tensor returned it")
    return int(index)


def _indices(tensors: Sequence[Entry], given: object, role: str) -> tuple[int, ...]:
    if (listed := as_list(given)) is None:
        raise error(f"the {role} are {given!r}", "give a list of indices")
    return tuple(checked_index(tensors, index) for index in listed)


def checked_ends(tensors: Sequence[Entry], inputs: object, outputs: object) -> tuple[tuple[int, ...], tuple[int, ...]]:
    ends = _indices(tensors, inputs, "inputs"), _indices(tensors, outputs, "outputs")
    for role, indices in zip(("inputs", "outputs"), ends):
        if not 0 < len(indices) <= MOST_OPERANDS:
            raise error(f"it has {len(indices)} {role}", f"give from 1 to {MOST_OPERANDS}")
        for index in (index for index in indices if tensors[index].tag != TensorType.TENSOR):
            raise error(f"tensor {index} is a parameter, but is among the {role}", "list it among the parameters")
    for index in set(ends[0]) & set(ends[1]):
        raise error(f"tensor {index} is both an input and an output", "add another tensor for the output")
    return ends


def _parameter(type: OperationType, index: int, entry: Entry) -> tuple[str, Parameter]:
    # The two pools take each other's tags.
    rows = [TABLE[own] for own in (_POOLS if type in _POOLS else (type,))]
    names = {parameter.tag: name for row in rows for name, parameter in row.parameters.items()}
    if entry.tag not in names:
        known = ", ".join(each.tag.name for each in TABLE[type].parameters.values()) or "none"
        raise error(f"tensor {index} has the tag {entry.tag.name}", f"use the operator's own: {known}")
    name = names[entry.tag]
    if name in ("pad", "pad_mode"):  # Their length tells them apart, not their tag.
        name = "pad_mode" if entry.shape in ((), (1,)) else "pad"
    return name, TABLE[type].parameters[name]


def _value(type: OperationType, index: int, entry: Entry, parameter: Parameter) -> Any:
    subject = f"tensor {index}, its {entry.tag.name},"
    if entry.data_type != parameter.data_type:
        raise error(f"{subject} has the type {entry.data_type.name}", f"make it {parameter.data_type.name}")
    count = abs(math.prod(entry.shape))
    if parameter.count not in (None, count) or (type == Op.LAYER_NORM and entry.shape):
        wanted = "no axes" if type == Op.LAYER_NORM else f"{parameter.count} element(s)"
        raise error(f"{subject} has the length {count}", f"give it {wanted}")
    if entry.data is None:
        raise error(f"{subject} has no data", "call set_tensor_data first, or leave it out for the default")
    value: Any = entry.data.item() if parameter.count == 1 else entry.data.ravel().tolist()
    if parameter.most is not None and not 0 <= value <= parameter.most:
        raise error(f"{subject} is {value}", f"give a value from 0 to {parameter.most}")
    return value


def _check_operands(operation: Operation, operands: Sequence[Entry]) -> None:
    """The few things that upstream's builders ask of data tensors. The rest waits for the build."""
    type, (x, *others) = operation.type, operands
    if type == Op.CAST and (others[0].data is None or others[0].data.size != 1):
        raise error("its second input has no data, or not one element", "set it to the code of a DataType")
    if type == Op.CAST and others[0].data is not None:
        member(DataType, int(others[0].data.item()))
    if type in (Op.CONV2D, Op.CONV2D_TRANSPOSE, Op.DEPTHWISE_CONV2D_NATIVE):
        for entry in (others[0], x) if type == Op.DEPTHWISE_CONV2D_NATIVE else others[:1]:
            if len(entry.shape) != 4:
                raise error(f"it has the operand {entry}", "give its input and its weights four axes")
    if type == Op.FULL_CONNECTION and "axis" in operation.given and operation.given.get("use_axis") is False:
        raise error("it has an axis, but use_axis is false", "leave one of them out")
    if type == Op.LAYER_NORM:
        axis = operation["begin_norm_axis"]
        if not 1 <= axis < len(x.shape) or any(other.shape != x.shape[axis:] for other in others):
            cause = f"its gamma and beta are {others[0]} and {others[1]}, for {x} from axis {axis} on"
            raise error(cause, "give an axis from 1 on, and both the shape of the input from there")


def new_operation(
    tensors: Sequence[Entry], type: object, parameters: object, inputs: object, outputs: object
) -> Operation:
    """A checked operation. Its indices are checked first, since the checks of its operands need them to be sound."""
    kind = member(OperationType, type)
    problems = list[Problem]()
    row = TABLE[kind]
    origin = Origin(kind.name, "operation")
    given = dict[str, Any]()
    ends: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
    with gathering(problems, origin):
        ends = checked_ends(tensors, inputs, outputs)
        for role, indices, counts in zip(("inputs", "outputs"), ends, (row.inputs, row.outputs)):
            if len(indices) not in counts:
                wanted = counts[0] if len(counts) == 1 else f"from {counts[0]} to {counts[-1]}"
                raise error(f"it has {len(indices)} {role}", f"give it {wanted}")
    with gathering(problems, origin):
        listed = _indices(tensors, () if parameters is None else parameters, "parameters")
        if len(listed) > len(row.parameters):
            raise error(f"it has {len(listed)} parameters", f"give at most {len(row.parameters)}")
        for index in listed:
            with gathering(problems, origin):
                name, parameter = _parameter(kind, index, tensors[index])
                given[name] = _value(kind, index, tensors[index], parameter)
    raise_any(problems)
    operation = Operation(kind, given, *ends)
    with gathering(problems, origin):
        for name in (name for name in row.parameters if operation[name] is REQUIRED):
            raise error(f"it needs the parameter {row.parameters[name].tag.name}", "add it")
        _check_operands(operation, [tensors[index] for index in operation.inputs])
    raise_any(problems)
    return operation
