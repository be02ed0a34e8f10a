"""State in an ONNX file, which has none of its own.

A state is an input whose initializer is its first value, and an output that gives its next one. An entry of the
metadata pairs the two, as a JSON object.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Container, Mapping

from dunnock.ir.errors import DunnockError, error

STATES_KEY = "dunnock.states"


def with_state_pairs(metadata: Mapping[str, str], pairs: Mapping[str, str]) -> dict[str, str]:
    others = {key: value for key, value in metadata.items() if key != STATES_KEY}
    return others | ({STATES_KEY: json.dumps(pairs, ensure_ascii=False)} if pairs else {})


def stated_pairs(metadata: Mapping[str, str]) -> dict[str, str]:
    """The output that each state's input takes in the next run."""
    pairs = None
    with contextlib.suppress(ValueError, RecursionError):
        pairs = json.loads(metadata.get(STATES_KEY, "{}"))
    if not isinstance(pairs, dict) or not all(isinstance(output, str) for output in pairs.values()):
        raise stale_pairs("is no JSON object of names")
    return pairs


def state_pairs(metadata: Mapping[str, str], initializers: Container[str], outputs: Container[str]) -> dict[str, str]:
    """The stated pairs, held to the file."""
    pairs = stated_pairs(metadata)
    for name, output in pairs.items():
        if name not in initializers or name in outputs or output not in outputs:
            raise stale_pairs(f"pairs {name!r} with {output!r}, which are not an initializer and an output")
    if len(set(pairs.values())) < len(pairs):
        raise stale_pairs("gives two states one output")
    return pairs


def stale_pairs(fault: str) -> DunnockError:
    return error(
        f"the metadata entry {STATES_KEY!r} {fault}",
        "save the model again from its original, or remove the entry to run it without state",
    )
