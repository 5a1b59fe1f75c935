"""The migration of checkpoints from format version 1, which stored class and field names."""

from typing import Any

import numpy as np

#: For each class of version 1, the fields that have another key in version 2.
_RENAMED_FIELDS = {
    "Layout": {"unit": "scale"},
    "Labels": {"coords": "rows"},
    "Waiting": {
        "parts": "batches",
        "places": "indices",
        "informative": "nonblank_count",
        "count": "slice_count",
    },
    "Run": {"monitor": "detector", "log": "history", "unseen": "unobserved_rows"},
    "Monitor": {"numbers": "parameters", "due": "refit_count"},
    "Log": {"figures": "statistics"},
    "Sums": {"sums": "rhs", "late": "late_rows"},
    "LateRows": {"rows": "indices", "missed": "earlier_gram"},
    "SubspaceState": {"recent": "ring", "taken": "position"},
    "Compressed": {
        "memory": "summary",
        "ledger": "coefficients",
        "root": "gram_root",
        "pool": "reservoir",
        "gains": "outlier_weights",
        "merged": "merged_count",
        "due": "refit_count",
        "unusual": "alert_count",
        "untouched": "is_initial",
    },
    "DenseMemory": {
        "width": "basis_size",
        "count": "buffered_count",
        "holes": "missing_mask",
        "young": "new_cell_mask",
    },
    "SparseMemory": {"width": "basis_size", "count": "buffered_count"},
    "Ledger": {"coefficients": "rows"},
    "Refitter": {
        "lowest": "lowest_error",
        "pause": "backoff",
        "wait": "countdown",
        "calm": "is_converged",
    },
}


def migrate_version_1(state: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the ``state`` of a version-1 checkpoint as the tree of version 2."""
    layout, warmup, tracker = _convert_node(
        [state["_known"], state["_waiting"], state["_run"]], arrays
    )
    if layout:
        layout["time_zone"], layout["labels"]["zones"] = None, []
    if tracker is None:
        return {"layout": layout, "warmup": warmup}
    history, algorithm = tracker["history"], tracker.pop("state")
    del history["start"], history["stop"]  # The rows were saved without spare capacity.
    history["slice_count"], factors = state["slices"], algorithm.pop("factors")
    if "stack" in algorithm.get("summary", ()):
        algorithm["summary"].setdefault("sketches", None)
    if len(algorithm.get("unstructured", ())) == 2:  # The published SDT has no ring of slices.
        algorithm["unstructured"].append(np.zeros((0, 0)))
    return {"layout": layout, "tracker": tracker, "factors": factors, "algorithm": algorithm}


def _convert_node(node: Any, arrays: dict[str, Any]) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"tuple": items} | (list() as items):
            return [_convert_node(item, arrays) for item in items]
        case {"class": "Rows" | "Times", "fields": {"store": rows} | {"rows": rows}}:
            return _convert_node(rows, arrays)
        case {"class": name, "fields": fields}:
            keys = _RENAMED_FIELDS.get(name, {})
            return {keys.get(key, key): _convert_node(item, arrays) for key, item in fields.items()}
    return node
