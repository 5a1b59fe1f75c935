"""Resolution of the ``constraints`` argument into one update per mode."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyadic.constraints.base import Constraint, Fixed, Unconstrained, compute_column_scales
from polyadic.constraints.fixed_columns import FixedColumns
from polyadic.constraints.orthogonal import Orthogonal, solve_procrustes
from polyadic.constraints.proximal import Proximal, run_admm
from polyadic.constraints.simplex import Simplex
from polyadic.constraints.smooth import Smooth
from polyadic.constraints.sparsity import L1, NonNegative, Shrinkage
from polyadic.constraints.unimodal import Unimodal, project_unimodal
from polyadic.kernels.arrays import Array, HostArray
from polyadic.model.labels import Labels

type ModeConstraints = tuple[tuple[Constraint, ...], ...]
#: Any constraints from one of these sets can hold together on one mode.
_COMPATIBLE_TYPES = (
    {NonNegative, L1, Smooth, Unimodal},
    {Orthogonal, Smooth},
    {Proximal, Smooth},
    {Simplex, NonNegative, Smooth},
)


def get_builtin_constraints() -> dict[str, type[Constraint]]:
    """Return the constraints that a saved file can hold, by name."""
    kinds = NonNegative, L1, Smooth, Unimodal, Orthogonal, Simplex, Fixed
    return {kind.__name__: kind for kind in kinds}


def resolve_constraints(constraints: Any, labels: Labels) -> ModeConstraints:
    """Return each mode's constraints, from those for every mode or a dict from mode to them.

    The rows of a fixed factor are put in the order of ``labels``.
    """
    order = len(labels.dims)
    if not isinstance(constraints, Mapping):
        constraints = dict.fromkeys(range(order), constraints)
    result: list[tuple[Constraint, ...]] = [()] * order
    for key, value in constraints.items():
        is_all = key == "all" and key not in labels.dims
        for mode in range(order) if is_all else [labels.get_mode_index(key)]:
            items = _to_sequence(value)
            result[mode] += tuple(c.bind_labels(labels, mode) if c.sets_order else c for c in items)
    return tuple(result)


def combine_constraints(constraints: Sequence[Constraint]) -> Constraint:
    """Return the one update that satisfies all of a mode's constraints."""
    if len(constraints) < 2:
        return constraints[0] if constraints else Unconstrained()
    for known in (c for c in constraints if isinstance(c, FixedColumns)):
        free = combine_constraints([c for c in constraints if c is not known])
        if free.is_columnwise and free.scale_free:
            return known.bind_constraint(free)
    by_type = {type(constraint): constraint for constraint in constraints}
    if len(by_type) == len(constraints):
        if by_type.keys() == {Fixed, NonNegative}:
            matrix = by_type[Fixed].matrix
            if np.isrealobj(matrix) and matrix.min() >= 0:
                return by_type[Fixed]
        if by_type.keys() == {Simplex, NonNegative}:
            return by_type[Simplex]
        if any(by_type.keys() <= types for types in _COMPATIBLE_TYPES):
            return CombinedConstraint(by_type)
    raise ValueError(
        f"{' and '.join(type(c).__name__ for c in constraints)} cannot hold together on one mode: "
        "NonNegative, L1, Smooth and Unimodal combine freely, once each; Orthogonal, Proximal "
        "or Simplex with Smooth; and Simplex with NonNegative"
    )


def describe_compiled_update(constraint: Constraint) -> tuple[float, Smooth | None] | None:
    """Return the lower bound and the smoothness penalty, if they are all that ``constraint`` is."""
    if constraint.hals_floor is not None:
        return constraint.hals_floor, None
    if type(constraint) is Smooth:
        return -math.inf, constraint
    parts = constraint.parts if type(constraint) is CombinedConstraint else {}
    return (0.0, parts[Smooth]) if parts.keys() == {NonNegative, Smooth} else None


class CombinedConstraint(Constraint):
    """Several compatible constraints on one mode, by type."""

    def __init__(self, parts: Mapping[Any, Any]) -> None:
        self.parts = parts
        for capability in ("scale_free", "sign_free", "on_device", "is_columnwise"):
            setattr(self, capability, all(getattr(part, capability) for part in parts.values()))
        strength = parts[L1].strength if L1 in parts else 0.0
        self._shrinkage = Shrinkage(strength, 0.0 if NonNegative in parts else -math.inf)

    def update(self, gram: Array, rhs: Array, previous: Array) -> Array:
        smooth, is_unimodal = self.parts.get(Smooth), Unimodal in self.parts
        if Orthogonal in self.parts:
            return solve_procrustes(gram, rhs, previous, smooth)
        if proximal := self.parts.get(Proximal):
            return run_admm(gram, rhs, previous, lambda target, _: proximal.project(target), smooth)
        if simplex := self.parts.get(Simplex):
            identity = np.eye(rhs.shape[1])
            return run_admm(gram, rhs, previous, lambda x, _: simplex.solve(identity, x), smooth)
        if not (smooth or is_unimodal):
            return self._shrinkage.update(gram, rhs, previous)
        thresholds = self._shrinkage.compute_thresholds(previous)
        if smooth and NonNegative in self.parts and not is_unimodal:
            return smooth.update_nonnegative(
                gram, rhs - thresholds * compute_column_scales(gram), previous
            )

        def project(target: HostArray, step_length: float) -> HostArray:
            # Thresholding is monotonic, so a unimodal column stays unimodal.
            target = project_unimodal(target) if is_unimodal else target
            return self._shrinkage.apply_thresholds(target, thresholds * step_length)

        return run_admm(gram, rhs, previous, project, smooth, is_columnwise=True)

    def penalty(self, factor: Array) -> Array:
        return sum(part.penalty(factor) for part in self.parts.values())

    def check(self, size: int, rank: int) -> None:
        for part in self.parts.values():
            part.check(size, rank)


def _to_sequence(value: Any) -> Sequence[Constraint]:
    items = () if value is None else value if isinstance(value, list | tuple) else (value,)
    for item in items:
        if not isinstance(item, Constraint):
            hint = f"; write {item.__name__}()" if isinstance(item, type) else ""
            raise TypeError(
                "constraints must be a constraint such as NonNegative(), a list of them for every "
                f"mode, or a dict from mode to either, but it holds {item!r}{hint}"
            )
    return items
