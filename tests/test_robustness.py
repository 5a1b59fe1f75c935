"""Hostile surroundings: little memory, a full disk, a read-only install, Ctrl-C, threads, forks."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from planted import create_planted
from threadpoolctl import threadpool_info

import polyadic as pa
from polyadic import checks
from polyadic.kernels.blas import single_blas_thread

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


def run_python(code, **environment):
    command = [sys.executable, "-c", "import numpy as np, polyadic as pa\n" + textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def fit(seed):
    """Use the thread pool, BLAS and a compiled kernel."""
    X = np.random.default_rng(seed).random((110, 100, 100))
    return pa.cp(X, 4, constraints=pa.NonNegative(), max_sweeps=5).weights


def test_a_small_fit_loads_nothing_heavy():
    process = run_python("""
        import sys
        pa.cp(np.random.default_rng(0).random((50, 40, 30)), 3, max_sweeps=3)
        print({"numba", "scipy", "xarray", "pandas", "matplotlib", "rich"} & set(sys.modules))
    """)
    assert process.stdout == "set()\n"


def test_requests_past_a_memory_cap_are_refused_before_memory_is_spent():
    process = run_python("""
        import resource, tracemalloc
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        long, holed = np.ones((2, 2, 100_000)), np.full((2, 2, 10_000), np.nan)
        holed[0] = 1
        vast = pa.SparseTensor([[0], [0], [0]], [1.0], (10**9,) * 3)
        model = pa.CPModel(None, [np.ones((2000, 1))] * 3)
        for work in (
            lambda: pa.cp(long, 5000),
            lambda: pa.cp(holed, 500),
            lambda: pa.cp(vast, 10),
            lambda: pa.cp(np.broadcast_to(1.0, (2000,) * 3), 3, center=0),
            lambda: pa.OnlineCP(5000).fit(long),
            model.to_array,
        ):
            tracemalloc.start()
            try:
                work()
            except ValueError as error:
                print("GB of memory" in str(error), tracemalloc.get_traced_memory()[1] < 1e8)
            tracemalloc.stop()
    """)
    assert process.stdout == "True True\n" * 6, process.stderr


def test_a_full_disk_keeps_the_old_file(tmp_path):
    old, path = pa.CPModel(None, create_planted()[1]), tmp_path / "model.npz"
    old.save(path)
    np.save(tmp_path / "x.npy", create_planted((3000, 4, 4))[0])
    process = run_python(f"""
        import resource
        from polyadic.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        main(["fit", "{tmp_path}/x.npy", "--rank", "3", "-o", "{path}"])
    """)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1)
    assert "model.npz" in process.stderr
    np.testing.assert_array_equal(pa.load(path).to_array(), old.to_array())
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.npz", "x.npy"]


@pytest.mark.parametrize(
    "obstacle",
    [
        "def refuse(*a, **k): raise PermissionError\ntempfile.TemporaryFile = refuse",
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
    ],
    ids=["read-only", "full"],
)
def test_kernels_run_where_they_cannot_be_cached(obstacle, tmp_path):
    code = f"import numba, resource, tempfile\n{obstacle}\n"
    code += "print(pa.Unimodal().solve(np.eye(1), np.array([[3.0], [1], [2]])).round(6).T)"
    process = run_python(code, NUMBA_CACHE_DIR=str(tmp_path))
    assert process.stdout == "[[3.  1.5 1.5]]\n", process.stderr
    assert not list(tmp_path.rglob("*.nbc"))


def test_labels_print_in_an_ascii_locale(tmp_path):
    np.savez(tmp_path / "x.npz", X=create_planted()[0], år=np.arange(11.0))
    code = f"from polyadic.cli import main; main(['fit', '{tmp_path}/x.npz', '-r', '2'])"
    assert "11 \\xe5r" in run_python(code, PYTHONIOENCODING="ascii").stdout


def test_ctrl_c_stops_a_fit_and_gives_blas_its_threads_back():
    before = [pool["num_threads"] for pool in threadpool_info()]
    X = create_planted((110, 100, 100), 4, 0.1)[0]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        pa.cp(X, 4, callback=lambda *_: signal.raise_signal(signal.SIGINT))
    assert [pool["num_threads"] for pool in threadpool_info()][: len(before)] == before


def test_ctrl_c_ends_a_command_quietly(tmp_path):
    np.save(tmp_path / "x.npy", create_planted(noise=1)[0])
    process = run_python(f"""
        import os, signal, threading
        from polyadic.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        main("fit {tmp_path}/x.npy -r 3 --tol 0 --max-sweeps 99999999 -o {tmp_path}/m.npz".split())
    """)
    assert process.returncode == 130
    assert "Traceback" not in process.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "x.npy"]


def test_fits_on_several_threads_match_serial_ones():
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, range(4))), list(map(fit, range(4))))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_forked_workers_can_fit_after_their_parent_has():
    expected = list(map(fit, range(2)))
    receiver, sender = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sender.send(list(map(fit, range(2)))), daemon=True
    )
    child.start()
    assert receiver.poll(60)
    np.testing.assert_allclose(receiver.recv(), expected)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_blas_is_limited_on_any_thread_and_restored_by_the_last_to_finish():
    initial, entered, finished = get_blas_thread_counts(), threading.Event(), threading.Event()

    def hold_limit():
        with single_blas_thread:
            entered.set()
            finished.wait()

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # The first round must not keep control of the limit.
            with single_blas_thread:
                job = pool.submit(hold_limit)
                entered.wait()
            during = get_blas_thread_counts()
            finished.set()
            job.result()
            assert (during, get_blas_thread_counts()) == ({1}, initial)
            entered.clear()
            finished.clear()


def test_a_blas_library_that_loads_after_the_first_fit_is_limited():
    process = run_python("""
        from threadpoolctl import threadpool_info
        pa.cp(np.eye(3), 1)
        import scipy.linalg
        def print_counts(*_): print({pool["num_threads"] for pool in threadpool_info()})
        pa.cp(np.eye(3), 1, callback=print_counts)
    """)
    assert set(process.stdout.split()) == {"{1}"}


@pytest.mark.parametrize(
    ("entry", "path"),
    [("0::/jobs/7", "jobs/memory.max"), ("4:memory:/jobs/7", "memory/jobs/memory.limit_in_bytes")],
)
def test_a_containers_memory_limit_is_applied(entry, path, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{entry}\n")
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text("1000000\n")
    monkeypatch.setattr(checks, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(checks, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(checks, "_read_cgroup_limit", checks._read_cgroup_limit.__wrapped__)
    with pytest.raises(ValueError, match="GB of memory"):
        pa.CPModel(None, [np.ones((200, 1))] * 3).to_array()


def test_an_edited_callee_never_runs_from_a_stale_cache(tmp_path):
    header = "from polyadic.kernels.compiled.jit import compile_kernel\n"
    caller = "from callee import inner\n@compile_kernel\ndef outer(): return inner()\n"
    (tmp_path / "caller.py").write_text(header + caller)
    code = f"import sys; sys.path.insert(0, '{tmp_path}'); import caller; print(caller.outer())"
    for value in (1, 22):
        (tmp_path / "callee.py").write_text(f"{header}@compile_kernel\ndef inner(): return {value}")
        assert run_python(code).stdout == f"{value}\n"
