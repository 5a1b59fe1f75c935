"""Processing of a scene in overlapping tiles, which are blended linearly."""

from collections.abc import Callable
from itertools import pairwise, product
from math import ceil, isqrt

import numpy as np

from polyadic.denoising.scene import Scene
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.threads import get_thread_count, map_ordered, single_blas_thread
from polyadic.progress import open_progress_bar

type Span = tuple[int, int]

OVERLAP = 12
#: The cells processed at one time: a whole scene if it has no more, or else two tiles.
MAX_CELLS_IN_FLIGHT = 6_500_000
#: The fewest and most pixels in a full tile, whatever the number of bands.
TILE_PIXELS = (64**2, 256**2)


def map_tiles[Summary](
    source: Scene,
    target: Scene,
    process_tile: Callable[[HostArray], tuple[HostArray, Summary]],
    *,
    progress: bool,
) -> list[Summary]:
    """Write the array that ``process_tile`` returns for every tile, and return its summaries.

    Each cell of ``target`` is written once and never read. Only ``process_tile`` is concurrent.
    """
    height, width, _ = source.shape
    windows, concurrency = _plan_tiles(*source.shape)
    tiles = (source.read(slice(*rows), slice(*columns)) for rows, columns in windows)
    top_margins: dict[int, HostArray] = {}
    left_margin, summaries = np.empty(0), []
    with open_progress_bar("Denoising", len(windows), show=progress) as advance, single_blas_thread:
        results = map_ordered(process_tile, tiles, min(concurrency, get_thread_count()))
        for ((top, bottom), (left, right)), (tile, summary) in zip(windows, results, strict=True):
            if left:
                _blend_overlap(tile.swapaxes(0, 1), left_margin.swapaxes(0, 1))
            if right < width:
                tile, left_margin = tile[:, :-OVERLAP], tile[:, -OVERLAP:].copy()
            if top:
                _blend_overlap(tile, top_margins.pop(left))
            if bottom < height:
                tile, top_margins[left] = tile[:-OVERLAP], tile[-OVERLAP:].copy()
            target.write(slice(top, top + len(tile)), slice(left, left + tile.shape[1]), tile)
            summaries.append(summary)
            advance("tiles")
    return summaries


def _plan_tiles(height: int, width: int, bands: int) -> tuple[list[tuple[Span, Span]], int]:
    """Return each tile's rows and columns, in reading order, and how many fit in memory at once."""
    if height * width <= min(MAX_CELLS_IN_FLIGHT // bands, 2 * TILE_PIXELS[1]):
        return [((0, height), (0, width))], 1
    pixels = int(np.clip(MAX_CELLS_IN_FLIGHT // 2 // bands, *TILE_PIXELS))
    row_spans = _split_with_overlap(height, max(isqrt(pixels), pixels // width))
    column_spans = _split_with_overlap(width, max(isqrt(pixels), pixels // height))
    windows = list(product(row_spans, column_spans))
    return windows, 2 if len(windows) > 1 and 2 * pixels * bands <= MAX_CELLS_IN_FLIGHT else 1


def _split_with_overlap(length: int, max_length: int) -> list[Span]:
    """Cover a length with equal spans that overlap."""
    count = max(1, ceil((length - OVERLAP) / (max_length - OVERLAP)))
    starts = [(length - OVERLAP) * k // count for k in range(count + 1)]
    return [(start, end + OVERLAP) for start, end in pairwise(starts)]


def _blend_overlap(tile: HostArray, margin: HostArray) -> None:
    """Make the first rows of ``tile`` a ramp from ``margin``; equal values stay exact."""
    overlap = tile[:OVERLAP]
    weights = np.linspace(1, 0, OVERLAP + 2)[1:-1, None, None]
    blended = overlap + weights * (margin - overlap)
    overlap[:] = np.where(np.isnan(blended), np.fmax(overlap, margin), blended)
