import re
from pathlib import Path

import numpy as np
import pytest

import dunnock
from tests.builder import oracles
from tests.builder.names import INPUTS, LACKING, PAGE, QUANTIZATIONS, ROWS, WEIGHTS, current_page

SPECS = Path(__file__).parents[3] / "shared" / "specs"


def _listed(results):
    return list(results) if isinstance(results, tuple) else [results]


@pytest.mark.parametrize(("call", "meaning"), [row[1:] for row in ROWS], ids=[row[1][:50] for row in ROWS])
def test_a_call_has_its_meaning(call, meaning):
    g, words = dunnock.GraphBuilder(), set(re.findall(r"\w+", call))
    feed = {name: array for name, array in INPUTS.items() if name in words}
    tensors = {n: g.input(n, a.dtype, a.shape, quantization=QUANTIZATIONS.get(n)) for n, a in feed.items()}
    tensors |= {name: g.constant(array, quantization=QUANTIZATIONS.get(name)) for name, array in WEIGHTS.items()}
    results = _listed(eval(call, {"g": g, "np": np, "Quantization": dunnock.Quantization, **tensors}))
    model = g.build({str(place): result for place, result in enumerate(results)})
    expected = _listed(eval(meaning, {**vars(oracles), **INPUTS, **WEIGHTS}))
    for backends in (["cpu", "reference"], ["reference"]):
        for result, found, wanted in zip(
            results, model.compile(backends=backends).run(feed).values(), expected, strict=True
        ):
            assert (result.shape, result.dtype) == (found.shape, found.dtype)
            oracles.assert_close(found, wanted)


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run python -m tests.builder.names"


@pytest.mark.skipif(not SPECS.is_dir(), reason="../shared/specs is absent")
@pytest.mark.parametrize(("file", "section", "least"), [("armnn.md", 6, 68), ("compute-library.md", 4, 100)])
def test_every_name_of_the_specifications_is_there(file, section, least):
    text = (SPECS / file).read_text().split(f"\n## {section}. ")[1].split("\n## ")[0]
    rows = [line.split("|") for line in text.splitlines() if line.startswith("| ")][1:]
    cells = " ".join(re.sub(r"\(.*?\)", "", row[2]) for row in rows if row[1].strip() != "Internal")
    wanted = set(re.findall(r"\b[A-Z]\w+", cells)) - {"CPU", "OpenCL"}
    lacking = " ".join(LACKING).split()
    assert len(wanted) >= least and len(lacking) <= 10
    assert wanted - set(" ".join(row[0] for row in ROWS).split()) - set(lacking) == set()
