"""CP scores as features, for scikit-learn."""

from math import prod
from typing import Any, Self

import numpy as np

from polyadic.batch.api import cp
from polyadic.io.optional_imports import import_extra
from polyadic.kernels.arrays import HostArray, get_compute_dtype, to_host
from polyadic.model.labels import Labels
from polyadic.model.mode_merge import resolve_merged_modes

import_extra("sklearn", "CPTransformer")

from sklearn import base  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, validate_data  # noqa: E402


class CPTransformer(
    base.ClassNamePrefixFeaturesOutMixin,  # type: ignore[misc]
    base.TransformerMixin,  # type: ignore[misc]
    base.BaseEstimator,  # type: ignore[misc]
):
    """Transform each sample, along the first mode, into its scores on ``rank`` CP components.

    `fit` learns the factors ``B, C, ...`` of the other modes from the training samples alone, so
    nothing leaks across folds. `transform` returns for each sample ``x`` the scores ``a`` that
    minimise ``|x - sum_r a[r] B[:, r] o C[:, r] o ...|`` over its observed cells. NaN marks
    missing cells.

    Parameters
    ----------
    shape
        The shape of one sample, if an earlier step needs the samples flattened into rows.
    center
        Whether to subtract the mean training sample.
    rank, loss, constraints, merge_modes, scale, n_starts, max_sweeps, tol, seed
        As in `cp`.

    Attributes
    ----------
    model_
        The `CPModel` of the training samples.
    n_features_in_
        The number of cells in one sample.
    feature_names_in_
        The column names of a training DataFrame, which later input must have in the same order.

    References
    ----------
    Bro (1997), "PARAFAC. Tutorial and applications".

    Examples
    --------
    >>> X = np.einsum("i,j,k->ijk", [1.0, 2.0, 3.0], [0.6, 0.8], [1.0, 0.0])
    >>> CPTransformer(rank=1).fit(X[:2]).transform(X[2:]).round(6)
    array([[3.]])
    """

    def __init__(
        self,
        rank: int | str = 2,
        *,
        shape: tuple[int, ...] | None = None,
        loss: Any = "gaussian",
        constraints: Any = None,
        merge_modes: tuple[int | str, ...] | None = None,
        center: bool = False,
        scale: int | str | None = None,
        n_starts: int | None = None,
        max_sweeps: int = 1000,
        tol: float = 1e-6,
        seed: int = 0,
    ) -> None:
        self.rank, self.shape, self.constraints = rank, shape, constraints
        self.loss, self.center, self.scale, self.merge_modes = loss, center, scale, merge_modes
        self.n_starts, self.max_sweeps, self.tol, self.seed = n_starts, max_sweeps, tol, seed

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to the samples ``X``; ``y`` is ignored."""
        if not isinstance(self.center, bool | np.bool_):
            raise TypeError(f"center must be True or False, not {self.center!r}")
        options = self.get_params(deep=False) | {"center": 0 if self.center else None}
        del options["shape"]
        samples = self._prepare_samples(X, reset=True)
        if self.merge_modes is not None:
            labels = Labels.from_data(samples, len(samples.shape))
            if 0 in resolve_merged_modes(self.merge_modes, labels):
                raise ValueError(f"merge_modes={self.merge_modes!r} includes the mode of samples")
        self.model_ = cp(samples, **options)
        if self.shape is None and self.merge_modes is None:
            self.model_.labels = self._input_labels
        self._n_features_out = self.model_.rank
        return self

    def transform(self, X: Any) -> HostArray:
        """Return the scores, of shape (samples, rank), in the data's units."""
        check_is_fitted(self)
        samples = self._prepare_samples(X, reset=False)
        merge = self.model_.merge
        shape = merge.unmerge_shape(self.model_.shape) if merge else self.model_.shape
        if len(samples.shape) != len(shape):
            raise ValueError(f"X must be a stack of samples of shape {shape[1:]}")
        return to_host(self.model_.transform(samples, mode=0) * self.model_.weights)

    def inverse_transform(self, scores: Any) -> HostArray:
        """Return the samples reconstructed from ``scores``."""
        check_is_fitted(self)
        model = self.model_.to_host()
        factors = [np.asarray(scores), *model.factors[1:]]
        samples: HostArray = model.replace_factors(None, factors).to_array()
        return samples if self.shape is None else samples.reshape(len(samples), -1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _prepare_samples(self, X: Any, *, reset: bool) -> Any:
        """Validate ``X`` against the training input, or record it if ``reset``, and fold it."""
        is_frame = hasattr(type(X), "columns")
        # Labelled, sparse, lazy and device arrays reach the model unconverted.
        is_native = hasattr(X, "shape") and not (is_frame or isinstance(X, np.ndarray))
        samples = X
        if np.ma.isMaskedArray(X):
            samples = np.ma.filled(X.astype(get_compute_dtype(X.dtype)), np.nan)
        if self.shape is not None or not is_native:
            samples = check_array(samples, allow_nd=True, ensure_all_finite=False, estimator=self)
        labels, sample_shape = Labels.from_data(X, len(samples.shape)), tuple(samples.shape[1:])
        if self.shape is not None and prod(sample_shape) != prod(self.shape):
            raise ValueError(f"samples of shape {sample_shape} cannot be folded to {self.shape}")
        if reset or is_frame or len(sample_shape) == 1:
            features = X if is_frame else np.empty((0, prod(sample_shape)))
            validate_data(self, features, reset=reset, skip_check_array=True)
        if reset:
            self._input_labels = labels
        elif samples is not X and len(labels.dims) == len(self._input_labels.dims):
            samples = self._input_labels.match(labels, "X", skip_mode=0).permute_array(samples)
        return samples if self.shape is None else samples.reshape(len(samples), *self.shape)
