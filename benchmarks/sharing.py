"""How much memory the weights take when several processes run one model."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
from typing import Any

import psutil

import dunnock
from benchmarks.published import inputs_of, path_of

PROCESSES = 4


def _serve(name: str, has_run: Any, may_end: Any) -> None:
    session = dunnock.load(path_of(name)).compile(threads=1)
    session.run(inputs_of(name))
    has_run.wait()
    may_end.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50")
    name, context = parser.parse_args().model, multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["DUNNOCK_CACHE_DIR"] = cache
        shapes = {key: x.shape for key, x in inputs_of(name).items()}
        weights = dunnock.load(path_of(name)).compile(threads=1, shapes=shapes).memory.weights
        has_run, may_end = context.Barrier(PROCESSES + 1), context.Event()
        workers = [context.Process(target=_serve, args=(name, has_run, may_end)) for _ in range(PROCESSES)]
        for worker in workers:
            worker.start()
        has_run.wait()
        maps = (each for worker in workers for each in psutil.Process(worker.pid).memory_maps())
        total = sum(each.pss for each in maps if each.path.startswith(cache))
        may_end.set()
    print(f"{PROCESSES} processes hold {total / 1e6:.1f} MB of the cache: {total / weights:.3f} times the weights.")


if __name__ == "__main__":
    main()
