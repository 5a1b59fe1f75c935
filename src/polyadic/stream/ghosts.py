"""Ghosts in a background model: the images of objects that it has learned, and that have left."""

from itertools import product

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.stream.layout import SliceLayout

#: A mode of up to this length holds colour channels.
MAX_CHANNEL_COUNT = 4
#: The frame has at most this fraction of the model's contrast along a ghost's outline. Tuned on
#: slow squares planted on vtest.avi.
_MAX_CONTRAST_RATIO = 0.7


def find_pixel_modes(shape: tuple[int, ...]) -> list[int]:
    """Return the modes of a frame other than that of its colour channels."""
    channel_mode = int(np.argmin(shape[::-1]))
    is_colour = len(shape) == 3 and min(shape) <= MAX_CHANNEL_COUNT
    return [k for k in range(len(shape)) if not is_colour or k != 2 - channel_mode]


def is_merged_image(layout: SliceLayout) -> bool:
    """Return whether the slices are grey or colour images whose modes are all merged."""
    return len(layout.shape) == 1 and len(find_pixel_modes(layout.unmerged.shape)) == 2


def find_ghost_cells(
    shape: tuple[int, ...], frame: HostArray, model: HostArray, mask: HostArray, is_old: HostArray
) -> HostArray:
    """Return the cells of the regions of ``mask`` whose outline is in ``model``, not ``frame``.

    All arrays are flat images of ``shape``. Most of the outline of a region must be ``is_old``.
    A region has residuals of one sign, which separates an object from its own ghost.
    """
    from scipy import ndimage

    pixel_modes, strides = find_pixel_modes(shape), np.cumprod([1, *shape[:0:-1]])[::-1]
    cells = np.flatnonzero(mask)
    is_brighter, indices = frame[cells] > model[cells], np.unravel_index(cells, shape)
    # Each channel and sign is one plane of a stack, within which regions are 4-connected.
    channels = [k for k in range(len(shape)) if k not in pixel_modes]
    planes = is_brighter + 2 * sum(indices[k] for k in channels)
    regions, count = np.zeros(len(cells), np.int64), 0
    for plane in np.flatnonzero(np.bincount(planes)):
        image, in_plane = np.zeros([shape[k] for k in pixel_modes], bool), planes == plane
        image[pixels := tuple(indices[k][in_plane] for k in pixel_modes)] = True
        labels, label_count = ndimage.label(image)
        regions[in_plane], count = labels[pixels] + count, count + label_count
    sums = np.zeros((3, count + 1))
    for mode, step in product(pixel_modes, (-1, 1)):
        is_inside = indices[mode] != (0 if step < 0 else shape[mode] - 1)
        neighbours = cells + step * strides[mode] * is_inside
        is_edge = ~mask[neighbours]
        inner, outer = cells[is_edge], neighbours[is_edge]
        terms = 2 * is_old[inner] - 1, *(abs(a[inner] - a[outer]) for a in (frame, model))
        sums += [np.bincount(regions[is_edge], term, count + 1) for term in terms]
    age_votes, in_frame, in_model = sums
    is_ghost = (age_votes > 0) & (in_frame < _MAX_CONTRAST_RATIO * in_model)
    return np.asarray(cells[is_ghost[regions]])
