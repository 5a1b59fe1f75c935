"""``polyadic track``: its options and signals. `polyadic.service` does the work."""

import inspect
import signal
import sys
import warnings
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import polyadic
from polyadic.cli.options import (
    ConstraintOptions,
    MergeModes,
    Rank,
    Seed,
    is_interactive,
    parse_merge_modes,
    parse_mode,
    parse_rank,
)
from polyadic.cli.output import Output, validate_model_output, write_model_output
from polyadic.cli.source import InputOptions

if TYPE_CHECKING:
    from polyadic.cli.track_summary import RunSummary
    from polyadic.service.api import TrackingService
    from polyadic.stream.tracker import Tracker

_TRACKERS = {"streaming": "StreamingCP", "online": "OnlineCP", "sdt": "SDT", "rlst": "RLST"}


def _create_option(text: str, *names: str, **keywords: Any) -> Any:
    return typer.Option(*names, help=text, **keywords)


@dataclass(frozen=True)
class TrackerOptions:
    """The tracking method and its options."""

    rank: Rank
    method: Annotated[
        str, _create_option("StreamingCP, OnlineCP, SDT or RLST.", metavar="|".join(_TRACKERS))
    ] = "streaming"
    forgetting: Annotated[float, _create_option("Weight factor of the past, per slice.")] = 1.0
    period: Annotated[
        str, _create_option("Slices after which the stream repeats.", metavar="N|auto|none")
    ] = "auto"
    window: Annotated[int | None, _create_option("Fit only this many recent slices.")] = None
    warmup: Annotated[
        int | None, _create_option("Slices in the first batch fit: 4 x rank, at least 20.")
    ] = None
    grow: Annotated[bool, _create_option("Let slices bring new rows.", "--grow")] = False
    absent: Annotated[
        str | None,
        _create_option("What a sparse slice's absent cells are.", metavar="zero|missing"),
    ] = None
    loss: Annotated[
        str | None,
        _create_option("For counts or outlier cells.", metavar="gaussian|poisson|huber"),
    ] = None
    published: Annotated[
        bool, _create_option("SDT or RLST as its authors run it.", "--published")
    ] = False
    no_history: Annotated[
        bool, _create_option("Keep no past scores, so that memory stays constant.", "--no-history")
    ] = False
    seed: Seed = 0

    def create_tracker(self) -> Tracker:
        """Return a new tracker, refusing any option that the method does not have."""
        key = self.method.lower().removesuffix("cp").rstrip("-_")
        if key not in _TRACKERS:
            raise ValueError(f"--method must be one of {', '.join(_TRACKERS)}, not {self.method}")
        tracker_class: type[Tracker] = getattr(polyadic, _TRACKERS[key])
        options = {k: v for k, v in asdict(self).items() if v is not None and v is not False}
        options |= {"rank": parse_rank(self.rank), "keep_history": not options.pop("no_history", 0)}
        del options["method"]
        if (loss := options.pop("loss", "gaussian").lower()) != "gaussian":
            options["loss"] = loss
        period = self.period.strip().lower()
        if not (period.isdecimal() or period in ("auto", "none")):
            raise ValueError(
                f"--period must be a number of slices, auto or none, not {self.period}"
            )
        options["period"] = (
            int(period) if period.isdecimal() else {"none": None}.get(period, period)
        )
        for name in sorted(options.keys() - inspect.signature(tracker_class).parameters.keys()):
            raise ValueError(f"--{name} does not apply to {tracker_class.__name__}")
        return tracker_class(**options)


@dataclass(frozen=True)
class ServiceOptions:
    """The options of `TrackingService` that have the same name on the command line."""

    checkpoint: Annotated[
        Path | None, _create_option("Resume from this file if it exists, and keep it current.")
    ] = None
    checkpoint_every: Annotated[
        float, _create_option("The time between saves.", metavar="SECONDS")
    ] = 5.0
    follow: Annotated[
        bool, _create_option("Wait for more files in the directory, until stopped.", "--follow")
    ] = False
    patience: Annotated[
        float, _create_option("How long a file's writer may pause.", metavar="SECONDS")
    ] = 5.0
    lateness: Annotated[
        int, _create_option("How long a time bin stays open for late rows.", metavar="BINS")
    ] = 0
    foreground: Annotated[
        Path | None,
        _create_option("Write masks of moving objects: .mp4, .mkv, .mov, .avi or .npy."),
    ] = None
    threshold: Annotated[float, _create_option("The anomaly score that raises an alert.")] = 5.0


