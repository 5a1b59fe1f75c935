"""The model file. Every stored key is written out here, so no rename changes the format."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyadic.constraints.base import Constraint, Fixed, Unsaved
from polyadic.constraints.fixed_columns import FixedColumns
from polyadic.constraints.orthogonal import Orthogonal
from polyadic.constraints.simplex import Simplex
from polyadic.constraints.smooth import Smooth
from polyadic.constraints.sparsity import L1, NonNegative
from polyadic.constraints.unimodal import Unimodal
from polyadic.io.archive import read_archive, write_archive
from polyadic.kernels.arrays import HostArray
from polyadic.losses.base import Loss, UnsavedLoss
from polyadic.losses.builtin import BUILTIN_LOSSES, Huber
from polyadic.model.cp_model import CPModel
from polyadic.model.labels import Labels
from polyadic.model.mode_merge import ModeMerge
from polyadic.model.preprocessing import Preprocessing
from polyadic.model.report import FitReport

type Arrays = dict[str, HostArray]

#: The class for each value of a stored constraint's "type".
_CONSTRAINT_CLASSES: dict[str, Any] = {
    "Fixed": Fixed,
    "FixedColumns": FixedColumns,
    "L1": L1,
    "NonNegative": NonNegative,
    "Orthogonal": Orthogonal,
    "Simplex": Simplex,
    "Smooth": Smooth,
    "Unimodal": Unimodal,
}
_CONSTRAINT_TYPES = {cls: name for name, cls in _CONSTRAINT_CLASSES.items()}


def load(path: str | os.PathLike[str]) -> Any:
    """Read the model or tracker that its ``save`` method wrote to ``path``.

    Raises
    ------
    ValueError
        If the file is damaged, or has a later format version.
    """
    arrays, metadata = read_archive(path)
    try:
        if metadata["kind"] == "tracker":
            from polyadic.io.checkpoint import load_tracker

            return load_tracker(arrays, metadata)
        if metadata["kind"] == "parafac2":
            from polyadic.parafac2.model import Parafac2Model

            stacked, modes = _unpack_model(arrays, metadata), tuple(metadata["input_modes"])
            return Parafac2Model(stacked, arrays["offsets"], modes)
        return _validate_model(_unpack_model(arrays, metadata))
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error} is missing or invalid") from error
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from error


def _validate_model(model: CPModel) -> CPModel:
    """Return ``model`` if the parts that its constructor does not check agree with its factors."""
    repr(model)  # This formats every field of the report.
    if (scaling := model.preprocessing) is not None:
        for array in (scaling.offset, scaling.spread):
            if (
                array.dtype.kind not in ("fc" if model.is_complex else "f")
                or np.broadcast_to(array, model.shape).ndim != array.ndim
            ):
                raise ValueError("its offset and spread do not match its factors")
    if merge := model.merge:
        shape = merge.unmerge_shape(model.shape)
        is_ascending = list(merge.modes) == sorted({*merge.modes} & {*range(len(shape))})
        if not is_ascending or merge.merge_shape(shape) != model.shape or min(shape) < 1:
            raise ValueError(f"its merged modes {merge.modes} do not match its factors")
    return model


def save_model(model: CPModel, path: str | os.PathLike[str]) -> None:
    """Write a host ``model`` with its labels, constraints, preprocessing and report."""
    write_archive(path, *_pack_model(model))


def save_parafac2_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a `Parafac2Model` as its stacked factors, and the first row of each sample."""
    arrays, metadata = _pack_model(model.stacked)
    metadata |= {"kind": "parafac2", "format_version": 2, "input_modes": model.input_modes}
    write_archive(path, arrays | {"offsets": model.offsets}, metadata)


def _pack_model(model: CPModel) -> tuple[Arrays, dict[str, Any]]:
    arrays = {"weights": model.weights} | {f"factor_{k}": f for k, f in enumerate(model.factors)}
    metadata: dict[str, Any] = {
        "kind": "model",
        "absent": model.absent,
        "constraints": pack_constraints(model.constraints, arrays),
        **_pack_labels(model.labels, arrays),
    }
    if report := model.report:
        arrays["history"] = report.history
        metadata["report"] = {
            "relative_error": report.relative_error,
            "stop_reason": report.stop_reason,
            "spare": report.spare,
            "degenerate": report.degenerate,
            "hidden": report.hidden,
            "unobserved": report.unobserved,
            "notes": report.notes,
        }
        # Release 0.1.0 refuses unknown keys in "report", but ignores them at the top level.
        metadata["start_count"] = int(report.start_count)
        metadata["matching_start_count"] = int(report.matching_start_count)
        metadata["explained_variance"] = report.explained_variance
        if report.deviance is not None:
            metadata |= {
                "deviance": report.deviance,
                "explained_deviance": report.explained_deviance,
            }
    if model.loss != "gaussian":
        metadata["loss"] = pack_loss(model.loss)
    if model.loss != "gaussian" or model.merge or model.is_complex:  # Release 0.1.0 must refuse it.
        metadata["format_version"] = 2
    if model.preprocessing:
        arrays |= {"offset": model.preprocessing.offset, "spread": model.preprocessing.spread}
    return arrays, metadata


