"""Tests of each component against each metadata variable."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from polyadic.kernels.arrays import HostArray
from polyadic.model.cp_model import CPModel
from polyadic.model.label_arrays import find_present_values

#: With fewer rows, no rank test can reach a significance of 0.05.
_MIN_ROWS = 5
#: Text with more distinct values than this, or than half the rows, is an identifier.
_MAX_GROUPS = 100


def compute_associations(model: CPModel) -> Any:
    """Test how each component relates to each metadata variable of a model.

    Groups are compared by the Kruskal-Wallis test, whose effect is ``epsilon^2 = H / (n - 1)``.
    Numbers and dates get Spearman's rank correlation. Rows where a variable is missing are left
    out, and so is a variable that is constant or an identifier. The rows must be independent.

    Returns
    -------
    pandas.DataFrame
        The columns ``mode``, ``variable``, ``component``, ``test``, ``count``, ``effect``,
        ``p_value`` and ``adjusted_p_value``, which controls the false discovery rate over the
        whole table.

    References
    ----------
    Benjamini and Hochberg (1995), "Controlling the false discovery rate".
    """
    import pandas
    from scipy.stats import false_discovery_control

    model = CPModel.of(model).to_host()
    if model.is_complex:
        raise TypeError("rank tests need real scores, but the model's factors are complex")
    rows = [
        (model.labels.get_mode_name(mode), name, *row)
        for mode, variables in enumerate(model.labels.metadata)
        for name, values in variables.items()
        for row in _test_variable(model.factors[mode], values)
    ]
    names = ["mode", "variable", "component", "test", "count", "effect", "p_value"]
    table = pandas.DataFrame(rows, columns=names)
    return table.assign(adjusted_p_value=false_discovery_control([row[-1] for row in rows]))


def _test_variable(factor: HostArray, values: HostArray) -> Iterator[tuple[Any, ...]]:
    from scipy import stats

    is_present, is_categorical = find_present_values(values), values.dtype.kind in "Ub"
    levels, codes = np.unique(values[is_present], return_inverse=True)
    count = len(codes)
    if (
        count < _MIN_ROWS
        or len(levels) < 2
        or (is_categorical and len(levels) > min(count / 2, _MAX_GROUPS))
    ):
        return
    for component, scores in enumerate(factor[is_present].T):
        if not np.ptp(scores):
            continue
        if is_categorical:
            statistic, p_value = stats.kruskal(*(scores[codes == k] for k in range(len(levels))))
            yield component, "Kruskal-Wallis", count, statistic / (count - 1), p_value
        else:
            effect, p_value = stats.spearmanr(codes, scores)
            # The t approximation gives 0 for a perfect order, which 2 permutations in n! have.
            yield (
                component,
                "Spearman",
                count,
                effect,
                max(p_value, 2 / math.factorial(min(count, 170))),
            )
