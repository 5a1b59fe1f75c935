"""The rows of a merged mode during a fit, and the note that suggests ``merge_modes``.

A fit runs on the rows that have data, in storage order; their labels are their indices in C order.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from polyadic.kernels.arrays import Array, HostArray, move_to_device, to_double, to_host
from polyadic.kernels.contract import compute_hadamard
from polyadic.kernels.solve import compute_gram
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels, drop_generated_names
from polyadic.model.preprocessing import Preprocessing
from polyadic.tensors.base import Tensor
from polyadic.tensors.cells import to_booleans
from polyadic.tensors.conversion import is_loadable
from polyadic.tensors.merging import MergedData
from polyadic.tensors.unwrapping import read_cells

#: Pairs of mode names that denote an image's rows and columns.
_IMAGE_DIMS = (
    {"row", "column"},
    {"y", "x"},
    {"lat", "lon"},
    {"latitude", "longitude"},
    {"height", "width"},
)
# These separate the image cubes and videos of the benchmarks from their other tensors.
#: Unnamed modes are tested from this length and this relative error, on this many pixels and bands.
_MIN_IMAGE_SIDE, _MIN_ERROR, _SAMPLE_SHAPE = 24, 0.05, (128, 32)
#: They form an image if merging leaves this fraction of the error, and if adjacent pixels differ
#: by this fraction of what random ones do.
_MAX_ERROR_RATIO, _MAX_NEIGHBOR_RATIO = 0.6, 0.6


def select_array_rows(X: Any, mask: Any, mode: int) -> tuple[Any, Any, HostArray | None]:
    """Return ``X`` and ``mask`` without the rows that have no data, and the indices of the rest.

    Only an array in memory is reduced, before a pattern of missing cells triples its size.
    """
    array = X.data if isinstance(X, MergedData) else X
    if not is_loadable(array):
        return X, mask, None

    def find_observed(index: tuple[Any, ...]) -> HostArray:
        cells = array[index]
        observed = np.ma.filled(cells == cells, False)
        return observed if mask is None else observed & to_booleans(read_cells(mask, index))

    if find_observed(tuple(slice(None if k == mode else 1) for k in range(array.ndim))).all():
        return X, mask, None
    has_data = find_observed((...,)).any(tuple(k for k in range(array.ndim) if k != mode))
    if has_data.all() or not has_data.any():
        return X, mask, None
    index: tuple[Any, ...] = (*[slice(None)] * mode, rows := np.flatnonzero(has_data))
    return array[index], None if mask is None else read_cells(mask, (...,))[index], rows


def select_tensor_rows(tensor: Tensor, mode: int) -> tuple[Tensor, HostArray | None]:
    """Return ``tensor`` without the rows that have no data, and the indices of the rest."""
    if not 0 < tensor.observed_fraction < 1 or (counts := tensor.count_observed(mode)).all():
        return tensor, None
    return tensor.take(mode, rows := np.flatnonzero(counts)), rows


def scatter_rows(
    array: Array, rows: HostArray, size: int, axis: int = 0, fill_value: float = 0
) -> Array:
    """Return an array of ``size`` along ``axis`` that holds ``array`` at ``rows``."""
    values = to_host(array)
    result = np.full(
        (*values.shape[:axis], size, *values.shape[axis + 1 :]), fill_value, values.dtype
    )
    result[(slice(None),) * axis + (rows,)] = values
    return move_to_device(result, array)


def restore_merged_rows(model: CPModel) -> CPModel:
    """Return ``model`` with every row of its merged mode, in C order."""
    merge = model.merge
    if merge is None or (rows := model.labels.coords[merge.mode]) is None:
        return model
    mode, factors, report = merge.mode, list(model.factors), model.report

    factors[mode] = scatter_rows(factors[mode], rows, merge.row_count)
    restored = model.replace_factors(model.weights, factors, report)
    is_partial = len(rows) < merge.row_count
    has_data = scatter_rows(np.ones(len(rows), bool), rows, merge.row_count) if is_partial else None
    labels = model.labels.replace_rows(mode, None)
    restored.labels = replace(labels, merge=replace(merge, has_data=has_data))
    if preprocessing := model.preprocessing:
        pairs = (preprocessing.offset, 0), (preprocessing.spread, 1)
        restored.preprocessing = Preprocessing(
            *(
                scatter_rows(a, rows, merge.row_count, mode, fill) if a.shape[mode] > 1 else a
                for a, fill in pairs
            )
        )
    return restored


def suggest_merge(tensor: Tensor, model: CPModel) -> tuple[str, ...]:
    """Return a note if two modes of the data are the rows and columns of an image."""
    labels = model.labels
    if labels.merge or len(tensor.shape) < 3:
        return ()
    modes = _find_named_image_modes(labels) or _detect_image_modes(tensor, model)
    if not modes:
        return ()
    keys = tuple(labels.dims[k] or k for k in modes)
    return (
        "The data looks like images, and each component is only a row profile times a column "
        f"profile; for maps, try merge_modes={keys}, or --merge-modes {keys[0]},{keys[1]}.",
    )


def _find_named_image_modes(labels: Labels) -> tuple[int, ...]:
    names = [(dim or "").lower() for dim in labels.dims]
    # A directory of matrices, such as spectra, is read as sample x row x column.
    pairs = [] if "sample" in names else [pair for pair in _IMAGE_DIMS if pair <= set(names)]
    return tuple(sorted(map(names.index, pairs[0]))) if pairs else ()


def _detect_image_modes(tensor: Tensor, model: CPModel) -> tuple[int, ...]:
    """Return adjacent modes that are smooth and fit far better merged, judged on a sample."""
    array, shape, report = tensor.get_host_array(), tensor.shape, model.report
    if array is None or report is None or report.relative_error < _MIN_ERROR or model.loss.has_link:
        return ()
    names = drop_generated_names(model.labels.dims)
    ratios, sizes = {}, list(enumerate(shape))
    for modes in ((k, k + 1) for k in range(len(shape) - 1)):
        band_count = tensor.cell_count // (shape[modes[0]] * shape[modes[1]])
        if any(names[k] or shape[k] < _MIN_IMAGE_SIDE for k in modes):
            continue
        if 2 * model.rank + 2 > min(band_count, _SAMPLE_SHAPE[1]):
            continue
        if not _is_smooth(array[tuple(slice(None) if k in modes else n // 3 for k, n in sizes)]):
            continue
        rng, (pixel_count, sample_width) = np.random.default_rng(0), _SAMPLE_SHAPE
        coords = [
            rng.integers(n, size=(pixel_count, 1) if k in modes else sample_width) for k, n in sizes
        ]
        sample = to_double(array[tuple(coords)]) / tensor.norm
        terms = compute_hadamard([f[c] for f, c in zip(model.factors, coords, strict=True)])
        error = np.linalg.norm(terms @ (model.weights / tensor.norm) - sample)
        merged_error = abs(np.linalg.eigvalsh(compute_gram(sample))[: -model.rank].sum()) ** 0.5
        if merged_error < _MAX_ERROR_RATIO * error:
            ratios[modes] = merged_error / error
    return min(ratios, key=ratios.__getitem__, default=())


def _is_smooth(image: HostArray) -> bool:
    """Return whether adjacent pixels differ far less than distant ones, on a coarse grid."""
    row_step, column_step = len(image) // 10, len(image.T) // 10
    grid = image[:-1:row_step, :-1:column_step]
    limit = _MAX_NEIGHBOR_RATIO * abs(grid - grid[::-1, ::-1]).sum()
    neighbors = image[1::row_step, :-1:column_step], image[:-1:row_step, 1::column_step]
    return all(abs(pixels - grid).sum() < limit for pixels in neighbors)
