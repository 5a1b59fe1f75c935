"""PyTorch data stays where it is. This runs on its CPU build, which takes a GPU's code path."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from planted import create_planted, hide_cells
from scipy.optimize import nnls

import polyadic as pa
from polyadic.constraints.sparsity import Shrinkage
from polyadic.kernels import threads

torch = pytest.importorskip("torch")
ON_DEVICE = {
    "free": None,
    "nonnegative": pa.NonNegative(),
    "mixed": {0: [pa.NonNegative(), pa.L1()], 1: pa.Orthogonal(), 2: pa.L1()},
}


class Transfers(torch.overrides.TorchFunctionMode):
    """Counts the calls that would cross between a GPU and its host, and the cells they move."""

    OUT = ("__array__", "numpy", "tolist", "item", "__float__", "__int__", "__bool__", "__index__")

    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.operation_count = Counter(), 0, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.operation_count += function.__name__ != "__get__"
        if function.__name__ in self.OUT or any(isinstance(a, np.ndarray) for a in args):
            self.calls[function.__name__] += 1
            self.largest = max(self.largest, *(np.prod(getattr(a, "shape", ())) for a in args))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize("name", ON_DEVICE)
def test_a_sweep_reads_back_only_its_error(name, missing_fraction):
    X = hide_cells(
        create_planted((7, 6, 5, 4, 5), noise=0.2, nonnegative=True)[0], missing_fraction
    )
    options = {"constraints": ON_DEVICE[name], "init": "random", "max_sweeps": 3, "tol": 0}
    recorded = []
    with Transfers() as log:
        model = pa.cp(
            torch.tensor(X), 3, callback=lambda *_: recorded.append(+log.calls), **options
        )
    # The error, the error before the sweep if there are holes, and the penalty if there is one.
    assert recorded[2] - recorded[1] == {
        "__float__": 1 + bool(missing_fraction) + (name == "mixed")
    }
    assert_allclose(model.report.history, pa.cp(X, 3, **options).report.history, rtol=1e-8)


def test_the_default_fit_moves_nothing_as_large_as_the_data():
    X = torch.tensor(
        create_planted((70, 60, 50), noise=0.1)[0], dtype=torch.float32, requires_grad=True
    )
    with Transfers() as log:
        model = pa.cp(X, 3, constraints={0: pa.Smooth(0.01)})
    assert 0 < log.largest < X.numel() / 4
    for result in (model.weights, *model.factors, model.to_array(), model.transform(X[:2])):
        assert (result.device, result.dtype, result.requires_grad) == (X.device, X.dtype, False)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("constraint", [Shrinkage(floor=0.0), Shrinkage(0.3), Shrinkage(0.3, 0.0)])
def test_descent_stops_each_block_of_rows_where_the_compiled_loop_does(constraint, per_row):
    rng = np.random.default_rng(0)
    design = rng.random((300, 9, 4) if per_row else (9, 4)) * [1, 1, 0, 1]
    gram, previous = design.mT @ design, rng.random((300, 4))
    rhs = (gram @ rng.standard_normal((300, 4, 1)))[:, :, 0]
    previous[:128] = constraint.solve(gram, rhs)[:128] + 1e-3 * previous[:128]
    found = constraint.update(*map(torch.tensor, (gram, rhs, previous)))
    assert_allclose(found, constraint.update(gram, rhs, previous), atol=1e-10)


@pytest.mark.parametrize("per_row", [False, True])
def test_high_rank_updates_descend_to_the_nonnegative_least_squares_solution(per_row):
    rng = np.random.default_rng(0)
    design = rng.random((20, 40, 12) if per_row else (40, 12)) * rng.uniform(0.1, 10, 12)
    design[..., 3] = 0
    targets = rng.standard_normal((20, 40, 1)) + design @ rng.standard_normal((20, 12, 1))
    gram, rhs = torch.tensor(design.mT @ design), torch.tensor(design.mT @ targets)[:, :, 0]
    factor, errors = torch.ones_like(rhs), []
    for _ in range(200):
        factor = pa.NonNegative().update(gram, rhs, factor)
        errors.append(np.linalg.norm(design @ factor.numpy()[:, :, None] - targets, axis=(1, 2)))
    designs = np.broadcast_to(design, (20, 40, 12))
    expected = [nnls(matrix, b[:, 0])[1] for matrix, b in zip(designs, targets, strict=True)]
    assert factor.min() == 0
    assert np.diff(errors, axis=0).max() < 1e-9
    assert_allclose(errors[-1], expected, rtol=1e-6)


@pytest.mark.parametrize("missing_fraction", [0, 0.2])
@pytest.mark.parametrize(
    ("constraints", "tolerance"),
    # Other modes undo the shrinkage of L1, so its fixed point depends on the inner iteration.
    [(pa.NonNegative(), 1e-4), ({0: [pa.NonNegative(), pa.L1()]}, 1e-2)],
)
def test_high_rank_fits_converge_to_the_numpy_result(constraints, tolerance, missing_fraction):
    X, truth = create_planted((20, 18, 16), 6, noise=0.1, nonnegative=True)
    X = hide_cells(X, missing_fraction)
    options = {"constraints": constraints, "init": (None, truth), "method": "als", "tol": 1e-10}
    found, expected = (pa.cp(data, 6, **options).to_array() for data in (torch.tensor(X), X))
    assert np.linalg.norm(found.numpy() - expected) < tolerance * np.linalg.norm(expected)


def test_a_nonnegative_sweep_at_rank_32_takes_a_few_hundred_operations():
    options = {"constraints": pa.NonNegative(), "init": "random", "max_sweeps": 3, "tol": 0}
    recorded = []
    with Transfers() as log:
        pa.cp(
            torch.rand(34, 33, 35), 32, method="als", **options,
            callback=lambda *_: recorded.append((log.operation_count, log.calls.total())),
        )  # fmt: skip
    operation_count, transfer_count = np.subtract(recorded[2], recorded[1])
    assert operation_count < 400
    assert transfer_count == 1


def test_chunks_of_a_device_array_are_processed_on_the_calling_thread(monkeypatch):
    monkeypatch.setattr(threads, "_get_pool", None)
    monkeypatch.setattr(threads, "_count_cores", lambda: 4)
    X = create_planted((90, 80, 70), noise=0)[0].astype(np.float32)
    model = pa.cp(torch.tensor(X), 3, method="als", init="random", max_sweeps=1, tol=0)
    expected = np.linalg.norm(model.to_host().to_array() - X.astype(float)) / np.linalg.norm(X)
    assert model.relative_error(torch.tensor(X)) == pytest.approx(expected, rel=1e-4)


def test_a_component_without_weight_keeps_a_direction():
    X = -abs(create_planted()[0])
    model = pa.cp(torch.tensor(X), 2, constraints=pa.NonNegative(), max_sweeps=3).to_host()
    assert not model.weights.any()
    assert_allclose([np.linalg.norm(factor, axis=0) for factor in model.factors], 1)


def test_sparse_tensors_are_fitted_on_the_host():
    X = create_planted()[0].clip(0)
    options = {"init": "random", "max_sweeps": 3, "tol": 0}
    model = pa.cp(torch.tensor(X).to_sparse(), 3, **options)
    assert_allclose(model.weights, pa.cp(X, 3, **options).weights)


def test_centring_is_refused():
    with pytest.raises(ValueError, match="centre and scale it yourself"):
        pa.cp(torch.ones(3, 3), 1, scale=0)


def test_the_command_fits_on_the_named_device(cli, tmp_path):
    X = hide_cells(create_planted(noise=0.1)[0], 0.1).astype(">f8")
    np.save(tmp_path / "X.npy", X)
    with Transfers() as log:
        status = cli(
            "fit", tmp_path / "X.npy", "-r", 3, "--device", "cpu", "-o", tmp_path / "m.npz"
        )
    assert status[0] == 0 < log.calls["__float__"]
    assert_allclose(pa.load(tmp_path / "m.npz").weights, pa.cp(X, 3).weights, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cuda:99"], "cannot put the data on --device cuda:99"),
        (["--device", "gpu"], "cannot put the data on --device gpu"),
        (["--device", "cpu"], "sparse data is fitted on this CPU"),
        (["--device", "cpu", "--scheduler", "unused"], "cannot be used together"),
    ],
)
def test_the_command_refuses_in_one_line(cli, tmp_path, options, message):
    (tmp_path / "X.tns").write_text("1 1 1 2.0\n2 2 2 3.0\n")
    status, _, error = cli("fit", tmp_path / "X.tns", "--rank", 1, *options)
    assert (status, error.count("\n")) == (1, 1)
    assert message in error


@pytest.mark.parametrize(("shape", "rank"), [((2, 3, 40), 8), ((30, 2, 2), 6), ((3, 30, 30), 5)])
def test_float32_with_a_singular_gram_matrix_reports_its_true_error(shape, rank):
    X = create_planted(shape, noise=0.1)[0].astype(np.float32)
    model = pa.cp(torch.tensor(X), rank, method="als", max_sweeps=30, tol=0).to_host()
    expected = pa.cp(X, rank, method="als", max_sweeps=30, tol=0).report.relative_error
    assert model.report.relative_error == pytest.approx(model.relative_error(X), abs=1e-3)
    assert model.report.relative_error < expected + 1e-3


def test_autocast_does_not_change_a_fit():
    X = torch.tensor(create_planted((40, 30, 20), noise=0.01)[0], dtype=torch.float32)
    with torch.autocast("cpu"):
        found = pa.cp(X, 3).to_array()
    assert torch.equal(found, pa.cp(X, 3).to_array())


def test_arrays_that_require_gradients_can_be_a_start_or_a_fixed_factor():
    X, truth = create_planted()
    factors = [torch.tensor(factor, requires_grad=True) for factor in truth]
    model = pa.cp(torch.tensor(X), 3, init=(None, factors), constraints={0: pa.Fixed(factors[0])})
    assert model.report.relative_error < 1e-10
