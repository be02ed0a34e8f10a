"""From a module to the contents of a TFLite file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dunnock.formats.tflite.archives import with_archive
from dunnock.formats.tflite.file import METADATA_RECORD, NEWER_OPTION, Entry, File, Source, Subgraph
from dunnock.formats.tflite.writer.assembling import Assembly, Lister, without_unused_tensors
from dunnock.formats.tflite.writer.builtin import unwritable
from dunnock.formats.tflite.writer.describing import described
from dunnock.formats.tflite.writer.lowering import lowered
from dunnock.formats.tflite.writer.reuse import Front, front_of
from dunnock.formats.tflite.writer.serializing import serialized
from dunnock.ir.errors import Problem, quoted, raise_any
from dunnock.ir.graph import Graph
from dunnock.ir.module import Module
from dunnock.ir.runs import RUN_NUMBER

LARGEST_FILE = 2**31 - 2**24
"""A flatbuffer holds under 2 GiB. This leaves room for the tables."""
_USUAL_SIGNATURE = "serving_default"
_EMPTY = Subgraph(tensors=(), operators=(), inputs=(), outputs=(), name="main")


@dataclass(frozen=True)
class Draft:
    """A file that is known to be writable, before its weights are copied. `members` go into its archive."""

    file: File
    members: Mapping[str, bytes]

    def files(self, path: Path) -> dict[Path, bytes | Iterable[bytes]]:
        return {path: self.to_bytes()}

    def to_bytes(self) -> bytes:
        return with_archive(serialized(self.file), self.members)


def drafted(module: Module) -> Draft:
    source = module.description.tflite
    assert isinstance(source, Source | None)
    states = {name: first for name, first in module.states.items() if name != RUN_NUMBER}
    if source is None:
        graph = Graph(module.graph.inputs, {name: module.graph.outputs[name] for name in (*module.outputs, *states)})
        front = Front(File((_EMPTY,), {}, ""), (), graph, {}, states)
    else:
        front = front_of(module, source, states)
    old = Entry(0, {}, {}) if source is None else source.entry
    file, entry = _joined(front, lowered(front.rest), module, old)
    if source is None:
        file = replace(file, signatures={_USUAL_SIGNATURE: entry}, description=module.metadata.get("description", ""))
    file = _tidied(file, entry.subgraph)
    raise_any(_unwritable_parts(file, entry, has_new_states=bool(front.states)))
    return Draft(*described(file, entry, module, source))


def _joined(front: Front, rest: Graph, module: Module, old: Entry) -> tuple[File, Entry]:
    """The file whose subgraph is the front followed by the rest, and the way into that under the module's names."""
    main = front.file.subgraphs[old.subgraph]
    inputs = {name: front.places.get(name) for name in module.inputs}
    given = {value: front.places[name] for name, value in rest.inputs.items() if name in front.places}
    if inputs == old.inputs and {name: given.get(value) for name, value in rest.outputs.items()} == old.outputs:
        shapes = [(module.inputs[name].shape, main.tensors[index]) for name, index in old.inputs.items()]
        if all(not isinstance(x, int) or x == n for shape, tensor in shapes for x, n in zip(shape, tensor.shape)):
            return front.file, old

    # An end keeps its tensor's name, which a signature may have hidden from the module.
    input_names = {name: main.tensors[old.inputs[name]].name if name in old.inputs else name for name in inputs}
    output_names = {
        name: main.tensors[old.outputs[name]].name if name in old.outputs else name for name in module.outputs
    }
    ends = {*input_names.values(), *output_names.values()}
    touched = {main.tensors[at].name for each in front.operators for at in (*each.inputs, *each.outputs) if at >= 0}
    assembly = Assembly(front.file.subgraphs, ends | touched, module.default_sizes)
    lister = Lister(assembly, main.tensors, front.operators)
    lister.places.update(given)
    for name, value in module.inputs.items():
        if value in given:
            lister.tensors[given[value]] = assembly.tensor(input_names[name], value.type)
        else:
            lister.input(value, input_names[name])
    handles = lister.read_states(rest, front.states)
    lister.add_nodes(rest)
    entry = Entry(old.subgraph, {name: lister.place(value) for name, value in module.inputs.items()}, {})
    for name in module.outputs:
        value = rest.outputs[name]
        is_own = bool(value.inputs) or (value in given and value not in module.inputs.values())
        place = (
            lister.place(value) if is_own and lister.place(value) not in entry.outputs.values() else lister.copy(value)
        )
        lister.tensors[place] = replace(lister.tensors[place], name=output_names[name], stored_name=output_names[name])
        entry.outputs[name] = place
    for name, handle in handles.items():
        lister.operator("ASSIGN_VARIABLE", [handle, lister.place(rest.outputs[name])], [])
    for place, tensor in enumerate(lister.tensors):
        if tensor.stored_name in ends and place not in (*entry.inputs.values(), *entry.outputs.values()):
            lister.tensors[place] = replace(tensor, stored_name=assembly.fresh(tensor.stored_name))

    joined = lister.subgraph(
        _in_order(entry.inputs, old.inputs, main.inputs), _in_order(entry.outputs, old.outputs, main.outputs), main.name
    )
    assembly.subgraphs[old.subgraph], moved = without_unused_tensors(joined)
    entry = Entry(
        old.subgraph, *({name: moved[at] for name, at in end.items()} for end in (entry.inputs, entry.outputs))
    )
    signatures = {
        key: Entry(
            each.subgraph,
            _relinked(each.inputs, old.inputs, entry.inputs),
            _relinked(each.outputs, old.outputs, entry.outputs),
        )
        if each.subgraph == old.subgraph
        else each
        for key, each in front.file.signatures.items()
    }
    # The other records may name tensors and operators by their places.
    records = {name: data for name, data in front.file.records.items() if name == METADATA_RECORD}
    return replace(front.file, subgraphs=tuple(assembly.subgraphs), signatures=signatures, records=records), entry