def track(
    file: Annotated[
        Path, typer.Argument(help="A file, a directory with a file per slice, or - for stdin.")
    ],
    *,
    method: TrackerOptions,
    time_axis: Annotated[
        str | None,
        _create_option("Default: the mode called time or with dates, else 0.", metavar="MODE"),
    ] = None,
    merge_modes: MergeModes = None,
    output: Output = None,
    json: Annotated[bool, _create_option("Print a JSON line for each slice.", "--json")] = False,
    options: ServiceOptions,
    constraints: ConstraintOptions,
    source: InputOptions,
) -> None:
    """Follow a stream slice by slice, and flag the unusual ones.

    \b
    The keys of a --json line:
      index           The slice's number from 0, counting earlier runs.
      time, file      Its time label and its file, if it has them.
      revised         Only if it replaces the earlier line with this index.
      inserted        Only if the slices from this index move up by one.
      ready           False in the warm-up, when the values below are null.
      relative_error  The slice's error after the update.
      anomaly, alert  Its anomaly score, and whether it is above --threshold.
      scores          One per component; [real, imaginary] for complex data.
      top_rows        With an alert: a list of three {mode, row, share}.
      incidents       Those it began or extended; the last of each id is final.
                      Their top_rows is an object with a list for each mode.
    """
    from polyadic.cli.track_summary import RunSummary, print_message
    from polyadic.model.degeneracy import format_degeneracy_note
    from polyadic.service.api import TrackingService

    is_pipe, checkpoint = file == Path("-"), options.checkpoint
    _validate_paths(file, output, checkpoint, options.foreground)
    if options.foreground and method.method.lower().startswith("streaming"):
        method = replace(method, loss=method.loss or "huber")
    service = TrackingService(
        # Python cannot exit while a thread waits in the buffer of sys.stdin, so this is another.
        open(sys.stdin.fileno(), "rb", closefd=False) if is_pipe else file,  # noqa: SIM115
        method.create_tracker(),
        read_options=asdict(source) | {"absent": method.absent},
        time_axis=None if time_axis is None else parse_mode(time_axis),
        json_output=sys.stdout if json else None,
        on_warning=lambda text: print_message(f"warning: {text}"),
        on_resume=lambda count: print_message(f"resuming {checkpoint} after {count} slices"),
        create_constraints=constraints.build,
        select_merge_modes=partial(parse_merge_modes, merge_modes),
        settings=asdict(constraints) | {"merge_modes": merge_modes},
        **asdict(options),
    )
    summary = RunSummary(service)
    try:
        signal_number = _run_until_signal(service, summary)
    except ValueError, OSError:
        if output and service.is_live and service.tracker.slices:  # A pipe cannot be read again.
            write_model_output(service.tracker.model, output)
        raise
    if slice_count := service.tracker.slices:
        lines = summary.format_lines()
        if output:
            write_model_output(service.tracker.model, output)
            if service.tracker.model.degenerate:
                lines.append(format_degeneracy_note(service.tracker.model))
        if not options.foreground or service.mask_count:
            paths = [options.foreground, output, checkpoint]
        else:
            paths = [output]
            lines.append(f"wrote no masks, and left {options.foreground} as it was")
        lines += [f"saved {path}" for path in paths if path]
        print("\n".join(lines), file=sys.stderr if json else sys.stdout)
    if signal_number:
        raise typer.Exit(0 if service.is_live else 128 + signal_number)
    if not slice_count:
        raise ValueError("the input had no slices to follow")
    if service.late_count:
        raise ValueError(
            f"late rows or slices that are not in the model: {service.late_count:,}; to include "
            "them, track the input in time order on a new checkpoint (only --method streaming "
            "without --no-history corrects past slices)"
        )
    if slice_count == 1 and service.is_live and not source.time:
        advice = "each array of a pipe or directory is one slice; name a file to split it"
        warnings.warn(f"only one slice came: {advice}", stacklevel=1)


def _validate_paths(file: Path, output: Path | None, *other_outputs: Path | None) -> None:
    is_pipe = file == Path("-")
    validate_model_output(output, Path("/dev/stdin") if is_pipe else file)
    if output and output.resolve().parent == file.resolve():
        raise ValueError(f"each file in {file} is a slice, so put --output somewhere else")
    paths = [path.resolve() for path in (output, *other_outputs) if path]
    if len(set(paths)) < len(paths):
        raise ValueError("--output, --checkpoint and --foreground must be different files")
    if is_pipe and sys.stdin.isatty():
        raise ValueError("- reads standard input, but nothing is piped into it")


def _run_until_signal(service: TrackingService, summary: RunSummary) -> int:
    """Run with a progress bar, and return the number of the signal that stopped the run, or 0."""
    from polyadic.progress import open_progress_bar

    received = [0]

    def handle_signal(number: int, _: object) -> None:
        received.append(number)
        service.stop()
        if number == signal.SIGINT:  # A second Ctrl-C kills the process.
            signal.signal(number, signal.SIG_DFL)

    # A bar would be drawn over JSON lines on the same terminal.
    show = is_interactive() and not (service.json_output and sys.stdout.isatty())
    is_resumed = service.checkpoint and Path(service.checkpoint).exists()
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        bar = open_progress_bar("tracking", None if is_resumed else service.slice_count, show=show)
        summary.advance_bar, service.on_slice = stack.enter_context(bar), summary.add_slice
        service.run()
    return received[-1]
