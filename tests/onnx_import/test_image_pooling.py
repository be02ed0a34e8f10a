"""A pixel that is spread over an image and joined to its channels, as in DeepLab's image pooling."""

import numpy as np
import pytest
from onnx import numpy_helper

import dunnock
from dunnock.debugging.profiling import profile
from tests.onnx_import.models import assert_matches_oracle, fed, from_text, ints, load, one_node, weights

SPREADS = {
    "expand": "Expand(pixel, size)",
    "nearest": "Resize(pixel, , , size)",
    "linear": 'Resize<mode="linear", coordinate_transformation_mode="pytorch_half_pixel">(pixel, , , size)',
}
JOINS = {
    "first": "spread, x, y",
    "last": "x, y, spread",
    "twice": "spread, x, spread",
    "alone": "spread, spread, spread",
}


def pooling_model(spread=SPREADS["linear"], parts=JOINS["first"], attributes="", side=1, outputs="float z"):
    model = from_text(f"""(float[n, 20, h, w] image) => ({outputs}) {{
        x = MaxPool<kernel_shape=[1, 3], pads=[0, 1, 0, 1]>(image)
        y = MaxPool<kernel_shape=[3, 1], pads=[1, 0, 1, 0]>(image)
        pixel = GlobalAveragePool(y)
        size = Shape(x)
        spread = {spread}
        joined = Concat<axis=1>({parts})
        sums = Conv{attributes}(joined, filters, bias)
        z = Relu(sums)
    }}""")
    for output in model.graph.output:
        output.ClearField("type")
    stored = {"filters": weights(33, 60, side, side) / 8, "bias": weights(33)}
    model.graph.initializer.extend(numpy_helper.from_array(data, name) for name, data in stored.items())
    return model


@pytest.mark.parametrize("parts", JOINS.values(), ids=JOINS)
@pytest.mark.parametrize("spread", SPREADS.values(), ids=SPREADS)
def test_agrees_with_onnx_runtime(spread, parts):
    assert_matches_oracle(pooling_model(spread, parts), ["cpu"])


@pytest.mark.parametrize(
    "changes",
    [
        {"attributes": "<strides=[2, 3]>"},
        {"attributes": "<pads=[1, 0, 0, 2]>"},
        {"side": 2},
        {"outputs": "float z, float joined"},
    ],
    ids=["strided", "padded", "wider", "shared"],
)
def test_other_convolutions_agree_too(changes):
    assert_matches_oracle(pooling_model(**changes), ["cpu"])


@pytest.mark.parametrize("spread", SPREADS.values(), ids=SPREADS)
def test_the_pixel_is_multiplied_once(spread):
    image = np.ones((1, 20, 30, 30), np.float32)
    steps = profile(load(pooling_model(spread)), {"image": image}, backends=["cpu"], seconds=0.01).steps
    whole = 2 * 60 * 33 * 30 * 30
    assert 0.66 * whole < sum(step.flops for step in steps) < 0.75 * whole


def test_images_of_unequal_sizes_are_still_refused():
    model = from_text("""(float[1, 2, h, w] x, float[1, 2, a, b] y) => (float[1, 1, h, w] z)
        <float[1, 4, 1, 1] filters = {1, 2, 3, 4}> {
        pixel = GlobalAveragePool(y)
        size = Shape(y)
        spread = Expand(pixel, size)
        pooled = MaxPool<kernel_shape=[1, 3], pads=[0, 1, 0, 1]>(x)
        joined = Concat<axis=1>(pooled, spread)
        z = Conv(joined, filters)
    }""")
    session = load(model).compile(backends=["cpu"], threads=1)
    with pytest.raises(dunnock.DunnockError, match="agree"):
        session.run({"x": np.ones((1, 2, 3, 3), np.float32), "y": np.ones((1, 2, 4, 3), np.float32)})


@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_an_axis_of_one(mode, transformation, backends):
    options = {"mode": mode, "coordinate_transformation_mode": transformation}
    assert_matches_oracle(one_node("Resize", fed(2, 3, 1, "w"), None, None, ints(2, 3, 4, 13), **options), backends)
