"""The translation of one kernel to LLVM IR, with no machine code and no Python wrapper.

This is Numba's own front end, with shortcuts where its generality costs the most compile time.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.codegen import CodeLibrary
from numba.core.compiler_machinery import register_pass
from numba.core.registry import cpu_target

from polyadic.kernels.compiled.indexing import IndexLower

# Sums may be reordered, but NaN and infinity are preserved.
_OPTIONS = {
    "nopython": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "nsz"},
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
#: These optimise closures and array expressions, which kernels do not use.
_SKIPPED_PASSES = untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites


@cache
def lower_kernel(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Return Numba's ``CompileResult`` for ``function``, whose library is an `IrLibrary`."""
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), _OPTIONS)
    flags.no_compile = True
    contexts = _TypingContext(), cpu_target.target_context
    frontend = _Frontend(*contexts, IrLibrary(function.__name__), argument_types, None, flags, {})
    return frontend.compile_extra(function)


class IrLibrary(CodeLibrary):  # type: ignore[misc]
    """The LLVM modules of a kernel and of its callees. It is never finalised.

    ``loaders`` load the shared kernels that the ``modules`` call. Both are ordered sets.
    """

    finalize = get_function = get_llvm_str = get_asm_str = None

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.modules: dict[Any, None] = {}
        self.loaders: dict[Callable[[], Any], None] = {}

    def add_ir_module(self, ir_module: Any) -> None:
        self.modules[binding.parse_assembly(str(ir_module))] = None

    def add_linking_library(self, library: Any) -> None:
        if isinstance(library, IrLibrary):
            self.modules |= library.modules
            self.loaders |= library.loaders
        else:
            self.modules[_extract_module(library)] = None


@cache
def _extract_module(library: Any) -> Any:
    """Return the module of one of Numba's own functions, which may repeat those of another."""
    library.get_pointer_to_function(library.name)  # This links the library, unless it is linked.
    module = binding.parse_assembly(library.get_llvm_str())
    for function in module.functions:
        if not function.is_declaration and function.linkage != binding.Linkage.internal:
            function.linkage = binding.Linkage.weak_odr
    return module


class _TypingContext:
    """Numba's typing context, with a cache: it tries every overload of an operator at each use."""

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        return _resolve_call(function, *arguments, **dict(keywords))


@cache
def _resolve_call(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return cpu_target.typing_context.resolve_function_type(function, arguments, keywords)


@register_pass(mutates_CFG=True, analysis_only=False)
class _IndexLowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name, lowering_class = "polyadic_lowering", IndexLower


class _Frontend(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_IndexLowering if stage is typed_passes.NativeLowering else stage, description)
            for stage, description in pipeline.passes
            if stage not in _SKIPPED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]
