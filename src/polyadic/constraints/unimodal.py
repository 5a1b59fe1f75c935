"""Columns with one peak."""

from dataclasses import dataclass

import numpy as np

from polyadic.constraints.base import Constraint
from polyadic.constraints.proximal import run_admm
from polyadic.kernels.arrays import HostArray


@dataclass(frozen=True)
class Unimodal(Constraint):
    """Make each column rise to one peak and then fall, by ADMM with isotonic regression.

    References
    ----------
    Stout (2008), "Unimodal regression via prefix isotonic regression".
    """

    is_columnwise = True

    def update(self, gram: HostArray, rhs: HostArray, previous: HostArray) -> HostArray:
        return run_admm(gram, rhs, previous, lambda x, _: project_unimodal(x), is_columnwise=True)


def project_unimodal(factor: HostArray) -> HostArray:
    """Project each column onto the sequences with one peak."""
    from polyadic.constraints.kernels.isotonic import project_unimodal_rows

    return project_unimodal_rows(np.ascontiguousarray(factor.T)).T
