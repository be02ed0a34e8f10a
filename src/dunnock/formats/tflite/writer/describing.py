"""Writes a model's labels, picture scaling and other entries as standard TFLite metadata.

The tables of the file that it came from stay wherever they still hold, with all that we do not read in them.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import flatbuffers
import numpy as np
from flatbuffers.table import Table

from dunnock.formats.labels import LABELS_KEY, recorded_labels
from dunnock.formats.scaling import SCALING_KEY, Scaling, Unusable, recorded_scaling
from dunnock.formats.tflite import metadata as schema
from dunnock.formats.tflite.archives import members_of
from dunnock.formats.tflite.file import METADATA_RECORD, Entry, File, Source
from dunnock.formats.tflite.tables import DAMAGE
from dunnock.formats.tflite.writer.serializing import aligned_bytes, offsets
from dunnock.ir.module import Module
from dunnock.ir.types import FLOAT32
from dunnock.ir.values import Value

_FIRST_PARSER = "1.0.0"
_COLOR_SPACES = {3: 1, 1: 2}
"""RGB and GRAYSCALE, by the number of channels."""
_SUBGRAPH_FIELDS = 10
_SUBGRAPH_OUTPUT_FIELDS = (6, 8)
"""The process units and the groups of the outputs."""


def _standard_scaling(metadata: Mapping[str, str], name: str) -> Scaling | Unusable | None:
    scaling = recorded_scaling(metadata, name)
    if not isinstance(scaling, Scaling):
        return scaling
    mean, std = (tuple(np.array(numbers, FLOAT32).tolist()) for numbers in (scaling.mean, scaling.std))
    return Scaling(mean, std, scaling.is_bgr)


def _labels_file(labels: Sequence[str]) -> bytes:
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels).encode(errors="backslashreplace")


class _Builder:
    """`old` goes into the new buffer whole, so that its tables can be pointed to."""

    def __init__(self, old: bytes) -> None:
        self.builder = flatbuffers.Builder()
        self._start = aligned_bytes(self.builder, old) - 4

    def kept(self, table: Table) -> int:
        return int(self._start - table.Pos)

    def kept_field(self, table: Table | None, place: int) -> int | None:
        field = None if table is None else schema.table_at(table, place)
        return None if field is None else self.kept(field)

    def table(self, fields: Mapping[int, int | None], codes: Mapping[int, int] | None = None) -> int:
        """By place: offsets, and single bytes."""
        self.builder.StartObject(1 + max([0, *fields, *(codes or {})]))
        for place, offset in fields.items():
            self.builder.PrependUOffsetTRelativeSlot(place, offset or 0, 0)
        for place, code in (codes or {}).items():
            self.builder.PrependUint8Slot(place, code, 0)
        return int(self.builder.EndObject())

    def text(self, text: str) -> int:
        return int(self.builder.CreateString(text, errors="backslashreplace"))

    def union(self, kind: int, table: int) -> int:
        return self.table({schema.UNION_TABLE: table}, {schema.UNION_KIND: kind})

    def input(self, name: str, value: Value, scaling: Scaling | Unusable | None) -> int:
        fields = {schema.TENSOR_NAME: self.text(name)}
        if isinstance(scaling, Scaling) and not scaling.is_bgr:
            mean, std = (self.builder.CreateNumpyVector(np.array(x, FLOAT32)) for x in (scaling.mean, scaling.std))
            unit = self.union(schema.NORMALIZATION, self.table({schema.MEAN: mean, schema.STD: std}))
            fields[schema.TENSOR_PROCESS_UNITS] = offsets(self.builder, [unit])
            if value.rank == 4 and isinstance(channels := value.shape[3], int) and channels in _COLOR_SPACES:
                fields[schema.TENSOR_CONTENT] = self.union(schema.IMAGE, self.table({}, {0: _COLOR_SPACES[channels]}))
        return self.table(fields)

    def output(self, name: str, labels_file: str | None, kind: int) -> int:
        fields = {
            schema.TENSOR_NAME: self.text(name),
            schema.TENSOR_CONTENT: self.union(schema.FEATURE, self.table({})),
        }
        if labels_file is not None:
            file = self.table({schema.FILE_NAME: self.text(labels_file)}, {schema.FILE_TYPE: kind})
            fields[schema.TENSOR_FILES] = offsets(self.builder, [file])
        return self.table(fields)


def described(file: File, entry: Entry, module: Module, source: Source | None) -> tuple[File, dict[str, bytes]]:
    """`file` with the metadata of `module`, and the files that go into its archive."""
    record, members = None, dict[str, bytes]()
    if source is not None and METADATA_RECORD in source.file.records:
        with contextlib.suppress(*DAMAGE):
            record, members = _record(file, entry, module, source)
    if record is None and any(key in module.metadata for key in (LABELS_KEY, SCALING_KEY, "name", "author", "license")):
        record, members = _record(file, entry, module, None)
    records = {name: data for name, data in file.records.items() if name not in (METADATA_RECORD, schema.OWN_RECORD)}
    file = replace(file, records=records | ({} if record is None else {METADATA_RECORD: record}))
    if own := _unstated(module, file, entry):
        file = replace(file, records=file.records | {schema.OWN_RECORD: json.dumps(own).encode()})
    return file, members


def _unstated(module: Module, file: File, entry: Entry) -> dict[str, str]:
    """The entries that a reader would not find as they are."""
    stated = schema.standard_entries(file, entry)
    own = {
        key: text for key, text in module.metadata.items() if stated.get(key) != text and not key.startswith("dunnock.")
    }
    if any(_standard_scaling(module.metadata, name) != _standard_scaling(stated, name) for name in module.inputs):
        own[SCALING_KEY] = module.metadata.get(SCALING_KEY, "{}")
    labels = recorded_labels(module.metadata).values()
    if any(_labels_file(names).decode().split("\n")[:-1] != names for names in labels):
        own[LABELS_KEY] = module.metadata[LABELS_KEY]
    return own


def _record(file: File, entry: Entry, module: Module, source: Source | None) -> tuple[bytes, dict[str, bytes]]:
    old, root, stated, members = b"", None, dict[str, str](), dict[str, bytes]()
    old_inputs, old_outputs = dict[str, Table](), dict[str, Table]()
    if source is not None:
        old = source.file.records[METADATA_RECORD]
        root = schema.root_of(old)
        stated = schema.standard_entries(source.file, source.entry)
        members = members_of(source.file.archive)
        old_inputs = schema.described_ends(root, source.file, source.entry, schema.SUBGRAPH_INPUTS)
        old_outputs = schema.described_ends(root, source.file, source.entry, schema.SUBGRAPH_OUTPUTS)
    labels, old_labels = recorded_labels(module.metadata), recorded_labels(stated)
    kept_inputs = {
        name: table
        for name, table in old_inputs.items()
        if name in module.inputs and _standard_scaling(module.metadata, name) == _standard_scaling(stated, name)
    }
    kept_outputs = {
        name: table
        for name, table in old_outputs.items()
        if name in module.outputs and module.description.holds_for_outputs and labels.get(name) == old_labels.get(name)
    }
    subgraph = file.subgraphs[entry.subgraph]
    inputs = sorted(entry.inputs, key=lambda name: subgraph.inputs.index(entry.inputs[name]))
    outputs = list(entry.outputs)
    if len(set(entry.outputs.values())) == len(outputs):
        outputs.sort(key=lambda name: subgraph.outputs.index(entry.outputs[name]))
    keeps_outputs = kept_outputs.keys() == old_outputs.keys() == set(outputs)
    if (
        keeps_outputs
        and kept_inputs.keys() == old_inputs.keys() == set(inputs)
        and list(module.outputs) == list(old_outputs)
    ):
        return old, members

    for table in (table for name, table in old_outputs.items() if name not in kept_outputs):
        for each in schema.tables_at(table, schema.TENSOR_FILES):
            members.pop(schema.text_at(each, schema.FILE_NAME), None)
    new = _Builder(old)
    ends: dict[int, list[int]] = {schema.SUBGRAPH_INPUTS: [], schema.SUBGRAPH_OUTPUTS: []}
    for name in inputs:
        scaling = recorded_scaling(module.metadata, name)
        made = new.kept(kept_inputs[name]) if name in kept_inputs else new.input(name, module.inputs[name], scaling)
        ends[schema.SUBGRAPH_INPUTS].append(made)
    for place, name in enumerate(outputs):
        ends[schema.SUBGRAPH_OUTPUTS].append(
            new.kept(kept_outputs[name]) if name in kept_outputs else _output(new, name, place, module, members)
        )
    subgraphs = [] if root is None else schema.tables_at(root, schema.MODEL_SUBGRAPHS)
    own = subgraphs[entry.subgraph] if entry.subgraph < len(subgraphs) else None
    places = (place for place in range(_SUBGRAPH_FIELDS) if keeps_outputs or place not in _SUBGRAPH_OUTPUT_FIELDS)
    fields = {place: new.kept_field(own, place) for place in places}
    tables = [*map(new.kept, subgraphs), *(new.table({}) for _ in range(len(subgraphs), entry.subgraph + 1))]
    tables[entry.subgraph] = new.table(fields | {place: offsets(new.builder, each) for place, each in ends.items()})
    texts = {
        place: new.text(module.metadata[key]) for key, place in schema.MODEL_TEXTS.items() if key in module.metadata
    }
    model = {
        schema.MODEL_SUBGRAPHS: offsets(new.builder, tables),
        schema.MODEL_FILES: new.kept_field(root, schema.MODEL_FILES),
        schema.MODEL_PARSER: new.kept_field(root, schema.MODEL_PARSER) or new.text(_FIRST_PARSER),
    }
    new.builder.Finish(new.table(model | texts), schema.IDENTIFIER)
    return bytes(new.builder.Output()), members


def _output(new: _Builder, name: str, place: int, module: Module, members: dict[str, bytes]) -> int:
    """Its labels join `members`."""
    if (labels := recorded_labels(module.metadata).get(name)) is None:
        return new.output(name, None, 0)
    file = "labels.txt" if "labels.txt" not in members else f"labels_{place}_{len(members)}.txt"
    members[file] = _labels_file(labels)
    return new.output(
        name, file, schema.AXIS_LABELS if len(labels) in module.outputs[name].shape else schema.VALUE_LABELS
    )
