"""The options of a tracker, and its transitions from the warm-up to a model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from polyadic import checks
from polyadic.batch.execution_plan import MAX_COMPILED_WORK
from polyadic.stream.algorithm import TrackingAlgorithm
from polyadic.stream.anomaly import ALERT_THRESHOLD
from polyadic.stream.arrays import has_missing_cells, scale_slices
from polyadic.stream.constraints import validate_constraints
from polyadic.stream.kernels.slices import STATISTIC_COUNT
from polyadic.stream.layout import SliceLayout
from polyadic.stream.merged_layout import MergedLayout
from polyadic.stream.monitor import Monitor, Observation
from polyadic.stream.schema import ArrayTree, decode_record, encode_record
from polyadic.stream.scoring import SliceFactors, SliceFit
from polyadic.stream.season import MAX_PERIOD, SeasonalModel
from polyadic.stream.sentinels import SentinelFilter, mask_initial_sentinels
from polyadic.stream.state import TrackerState
from polyadic.stream.step import Step
from polyadic.stream.validation import SliceBatch, SliceValidator
from polyadic.stream.warmup import WarmupBuffer, import_initial_factors

#: The rank for which ``rank="auto"`` sizes the warm-up and estimates memory.
_ASSUMED_RANK = 8
#: The peak bytes per cell of a dense warm-up: its buffer, one contiguous copy and workspace.
_WARMUP_BYTES_PER_CELL = 24
#: The compiled sweep makes two padded copies of a warm-up of up to this many cells.
_MAX_PADDED_CELLS = MAX_COMPILED_WORK // 4
#: Missing cells raise the peak by up to this factor, measured at 10% and 80% missing.
_MISSING_MEMORY_FACTOR = 2
#: What to do instead of giving a tracker these options of `polyadic.cp`.
_REMEDIES = {
    "loss": "it fits least squares, so use StreamingCP(loss=...)",
    "cell_weights": "mark excluded cells with NaN, or fit the slices with cp(cell_weights=...)",
}


@dataclass(eq=False, repr=False)
class TrackerBase(ABC):
    """The part of `Tracker` that creates and replaces its state. `Tracker` documents the fields."""

    rank: int | str
    _: KW_ONLY
    time_axis: int | str = 0
    forgetting: float = 1.0
    period: int | str | None = "auto"
    order: int | None = None
    warmup: int | None = None
    keep_history: bool = True
    absent: str = "zero"
    merge_modes: Sequence[int | str] | None = None
    seed: int = 0

    def __new__(cls, *_: Any, **options: Any) -> Self:
        for name, remedy in _REMEDIES.items():
            if name in options and not hasattr(cls, name):
                raise TypeError(f"{cls.__name__} has no option {name!r}; {remedy}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if not (isinstance(self.rank, str) and self.rank == "auto"):
            self.rank = checks.validate_integer("rank", self.rank, 1, checks.MAX_RANK)
        if not isinstance(self.time_axis, str):
            limit = checks.MAX_ORDER
            self.time_axis = checks.validate_integer("time_axis", self.time_axis, -limit, limit - 1)
        self.forgetting = checks.validate_float("forgetting", self.forgetting, 0.01, 1)
        if isinstance(self.period, str):
            checks.validate_choice("period", self.period, ("auto",))
        elif self.period is not None:
            self.period = checks.validate_integer("period", self.period, 2, MAX_PERIOD)
        if self.order is not None:
            self.order = checks.validate_integer("order", self.order, 2, checks.MAX_ORDER)
        if self.warmup is not None:
            self.warmup = checks.validate_integer("warmup", self.warmup, 1)
        self.keep_history = bool(self.keep_history)
        self.seed = checks.validate_integer("seed", self.seed, 0)
        checks.validate_choice("absent", self.absent, ("zero", "missing"))
        if self.merge_modes is not None:
            self.merge_modes = _validate_merge_modes(self.merge_modes)
        self.threshold = ALERT_THRESHOLD
        self.metadata: dict[str, Any] = {}
        self._requested_rank, self._algorithm = self.rank, self._create_algorithm()
        self._layout: SliceLayout | None = None
        self._state: WarmupBuffer | TrackerState = WarmupBuffer()
        grow = getattr(self, "grow", False)
        supports_sparse = self._algorithm.supports_sparse and not self.merge_modes
        self._validator = SliceValidator(
            self.time_axis, self.order, self.absent, supports_sparse, grow, self.merge_modes
        )

    @abstractmethod
    def _create_algorithm(self) -> TrackingAlgorithm[Any]:
        """Validate the options that the subclass adds, and return its algorithm."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "threshold":
            value = checks.validate_float("threshold", value, 0)
            if isinstance(state := vars(self).get("_state"), TrackerState):
                state.monitor.incidents.threshold = value
        elif "_validator" in vars(self) and name != "metadata" and not name.startswith("_"):
            if name != "grow" or not hasattr(self, "grow"):
                raise AttributeError(
                    f"cannot set {name}={value!r} on an existing {type(self).__name__}; "
                    "create a new tracker to change an option"
                )
            self._validator.grow = bool(value)
        super().__setattr__(name, value)

    @property
    def slices(self) -> int:
        """The number of slices so far."""
        state = self._state
        return (state.history if isinstance(state, TrackerState) else state).slice_count

    def _get_layout(self) -> SliceLayout:
        if self._layout is None:
            raise ValueError("the tracker has no data yet: call fit() or update() first")
        return self._layout

    @property
    def _sizing_rank(self) -> int:
        return _ASSUMED_RANK if isinstance(self._requested_rank, str) else self._requested_rank

    @property
    def _warmup_length(self) -> int:
        rank = self._sizing_rank
        return max(self.warmup or max(20, 4 * rank), self._algorithm.get_min_slice_count(rank))

    def _configure_algorithm(self, layout: SliceLayout, rank: int | str) -> TrackingAlgorithm[Any]:
        """Return the algorithm with its constraints for ``layout``, or refuse them."""
        if layout.is_complex and (loss := self._algorithm.loss) != "gaussian":
            raise ValueError(f"loss={loss!r} needs real data; complex data takes loss='gaussian'")
        given, grow = getattr(self, "constraints", None), self._validator.grow
        return replace(self._algorithm, constraints=validate_constraints(given, layout, rank, grow))

    def _require_memory(
        self, layout: SliceLayout, rank: int, warmup_count: int = 0, is_incomplete: bool = False
    ) -> None:
        """Refuse a stream whose factors, state and warm-up slices would not fit in memory."""
        size = self._algorithm.estimate_memory(layout, rank)
        cell_count = 0 if layout.sparse else warmup_count * layout.cell_count
        size += _WARMUP_BYTES_PER_CELL * cell_count + 16 * min(cell_count, _MAX_PADDED_CELLS)
        size *= 2 if layout.is_complex else 1
        size *= _MISSING_MEMORY_FACTOR if is_incomplete else 1
        checks.require_memory(
            size + 64 * rank * (layout.row_count + rank * len(layout.shape)),
            f"{type(self).__name__} of rank {rank} on slices of shape {layout.input_layout.shape}",
            "use a shorter warmup, a shorter window, a lower rank or smaller slices",
        )

    def _warm_up(self, buffer: WarmupBuffer, batch: SliceBatch) -> Step:
        index, count, is_incomplete = (
            self.slices,
            batch.data.shape[0],
            has_missing_cells(batch.data),
        )
        is_first_incomplete = is_incomplete and not any(map(has_missing_cells, buffer.batches))
        if batch.layout is not self._layout or is_first_incomplete:
            length = max(self._warmup_length, count)
            self._require_memory(batch.layout, self._sizing_rank, length, is_incomplete)
        algorithm = self._configure_algorithm(batch.layout, self.rank)
        algorithm.validate_data(batch.data)
        buffer = buffer.extend(batch, self._layout)
        if buffer.nonblank_count < self._warmup_length:
            self._set_state(algorithm, batch.layout, buffer)
            widths = self.rank if isinstance(self.rank, int) else 0, STATISTIC_COUNT, 0
            fit = SliceFit(batch.data, *(np.full((count, width), np.nan) for width in widths))
            return Step(index, batch, fit, algorithm)
        state, observations = self._start(algorithm, buffer, batch, None)
        factors, history = state.algorithm_state.factors, state.history
        data = scale_slices(batch.data, 1 / factors.layout.scale)
        fit = factors.impute(data, history.scores.array[-count:].copy())
        fit.statistics[:] = history.statistics.array[-count:]
        if not self.keep_history:
            history.slice_count = index
            history.append(fit.scores, fit.statistics, batch.times, keep_earlier=False)
        return Step(index, batch, fit, algorithm, (factors, factors), observations[-count:])

    def _start(
        self, algorithm: TrackingAlgorithm[Any], buffer: WarmupBuffer, batch: SliceBatch, model: Any
    ) -> tuple[TrackerState, list[Observation]]:
        """Leave the warm-up with the slices of ``buffer``, of which ``batch`` is the last."""
        (data, layout), rank = buffer.concatenate(batch.layout), self._requested_rank
        if model is None:
            data = mask_initial_sentinels(data) if algorithm.is_robust else data
            matrices = algorithm.fit_initial_factors(data, layout, rank, self.seed)
        else:
            matrices = import_initial_factors(algorithm, model, batch, layout.scale, rank)
        if isinstance(rank, str):
            self._require_memory(layout, rank := matrices[0].shape[1])
            algorithm = self._configure_algorithm(layout, rank)
        state, observations = buffer.create_state(
            algorithm, data, layout, matrices, self.period, self.threshold
        )
        self._set_state(algorithm, layout, state)
        return state, observations

    def _set_state(
        self,
        algorithm: TrackingAlgorithm[Any],
        layout: SliceLayout,
        state: WarmupBuffer | TrackerState,
    ) -> None:
        self._algorithm, self._layout, self._state = algorithm, layout, state
        vars(self)["rank"] = self._requested_rank
        if isinstance(state, TrackerState):
            vars(self)["rank"] = state.algorithm_state.factors.rank
        vars(self).pop("model", None)

    def _to_arrays(self) -> ArrayTree:
        """Return the ``state`` of a checkpoint."""
        state, layout = self._state, self._layout
        tree = {"layout": encode_record(layout and layout.input_layout)}
        tree["threshold"] = self.threshold
        if isinstance(layout, MergedLayout):
            tree["attributes"] = json.dumps(layout.attrs)
        if isinstance(state, WarmupBuffer):
            return tree | {"warmup": encode_record(state)}
        tree |= {"tracker": encode_record(state), "factors": state.algorithm_state.factors.packed}
        return tree | {"algorithm": self._algorithm.to_arrays(state.algorithm_state)}

    def _load_arrays(self, tree: ArrayTree) -> None:
        """Invert `_to_arrays` on a new tracker."""
        self.threshold = tree.get("threshold", ALERT_THRESHOLD)
        if (layout := decode_record(SliceLayout, tree["layout"])) is None:
            return
        if self.merge_modes:
            layout = MergedLayout.create(layout, self.merge_modes, json.loads(tree["attributes"]))
        algorithm = self._configure_algorithm(layout, self.rank)
        if "warmup" in tree:
            state = decode_record(WarmupBuffer, tree["warmup"])
        else:
            factors = SliceFactors(tree["factors"], layout, algorithm.time_constraint)
            algorithm_state = algorithm.from_arrays(tree["algorithm"], factors)
            record = tree["tracker"]
            if "monitor" not in record:  # Version 1 had no seasonal model.
                monitor = Monitor(SeasonalModel.create(layout, factors.rank, self.period))
                record |= {"monitor": monitor, "sentinels": SentinelFilter()}
            state = decode_record(TrackerState, record, algorithm_state=algorithm_state)
        self._set_state(algorithm, layout, state)


def _validate_merge_modes(given: Any) -> tuple[int | str, ...]:
    """Return ``merge_modes`` as JSON values. The first data shows whether these modes exist."""
    keys = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
    if len(keys) < 2:
        raise ValueError(
            f"merge_modes must be two or more modes, such as (1, 2) or ('y', 'x'), not {given!r}"
        )
    limit = checks.MAX_ORDER
    return tuple(
        key if isinstance(key, str) else checks.validate_integer("merge_modes", key, -limit, limit)
        for key in keys
    )
