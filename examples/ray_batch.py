"""Runs a model over many samples with Ray Data. Each worker compiles it once.

    python examples/ray_batch.py MODEL SAMPLES.npy OUTPUTS.npz [--address ADDRESS]

The model has one input, whose first axis is the batch. Without an address, Ray runs on this machine alone.
"""

import argparse
import os
import site
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import platformdirs

import dunnock

ROW = "(row)"


class Predictor:
    def __init__(self, model: dunnock.Model) -> None:
        self.session, (self.input,) = model.compile(threads=1), model.inputs

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {ROW: batch[ROW], **self.session.run({self.input.name: batch["sample"]})}


def predict(model: dunnock.Model, samples: np.ndarray, workers: int) -> dict[str, np.ndarray]:
    import ray

    size = model.inputs[0].shape[0]
    dataset = ray.data.from_items([{ROW: row, "sample": sample} for row, sample in enumerate(samples)])
    dataset = dataset.map_batches(
        Predictor,
        fn_constructor_args=[model],  # A Model can be pickled, so no worker needs the file.
        batch_size=size if isinstance(size, int) else 32,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    batches = list(dataset.iter_batches())
    order = np.concatenate([batch[ROW] for batch in batches]).argsort()  # Workers finish in any order.
    return {info.name: np.concatenate([batch[info.name] for batch in batches])[order] for info in model.outputs}


def start_on_loopback(home: Path, workers: int) -> None:
    import ray

    # Even with its reporting off, Ray asks the clouds' metadata servers where it is, unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    cache = os.environ.get("DUNNOCK_CACHE_DIR") or platformdirs.user_cache_dir("dunnock")
    with patch.dict(os.environ, HOME=str(home), DUNNOCK_CACHE_DIR=cache, PYTHONUSERBASE=site.getuserbase()):
        ray.init(address="local", num_cpus=workers + 1, include_dashboard=False, object_store_memory=500 * 10**6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "samples", "outputs"):
        parser.add_argument(name)
    parser.add_argument("--address", help="of a Ray cluster")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if options.address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this keeps Ray to the loopback address.
    import ray  # It reads those settings as it is imported.

    with tempfile.TemporaryDirectory() as home:
        if options.address is None:
            start_on_loopback(Path(home), options.workers)
        else:
            ray.init(address=options.address)
        outputs = predict(dunnock.load(options.model), np.load(options.samples), options.workers)
        ray.shutdown()
    np.savez(options.outputs, **outputs)


if __name__ == "__main__":
    main()
