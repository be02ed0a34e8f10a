"""LLVM IR to object files."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Collection, Iterable
from typing import Any

import llvmlite.binding as llvm

from dunnock.backends.cpu.target import Target

LLVM_VERSION = str(llvm.llvm_version_info)

MOST_COMPILERS = 8

_LIBRARY = llvm.ffi.lib
_LOCK = _LIBRARY._lock._lock
# llvmlite takes one lock round every call. LLVM needs none where each thread has its own context and target machine.
_emit_unlocked = _LIBRARY.LLVMPY_TargetMachineEmitToMemory._cfn
_EMITTERS = threading.Semaphore(MOST_COMPILERS)
_FORKING = threading.Lock()


def _before_fork() -> None:
    """A child must not be forked while another thread is inside LLVM."""
    _FORKING.acquire()
    for _ in range(MOST_COMPILERS):
        _EMITTERS.acquire()
    _LOCK.acquire()


def _after_fork() -> None:
    _LOCK.release()
    _EMITTERS.release(MOST_COMPILERS)
    _FORKING.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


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
    module = _optimized(source, target, machine)
    with llvm.ffi.OutputString() as message, _EMITTERS:
        buffer = _emit_unlocked(machine, module, 1, message)
    assert buffer, "LLVM could not write an object file"
    try:
        return ctypes.string_at(_LIBRARY.LLVMPY_GetBufferStart(buffer), _LIBRARY.LLVMPY_GetBufferSize(buffer))
    finally:
        _LIBRARY.LLVMPY_DisposeMemoryBuffer(buffer)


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
