"""Each TFLite operator, saved and run by ONNX Runtime and by ourselves, against our run of the original."""

import numpy as np
import pytest

import dunnock
from benchmarks.agreement import QUANTIZED_TOLERANCE, TOLERANCE, output_error
from dunnock.api.model import states_of
from tests.saving.files import checked_bytes, open_runner
from tests.tflite_import.cases import CASES
from tests.tflite_import.files import write

REFUSED = ("BITCAST", "NON_MAX_SUPPRESSION_V5")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_saved_operator_agrees_or_is_refused_by_name(case):
    subgraph = case.subgraph()
    model = dunnock.load(write(subgraph))
    try:
        contents = checked_bytes(model)
    except dunnock.DunnockError as refusal:
        assert case.operator in REFUSED or any(info.dtype.kind == "c" for info in model.inputs + model.outputs)
        assert all(problem.node or "complex" in problem.cause for problem in refusal.problems)
        return
    inputs = {info.name: tensor.sample for info, tensor in zip(model.inputs, subgraph.inputs, strict=True)}
    expected = model.compile(backends=["reference"]).run(inputs)
    for run in (open_runner(contents), dunnock.load(contents).compile(backends=["reference"]).run):
        outputs = run(inputs)
        assert [name for name in outputs if name.removesuffix("_next") not in states_of(model)] == list(expected)
        for info in model.outputs:
            ours, theirs = expected[info.name], outputs[info.name]
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if info.dtype.kind == "f":
                limit = QUANTIZED_TOLERANCE if case.form == "hybrid" else TOLERANCE
                assert output_error({"": theirs}, {"": ours}) <= limit
            else:
                assert np.abs(ours.astype(object) - theirs).max() <= (info.quantization is not None)
