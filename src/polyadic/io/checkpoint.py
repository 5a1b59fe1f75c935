"""Saving and loading trackers. `polyadic.stream.schema` defines the keys of their state."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

import polyadic
from polyadic.constraints.base import Fixed
from polyadic.constraints.composition import get_builtin_constraints
from polyadic.io.archive import write_archive
from polyadic.io.migration import migrate_version_1
from polyadic.io.serialization import Arrays, pack_constraints, unpack_constraints
from polyadic.model.labels import Labels
from polyadic.stream.schema import decode_record, encode_record
from polyadic.stream.tracker import Tracker

#: The only key of a JSON object that refers to an array of the file.
_ARRAY_KEY = "polyadic.array"


def save_tracker(tracker: Tracker, path: str | os.PathLike[str]) -> None:
    """Write the options, the state and ``metadata`` to one file, atomically."""
    arrays: Arrays = {}

    def store_array(value: Any) -> dict[str, str]:
        if not isinstance(value, np.ndarray):
            raise TypeError(f"a tracker's metadata must hold only JSON values or arrays: {value!r}")
        arrays[name := f"array_{len(arrays)}"] = value
        return {_ARRAY_KEY: name}

    options = {field.name: getattr(tracker, field.name) for field in fields(tracker)}
    options["rank"] = tracker._requested_rank
    if options.get("constraints"):
        options["constraints"] = _pack_option(options["constraints"], arrays)
    meta = {"format_version": 2, "kind": "tracker", "method": type(tracker).__name__}
    content = {"options": options, "metadata": tracker.metadata, "state": tracker._to_arrays()}
    write_archive(path, arrays, meta | json.loads(json.dumps(content, default=store_array)))


def load_tracker(arrays: Arrays, meta: Mapping[str, Any]) -> Tracker:
    """Invert `save_tracker`, for a checkpoint of any format version."""
    tracker_class = getattr(polyadic, meta["method"], None)
    if not (isinstance(tracker_class, type) and issubclass(tracker_class, Tracker)):
        raise ValueError(f"the checkpoint is of an unknown tracker, {meta['method']!r}")

    def load_array(node: dict[str, Any]) -> Any:
        return arrays[node[_ARRAY_KEY]] if node.keys() == {_ARRAY_KEY} else node

    meta = json.loads(json.dumps(meta), object_hook=load_array)
    if (options := meta["options"]).get("constraints"):
        options["constraints"] = _unpack_option(arrays, *options["constraints"])
    tracker, state = tracker_class(**options), meta["state"]
    tracker.metadata = meta["metadata"]
    tracker._load_arrays(migrate_version_1(state, arrays) if meta["format_version"] == 1 else state)
    return tracker


def _pack_option(constraints: Any, arrays: Arrays) -> Any:
    """Return the keys of ``constraints`` if it is a dict, its records, and any `Fixed` labels."""
    values = (
        constraints.values() if (is_dict := isinstance(constraints, Mapping)) else [constraints]
    )
    lists = [v if isinstance(v, list | tuple) else [] if v is None else [v] for v in values]
    for constraint_class in {type(constraint) for items in lists for constraint in items}:
        if constraint_class not in get_builtin_constraints().values():
            raise ValueError(
                f"the constraint {constraint_class.__name__} is code, which a checkpoint cannot "
                "hold; save tracker.model instead"
            )
    fixed_labels = [
        encode_record(c.labels) for items in lists for c in items if isinstance(c, Fixed)
    ]
    modes = [key if isinstance(key, str) else int(key) for key in constraints] if is_dict else None
    return modes, pack_constraints(lists, arrays), fixed_labels


def _unpack_option(arrays: Arrays, modes: Any, records: Any, fixed_labels: Any = ()) -> Any:
    lists = unpack_constraints(records, arrays)
    fixed = [c for items in lists for c in items if isinstance(c, Fixed)]
    for constraint, labels in zip(fixed, fixed_labels, strict=False):
        constraint.labels = decode_record(Labels, labels)
    return lists[0] if modes is None else dict(zip(modes, lists, strict=True))
