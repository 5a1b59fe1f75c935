"""Arrays that are read in blocks: passes, order, memory and formats."""

import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from planted import compute_naive_mttkrp, create_planted, hide_cells

import polyadic as pa
from polyadic.tensors import conversion, stores
from polyadic.tensors.conversion import to_tensor
from polyadic.tensors.hdf5 import map_hdf5_dataset

FIXED_SWEEPS = {"method": "als", "max_sweeps": 4, "tol": 0}
X = create_planted((60, 150, 140), noise=0.3)[0]
SMALL = create_planted(noise=0.1)[0]


class LoggingArray:
    """An array that can only be sliced, and that logs what is read."""

    def __init__(self, array, chunks=None):
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, chunks
        self._array, self.reads = array, []

    def __getitem__(self, key):
        self.reads.append(key)
        return self._array[key]

    @property
    def pass_count(self):
        return sum(self._array[key].size for key in self.reads) / self._array.size


@pytest.fixture
def slabs(monkeypatch):
    """Blocks of a few slices of X."""
    monkeypatch.setattr(conversion, "MAX_LOADED_CELLS", 0)
    monkeypatch.setattr(stores, "CELLS_IN_FLIGHT", 1 << 18)
    monkeypatch.setattr(stores, "get_thread_count", lambda: 2)
    monkeypatch.setattr(stores, "CELL_CACHE_FRACTION", 0)


@pytest.mark.parametrize(("capacity", "read_fraction"), [(1, 0), (0.55, 0.5), (0.2, 1)])
def test_cells_that_fit_in_memory_are_read_once(slabs, monkeypatch, capacity, read_fraction):
    expected = pa.cp(uncached := LoggingArray(X), 3, **FIXED_SWEEPS)
    monkeypatch.setattr(stores, "CELL_CACHE_FRACTION", 1)
    monkeypatch.setattr(stores, "get_memory_limit", lambda: capacity * X.nbytes)
    model = pa.cp(file := LoggingArray(X), 3, **FIXED_SWEEPS)
    assert file.pass_count == pytest.approx(1 + read_fraction * (uncached.pass_count - 1), rel=0.1)
    assert np.array_equal(model.weights, expected.weights)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_a_sweep_takes_at_most_two_passes(slabs, missing_fraction):
    file, pass_counts = LoggingArray(hide_cells(X, missing_fraction)), []
    pa.cp(file, 3, callback=lambda *_: pass_counts.append(file.pass_count), **FIXED_SWEEPS)
    assert pass_counts[0] <= 3
    assert max(np.diff(pass_counts)) <= 2


def test_without_a_cache_a_sweep_takes_a_pass_per_mode(slabs, monkeypatch):
    monkeypatch.setattr(stores, "CACHE_BYTES", 0)
    model = pa.cp(file := LoggingArray(X), 3, **FIXED_SWEEPS)
    assert file.pass_count == 1 + 4 * 3
    assert_allclose(model.weights, pa.cp(X, 3, **FIXED_SWEEPS).weights)


def test_the_default_fit_compresses_in_few_passes_and_reaches_the_dense_error(slabs):
    model = pa.cp(file := LoggingArray(X), 3)
    assert file.pass_count <= 4 + 2 * model.report.sweeps <= 10
    assert model.report.relative_error == pytest.approx(pa.cp(X, 3).report.relative_error, 1e-5)


def test_a_plain_file_is_read_sequentially_in_small_blocks(slabs):
    to_tensor(file := LoggingArray(X))
    assert [key[0].start for key in file.reads] == list(range(0, 60, 6))
    assert max(X[key].size for key in file.reads) <= stores.CELLS_IN_FLIGHT / 2


