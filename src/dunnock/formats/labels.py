"""The entry of a model's metadata that names its classes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

LABELS_KEY = "dunnock.labels"


def labels_entry(labels: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The metadata that records the classes of each of these outputs."""
    return {LABELS_KEY: json.dumps(labels)} if labels else {}


def recorded_labels(metadata: Mapping[str, str]) -> dict[str, list[str]]:
    """No run needs them, so a damaged entry counts as none."""
    try:
        labels = json.loads(metadata.get(LABELS_KEY, "{}"))
        return {output: list(map(str, names)) for output, names in labels.items() if isinstance(names, list) and names}
    except (ValueError, AttributeError, RecursionError):
        return {}