def _in_order(new: Mapping[str, int], old: Mapping[str, int], order: tuple[int, ...]) -> list[int]:
    """That of the old subgraph if the ends are the same, since programs go by it and a signature need not."""
    if list(new) != list(old) or sorted(old.values()) != sorted(order):
        return list(new.values())
    return [new[name] for name in sorted(new, key=lambda name: order.index(old[name]))]


def _relinked(links: Mapping[str, int], old: Mapping[str, int], new: Mapping[str, int]) -> dict[str, int]:
    """One end of a signature. A tensor that it had keeps its name there, and a new one comes under its own."""
    named = {index: name for name, index in old.items() if name in new}
    kept = {link: new[named[index]] for link, index in links.items() if index in named}
    return kept | {name: index for name, index in new.items() if name not in old}


def _tidied(file: File, main: int) -> File:
    """Subgraphs that nothing calls any more are emptied, and sparse weights, which were read as dense, stay so."""
    called = file.reachable_indices(0, main, *(entry.subgraph for entry in file.signatures.values()))

    def dense(subgraph: Subgraph) -> Subgraph:
        sources = {each.outputs[0]: each.inputs[0] for each in subgraph.operators if each.name == "DENSIFY"}
        tensors = (
            replace(tensor, data=subgraph.tensors[sources[index]].data) if index in sources else tensor
            for index, tensor in enumerate(subgraph.tensors)
        )
        operators = (each for each in subgraph.operators if each.name != "DENSIFY")
        return replace(subgraph, tensors=tuple(tensors), operators=tuple(operators))

    subgraphs = (dense(each) if index in called else _EMPTY for index, each in enumerate(file.subgraphs))
    return replace(file, subgraphs=tuple(subgraphs))


def _unwritable_parts(file: File, entry: Entry, *, has_new_states: bool) -> Iterator[Problem]:
    remedy = "convert the model with this signature alone, or save it as ONNX"
    others = [key for key, each in file.signatures.items() if each.subgraph != entry.subgraph]
    if others and has_new_states:
        yield Problem(cause=f"its state has changed, and the signatures {quoted(others)} may share it", remedy=remedy)
    for subgraph in file.subgraphs:
        for place, operator in enumerate(subgraph.operators):
            if NEWER_OPTION in operator.stated_options:
                yield unwritable(f"since it has {NEWER_OPTION}", remedy).problems[0].at(subgraph.origin(place))
        for tensor in (each for each in subgraph.tensors if each.lacking and each.opaque is None):
            yield Problem(
                cause=f"the tensor {tensor.name!r} has {tensor.lacking}, which cannot be written", remedy=remedy
            )
    total = sum(x.data.nbytes for subgraph in file.subgraphs for x in subgraph.tensors if x.data is not None)
    if total > LARGEST_FILE:
        cause = f"the model's weights take {total / 1e9:.2f} GB, but a TFLite file is written with under 2 GiB"
        yield Problem(cause=cause, remedy="quantise the model, or save it as ONNX")
