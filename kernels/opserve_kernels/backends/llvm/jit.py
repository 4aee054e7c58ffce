"""Compile LLVM IR for the CPU that this process runs on."""

import functools
import platform
import weakref

import llvmlite.binding as llvm

from opserve_kernels.errors import BackendError


@functools.cache
def host_features() -> str:
    """Raise BackendError where compiled code could not run."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        llvm.check_jit_execution()
    except OSError as error:
        raise BackendError(f"this system forbids just-in-time compiling: {error}") from None
    features = llvm.get_host_cpu_features()
    # Without these, fma and float16 become library calls that the JIT cannot resolve.
    needed = ("fma", "f16c") if platform.machine() == "x86_64" else ()
    if missing := [name for name in needed if not features.get(name)]:
        raise BackendError(f"this CPU lacks {' and '.join(missing).upper()}")
    return str(features.flatten())


def host_cpu() -> str:
    return str(llvm.get_host_cpu_name())


class Compiled:
    """Machine code, which is freed with this object."""

    def __init__(self, source: str, function: str) -> None:
        features = host_features()
        machine = llvm.Target.from_default_triple().create_target_machine(
            cpu=host_cpu(), features=features, opt=2, jit=True
        )
        # LLVM never frees a context's constants, so each kernel has a context of its own.
        context = llvm.create_context()
        module = llvm.parse_assembly(source, context)
        module.triple = llvm.get_process_triple()
        engine = llvm.create_mcjit_compiler(module, machine)
        weakref.finalize(self, _free, engine, context).atexit = False  # threads may still run it
        # LLVM's scheduler would run the vectors' chains one after another, to save registers, and
        # gelu then waits on latency. The option is the whole process's, so it is put back.
        llvm.set_option("opserve", "-enable-misched=false")
        try:
            engine.finalize_object()
        finally:
            llvm.set_option("opserve", "-enable-misched=true")
        self.address: int = engine.get_function_address(function)


def _free(engine: llvm.ExecutionEngine, context: llvm.ContextRef) -> None:
    engine.close()
    context.close()
