"""Builds an NNRt model of one operation from arrays."""

from dataclasses import dataclass

import numpy as np

from dunnock import DunnockError
from dunnock.compat import nnrt
from dunnock.compat.nnrt.table import TABLE


@dataclass
class Fixed:
    """A tensor that has its data in the model."""

    data: np.ndarray


def ints(*numbers):
    return Fixed(np.int32(numbers))


def add(model, array, shape=None):
    data = np.asarray(array.data if isinstance(array, Fixed) else array)
    index = model.add_tensor(nnrt.DataType[data.dtype.name.upper()], data.shape if shape is None else shape)
    if isinstance(array, Fixed):
        model.set_tensor_data(index, data)
    return index


def add_parameter(model, tag, data, has_data=True):
    index = add(model, Fixed(data) if has_data else data)
    model.set_tensor_type(index, tag)
    return index


def parameter_arrays(name, parameters):
    rows = TABLE[nnrt.OperationType[name]].parameters
    return {rows[key].tag: np.array(value, rows[key].data_type.name.lower()) for key, value in parameters.items()}


def finished(name, parameters, inputs, outputs, quantized=None):
    """`quantized` maps a tensor's index, inputs first, to its scales and zero points."""
    model = nnrt.Model()
    sources, results = ([add(model, each) for each in end] for end in (inputs, outputs))
    for index, (scales, zero_points) in (quantized or {}).items():
        model.set_tensor_quant_params(index, scales, zero_points)
    listed = [add_parameter(model, *each) for each in parameter_arrays(name, parameters).items()]
    model.add_operation(nnrt.OperationType[name], listed, sources, results)
    model.specify_inputs_and_outputs([i for i, each in zip(sources, inputs) if not isinstance(each, Fixed)], results)
    model.finish()
    return model


def executor_of(model):
    compilation = nnrt.Compilation(model)
    compilation.build()
    return nnrt.Executor(compilation)


def outcome(function, *arguments):
    """The return code, and the message."""
    try:
        function(*arguments)
    except DunnockError as failure:
        return failure.code, str(failure)
    return 0, ""
