"""Three devices, each of which holds only some of the digits, train one model together with Flower.

    python examples/flower_digits.py                         a server and three clients, on this machine
    python examples/flower_digits.py server --address HOST:PORT
    python examples/flower_digits.py 0 --address HOST:PORT   and 1 and 2, on their devices

Only weights travel. The digits are drawn here, so nothing is downloaded.
"""

import argparse
import os
import socket
import subprocess
import sys

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image, ImageDraw, ImageFont

import dunnock
from dunnock import train

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
import flwr  # It reads those settings as it is imported.

SHARES = [(0, 1, 2), (3, 4, 5), (6, 7, 8, 9)]
ROUNDS, SIDE = 15, 16


def first_model() -> dunnock.Model:
    """The same on every device. Put `dunnock.load` of your own file here."""
    random = np.random.default_rng(0)
    weights = [
        numpy_helper.from_array(np.float32(random.normal(0, np.sqrt(2 / shape[0]), shape)), name)
        for name, shape in {"hidden": (SIDE * SIDE, 64), "last": (64, 10)}.items()
    ]
    nodes = [
        helper.make_node("MatMul", ["pixels", "hidden"], ["sums"]),
        helper.make_node("Relu", ["sums"], ["features"]),
        helper.make_node("MatMul", ["features", "last"], ["scores"]),
    ]
    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ("batch", SIDE * SIDE))
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ("batch", 10))
    return dunnock.load(
        helper.make_model(helper.make_graph(nodes, "digits", [pixels], [scores], weights)).SerializeToString()
    )


def samples(digits: tuple[int, ...], count: int, seed: int) -> list[tuple[np.ndarray, int]]:
    random, font, made = np.random.default_rng(seed), ImageFont.load_default(SIDE - 2), []
    for digit in random.choice(digits, count):
        picture = Image.new("L", (SIDE, SIDE))
        ImageDraw.Draw(picture).text(SIDE / 2 + random.uniform(-1, 1, 2), str(digit), 255, font, anchor="mm")
        pixels = np.ravel(picture.rotate(random.uniform(-15, 15), Image.Resampling.BILINEAR)) / 255
        made.append((np.float32(pixels + random.normal(0, 0.1, pixels.shape)), digit))
    return made


def trainer_for(weights: list[np.ndarray]) -> train.Trainer:
    model = first_model()
    model = train.with_weights(model, dict(zip(model.weights, weights)))
    return train.Trainer(model, optimizer=train.SGD(learning_rate=0.1), threads=1)


class Device(flwr.client.NumPyClient):
    def __init__(self, number: int) -> None:
        self.samples = samples(SHARES[number], 600, seed=number)

    def fit(self, weights: list[np.ndarray], config: dict) -> tuple[list[np.ndarray], int, dict]:
        trainer = trainer_for(weights)
        trainer.fit(self.samples, epochs=config.get("epochs", 1), progress=False)
        return list(trainer.model.weights.values()), len(self.samples), {}


def serve(address: str) -> None:
    first, held_out = list(first_model().weights.values()), samples(tuple(range(10)), 1000, seed=99)

    def evaluate(round: int, weights: list[np.ndarray], config: dict) -> tuple[float, dict]:
        metrics = trainer_for(weights).evaluate(held_out)
        return metrics.loss, {"accuracy": metrics.accuracy}

    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=len(SHARES),
        min_available_clients=len(SHARES),
        fraction_evaluate=0,
        evaluate_fn=evaluate,
        initial_parameters=flwr.common.ndarrays_to_parameters(first),
    )
    history = flwr.server.start_server(
        server_address=address, config=flwr.server.ServerConfig(ROUNDS), strategy=strategy
    )
    for number, digits in enumerate(SHARES):  # For comparison, as many epochs with no help.
        alone = evaluate(0, Device(number).fit(first, {"epochs": ROUNDS})[0], {})[1]["accuracy"]
        print(f"Alone, with the digits {digits}: {alone:.1%}")
    print(f"Together: {history.metrics_centralized['accuracy'][-1][1]:.1%}")


def join(number: int, address: str) -> None:
    client = Device(number).to_client()
    flwr.client.start_client(server_address=address, client=client, insecure=True, max_retries=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", nargs="?", choices=["server", *map(str, range(len(SHARES)))])
    parser.add_argument("--address", default="127.0.0.1:8080")
    options = parser.parse_args()
    if options.role is not None:
        serve(options.address) if options.role == "server" else join(int(options.role), options.address)
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, __file__, "--address", address]
    direct = {**os.environ, "no_grpc_proxy": "127.0.0.1"}
    clients = [subprocess.Popen([*command, str(number)], env=direct) for number in range(len(SHARES))]
    try:
        serve(address)
    finally:
        for client in clients:
            client.kill()


if __name__ == "__main__":
    main()
