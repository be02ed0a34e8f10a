"""LLVM IR to object files, and object files to addresses."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import llvmlite.binding as llvm

from dunnock.backends.cpu.target import Target

LLVM_VERSION = str(llvm.llvm_version_info)

# A child must not be forked while another thread is inside LLVM, holding its one lock.
_LOCK = llvm.ffi.lib._lock._lock
os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


@functools.cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialize()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(source: str, target: Target, machine: Any, context: Any = None) -> Any:
    """Kernels arrive unrolled and vectorised, so a few cheap passes are all that they gain from."""
    module = llvm.parse_assembly(source, context or llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(source: str, target: Target) -> bytes:
    machine = _machine(target)
    return bytes(machine.emit_object(_optimized(source, target, machine)))


def compile_together(sources: Iterable[str], public: Collection[str], target: Target) -> bytes:
    """One object file, which shows a linker only the functions named in `public`."""
    machine, context = _machine(target), llvm.create_context()
    whole = _optimized("", target, machine, context)
    for source in sources:
        whole.link_in(_optimized(source, target, machine, context))
    for symbol in (*whole.functions, *whole.global_variables):
        if not symbol.is_declaration and symbol.name not in public:
            symbol.linkage = "internal"
    return bytes(machine.emit_object(whole))


class Library:
    """Linked code, which is freed with this object. Each has a linker of its own, since a shared one never shrinks."""

    def __init__(self, objects: Mapping[str, bytes], target: Target, extra_symbols: tuple[str, ...] = ()) -> None:
        """Each of `objects` defines the function that it is keyed by."""
        # The default linker maps code and constants apart, and aborts if over 2 GiB lies between them. JITLink maps
        # each object whole, and reaches the C library through a table.
        self._linker = llvm.create_lljit_compiler(_machine(target), use_jit_link=True, suppress_errors=True)
        builder, symbols = llvm.JITLibraryBuilder().add_current_process(), (*objects, *extra_symbols)
        for code in objects.values():
            builder.add_object_img(code)
        for name in symbols:
            builder.export_symbol(name)
        self._tracker = builder.link(self._linker, "kernels")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in symbols}
