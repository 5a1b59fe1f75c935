"""The compiler pipeline gives the results of the interpreter, frees its arrays, and caches."""

import gc
import os
import subprocess
import sys
import weakref

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from polyadic.kernels.compiled.arrays import allocate_empty, allocate_zeros, view_items
from polyadic.kernels.compiled.jit import compile_kernel, compile_shared_kernel


@compile_kernel
def swap_items(array, i, j):
    array[i, j, 0], array[-1, j, -2] = array[-1, j, -2], array[i, j, 0]
    return array[np.uint64(1), j, i] ** 3 / 2 + array[i][j].sum() + array[i, j][-1] * (j // 3)


plain_swap_items = numba.njit(swap_items.py_func)


@compile_kernel
def get_row(matrix, index=1):
    return matrix[index]


@compile_shared_kernel
def scale_copy(vector, divisor):
    if not divisor:
        raise ValueError("divisor is 0")
    result = allocate_zeros((2, len(vector)), vector.dtype)
    for i in range(len(vector)):
        result[1, i] += vector[i] / divisor
    return view_items(result, len(vector), vector.shape)


@compile_kernel
def sum_scaled_rows(matrix, divisor):
    return scale_copy(get_row(matrix), divisor)[0] + get_row(matrix, index=0)[0]


@compile_kernel
def allocate_arrays(size):
    return (
        allocate_zeros(size),
        allocate_zeros((2, size, 3), np.complex64),
        allocate_empty(0, np.bool_),
    )


@pytest.mark.parametrize("size", [0, 5])
def test_allocated_arrays_match_numpy(size):
    arrays = np.zeros(size), np.zeros((2, size, 3), np.complex64), np.empty(0, bool)
    for actual, expected in zip(allocate_arrays(size), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.c_contiguous


@pytest.mark.parametrize("size", [-1, 1 << 55])
def test_an_impossible_allocation_raises(size):
    with pytest.raises(MemoryError):
        allocate_arrays(size)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32, np.complex128])
@given(i=st.integers(-3, 2), j=st.integers(-4, 3), order=st.sampled_from("CF"))
def test_indexing_matches_the_interpreter_and_plain_numba(dtype, i, j, order):
    actual = np.arange(60).reshape(3, 4, 5).astype(dtype, order=order)
    copies = actual.copy(), actual.copy()
    result = swap_items(actual, i, j)
    for function, expected in zip((swap_items.py_func, plain_swap_items), copies, strict=True):
        assert result == pytest.approx(function(expected, i, j))
        np.testing.assert_array_equal(actual, expected)


def test_a_callee_takes_keywords_and_raises_through_its_caller():
    matrix = np.array([[3.0], [8.0]])
    assert sum_scaled_rows(matrix, 2.0) == 7
    with pytest.raises(ValueError, match="divisor is 0"):
        sum_scaled_rows(matrix, 0.0)


def test_a_returned_view_keeps_its_array_alive_and_nothing_else_does():
    matrix = np.ones((2, 3))
    reference, row = weakref.ref(matrix), get_row(matrix)
    sum_scaled_rows(matrix, 2.0)
    del matrix
    gc.collect()
    assert reference() is not None
    del row
    gc.collect()
    assert reference() is None


def test_compiling_restores_the_optimization_level():
    level = numba.config.OPT
    assert get_row(np.eye(2, dtype=np.int16)).tolist() == [0, 1]
    assert numba.config.OPT is level


def test_a_cached_caller_loads_or_recompiles_its_shared_callee_and_leaks_nothing(tmp_path):
    code = """if True:
        import numpy as np, test_compilation as module
        from numba.core.runtime import rtsys
        result = module.sum_scaled_rows(np.ones((2, 1)), 2.0)
        assert module.get_row(np.eye(2), 1).tolist() == [0, 1]  # It is a callee too.
        hits = [len(k.stats.cache_hits) for k in (module.sum_scaled_rows, module.scale_copy)]
        print(result, hits, rtsys.get_allocation_stats().alloc - rtsys.get_allocation_stats().free)
    """
    path = os.pathsep.join(sys.path)
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_NRT_STATS": "1", "PYTHONPATH": path}

    def run_process():
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, text=True, env=os.environ | settings)

    assert run_process() == "1.5 [0, 0] 0\n"
    assert run_process() == "1.5 [1, 1] 0\n"
    for file in tmp_path.rglob("*scale_copy*"):
        file.unlink()
    assert run_process() == "1.5 [1, 0] 0\n"


def test_fits_and_trackers_free_every_array_that_their_kernels_allocate():
    code = """if True:
        import gc, numpy as np, polyadic as pa
        from numba.core.runtime import rtsys
        X = np.random.default_rng(0).random((80, 6, 5, 4))
        X[60::3, 0, 0] = np.nan
        for tracker in (pa.OnlineCP(2, warmup=20), pa.StreamingCP(2, warmup=20)):
            for x in X:
                tracker.update(x)
        del tracker
        gc.collect()
        statistics = rtsys.get_allocation_stats()
        print(statistics.mi_alloc > 1000, statistics.mi_alloc - statistics.mi_free)
    """
    environment = os.environ | {"NUMBA_NRT_STATS": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], text=True, env=environment)
    assert output == "True 0\n"
