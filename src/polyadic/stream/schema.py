"""The checkpoint schema: each saved field declares its key, so renaming code changes no file."""

from dataclasses import fields, is_dataclass
from typing import Annotated, Any, get_args, get_origin

import numpy as np

from polyadic.model.labels import Labels
from polyadic.stream.arrays import GrowableArray
from polyadic.tensors.coo import SparseTensor

#: Nested dicts and lists whose leaves are arrays or JSON scalars.
type ArrayTree = dict[str, Any]


class Saved(str):
    """The checkpoint key of a dataclass field, declared as ``Annotated[int, Saved("key")]``.

    Adding, removing or changing a key needs a new format version and a migration.
    """


class RowList(list[np.ndarray]):
    """Vectors of one length that are replaced one by one, and saved as one matrix."""


def encode_record(value: Any) -> Any:
    """Return the `ArrayTree` of the saved fields of ``value``."""
    match value:
        case np.generic():
            return value.item()
        case int() | float() | str():
            return value
        case RowList():
            return np.array(value)
        case list() | tuple():
            return [encode_record(item) for item in value]
        case GrowableArray():
            return value.array
        case SparseTensor():
            return {"coords": value.coords, "values": value.values, "shape": list(value.shape)}
        case Labels():
            return {"dims": [*value.dims], "rows": [*value.coords], "zones": [*value.time_zones]}
    saved = _get_saved_fields(value)
    return {key: encode_record(getattr(value, name)) for key, (name, _) in saved.items()} or value


def decode_record(annotation: Any, node: Any, **unsaved_fields: Any) -> Any:
    """Invert `encode_record`. Of a union, the class whose keys match ``node`` is chosen."""
    candidates = get_args(annotation) or (annotation,)
    match node:
        case list():
            return get_origin(annotation)(decode_record(candidates[0], item) for item in node)
        case np.ndarray() if RowList in candidates:
            return RowList(row.copy() for row in node)
        case np.ndarray() if GrowableArray in candidates:
            return GrowableArray(node)
        case {"coords": coords, "values": values, "shape": shape}:
            return SparseTensor(coords, values, shape)
        case {"dims": dims, "rows": rows, "zones": zones}:
            return Labels(tuple(dims), tuple(rows), tuple(zones))
        case dict():
            for candidate in candidates:
                if (saved := _get_saved_fields(candidate)).keys() == node.keys():
                    values = {name: decode_record(t, node[key]) for key, (name, t) in saved.items()}
                    return candidate(**values, **unsaved_fields)
            raise KeyError(f"a record with the keys {sorted(node)}")
    return node


def _get_saved_fields(record: Any) -> dict[str, tuple[str, Any]]:
    """Return the name and type of each saved field of a dataclass, by key."""
    declared = fields(record) if is_dataclass(record) else ()
    annotated = {f.name: get_args(f.type) for f in declared if get_origin(f.type) is Annotated}
    return {str(key): (name, annotation) for name, (annotation, key) in annotated.items()}
