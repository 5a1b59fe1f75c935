"""Dask arrays on a real cluster of two processes."""

import os
import pickle
import signal
import socket

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from planted import create_planted

import polyadic as pa
from polyadic.tensors.blocks import TensorBlock
from polyadic.tensors.conversion import to_tensor

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

FIXED_SWEEPS = {"method": "als", "max_sweeps": 4, "tol": 0}
X = create_planted(noise=0.1)[0]


def get_chunk_holders(client, data):
    """Wait for a persisted array, and return the workers that hold each chunk."""
    distributed.wait(data)
    return dict(client.who_has(distributed.futures_of(data)))


def test_chunks_are_not_moved_and_traffic_follows_the_formula(client, monkeypatch):
    shape, rank, message_sizes, cumulative_bytes = (400, 300, 6), 40, [], []
    data = da.random.default_rng(0).random(shape, chunks=(50, 100, 6)).persist()
    holders = get_chunk_holders(client, data)
    get, gather = distributed.Client.get, distributed.Client.gather

    def counted_get(self, graph, keys, **options):
        message_sizes.extend(len(pickle.dumps(task)) for task in graph.values())
        return get(self, graph, keys, **options)

    def counted_gather(self, futures):
        message_sizes.append(len(pickle.dumps(results := gather(self, futures))))
        return results

    monkeypatch.setattr(distributed.Client, "get", counted_get)
    monkeypatch.setattr(distributed.Client, "gather", counted_gather)
    pa.cp(
        data, rank, callback=lambda *_: cumulative_bytes.append(sum(message_sizes)), **FIXED_SWEEPS
    )
    assert get_chunk_holders(client, data) == holders
    touched = {(*worker, k, key[k + 1]) for key, worker in holders.items() for k in range(3)}
    rows = sum(data.chunks[mode][index] for _, mode, index in touched)
    assert_allclose(np.diff(cumulative_bytes), 8 * rank * len(shape) * rows, rtol=0.03)


def test_small_chunks_are_merged_and_the_default_fit_compresses(cluster):
    dense = create_planted((60, 50, 40), noise=0.1)[0]
    with cluster.as_current():
        model = pa.cp(da.from_array(dense, (30, 10, 20)), 3)
    assert model.report.sweeps <= 4
    assert_allclose(model.weights, pa.cp(dense, 3).weights, rtol=1e-4)


@pytest.mark.parametrize(("limit", "threads", "tasks"), [(0, 4, 1), (10**9, 4, 1), (40_000, 1, 28)])
def test_a_worker_gets_one_task_unless_its_chunks_spill(limit, threads, tasks):
    from polyadic.tensors.cluster import assign_blocks

    blocks = [TensorBlock(k, (slice(k, k + 1), slice(0, 100))) for k in range(100)]
    groups = assign_blocks(blocks, 8, "worker", {"nthreads": 4, "memory_limit": limit})
    assert [slot.thread_count for slot, _ in groups] == [threads] * tasks
    assert [block for _, assigned in groups for block in assigned] == blocks


def test_a_worker_with_several_threads(client, monkeypatch):
    workers = {address: {"nthreads": 3} for address in client.nthreads()}
    monkeypatch.setattr(client, "scheduler_info", lambda **_: {"workers": workers})
    assert_allclose(
        pa.cp(da.from_array(X, 6), 3, **FIXED_SWEEPS).weights, pa.cp(X, 3, **FIXED_SWEEPS).weights
    )


def test_unsupported_input_is_rejected_before_any_chunk_is_computed(client):
    def fail(chunk):
        raise OSError("no such chunk")

    data = da.from_array(X, 6).map_blocks(fail, meta=X[:0, :0, :0])
    with pytest.raises(ValueError, match="centre and scale it yourself"):
        pa.cp(data, 2, center=0)
    with pytest.raises(ValueError, match="unknown sizes"):
        pa.cp(data[data[:, 0, 0] > 0], 2)
    with pytest.raises(TypeError, match="must be NumPy arrays"):
        pa.cp(data[0].map_blocks(scipy.sparse.csr_array, meta=scipy.sparse.csr_array((0, 0))), 2)
    with pytest.raises(OSError, match="no such chunk"):
        to_tensor(data)


@pytest.mark.parametrize("in_file", [False, True])
def test_the_command_uses_a_running_cluster(cli, cluster, tmp_path, monkeypatch, in_file):
    if in_file:
        monkeypatch.setattr("polyadic.interop.devices.CHUNK_CELLS", 400)
        path = tmp_path / "X.h5"
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.create_dataset("X", data=X, chunks=(5, 4, 10))
    else:
        np.savez(path := tmp_path / "X.npz", X=X)
    options = ["--rank", 3, "--method", "als", "--max-sweeps", 4, "--tol", 0]
    options += ["--scheduler", cluster.scheduler.address, "-o", tmp_path / "model.npz"]

    def count_tasks():
        return sum(cluster.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before = count_tasks()
    assert cli("fit", path, *options)[0] == 0
    assert count_tasks() - before >= 4 * 3
    assert_allclose(pa.load(tmp_path / "model.npz").weights, pa.cp(X, 3, **FIXED_SWEEPS).weights)


def test_an_unreachable_scheduler_gives_a_one_line_error(cli, tmp_path):
    np.save(tmp_path / "X.npy", X)
    with (
        socket.socket() as unlistening_socket,
        dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}),
    ):
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        status, _, error = cli("fit", tmp_path / "X.npy", "--rank", 2, "--scheduler", address)
    assert (status, error.count("\n")) == (1, 1)
    assert address in error


def test_a_worker_killed_mid_fit_does_not_change_the_result(client):
    data = da.from_array(X, (3, 11, 5)).map_blocks(np.negative).persist()
    (killed_address,), pids = (
        next(iter(get_chunk_holders(client, data).values())),
        client.run(os.getpid),
    )

    def kill(sweep, error):
        if sweep == 2:
            os.kill(pids[killed_address], signal.SIGKILL)

    model, expected = pa.cp(data, 3, callback=kill, **FIXED_SWEEPS), pa.cp(-X, 3, **FIXED_SWEEPS)
    assert killed_address not in client.nthreads()
    for actual, factor in zip(model.factors, expected.factors, strict=True):
        assert_allclose(actual, factor, atol=1e-10)
    client.wait_for_workers(2, timeout=30)  # Its nanny starts another, for the tests that follow.
