"""Limiting BLAS to one thread while our own thread pool uses the cores."""

import sys
import threading
from contextlib import ExitStack
from functools import lru_cache
from typing import Any


class _SingleBlasThread(threading.local):
    """A context manager whose uses may nest, and may overlap on several threads.

    MKL and OpenMP builds have a limit per thread, which each thread sets and restores itself.
    Other builds have one per process, which the last thread to leave restores.
    """

    _lock = threading.Lock()
    _active_threads: set[int] = set()  # noqa: RUF012 - shared by all threads
    _process_limits: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self._depth, self._thread_limits = 0, ExitStack()

    @property
    def is_active(self) -> bool:
        """Whether the calling thread is inside this context."""
        return self._depth > 0

    def __enter__(self) -> None:
        self._depth += 1
        with self._lock:
            self._active_threads.add(threading.get_ident())
            for path, (controller, is_per_thread) in _find_libraries(len(sys.modules)).items():
                if is_per_thread:
                    self._thread_limits.enter_context(controller.limit(limits=1))
                elif path not in self._process_limits:
                    self._process_limits[path] = controller.limit(limits=1)
                    # threadpoolctl ignores all other threads until this one leaves a `with` block.
                    with controller.limit():
                        pass

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        with self._lock:
            self._thread_limits.close()
            self._active_threads.remove(threading.get_ident())
            while self._process_limits and not self._active_threads:
                with self._process_limits.popitem()[1]:
                    pass


single_blas_thread = _SingleBlasThread()


@lru_cache(maxsize=1)
def _find_libraries(module_count: int) -> dict[str, tuple[Any, bool]]:
    """Return each loaded BLAS's controller, and whether its limit is per thread, by path.

    ``module_count`` is the cache key, since any import may load another library.
    """
    from threadpoolctl import ThreadpoolController

    blas = ThreadpoolController().select(user_api="blas")
    return {
        info["filepath"]: (
            blas.select(filepath=info["filepath"]),
            info["internal_api"] == "mkl" or info.get("threading_layer") == "openmp",
        )
        for info in blas.info()
    }