def _pack_labels(labels: Labels, arrays: Arrays, prefix: str = "") -> dict[str, Any]:
    """Return the JSON fields of ``labels``, and add their arrays to ``arrays``."""
    for mode, (rows, variables) in enumerate(zip(labels.coords, labels.metadata, strict=True)):
        arrays |= {} if rows is None else {f"{prefix}labels_{mode}": rows}
        arrays |= {f"{prefix}variable_{mode}_{k}": v for k, v in enumerate(variables.values())}
    record: dict[str, Any] = {
        "dims": labels.dims,
        "time_zones": labels.time_zones,
        "variables": [list(variables) for variables in labels.metadata],
    }
    if merge := labels.merge:
        record["merge"] = {"modes": merge.modes, "shape": merge.shape, "attrs": merge.attrs}
        record["merge"] |= _pack_labels(merge.labels, arrays, "merge_")
        arrays |= {} if merge.has_data is None else {"merge_has_data": merge.has_data}
    return record


def _unpack_labels(record: Mapping[str, Any], arrays: Arrays, prefix: str = "") -> Labels:
    coords = tuple(arrays.get(f"{prefix}labels_{mode}") for mode in range(len(record["dims"])))
    variables = tuple(
        {name: arrays[f"{prefix}variable_{mode}_{k}"] for k, name in enumerate(names)}
        for mode, names in enumerate(record.get("variables", ()))
    )
    if merge := record.get("merge"):
        modes, shape = tuple(merge["modes"]), tuple(merge["shape"])
        labels = _unpack_labels(merge, arrays, "merge_")
        merge = ModeMerge(modes, shape, labels, merge["attrs"], arrays.get("merge_has_data"))
    return Labels(tuple(record["dims"]), coords, record.get("time_zones", ()), variables, merge)


def pack_loss(loss: Loss) -> dict[str, Any]:
    """Return a loss as a JSON record. A user-defined loss is code, so only its name is stored."""
    if type(loss) not in BUILTIN_LOSSES.values():
        return {"type": "unsaved", "name": loss.name, "has_link": loss.has_link}
    return {"type": loss.name} | ({"threshold": loss.threshold} if isinstance(loss, Huber) else {})


def unpack_loss(record: Mapping[str, Any]) -> Loss:
    """Invert `pack_loss`."""
    if record["type"] == "unsaved":
        return UnsavedLoss(record["name"], record["has_link"])
    return Huber(record["threshold"]) if "threshold" in record else BUILTIN_LOSSES[record["type"]]()


def pack_constraints(by_mode: Sequence[Sequence[Constraint]], arrays: Arrays) -> list[Any]:
    """Return each mode's constraints as JSON records, and add `Fixed` matrices to ``arrays``.

    A user-defined constraint is code, so only its name is stored.
    """

    def pack_constraint(mode: int, constraint: Any) -> dict[str, Any]:
        match stored_type := _CONSTRAINT_TYPES.get(type(constraint)):
            case None:
                is_unsaved = isinstance(constraint, Unsaved)
                name = constraint.name if is_unsaved else type(constraint).__name__
                return {"type": "Unsaved", "name": name}
            case "L1" | "Smooth":
                return {"type": stored_type, "strength": float(constraint.strength)}
            case "Fixed" | "FixedColumns":
                arrays[f"fixed_{mode}"] = np.asarray(constraint.matrix)
        return {"type": stored_type}

    return [[pack_constraint(k, item) for item in items] for k, items in enumerate(by_mode)]


def unpack_constraints(
    records: Sequence[Any], arrays: Mapping[str, HostArray]
) -> tuple[tuple[Constraint, ...], ...]:
    """Invert `pack_constraints`."""

    def unpack_constraint(mode: int, record: Mapping[str, Any]) -> Any:
        match record["type"]:
            case "Unsaved":
                return Unsaved(record["name"])
            case "L1" | "Smooth":
                return _CONSTRAINT_CLASSES[record["type"]](record["strength"])
            case "Fixed" | "FixedColumns":
                return _CONSTRAINT_CLASSES[record["type"]](arrays[f"fixed_{mode}"])
        return _CONSTRAINT_CLASSES[record["type"]]()

    return tuple(tuple(unpack_constraint(k, r) for r in items) for k, items in enumerate(records))


def _unpack_model(arrays: Arrays, metadata: Mapping[str, Any]) -> CPModel:
    modes = range(len(metadata["dims"]))
    model = CPModel(
        arrays["weights"],
        [arrays[f"factor_{mode}"] for mode in modes],
        labels=_unpack_labels(metadata, arrays),
        constraints=unpack_constraints(metadata["constraints"], arrays),
        absent=metadata["absent"],
        loss=unpack_loss(metadata.get("loss", {"type": "gaussian"})),
    )
    if "offset" in arrays:
        model.preprocessing = Preprocessing(offset=arrays["offset"], spread=arrays["spread"])
    if report := metadata.get("report"):
        model.report = FitReport(
            relative_error=report["relative_error"],
            stop_reason=report["stop_reason"],
            history=arrays["history"],
            spare=tuple(report.get("spare", ())),
            degenerate=tuple(map(tuple, report.get("degenerate", ()))),
            hidden=tuple(report.get("hidden", ())),
            unobserved=tuple(map(tuple, report.get("unobserved", ()))),
            notes=tuple(report.get("notes", ())),
            start_count=metadata.get("start_count", 1),
            matching_start_count=metadata.get("matching_start_count", 1),
            explained_variance=tuple(metadata.get("explained_variance", ())),
            deviance=metadata.get("deviance"),
            explained_deviance=metadata.get("explained_deviance"),
        )
    return model
