"""Each node test's model, relabelled as every earlier version of its operator, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
from onnx import defs, helper

import dunnock
from dunnock.formats.onnx.opsets import OPSETS
from tests.onnx_import.models import IR_VERSION, load, run_oracle
from tests.onnx_import.node_cases import inputs_of, node_cases
from tests.onnx_import.test_conformance import RANDOM

LEAST_COMPARED = 1500
PEER_IS_WRONG = re.compile(r"averagepool_1d_dilations_same|test_dft|mvn_zero_variance|scatter\w+_mean")
"""It leaves dilation out of automatic pads, sums transforms coarsely, divides 0 by 0, and overlooks `mean`."""


def earlier_versions(case):
    (node,), (stated, *_) = case.model.graph.node, case.model.opset_import
    versions = {
        max(defs.get_schema(node.op_type, opset).since_version, OPSETS[0])
        for opset in range(OPSETS[0], stated.version)
        if defs.has(node.op_type, opset)
    }
    for version in sorted(versions):
        graph = onnx.GraphProto.FromString(case.model.graph.SerializeToString())
        for output in graph.output:
            output.ClearField("type")
        yield version, helper.make_model(graph, opset_imports=[helper.make_opsetid("", version)], ir_version=IR_VERSION)


def peer_results(model, inputs):
    """None where ONNX Runtime has no such form of the operator."""
    try:
        return run_oracle(model, inputs)
    except Exception:  # Its errors have no common class.
        return None


@pytest.mark.slow
def test_earlier_opsets_mean_what_they_do_in_onnx_runtime():
    compared, failures = 0, []
    for name, case in node_cases().items():
        tensors = [*case.data_sets[0][0], *case.data_sets[0][1]]
        if (
            len(case.model.graph.node) > 1
            or case.model.graph.node[0].domain
            or name in RANDOM
            or PEER_IS_WRONG.search(name)
        ):
            continue
        if not all(isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fiub" for x in tensors):
            continue
        for version, model in earlier_versions(case):
            if (peers := peer_results(model, inputs_of(case))) is None:
                continue
            compared += 1
            try:
                outputs = load(model).compile(backends=["reference"]).run(inputs_of(case))
                for actual, peer in zip(outputs.values(), peers, strict=True):
                    np.testing.assert_allclose(actual, peer, rtol=2e-3, atol=1e-4, strict=True)
            except (AssertionError, dunnock.DunnockError) as failure:
                failures.append(f"{name} in opset {version}: {failure}")
    assert not failures, "\n".join(failures)
    assert compared >= LEAST_COMPARED
