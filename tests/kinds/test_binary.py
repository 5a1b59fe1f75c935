"""The lookup MTTKRP of a pattern, against naive arithmetic."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import compute_naive_mttkrp

from polyadic.tensors import binary
from polyadic.tensors.kernels import lookup


@given(
    st.lists(st.sampled_from([1, 2, 5, 7, 36, 37, 75]), min_size=2, max_size=4),
    st.integers(1, 19),
    st.sampled_from("CF"),
    st.sampled_from([np.float32, np.float64]),
)
def test_lookup_matches_einsum(shape, column_count, order, dtype):
    shape[3:] = [min(size, 5) for size in shape[3:]]
    rng = np.random.default_rng(0)
    pattern = np.asarray(rng.random(shape) < 0.6, dtype, order)
    factors = [rng.standard_normal((size, column_count)) for size in shape]
    tensor = binary.BinaryTensor(pattern)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(binary, "MIN_LOOKUP_WORK", 0)
        patch.setattr(binary, "MAX_LOOKUPS_PER_CELL", np.inf)
        patch.setattr(lookup, "MIN_THREAD_WORK", 1)
        patch.setattr(lookup, "get_thread_count", lambda: 3)
        for mode in 2 * list(range(len(shape))):
            expected = compute_naive_mttkrp(pattern, factors, mode)
            tolerance = np.finfo(dtype).eps * (100 + pattern.size / shape[mode])
            assert_allclose(tensor.mttkrp(mode, factors), expected, atol=10 * tolerance)
    assert all(tensor._encodings[mode] for mode in range(len(shape)))
