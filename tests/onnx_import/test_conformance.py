"""ONNX's own node tests, for every operator that has a converter."""

import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import dunnock
from dunnock.formats.onnx.converters import CONVERTERS
from tests.onnx_import.models import load

# The inputs from this position on give shapes or axes, so they are stored in the model.
FIRST_STORED_INPUT = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("CenterCropPad", "CumSum", "Dropout", "Expand", "OneHot", "Pad", "Reshape", "Resize"), 1),
    **dict.fromkeys(("ScatterND", "Slice", "Split", "Squeeze", "Tile", "TopK", "Unsqueeze", "Upsample"), 1),
    **{operator: 1 for operator in CONVERTERS if operator.startswith("Reduce")},
}

# The limits that docs/operators.md states, as their errors word them. Any other refusal fails.
LIMITS = {
    "BatchNormalization": ("training mode",),
    "Dropout": ("training mode",),
    "Einsum": ("a repeated label",),
    "MaxPool": ("its extra output",),
    "Resize": ("tf_crop_and_resize", "keep_aspect_ratio_policy"),
    "ScatterElements": ("reduction='mean'",),
    "ScatterND": ("reduction=",),
}

DISPUTED = {
    # It counts the overhang of ceil_mode in the divisor. ONNX Runtime does not, and test_operators.py holds us to that.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # Its tolerance is one float16 step, and its expected values round in float16 where our softmax keeps float32.
    "test_attention_4d_causal_fp16",
}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    by_operator = defaultdict(list)
    for case in collected:
        graph = case.model.graph
        takes_tensors = all(info.type.HasField("tensor_type") for info in graph.input)
        if len(graph.node) == 1 and takes_tensors and "_expanded" not in case.name and case.name not in DISPUTED:
            by_operator[graph.node[0].op_type].append(case)
    return by_operator


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


def prepared(case):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    # A case names the opset that last changed its operator, which may be older than any that we open.
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    inputs = {info.name: as_array(data) for info, data in zip(model.graph.input, case.data_sets[0][0])}
    for name in list(inputs)[FIRST_STORED_INPUT.get(model.graph.node[0].op_type, len(inputs)) :]:
        model.graph.initializer.append(numpy_helper.from_array(inputs.pop(name), name))
    return model, inputs


@pytest.mark.parametrize("operator", sorted(CONVERTERS))
def test_node_cases(operator, cases, backends):
    ran = 0
    for case in cases[operator]:
        model, inputs = prepared(case)
        try:
            loaded = load(model)
        except dunnock.DunnockError as refusal:
            if any(limit in str(refusal) for limit in ("has the element type", *LIMITS.get(operator, ()))):
                continue
            raise
        outputs = loaded.compile(backends=backends, threads=1).run(inputs)
        for actual, expected in zip(outputs.values(), case.data_sets[0][1], strict=True):
            np.testing.assert_allclose(actual, as_array(expected), case.rtol, case.atol, err_msg=case.name, strict=True)
        ran += 1
    assert ran
