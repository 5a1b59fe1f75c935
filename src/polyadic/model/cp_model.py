"""The CP model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from polyadic.checks import require_memory, validate_choice
from polyadic.kernels.arrays import (
    Array,
    HostArray,
    cast_array,
    get_compute_dtype,
    get_library_name,
    is_complex,
    move_to_device,
    to_double,
    to_host,
)
from polyadic.kernels.contract import compute_hadamard, reconstruct_array
from polyadic.kernels.solve import compute_gram, compute_signs
from polyadic.losses.base import Loss
from polyadic.losses.builtin import resolve_loss
from polyadic.model.degeneracy import find_degenerate_pairs, format_degeneracy_note
from polyadic.model.labels import Labels, format_items
from polyadic.model.mode_merge import ModeMerge
from polyadic.model.prediction import predict_cells
from polyadic.model.preprocessing import Preprocessing
from polyadic.model.report import FitReport
from polyadic.model.tables import create_dataframe, name_columns

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from polyadic.constraints.base import Constraint


class CPModel:
    """A CP (CANDECOMP/PARAFAC) model: ``X[i, j, k] ~ sum_r weights[r] A[i, r] B[j, r] C[k, r]``.

    It unpacks as ``weights, factors``, the pair that TensorLy's functions take.

    Attributes
    ----------
    weights
        One real number per component. None in the constructor means ones.
    factors
        One matrix per mode, with a row per index and a column per component. They are all real or
        all complex, and the model conjugates none of them.
    labels
        The data's mode names (``labels.dims``), row labels (``labels.coords``), time zones
        and non-index coordinates (``labels.metadata``). By default, the row labels of pandas or
        xarray factors.
    constraints
        For each mode, the constraints that its factor was fitted under.
    preprocessing
        The centring and scaling under which the factors describe the data, or None.
    absent
        How the fit read the absent cells of sparse data: ``"zero"`` or ``"missing"``. It is the
        default for sparse data that is compared with the model.
    loss
        The `Loss` of the fit, which compares equal to its name. Under ``"bernoulli"``, the sum of
        the components is the log-odds.
    report
        The `FitReport` of a batch fit, or None.

    References
    ----------
    Kolda and Bader (2009), "Tensor decompositions and applications", section 3.

    Examples
    --------
    >>> model = CPModel([2.0], [[[1.0], [0.0]], [[0.6], [0.8]]])
    >>> model.to_array()
    array([[1.2, 1.6],
           [0. , 0. ]])
    """

    def __init__(
        self,
        weights: Array | None,
        factors: Sequence[Array],
        *,
        labels: Labels | None = None,
        constraints: Sequence[Sequence[Constraint]] | None = None,
        preprocessing: Preprocessing | None = None,
        absent: str = "zero",
        loss: Loss | str = "gaussian",
        report: FitReport | None = None,
    ) -> None:
        factors = list(factors)
        self.factors = [_to_float_array(factor) for factor in factors]
        shapes = [tuple(factor.shape) for factor in self.factors]
        if len(shapes) < 2 or any(len(s) != 2 or s[1] != shapes[0][1] for s in shapes):
            raise ValueError(
                f"a model needs two or more factor matrices with equally many columns: {shapes}"
            )
        if not (rank := shapes[0][1]):
            raise ValueError("a model needs at least one component")
        self.weights = _to_float_array(np.ones(rank) if weights is None else weights)
        if tuple(self.weights.shape) != (rank,):
            raise ValueError(f"a model of rank {rank} needs {rank} weights, not {weights!r}")
        first = self.factors[0]
        if is_complex(self.weights):
            first = first * move_to_device(compute_signs(to_host(self.weights)), first)
            self.factors[0], self.weights = first, abs(self.weights)
        if isinstance(self.weights, np.ndarray) and not isinstance(first, np.ndarray):
            self.weights = cast_array(move_to_device(self.weights, first), first.real.dtype)
        if any(map(is_complex, self.factors)):
            self.factors = [f if is_complex(f) else f + 0j for f in self.factors]
        self.labels = labels or Labels.from_factors(factors)
        self.constraints = tuple(map(tuple, constraints or [()] * len(shapes)))
        self.preprocessing = preprocessing
        self.absent = validate_choice("absent", absent, ("zero", "missing"))
        self.loss, self.report = loss, report

    @property
    def loss(self) -> Loss:
        """The loss of the fit. It may be set by name."""
        return self._loss

    @loss.setter
    def loss(self, loss: Loss | str) -> None:
        self._loss = resolve_loss(loss)

    @classmethod
    def of(cls, model: Any) -> CPModel:
        """Return ``model`` as a CPModel; it may be a ``(weights, factors)`` pair or a ktensor."""
        if isinstance(model, CPModel):
            return model
        if hasattr(model, "factor_matrices"):
            return cls(model.weights, model.factor_matrices)
        try:
            weights, factors = model
        except TypeError, ValueError:
            raise TypeError("a model must be a CPModel or a (weights, factors) pair") from None
        return cls(weights, factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each factor. Merged modes count as one."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def is_complex(self) -> bool:
        """Whether the factors are complex."""
        return is_complex(self.factors[0])

    @property
    def merge(self) -> ModeMerge | None:
        """The shape, labels and georeferencing of the merged modes, or None."""
        return self.labels.merge

    @property
    def degenerate(self) -> tuple[tuple[int, int], ...]:
        """The pairs of components that largely cancel each other."""
        grams = [compute_gram(normalize_factor(factor)[0]) for factor in self.factors]
        return find_degenerate_pairs(to_host(self.weights), compute_hadamard(grams))

    def factor(self, mode: int | str) -> Array:
        """Return the factor of a mode given by number or by name."""
        return self.factors[self.labels.get_mode_index(mode)]

    def to_array(self) -> Array:
        """Return the expected value of every cell, in the data's units and shape."""
        dtype = (self.weights + 0j if self.is_complex else self.weights).dtype
        size = prod(self.shape) * dtype.itemsize
        require_memory(size, f"an array of shape {self.shape}", "work with the factors instead")
        first, *others = (cast_array(factor, dtype) for factor in self.factors)
        array = reconstruct_array([first * self.weights, *others])
        if self.loss.has_link:
            array = move_to_device(self.loss.compute_mean(to_host(array)), array)
        array = self.preprocessing.undo(array) if self.preprocessing else array
        merge = self.merge
        return merge.unmerge_array(merge.mask_rows(array, merge.mode)) if merge else array

    def to_maps(self) -> Array:
        """Return the factor of the merged modes with an axis for each, and one for components.

        For an image cube, ``to_maps()[:, :, r]`` is the map of component ``r``. A pixel with no
        observed cell is NaN.
        """
        if self.merge is None:
            raise ValueError("this model has no merged modes; fit it with merge_modes")
        return self.merge.unmerge_rows(self.factors[self.merge.mode])

    def to_host(self) -> CPModel:
        """Return the model with NumPy arrays, copied from the device if necessary."""
        factors = [to_host(factor) for factor in self.factors]
        return self.replace_factors(to_host(self.weights), factors, self.report)

    def replace_factors(
        self, weights: Array, factors: Sequence[Array], report: FitReport | None = None
    ) -> CPModel:
        """Return a model with these arrays and this model's labels and options."""
        return CPModel(
            weights,
            factors,
            labels=self.labels,
            constraints=self.constraints,
            preprocessing=self.preprocessing,
            absent=self.absent,
            loss=self.loss,
            report=report,
        )

    def __iter__(self) -> Iterator[Any]:
        return iter((self.weights, self.factors))

    def __getitem__(self, index: int) -> Any:
        return (self.weights, self.factors)[index]

    def __len__(self) -> int:
        return 2

    def __repr__(self) -> str:
        sizes = self.labels.format_shape(self.shape)
        weights = np.array2string(to_host(self.weights), precision=4, threshold=12)
        loss = "" if self.loss == "gaussian" else f", {self.loss} loss"
        lines = [f"CP model of rank {self.rank}, shape {sizes}{loss}", f"weights {weights}"]
        # The shares of components that cancel are far outside 0 to 100%.
        if self.report and not self.degenerate and (shares := self.report.explained_variance):
            lines.append(f"variance explained {format_items([f'{s:.1%}' for s in shares])}")
        if self.report:
            lines.append(repr(self.report))
        elif self.degenerate:
            lines.append(format_degeneracy_note(self))
        return "\n".join(lines)

    # Convenience methods. Only these import from higher layers.

    def relative_error(self, X: Any, *, mask: Any = None, absent: str | None = None) -> float:
        """Return ``|X - model| / |X|`` over the observed cells, after any preprocessing."""
        from polyadic.batch.scoring import compute_relative_error

        return compute_relative_error(self, X, mask, absent)

    def compute_deviance(
        self, X: Any, *, mask: Any = None, absent: str | None = None, cell_weights: Any = None
    ) -> float:
        """Return ``2 sum(cell_weights * loss)`` over the observed cells, after any preprocessing.

        The loss of a perfect prediction is zero. Under least squares this is the squared error.
        """
        from polyadic.batch.scoring import compute_deviance

        return compute_deviance(self, X, mask, absent, cell_weights)

    def predict_cells(self, coords: Any) -> HostArray:
        """Return ``to_array()[tuple(coords)]`` without forming the array.

        ``coords`` holds an array of 0-based indices for each mode of the data.
        """
        return predict_cells(self.to_host(), coords)

    def transform(
        self,
        new: Any,
        mode: int | str = 0,
        *,
        mask: Any = None,
        absent: str | None = None,
        cell_weights: Any = None,
    ) -> Array:
        """Return the best rows of factor ``mode`` for new samples, under the loss and constraints.

        ``new`` has the model's shape apart from ``mode``, or is one sample without that mode.
        It may have missing cells. The result is on the scale of ``factors[mode]``, so the
        training data reproduces that factor.
        """
        from polyadic.batch.scoring import transform

        return transform(self, new, self.labels.get_mode_index(mode), mask, absent, cell_weights)

    def plot(
        self,
        components: Sequence[int] | None = None,
        *,
        color_by: str | None = None,
        intervals: Any = None,
        figsize: tuple[float, float] | None = None,
        figure: Figure | None = None,
    ) -> Figure:
        """Return a figure with a panel for each mode of ``components``, by default the first 12.

        ``color_by`` names a metadata variable by which its mode's scores are grouped and coloured,
        ``intervals`` is a result of `polyadic.bootstrap_factors`, and ``figsize`` is in inches.
        ``figure`` is an empty figure to draw in.
        """
        from polyadic.plot.components import plot_components

        return plot_components(
            self, components, color_by=color_by, intervals=intervals, figsize=figsize, figure=figure
        )

    def to_dataframe(self, mode: int | str = 0) -> Any:
        """Return a mode's factor as the columns ``component_0``, ..., beside its metadata."""
        index = self.labels.get_mode_index(mode)
        factor, merge = to_host(self.factors[index]), self.merge
        factor = merge.mask_rows(factor) if merge and index == merge.mode else factor
        columns = name_columns("component", factor)
        return create_dataframe(self.labels, index, columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to an ``.npz`` file, which `polyadic.load` reads."""
        from polyadic.io.serialization import save_model

        save_model(self.to_host(), path)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and labelled factors to a ``.csv``, ``.mat`` or ``.nc`` file.

        A ``.txt`` file gets the spectra of a fluorescence model, in OpenFluor's format.
        """
        from polyadic.io.export import export_model

        export_model(self.to_host(), path)

    def to_xarray(self) -> Any:
        """Return an ``xarray.Dataset`` of ``weights``, ``factor_0``, ... along ``component``.

        A model with preprocessing also has ``offset`` and ``spread``: the data is
        ``(sum of components + offset) * spread``.
        """
        from polyadic.io.export import to_xarray

        return to_xarray(self.to_host())

    def to_tensorly(self) -> Any:
        """Return a TensorLy ``CPTensor``. `CPModel.of` is the inverse."""
        from polyadic.interop.models import to_tensorly

        return to_tensorly(self.to_host())

    def to_pyttb(self) -> Any:
        """Return a pyttb ``ktensor``. `CPModel.of` is the inverse."""
        from polyadic.interop.models import to_pyttb

        return to_pyttb(self.to_host())

    def _repr_html_(self) -> str:
        from polyadic.plot.notebook import render_model_html

        return render_model_html(self.to_host())


def normalize_factor(factor: Array) -> tuple[HostArray, HostArray]:
    """Return ``factor`` on the host, in double precision, with unit columns, and their norms."""
    columns = to_double(to_host(factor))
    norms = np.sqrt(np.einsum("ir,ir->r", columns, columns.conj()).real)
    if not 1e-100 < norms.min() <= norms.max() < 1e100:  # The squares may overflow or underflow.
        norms = np.hypot.reduce(abs(columns), initial=0)
    return columns / np.where(norms > 0, norms, 1), norms


def _to_float_array(values: Any) -> Array:
    library = get_library_name(values)
    if library == "torch":
        if values.is_complex():
            return values.detach()
        is_double = values.itemsize == 8 or not values.is_floating_point()
        return values.detach().double() if is_double else values.detach().float()
    if library != "numpy" and hasattr(values, "__dlpack__"):
        return values
    array = np.asarray(values)
    if array.dtype.kind not in "biufc" or not np.isfinite(array).all():
        raise ValueError("a model's weights and factors must be finite numbers")
    return array.astype(get_compute_dtype(array.dtype), copy=False)
