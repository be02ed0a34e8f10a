"""Tries damaged files in child processes, under caps on memory and time, so that crashes and hangs are results too.

python -m tests.robustness.trials onnx|tflite|ini|bin|shared COUNT [FIRST]
"""

import collections
import multiprocessing
import random
import resource
import sys
import tempfile
import traceback
from pathlib import Path

import dunnock
from tests.robustness.subjects import damaged, exercise, seeds

MOST_BYTES, MOST_SECONDS = 3 << 30, 30
PACKAGE = str(Path(dunnock.__file__).parent)
FINDINGS = Path(__file__).parents[2] / ".cache" / "findings"


def cap_memory():
    """Beyond what the process has mapped already."""
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def describe(failure):
    frames = traceback.extract_tb(failure.__traceback__)
    own = [f"{Path(frame.filename).stem}:{frame.lineno}" for frame in frames if frame.filename.startswith(PACKAGE)]
    return f"{type(failure).__name__} in {' '.join(own[-3:])}"


def small_files(reader, folder):
    files = seeds(reader, folder)

    def make(rng):
        data = rng.choice(files)
        for _ in range(rng.choice([1, 1, 2, 3])):
            data = damaged(reader, data, rng)
        return reader, data

    return make


def shared_files():
    """Cut short, or with bytes changed. Most changes fall outside the weights, where they can do more than skew."""
    import numpy as np

    from benchmarks.models import STORED_MODELS

    files = []
    for path in sorted(path for path in STORED_MODELS.iterdir() if path.suffix in (".onnx", ".tflite")):
        data = path.read_bytes()
        is_structure = np.ones(len(data), bool)
        for array in dunnock.load(data).weights.values():
            if array.nbytes > 64 and (start := data.find(array.tobytes())) >= 0:
                is_structure[start : start + array.nbytes] = False
        files.append((data, np.flatnonzero(is_structure)))

    def make(rng):
        ((data, structure),) = rng.choices(files, [len(data) ** -0.5 for data, _ in files])
        if rng.random() < 0.25:
            return "any", data[: rng.randrange(len(data))]
        changed = bytearray(data)
        for _ in range(rng.choice([1, 2, 4, 16])):
            changed[rng.choice(structure) if rng.random() < 0.9 else rng.randrange(len(data))] = rng.randrange(256)
        return "any", bytes(changed)

    return make


def _serve(make, numbers, folder, connection):
    cap_memory()
    for number in numbers:
        reader, data = make(random.Random(number))
        try:
            connection.send("ran" if exercise(reader, data, folder) else "refused")
        except Exception as failure:
            connection.send(describe(failure))


def outcomes(make, numbers, folder):
    """For each outcome, the numbers of its trials."""
    found, context, left = (
        collections.defaultdict(list),
        multiprocessing.get_context("fork"),
        collections.deque(numbers),
    )
    while left:
        ours, theirs = context.Pipe()
        child = context.Process(target=_serve, args=(make, list(left), folder, theirs))
        child.start()
        theirs.close()
        try:
            while left and ours.poll(MOST_SECONDS):
                found[ours.recv()].append(left.popleft())
            if left:
                found["hang"].append(left.popleft())
        except EOFError:
            child.join()
            found[f"crash {child.exitcode}"].append(left.popleft())
        child.kill()
        child.join()
    return found


def main(reader, count, first=0):
    with tempfile.TemporaryDirectory() as name:
        make = shared_files() if reader == "shared" else small_files(reader, Path(name))
        found = outcomes(make, range(int(first), int(first) + int(count)), Path(name))
        for outcome, numbers in sorted(found.items()):
            is_fault = outcome not in ("ran", "refused")
            print(f"{len(numbers):5} {outcome}", numbers[:5] if is_fault else "")
            for number in numbers[:5] if is_fault else ():
                FINDINGS.mkdir(parents=True, exist_ok=True)
                (FINDINGS / f"{reader}-{number}").write_bytes(make(random.Random(number))[1])
    return not found.keys() <= {"ran", "refused"}


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
