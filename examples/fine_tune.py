"""Teaches a small picture model three new classes. It needs no download and no data.

Put your own file in place of `small_model()`, and your own pictures in place of `pictures()`.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dunnock
from dunnock import train

SIZE = 24
PATTERNS = [
    lambda u, v: np.sin(u) > 0,  # stripes
    lambda u, v: np.sin(u) * np.sin(v) > 0,  # checks
    lambda u, v: np.sin(u) + np.sin(v) > 1.2,  # dots
]
rng = np.random.default_rng(0)


def small_model() -> bytes:
    """An ONNX file of ten classes, exported with a fixed batch of 1 as most are."""
    shapes = {"conv1.weight": (16, 1, 5, 5), "conv2.weight": (32, 16, 3, 3), "fc.weight": (10, 32)}
    weights = [
        numpy_helper.from_array(np.float32(rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        helper.make_node("Conv", ["image", "conv1.weight"], ["a"], strides=[2, 2]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "conv2.weight"], ["c"]),
        helper.make_node("Relu", ["c"], ["d"]),
        helper.make_node("ReduceMean", ["d"], ["features"], axes=[2, 3], keepdims=0),
        helper.make_node("Gemm", ["features", "fc.weight"], ["scores"], transB=1),
    ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 1, SIZE, SIZE))
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, (1, 10))
    graph = helper.make_graph(nodes, "small", [image], [scores], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def pictures(count: int) -> list[tuple[np.ndarray, int]]:
    """Noisy patterns at random angles, each with its class."""
    places, samples = np.add.outer(np.arange(SIZE), 1j * np.arange(SIZE)), []
    for label in rng.integers(len(PATTERNS), size=count):
        turned = places * rng.uniform(0.6, 0.9) * np.exp(1j * rng.uniform(0, np.pi)) + rng.uniform(0, 6)
        picture = PATTERNS[label](turned.real, turned.imag) - 0.5 + rng.normal(0, 0.2, (1, SIZE, SIZE))
        samples.append((np.float32(picture), label))
    return samples


def main() -> None:
    samples, held_out = pictures(600), pictures(200)

    model = train.with_head(dunnock.load(small_model()), classes=3)
    trainer = train.Trainer(model, optimizer=train.Adam(learning_rate=0.01), memory_budget="2MB")
    print(f"A step takes {trainer.memory.total:,} bytes. Before training: {trainer.evaluate(held_out).accuracy:.0%}")
    trainer.fit(samples, epochs=6, validation=held_out, keep_best=True)
    print(f"After training: {trainer.evaluate(held_out).accuracy:.0%}")
    trainer.model.save("tuned.onnx")

    session = dunnock.load("tuned.onnx").compile()
    right = [session.run({"image": picture[None]})["logits"].argmax() == label for picture, label in held_out]
    print(f"Saved as tuned.onnx, and opened again: {np.mean(right):.0%}")


if __name__ == "__main__":
    main()