def test_a_chunked_file_is_read_in_whole_chunks(slabs):
    to_tensor(file := LoggingArray(X, chunks=(25, 32, 50)))
    assert file.pass_count == 1 < len(file.reads)
    assert not any(np.mod([rows.start for rows in key], file.chunks).any() for key in file.reads)


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 5)), min_size=2, max_size=4), st.data())
def test_any_chunking_and_storage_order_give_the_same_products(sizes_and_chunks, data):
    (shape, chunks), rng = zip(*sizes_and_chunks, strict=True), np.random.default_rng(0)
    array, factors = rng.standard_normal(shape), [rng.standard_normal((n, 2)) for n in shape]
    file = LoggingArray(array, chunks)
    file.storage_order = data.draw(st.permutations(range(len(shape))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(conversion, "MAX_LOADED_CELLS", 0)
        patch.setattr(stores, "CELLS_IN_FLIGHT", 100)
        tensor = to_tensor(file)
    for mode in range(len(shape)):
        assert_allclose(
            tensor.mttkrp(mode, factors), compute_naive_mttkrp(array, factors, mode), 0, 1e-10
        )


def test_a_failed_read_ends_the_fit_with_its_own_error(slabs):
    class FailingArray(LoggingArray):
        def __getitem__(self, key):
            if len(self.reads) == 14:
                raise OSError("read failed")
            return super().__getitem__(key)

    with pytest.raises(OSError, match="read failed"):
        pa.cp(FailingArray(X), 3)


@pytest.mark.parametrize("dtype", [">i2", "u1", "?", "<f2", ">f4", ">f8"])
def test_any_stored_type(small_blocks, tmp_path, dtype):
    stored = (10 * SMALL.clip(0)).astype(dtype)
    np.save(tmp_path / "X.npy", stored)
    model = pa.cp(np.load(tmp_path / "X.npy", mmap_mode="r"), 2, **FIXED_SWEEPS)
    expected = pa.cp(stored.astype(float), 2, **FIXED_SWEEPS)
    assert_allclose(model.weights, expected.weights, 1e-4 if dtype == ">f4" else 1e-9)


def test_a_lazy_xarray_stays_in_its_file_and_keeps_its_labels(small_blocks, tmp_path):
    dense = hide_cells(SMALL, 0.1)
    xarray.DataArray(dense, dims=list("abc")).to_netcdf(tmp_path / "X.nc", engine="scipy")
    with xarray.open_dataarray(tmp_path / "X.nc", engine="scipy") as data:
        model = pa.cp(data, 2, **FIXED_SWEEPS)
        assert not data.variable._in_memory
    assert model.labels.dims == tuple("abc")
    assert_allclose(model.weights, pa.cp(dense, 2, **FIXED_SWEEPS).weights)


def test_only_a_plain_hdf5_dataset_is_mapped(small_blocks, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "X.h5", "w", userblock_size=512) as file:
        plain = file.create_dataset("plain", data=SMALL, dtype=">f8")
        plain[0, 0, 0] = 7  # This stays in HDF5's own buffer until a flush.
        assert isinstance(map_hdf5_dataset(plain), np.memmap)
        assert_allclose(map_hdf5_dataset(plain), plain[...])
        assert_allclose(
            pa.cp(plain, 2, **FIXED_SWEEPS).weights, pa.cp(plain[...], 2, **FIXED_SWEEPS).weights
        )
        narrow = h5py.h5t.STD_I16LE.copy()
        narrow.set_precision(12)
        packed = h5py.h5d.create(file.id, b"packed", narrow, h5py.h5s.create_simple(SMALL.shape))
        file["packed"][...] = SMALL
        for other in (
            h5py.Dataset(packed),
            file.create_dataset("zipped", data=SMALL, compression="gzip"),
            file.create_dataset("unwritten", SMALL.shape, float, fillvalue=1),
        ):
            assert map_hdf5_dataset(other) is other
        (tmp_path / "X.h5").rename(tmp_path / "moved.h5")
        (tmp_path / "X.h5").write_bytes(bytes(100_000))
        assert map_hdf5_dataset(plain) is plain


@pytest.mark.parametrize(
    ("array", "copied"),
    [
        (SMALL.T, False),
        (SMALL[::2], True),
        (SMALL.astype("i2"), True),
        (hide_cells(SMALL, 0.1), True),
    ],
)
def test_an_array_too_large_to_copy_is_read_in_blocks(small_blocks, monkeypatch, array, copied):
    expected = pa.cp(array, 2, **FIXED_SWEEPS)
    monkeypatch.setattr(conversion, "get_memory_limit", lambda: 1000)
    assert to_tensor(array).is_resident != copied
    assert_allclose(pa.cp(array, 2, **FIXED_SWEEPS).weights, expected.weights)


def test_centring_loads_a_file_that_fits_and_refuses_another_unread():
    model = pa.cp(LoggingArray(SMALL), 2, center=0, **FIXED_SWEEPS)
    assert_allclose(model.weights, pa.cp(SMALL - SMALL.mean(axis=0), 2, **FIXED_SWEEPS).weights)
    huge = LoggingArray(np.broadcast_to(1.0, (10**6,) * 3))
    for options in ({"center": 0}, {}):
        with pytest.raises(ValueError, match="GB of memory"):
            pa.cp(huge, 2, **options)
    assert not huge.reads
