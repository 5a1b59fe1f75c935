"""The constraints that a stream supports, and the model that reports them."""

from typing import Any

import numpy as np

from polyadic.batch.problem import validate_complex_constraints
from polyadic.constraints.composition import (
    ModeConstraints,
    combine_constraints,
    resolve_constraints,
)
from polyadic.kernels.arrays import HostArray
from polyadic.kernels.solve import normalize_columns
from polyadic.model.cp_model import CPModel
from polyadic.stream.layout import SliceLayout


def validate_constraints(
    given: Any, layout: SliceLayout, rank: int | str, grow: bool
) -> ModeConstraints:
    """Return each mode's constraints, time first, or refuse those that a stream cannot satisfy."""
    resolved = resolve_constraints(given, labels := layout.get_block_labels())
    others = [tuple(c.bind_labels(labels, k) for c in items) for k, items in enumerate(resolved)]
    for mode, items in enumerate(others if layout.is_complex else ()):
        validate_complex_constraints(items, labels.get_mode_name(mode))
    time = others.pop(layout.time_mode)
    if time and combine_constraints(time).hals_floor != 0:
        raise ValueError(
            "a tracker scores each slice on arrival, so its time mode takes no constraint but "
            "NonNegative; give the others by mode, as in constraints={1: Smooth()}"
        )
    for mode, constraint in enumerate(map(combine_constraints, others)):
        if constraint.sets_order and (grow or isinstance(rank, str)):
            raise ValueError("Fixed determines the rows and the rank; remove grow=True or 'auto'")
        try:
            if isinstance(rank, int):
                constraint.check(layout.shape[mode], rank)
        except ValueError as error:
            raise ValueError(f"{layout.labels.get_mode_name(mode)} of a slice: {error}") from None
    return (time, *others)


def build_model(
    factors: list[HostArray],
    layout: SliceLayout,
    times: HostArray | None,
    constraints: ModeConstraints,
    absent: str,
) -> CPModel:
    """Return time-first ``factors`` as a model in the caller's mode order and units."""
    weights, normalized = np.full(factors[0].shape[1], layout.scale), []
    for factor, constraint in zip(factors, map(combine_constraints, constraints), strict=True):
        factor, norms = normalize_columns(factor)
        weights, factor = weights * norms, np.ascontiguousarray(factor, layout.dtype)
        if constraint.is_fixed:
            norms = np.linalg.norm(constraint.matrix.astype(layout.compute_dtype), axis=0)
            weights, factor = weights / np.where(norms > 0, norms, 1), constraint.matrix.copy()
        normalized.append(factor)
    return CPModel(
        weights.astype(np.finfo(layout.dtype).dtype),
        layout.to_block_order(normalized),
        labels=layout.get_block_labels(times),
        constraints=layout.to_block_order(list(constraints)),
        absent=absent,
    )
