"""ONNX's own node tests, as its test runner feeds and judges them."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.runner import Runner

from dunnock.compat import onnx_backend


@functools.cache
def node_cases() -> dict:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases()}


def plain(data):
    if isinstance(data, list):
        return list(map(plain, data))
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    return None if data is None else np.asarray(data)


def inputs_of(case):
    return {info.name: plain(data) for info, data in zip(case.model.graph.input, case.data_sets[0][0])}


def run_case(case, backends):
    """For each data set, the outputs and the expected ones."""
    prepared = onnx_backend.prepare(case.model, backends=backends, threads=1)
    return [(prepared.run(list(map(plain, inputs))), list(map(plain, outputs))) for inputs, outputs in case.data_sets]


def assert_similar(actual, expected, case):
    """The runner's own comparison takes a tensor within a sequence for a list of rows, which a scalar lacks."""
    if isinstance(expected, list):
        assert isinstance(actual, list | tuple)
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_similar(*pair, case)
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def check_case(case, backends):
    for actual, expected in run_case(case, backends):
        assert_similar(actual, expected, case)
