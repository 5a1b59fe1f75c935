"""The decorators that compile every Numba kernel.

Numba optimises a function and generates its machine code, and then does both again in each caller.
Here a callee is only translated to LLVM IR (`lowering`), and is compiled once as part of the kernel
that Python calls (`linking`). To keep the first run short:

- Share a large kernel that has several callers, counting Python.
- Write loops, and use the functions of `arrays`. Each signature of a NumPy function, an array
  expression or a slice assignment takes from 40 ms to seconds.
- Numba removes a branch on whether an argument is None, so an optional stage can cost nothing.

Kernels are serial and release the GIL, because Numba's own threading layers either kill forked
children or abort on concurrent calls.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import cache, partial
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, cast

from llvmlite import binding
from numba import types
from numba.core import event
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AbstractTemplate
from numba.extending import lower_builtin, typeof_impl

from polyadic.kernels.compiled.linking import LargeKernelLinker, Linker
from polyadic.kernels.compiled.lowering import IrLibrary, lower_kernel


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile ``function`` on first use, and cache the machine code on disk where possible.

    A kernel that calls it gets its own copy, which may be inlined.
    """
    return cast(Function, _Kernel(function, Linker, partial(lower_kernel, function)))


def compile_shared_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large kernel, whose callers all use the same machine code.

    Its loops are not unrolled, so it should write ``x**2.0``: Numba computes ``x**2`` in a loop.
    """
    load = partial(_load_shared_kernel, function.__module__, function.__name__)
    return cast(Function, _Kernel(function, LargeKernelLinker, load))


class _Kernel(CPUDispatcher):  # type: ignore[misc]
    """A dispatcher whose calls from compiled code go to ``compile_callee(argument_types)``."""

    def __init__(
        self,
        function: Callable[..., Any],
        linker: type[Linker],
        compile_callee: Callable[[Any], Any],
    ) -> None:
        # Numba invalidates a cache only when the function's own file changes, and reuses its file
        # names. The names therefore include a hash of all code that the kernel may call.
        function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename).parent)}"
        super().__init__(function, targetoptions={"nopython": True}, pipeline_class=linker)
        self.compile_callee = compile_callee
        with suppress(RuntimeError):  # No cache directory is writable.
            self.enable_caching()

    def compile(self, signature: Any) -> Any:
        try:
            return super().compile(signature)
        except OSError:  # The cache write failed; the second call returns the code held in memory.
            return super().compile(signature)


@cache
def _create_callee_type(kernel: _Kernel) -> Any:
    """Return the Numba type of ``kernel`` inside another kernel."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = kernel.py_func

        def generic(self, arguments: Any, keywords: Any) -> Any:
            parameters, argument_types = kernel.fold_argument_types(arguments, keywords)
            return kernel.compile_callee(argument_types).signature.replace(pysig=parameters)

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = kernel.compile_callee(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, arguments)

    lower_builtin(kernel.py_func, types.VarArg(types.Any))(emit_call)
    kernel.targetctx.refresh()
    return types.Function(Template)


@cache
def _load_shared_kernel(module_name: str, name: str, argument_types: tuple[Any, ...]) -> Any:
    """Load or compile a shared kernel, and return a ``CompileResult`` that only declares it.

    Numba's symbol for it differs between processes, so callers use one that is defined here. A
    cached caller repeats this call before it is loaded.
    """
    kernel = getattr(import_module(module_name), name)
    kernel.compile(argument_types)
    result = kernel.overloads[argument_types]
    address = result.library.get_pointer_to_function(result.fndesc.mangled_name)
    descriptor, library = copy(result.fndesc), IrLibrary(name)
    descriptor.mangled_name = f"{module_name}.{name}{argument_types}"
    binding.add_symbol(descriptor.mangled_name, address)
    library.loaders[partial(_load_shared_kernel, module_name, name, argument_types)] = None
    return result._replace(fndesc=descriptor, library=library)


@cache
def _hash_sources(directory: Path) -> str:
    """Return a hash of the modules of ``directory`` and of this module's directory."""
    paths = sorted({*directory.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:10]


class _CompileNotifier(event.Listener):  # type: ignore[misc]
    """Explains the delay of the first compilation to an interactive user."""

    has_notified = False

    def on_start(self, compilation: Any) -> None:
        is_interactive = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        module = compilation.data["dispatcher"].py_func.__module__ or ""
        if is_interactive and module.startswith("polyadic.") and not self.has_notified:
            self.has_notified = True
            print("polyadic: compiling for this machine; this happens only once", file=sys.stderr)

    def on_end(self, compilation: Any) -> None:
        """Do nothing; Numba requires both methods."""


event.register("numba:compile", _CompileNotifier())
typeof_impl.register(_Kernel, lambda kernel, _: _create_callee_type(kernel))
