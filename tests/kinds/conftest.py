"""Every kind of data, made from a NumPy array. Small limits force many blocks on tiny tensors."""

import numpy as np
import pytest
import scipy.sparse

import polyadic as pa
from polyadic.tensors import conversion, stores


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(conversion, "MAX_LOADED_CELLS", 0)
    monkeypatch.setattr(stores, "CELLS_IN_FLIGHT", 600)
    monkeypatch.setattr(stores, "get_thread_count", lambda: 3)


@pytest.fixture(scope="package")
def cluster():
    """A client of two one-thread worker processes on loopback; it is not Dask's default."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as workers,
        distributed.Client(workers, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def client(cluster, monkeypatch):
    """The cluster, as the scheduler that Dask arrays use."""
    monkeypatch.setattr("polyadic.tensors.cluster.MIN_CHUNK_CELLS", 1)
    with cluster.as_current():
        yield cluster


class Converters:
    """Each method converts an array to the kind of data that it is named after."""

    def __init__(self, request, directory):
        self._request, self._directory = request, directory

    def _create_path(self, suffix):
        return self._directory / f"{len(list(self._directory.iterdir()))}{suffix}"

    def dense(self, X):
        return X

    def fortran(self, X):
        return np.asfortranarray(X)

    def sparse(self, X):
        return scipy.sparse.coo_array(X)

    def completion(self, X):
        return pa.SparseTensor(np.nonzero(X == X), X[X == X], X.shape)

    def memmap(self, X):
        np.save(path := self._create_path(".npy"), np.asfortranarray(X))
        return np.load(path, mmap_mode="r")

    def hdf5(self, X):
        file = pytest.importorskip("h5py").File(self._create_path(".h5"), "w")
        self._request.addfinalizer(file.close)
        return file.create_dataset("X", data=X, chunks=tuple(max(1, n // 3) for n in X.shape))

    def zarr(self, X):
        chunks = (*X.shape[:-1], max(1, X.shape[-1] // 2))
        return pytest.importorskip("zarr").create_array(
            self._create_path(".zarr"), data=X, chunks=chunks
        )

    def dask(self, X):
        ragged = [(1, 0, n // 2, n - 1 - n // 2) if n > 2 else n for n in X.shape[:2]]
        return pytest.importorskip("dask.array").from_array(X, (*ragged, *X.shape[2:]))

    def cluster(self, X):
        self._request.getfixturevalue("client")
        return self.dask(X)

    def torch(self, X):
        return pytest.importorskip("torch").from_numpy(X)


@pytest.fixture
def make(request, tmp_path, small_blocks):
    """Return `make(kind, X)`."""
    converters = Converters(request, tmp_path)
    return lambda kind, X: getattr(converters, kind)(X)


@pytest.fixture(params=[name for name in vars(Converters) if not name.startswith("_")])
def kind(request):
    return request.param


@pytest.fixture
def absent(kind):
    return "missing" if kind == "completion" else "zero"
