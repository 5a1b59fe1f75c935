"""The compilation of a kernel, its callees and its Python wrapper as one LLVM module."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any

from llvmlite import binding
from numba.core import compiler, config
from numba.core.environment import Environment

from polyadic.kernels.compiled.lowering import IrLibrary, lower_kernel


class Linker(compiler.CompilerBase):  # type: ignore[misc]
    """The pipeline of a kernel that needs machine code of its own."""

    unrolls_loops = True

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        result = lower_kernel(function, tuple(self.state.args))
        context, descriptor = result.target_context, copy(result.fndesc)
        # The wrapper adds constants to its environment, so it cannot share the one that is cached
        # with each caller of this kernel.
        descriptor.env_name += ".wrapper"
        environment = Environment.from_fndesc(descriptor)
        source = IrLibrary(function.__name__)
        source.add_linking_library(result.library)
        with context.push_code_library(source):
            context.create_cpython_wrapper(
                source, descriptor, environment, result.call_helper, release_gil=True
            )
        exports = descriptor.llvm_func_name, descriptor.llvm_cpython_wrapper_name
        module = _link_modules(source, exports, self.unrolls_loops)
        library = context.codegen().create_library(function.__qualname__)
        library.enable_object_caching()
        with _disable_numba_optimizer():
            library.add_llvm_module(module)
            entry_point = context.get_executable(library, descriptor, environment)
        return result._replace(
            library=library,
            fndesc=descriptor,
            environment=environment,
            entry_point=entry_point,
            reload_init=list(source.loaders),
        )


class LargeKernelLinker(Linker):
    """Saves a fifth of LLVM's time. Unrolling matters for loops over tuples, which these lack."""

    unrolls_loops = False


def _link_modules(source: IrLibrary, exports: Collection[str], unrolls_loops: bool) -> Any:
    """Return the modules of ``source`` as one optimised module, which has only ``exports``."""
    *others, last = source.modules
    module = last.clone()
    for other in others:
        module.link_in(other, preserve=True)
    # With internal linkage, LLVM would inline every function that has one caller, at any size.
    _set_linkage(module, exports, binding.Linkage.linkonce_odr)
    _optimize_module(module, _create_target_machine(source.codegen), unrolls_loops)
    # A weak symbol could resolve to another module's copy, whose sums may be ordered differently.
    _set_linkage(module, exports, binding.Linkage.internal)
    return module


def _set_linkage(module: Any, exports: Collection[str], linkage: Any) -> None:
    for function in module.functions:
        if not function.is_declaration and function.name not in exports:
            function.linkage = linkage


def _optimize_module(module: Any, target_machine: Any, unrolls_loops: bool) -> None:
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling, options.slp_vectorization = unrolls_loops, False
    # Reference counting that remained in a loop would keep it from being vectorised.
    cleanup = binding.create_new_module_pass_manager()
    cleanup.add_global_dead_code_eliminate_pass()
    cleanup.add_sroa_pass()
    cleanup.add_instruction_combine_pass()
    cleanup.add_simplify_cfg_pass()
    cleanup.add_refprune_pass()
    cleanup.run(module, binding.create_pass_builder(target_machine, options))
    builder = binding.create_pass_builder(target_machine, options)
    passes = builder.getModulePassManager()
    passes.add_refprune_pass()
    passes.run(module, builder)


@cache
def _create_target_machine(codegen: Any) -> Any:
    triple, cpu, features = codegen.magic_tuple()
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)


@contextmanager
def _disable_numba_optimizer() -> Iterator[None]:
    """Keep Numba from optimising again. Its compiler lock hides this from other threads."""
    level, config.OPT = config.OPT, type(config.OPT)(0)
    try:
        yield
    finally:
        config.OPT = level
