"""`TrackingService`: validates the options, opens the input, and restores the checkpoint."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from polyadic.checks import validate_float, validate_integer
from polyadic.io.atomic import acquire_write_lock, validate_output_path
from polyadic.io.files import PARQUET_SUFFIXES, TABLE_SUFFIXES, is_zarr, open_file
from polyadic.io.mask_output import validate_mask_output
from polyadic.io.serialization import load
from polyadic.io.slices import find_time_mode, iterate_piped_input, validate_sparse_shape
from polyadic.model.labels import Labels
from polyadic.service.array_source import track_file, track_pipe
from polyadic.service.foreground import track_foreground
from polyadic.service.journal import Journal, SliceCallback
from polyadic.service.loop import TrackingLoop
from polyadic.service.offsets import load_state
from polyadic.service.options import (
    format_flag,
    get_tracker_options,
    remove_unset,
    validate_option_names,
    validate_same_options,
)
from polyadic.stream.tracker import Tracker

#: Read options that describe one file's format, and so may differ between a checkpoint's inputs.
_FORMAT_OPTIONS = ("variable", "decimal", "encoding", "date_order", "index_base")
_EVENT_OPTIONS = ("modes", "value", "aggregate", "time", "every")
_MAX_LATENESS = 100_000
#: The frames per second of masks whose input is not a video.
_DEFAULT_FRAME_RATE = 25.0


@dataclass(eq=False)
class TrackingService:
    """Feed a tracker from a file, a directory or a pipe, as ``polyadic track`` does.

    Every input row or slice is counted exactly once: in the model, in an open time bin of the
    checkpoint, or in a warning that gives the reason for its rejection. With `StreamingCP`, a late
    row, an out-of-order file or a rewritten file corrects its slice.

    Parameters
    ----------
    source : path or binary stream
        A file, a directory with one file per slice, or a buffered stream: .npy arrays, a
        wide table or events.
    tracker : Tracker
        The method and its options. After `run`, this attribute is the updated tracker.
    read_options : mapping, optional
        Keywords of `read`; or, with ``modes``, of `read_events`.
    time_axis : int or str, optional
        By default ``tracker.time_axis`` if set, else the mode that is called time or holds dates.
    checkpoint : path, optional
        The run resumes from this file if it exists, and replaces it atomically.
    checkpoint_every : float
        Seconds between saves.
    follow : bool
        Wait for more files in the directory, until `stop` is called.
    patience : float
        Seconds for which the writer of a file in the directory may pause.
    lateness : int
        How many more bins a time bin stays open for late rows.
    foreground : path, optional
        Receives a mask for each frame, as a lossless video (.mp4, .mkv, .mov, .avi) or a Boolean
        .npy array. The tracker needs ``loss="huber"``, and by default merges all modes of a frame.
        The checkpoint is then saved only at the end, after the masks.
    json_output : text stream, optional
        Receives one JSON line per slice.
    threshold : float
        The anomaly score above which a slice raises an alert.
    on_slice : callable, optional
        Called for each slice with the dict of its JSON line, and the `Step` that contains it.
    on_warning : callable
        Called with each message on rejected input.
    on_resume : callable, optional
        Called with the number of slices in the checkpoint, once that is loaded.
    create_constraints, select_merge_modes : callable, optional
        Return the tracker's ``constraints`` and ``merge_modes`` for the `Labels` of the first data.
    settings : mapping, optional
        More JSON values that must equal those of the run that wrote the checkpoint.

    Attributes
    ----------
    slice_count : int or None
        The number of slices of an array file, once it is open.
    mask_count : int
        The number of masks that `run` has written to ``foreground``.
    skipped_count, late_count : int
        The slices or files that were rejected; the late rows or slices among the rejected input.

    Notes
    -----
    *Shapes.* In a pipe or directory, up to three first slices are rejected if the following ones,
    outnumbering them by three, share another shape. A piped wide table starts at its third row.

    *Times.* A feed's row beyond a gap closes no bin until 2 consecutive rows confirm the gap, or 20
    if it is ten times the largest so far. A gap of over 1,000,000 bins gets no slices. A stray time
    far before the first rows is rejected. One far after the last stays in its open bin in the
    checkpoint, and is rejected without one. The bins of the hour that local time repeats in autumn
    stay open until it ends, and hold both passes.

    *Errors.* A feed saves and ends if its first 100 rows are all unreadable, if its encoding
    changes, or if a date or number is ambiguous; ``encoding``, ``date_order`` and ``decimal``
    prevent that.

    *Directories.* Hidden files, and those ending in .tmp, .part, .json and the like, are ignored.
    One of the wrong shape, or unreadable for ``patience`` seconds, is skipped until it changes or
    the next run starts. The .tns files of the first listing settle the default ``index_base``.

    *Corrections.* A rewritten file of a directory replaces its slices, unless it was deleted first.
    A new one is inserted if its name sorts between two adjacent ones, and differs from them only in
    numbers. An undated file in which most slices are unchanged replaces the others. An event table
    replaces the rows of its bins if most are unchanged, or if it has the same path and covers the
    same bins; any other table adds its rows.

    *Locks.* A run holds a hidden .lock file beside the checkpoint, until it ends or is killed.

    Examples
    --------
    >>> import polyadic as pa
    >>> path = getfixture("tmp_path") / "calls.csv"
    >>> _ = path.write_text("day,agent\\n2024-03-01,ann\\n2024-03-03,bob\\n")
    >>> options = {"modes": ["agent"], "time": "day", "every": "1d"}
    >>> TrackingService(path, pa.StreamingCP(1), read_options=options).run().slices
    3
    """

    source: str | os.PathLike[str] | BinaryIO
    tracker: Tracker
    _: KW_ONLY
    read_options: Mapping[str, Any] = field(default_factory=dict)
    time_axis: int | str | None = None
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: float = 5.0
    follow: bool = False
    patience: float = 5.0
    lateness: int = 0
    foreground: str | os.PathLike[str] | None = None
    json_output: TextIO | None = None
    threshold: float = 5.0
    on_slice: SliceCallback | None = None
    on_warning: Callable[[str], None] = warnings.warn
    on_resume: Callable[[int], None] = lambda slice_count: None
    create_constraints: Callable[[Labels], Any] | None = None
    select_merge_modes: Callable[[Labels], Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Open the input, and refuse any option that does not apply to it."""
        self.slice_count: int | None = None
        self.mask_count = self.skipped_count = self.late_count = 0
        self._frame_rate = _DEFAULT_FRAME_RATE
        self._stop_event, self._template = threading.Event(), self.tracker
        self._path = Path(self.source) if isinstance(self.source, str | os.PathLike) else None
        self._checkpoint = None if self.checkpoint is None else Path(self.checkpoint)
        self._options = options = remove_unset(self.read_options)
        self._absent = options.pop("absent", None) or (
            "missing" if self.tracker.absent == "missing" else None
        )
        if self.time_axis is None:
            self.time_axis = self.tracker.time_axis or None
        for name in ("threshold", "checkpoint_every", "patience"):
            validate_float(format_flag(name), getattr(self, name), 0)
        validate_integer("--lateness", self.lateness, 0, _MAX_LATENESS)
        validate_output_path(self._checkpoint, self._path)
        is_directory = bool(self._path and self._path.is_dir() and not is_zarr(self._path))
        self._has_bins = "modes" in options and ("time" in options or not self._path)
        #: Whether the input has no known end.
        self.is_live = is_directory or not self._path
        self._needs_growth = self.is_live and "modes" in options
        foreground_needs = {
            "frames, not a table of events": "modes" not in options,
            "--method streaming": hasattr(self.tracker, "loss"),
            "--loss huber": getattr(self.tracker, "loss", None) == "huber",
        }
        unmet = next((text for text, is_met in foreground_needs.items() if not is_met), None)
        requirements = {
            "checkpoint_every": (
                self._checkpoint and not self.foreground,
                "--checkpoint FILE" + ", and no --foreground" * bool(self.foreground),
            ),
            "foreground": (unmet is None, unmet),
            "lateness": (self._has_bins, "a live feed or a table of events with --time"),
            "patience": (is_directory, "a directory with a file per slice"),
            "follow": (is_directory, "a directory; for a growing log, pipe it from tail -n +1 -f"),
        }
        for name, (is_met, requirement) in requirements.items():
            if not is_met and getattr(self, name) != getattr(TrackingService, name):
                raise ValueError(f"{format_flag(name)} needs {requirement}")
        if self.foreground:
            validate_mask_output(Path(self.foreground), self._path)
        if self._needs_growth and "grow" not in get_tracker_options(self.tracker):
            raise ValueError("live events bring new IDs, which need --method streaming or online")
        if "modes" in options:
            kind = "an event table" if self._path else "a live feed"
            names = ("decimal", "encoding", "date_order", *["variable"] * bool(self._path))
            validate_option_names(options, (*_EVENT_OPTIONS, *names), kind)
        elif self._path:
            names = (*options.keys() - {*_EVENT_OPTIONS},)
            validate_option_names(options, names, "a file read without --modes")
        else:
            names = "missing", "decimal", "encoding", "date_order"
            validate_option_names(options, names, "slices or a wide table on a pipe")
        self._track_source = self._open_directory() if is_directory else self._open_source()

    def run(self) -> Tracker:
        """Track the input until it ends or `stop` is called, and return the tracker."""
        with acquire_write_lock(self._checkpoint) if self._checkpoint else nullcontext():
            state = self._restore_checkpoint()
            loop = TrackingLoop(
                self.tracker,
                self._create_tracker,
                state,
                Journal(self.json_output, self.threshold, self.on_slice, state["journal"]),
                self._checkpoint,
                self.checkpoint_every,
                self.is_live,
                self.on_warning,
                self._stop_event,
            )
            try:
                if self.foreground:
                    frames = self._frame_rate, self.slice_count
                    track_foreground(loop, self._track_source, Path(self.foreground), *frames)
                    if loop.mask_count and not loop.tracker.ready:
                        loop.warn("the input ended in the warm-up, so masks may miss slow objects")
                else:
                    loop.run(self._track_source)
            finally:
                self.tracker, self.mask_count = loop.tracker, loop.mask_count
                self.skipped_count, self.late_count = loop.skipped_count, loop.late_count
        return self.tracker

    def stop(self) -> None:
        """Make `run` save and return soon. Another thread or a signal handler may call this."""
        self._stop_event.set()

    def _open_directory(self) -> Callable[[TrackingLoop], None]:
        from polyadic.service.directory_source import DirectorySource

        assert self._path is not None
        if "time" in self._options:
            raise ValueError(
                "each file of a directory is one slice, so --time does not apply; pipe rotated "
                "logs instead, as in cat logs/*.csv | polyadic track - ..."
            )
        arguments = self._options, self.time_axis, self.patience, self.follow
        return DirectorySource(self._path, self._read_file, *arguments).track

    def _open_source(self) -> Callable[[TrackingLoop], None]:
        path, options, stream = self._path, self._options, self.source
        if self._has_bins:
            from polyadic.service.event_source import EventSource

            if not {"time", "every"} <= options.keys():
                raise ValueError("events in time bins need --modes, --time and --every")
            if self.time_axis in (None, 0, options["time"]):
                self.time_axis, source = 0, EventSource(options, self._absent, self.lateness)
                if path:
                    return partial(source.track_table, path=path, rows=source.read_table(path))
                return partial(source.track_feed, stream=stream)
            if not path:
                raise ValueError("the time axis of a feed of events is --time; drop --time-axis")
            self._has_bins = False
        if not path:
            return partial(track_pipe, items=iterate_piped_input(stream, **options))
        data = self._read_file(path, **options)
        self.time_axis = mode = find_time_mode(data.labels, self.time_axis)
        if data.ndim < 2:
            raise ValueError(
                f"a stream needs a time mode and another, but the shape is {data.shape}"
            )
        self.slice_count = validate_sparse_shape(data, mode)[mode]
        self._frame_rate = getattr(data, "attrs", {}).get("frames_per_second", self._frame_rate)
        is_table = "modes" not in options and path.suffix.lower() in (
            *TABLE_SUFFIXES,
            *PARQUET_SUFFIXES,
        )
        return partial(track_file, data=data, mode=mode, is_table=is_table)

    def _read_file(self, path: Path, **options: Any) -> Any:
        if "modes" not in options:
            return open_file(path, **options)
        from polyadic.io.events import read_events

        read = partial(read_events, path, sheet=options.pop("variable", None), **options)
        data = read(absent=self._absent)
        # Fractions may be measurements, whose absent cells are not zeros.
        is_ambiguous = not self._absent and data.absent == "zero" and (data.values % 1).any()
        return read(absent="raise") if is_ambiguous else data

    def _create_tracker(self, data: Any) -> Tracker:
        """Return a tracker for the first data: a bare array is one slice, all else is a block."""
        labels = Labels.create_empty(data.ndim + 1) if isinstance(data, np.ndarray) else data.labels
        options = get_tracker_options(self._template)
        options |= {"time_axis": find_time_mode(labels, self.time_axis), "order": len(labels.dims)}
        if self._needs_growth:
            options["grow"] = True
        if self.select_merge_modes:
            options["merge_modes"] = self.select_merge_modes(labels)
        if self.foreground and not options["merge_modes"] and options["order"] > 2:
            options["merge_modes"] = [*{*range(options["order"])} - {options["time_axis"]}]
        if self.create_constraints and options["merge_modes"]:
            shape = data.shape if len(labels.dims) == data.ndim else (1,) * len(labels.dims)
            labels = labels.merge_modes(options["merge_modes"], shape)
        if self.create_constraints and (constraints := self.create_constraints(labels)):
            if "constraints" not in options:
                raise ValueError(f"a constraint does not apply to {type(self._template).__name__}")
            options["constraints"] = constraints
        tracker = type(self._template)(**options)
        tracker.metadata.update(self.tracker.metadata)
        return tracker

    def _restore_checkpoint(self) -> dict[str, Any]:
        """Load the checkpoint, unless it was made with other options; return the loop's state."""
        requested = get_tracker_options(self._template)
        settings = {k: v for k, v in self._options.items() if k not in _FORMAT_OPTIONS}
        settings = {
            k: ",".join(map(str, v)) if isinstance(v, list | tuple) else v
            for k, v in settings.items()
        }
        settings |= remove_unset(self.settings) | {"time_axis": self.time_axis or 0}
        if self.foreground:
            settings["foreground"] = True
        if requested.get("constraints"):
            settings["constraints"] = repr(requested["constraints"])
        is_resumed = self._checkpoint is not None and self._checkpoint.exists()
        tracker = load(self._checkpoint) if self._checkpoint and is_resumed else self.tracker
        if not isinstance(tracker, Tracker):
            raise ValueError(
                f"{self._checkpoint} holds a model, not a checkpoint; name another file"
            )
        state = load_state(tracker)
        if state["settings"] is None:  # A tracker from Python has none yet.
            state["settings"] = settings | (
                {"time_axis": tracker.time_mode} if tracker.slices else {}
            )
        # The first slice settles some options, and a restart may allow growth.
        ignored = ["order", "time_axis", "constraints", "grow", *["absent"] * self._has_bins]
        ignored += ["merge_modes"] * ("foreground" in settings | state["settings"])
        validate_same_options(
            self._checkpoint, (tracker, state["settings"]), (self._template, settings), ignored
        )
        self.tracker = tracker
        if is_resumed:
            # A later table of events may have new IDs.
            if "grow" in requested and (requested["grow"] or "modes" in self._options):
                tracker.grow = True
            self.on_resume(tracker.slices)
        return state
