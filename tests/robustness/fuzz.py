"""Fuzzes one reader through compile and run, guided by coverage. It needs `pip install atheris`.

    python -m tests.robustness.fuzz onnx|tflite|ini|bin SECONDS

Files that raise anything but a `DunnockError`, crash or hang are kept in .cache/findings/.
"""

import hashlib
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dunnock"], exclude=["dunnock.backends", "dunnock.ir"]):
    import dunnock.formats.nntrainer.importer
    import dunnock.formats.onnx
    import dunnock.formats.tflite  # noqa: F401

from tests.robustness.subjects import damaged, exercise, seeds
from tests.robustness.trials import FINDINGS, MOST_SECONDS, cap_memory, describe


def main(reader, seconds):
    folder, corpus, known = Path(tempfile.mkdtemp()), FINDINGS.with_name("corpus") / reader, set()
    for place in (corpus, FINDINGS):
        place.mkdir(parents=True, exist_ok=True)
    for seed in () if any(corpus.iterdir()) else seeds(reader, folder):
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def try_one(data):
        try:
            exercise(reader, data, folder)
        except Exception as failure:
            if (kind := describe(failure)) not in known:
                known.add(kind)
                (path := FINDINGS / f"{reader}-{hashlib.sha1(data).hexdigest()[:8]}").write_bytes(data)
                print(f"FINDING {kind}: {path.name}", file=sys.stderr)

    def mutate(data, most, seed):
        rng = random.Random(seed)
        return atheris.Mutate(data, most) if rng.random() < 0.3 else damaged(reader, data, rng)[:most]

    cap_memory()
    options = {"max_total_time": seconds, "timeout": MOST_SECONDS, "rss_limit_mb": 0, "len_control": 0, "max_len": 8000}
    arguments = [f"-{key}={value}" for key, value in options.items()]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-artifact_prefix={FINDINGS}/{reader}-", *arguments], try_one, custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
