"""A U-Net with a Dice loss, and a detector with a loss over two outputs. Both have seeded weights and data."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import dunnock
from dunnock import train

BATCH, SIDE, CELLS, CLASSES, STEPS, RATE = 4, 32, 64, 3, 5, 0.01
PYTORCH_LOSSES = {
    "unet": [0.624783, 0.599738, 0.552314, 0.536773, 0.508461],
    "detector": [2.877013, 2.670837, 2.605947, 2.571944, 2.421545],
}
"""From PyTorch 2.13. `python -m benchmarks.torch_losses` prints them."""


class _Network:
    def __init__(self) -> None:
        self.nodes: list = []
        self.weights: dict[str, np.ndarray] = {}
        self._rng = np.random.default_rng(0)

    def add(self, operator: str, inputs: list[str], name: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv(self, x: str, name: str, shape: tuple[int, ...], operator: str = "Conv", **attributes: object) -> str:
        self.weights[f"{name}.weight"] = self._rng.standard_normal(shape, np.float32) / np.prod(shape[1:]).item() ** 0.5
        self.weights[f"{name}.bias"] = np.zeros(shape[operator != "Conv"], np.float32)
        return self.add(operator, [x, f"{name}.weight", f"{name}.bias"], name, **attributes)

    def block(self, x: str, name: str, inputs: int, outputs: int, stride: int = 1) -> str:
        x = self.conv(x, name, (outputs, inputs, 3, 3), pads=[1] * 4, strides=[stride] * 2)
        firsts = {"gain": 1, "shift": 0, "running_mean": 0, "running_var": 1}
        self.weights |= (own := {f"{name}.{part}": np.full(outputs, x, np.float32) for part, x in firsts.items()})
        return self.add("Relu", [self.add("BatchNormalization", [x, *own], f"{name}_norm")], f"{name}_relu")

    def model(self, *outputs: str) -> dunnock.Model:
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, 3, SIDE, SIDE))],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items()],
        )
        return dunnock.load(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString())


def unet() -> dunnock.Model:
    net = _Network()
    top = net.block("image", "down", 3, 8)
    bottom = net.block(net.add("MaxPool", [top], "pool", kernel_shape=[2, 2], strides=[2, 2]), "bottom", 8, 16)
    wide = net.conv(bottom, "widen", (16, 8, 2, 2), "ConvTranspose", strides=[2, 2])
    return net.model(
        net.conv(net.block(net.add("Concat", [top, wide], "skip", axis=1), "up", 16, 8), "scores", (1, 8, 1, 1))
    )


def dice(g: dunnock.GraphBuilder, outputs: dict, labels: dict) -> dunnock.Tensor:
    chance = g.sigmoid(g.squeeze(outputs["scores"], axis=1))
    overlap = g.sum(g.multiply(chance, labels["mask"]), axis=(1, 2))
    total = g.sum(g.add(chance, labels["mask"]), axis=(1, 2))
    return g.subtract(1.0, g.divide(g.add(g.multiply(overlap, 2.0), 1.0), g.add(total, 1.0)))


def detector() -> dunnock.Model:
    net = _Network()
    features = net.block(net.block("image", "first", 3, 8, 2), "second", 8, 16, 2)
    for name, width in (("classes", CLASSES), ("boxes", 4)):
        net.weights[f"{name}_shape"] = np.array([1, width, CELLS])
        flat = net.add(
            "Reshape", [net.conv(features, f"{name}_head", (width, 16, 1, 1)), f"{name}_shape"], f"{name}_flat"
        )
        net.add("Transpose", [flat], name, perm=[0, 2, 1])
    return net.model("classes", "boxes")


def detection(g: dunnock.GraphBuilder, outputs: dict, labels: dict) -> dunnock.Tensor:
    """Cross-entropy for each cell, and smooth L1 for the boxes of those that hold an object."""
    chosen = g.astype(g.equal(g.expand_dims(labels["classes"], axis=2), np.arange(CLASSES)), np.float32)
    surprise = g.negative(g.sum(g.multiply(g.log_softmax(outputs["classes"], axis=2), chosen), axis=2))
    miss = g.abs(g.subtract(outputs["boxes"], labels["boxes"]))
    smooth = g.where(g.less(miss, 1.0), g.multiply(g.multiply(miss, miss), 0.5), g.subtract(miss, 0.5))
    return g.mean(g.add(surprise, g.where(g.greater(labels["classes"], 0), g.sum(smooth, axis=2), 0.0)), axis=1)


JOBS = {
    "unet": (unet, dice, {"mask": (np.float32, (SIDE, SIDE))}),
    "detector": (detector, detection, {"classes": (np.int64, (CELLS,)), "boxes": (np.float32, (CELLS, 4))}),
}


def batch_of(job: str, step: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    rng = np.random.default_rng(step)
    images = rng.standard_normal((BATCH, 3, SIDE, SIDE), np.float32)
    if job == "unet":
        return images, {"mask": (images[:, 0] > 0.5).astype(np.float32)}
    corners = images[:, :, ::4, ::4].reshape(BATCH, 3, CELLS)
    return images, {"classes": corners.argmax(1), "boxes": rng.standard_normal((BATCH, CELLS, 4), np.float32)}


def our_losses(job: str, **options: object) -> list[float]:
    model, loss, labels = JOBS[job]
    optimizer = train.Adam(learning_rate=RATE)
    trainer = train.Trainer(model(), loss=loss, labels=labels, optimizer=optimizer, batch_size=BATCH, **options)
    return [trainer.step({"image": images}, own) for images, own in (batch_of(job, step) for step in range(STEPS))]
