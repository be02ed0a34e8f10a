"""Which entries of a model's metadata describe its outputs, and so turn false when it is given others."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from dunnock.ir.dims import Shape

# Exporters agree on no keys, so each is judged by its words.
_OF_OUTPUTS = re.compile(
    r"label|categor|synset|keypoint|output|logit|post ?proc|thresh|accuracy|class(es|names?|ifier|map|list)?\b"
    r"|\b(names|nc|characters?|chars|charset|alphabet|blank|tags|targets|task|problem|head|kpts?|skeleton|anchors?"
    r"|nms|end2end|metrics|top[15k]|palette)\b"
)
_NEVER_OF_OUTPUTS = re.compile(r"\b(inputs?|authors?|licen[cs]es?|copyright)\b")
_OF_INPUTS_OR_ORIGIN = re.compile(
    r"pre ?proc|\b(dunnock|image|img|imgsz|picture|pixels?|mean|std|norm\w*|\w*scal(e|ing)|crop|size|shape|stride|batch"
    r"|channels?|colou?r|layout|version|date|description|comment|notes?|docs?|url|source|producer|company)\b"
)


def without_output_entries(metadata: Mapping[str, str], shapes: Iterable[Shape | None]) -> dict[str, str]:
    """`shapes` are the old outputs'. A list as long as one of their axes is taken for its labels, whatever its key."""
    extents = {extent for shape in shapes for extent in shape or () if isinstance(extent, int) and extent > 1}
    kept = {}
    for key, text in metadata.items():
        value = _parsed(text)
        if key in (pruned := _pruned({key: value}, extents)):
            is_whole = not isinstance(value, dict) or pruned[key] == value
            kept[key] = text if is_whole else json.dumps(pruned[key], ensure_ascii=False, default=str, skipkeys=True)
    return kept


def _parsed(text: str) -> Any:
    """Ultralytics writes Python's literals, and most others JSON."""
    for parse in (json.loads, ast.literal_eval) if text.lstrip()[:1] in ("{", "[", "(") else ():
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def _pruned(entries: Mapping[Any, Any], extents: Container[int]) -> dict[Any, Any]:
    """One entry may hold a whole configuration, with the labels beside the scaling."""
    kept = {}
    for key, value in entries.items():
        words = " ".join(re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", str(key))).lower()
        if _NEVER_OF_OUTPUTS.search(words):
            kept[key] = value
        elif _OF_OUTPUTS.search(words):
            continue
        elif _OF_INPUTS_OR_ORIGIN.search(words):
            kept[key] = value
        elif _list_length(value) not in extents:
            kept[key] = _pruned(value, extents) if isinstance(value, dict) else value
    return kept


def _list_length(value: Any) -> int:
    if isinstance(value, dict):
        is_numbering = any(all(str(part).isdigit() for part in side) for side in (value, value.values()))
        return len(value) if is_numbering else 0
    if isinstance(value, str):
        return len(value.strip().splitlines() if "\n" in value.strip() else re.split(r"[,;|\t]", value))
    return len(value) if isinstance(value, list | tuple) else 0
