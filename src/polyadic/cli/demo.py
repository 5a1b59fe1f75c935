"""``polyadic demo``."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

from polyadic.cli.figures import validate_figure_output, write_figure
from polyadic.cli.options import is_interactive


def demo(
    output: Annotated[
        Path, Option("--output", "-o", description="The figure: .png, .svg or .pdf.")
    ] = Path("polyadic-demo.png"),
    seed: Annotated[int, Option(ge=0, description="Seed of the noise.")] = 0,
) -> None:
    """Track a synthetic stream in which a new pattern appears, and plot the result."""
    import polyadic as pa
    from polyadic.batch.execution_plan import plan_for_single_fit
    from polyadic.plot.demo import ONSET, WARMUP, create_demo_stream, find_alerts, plot_demo
    from polyadic.progress import open_progress_bar

    validate_figure_output(output)
    truth, X = create_demo_stream(seed)
    print(
        f"A stream of {len(X)} noisy images of {X.shape[1]} x {X.shape[2]} holds three patterns. "
        f"A fourth appears at slice {ONSET}.\n"
        "Following it one slice at a time (a first run also compiles the code)...",
        flush=True,
    )
    with plan_for_single_fit():
        tracker, timestamps = pa.StreamingCP(truth.rank, warmup=WARMUP), []
        with open_progress_bar("tracking", len(X), show=is_interactive()) as advance:
            for image in X:
                tracker.update(image)
                advance("")
                timestamps.append(time.perf_counter())
        tracked, batch = pa.align(tracker.model, truth), pa.align(pa.cp(X, truth.rank), truth)

    print(f"\n{'':24}relative error   match to the true patterns")
    for name, model in (("StreamingCP, one pass", tracked), ("batch CP, all the data", batch)):
        print(f"{name:24}{model.relative_error(X):<17.4f}{pa.factor_match_score(model, truth):.4f}")
    print(f"{'the noise alone':24}{truth.relative_error(X):.4f}\n")
    alerts = find_alerts(tracker.history)
    print(f"First alert: slice {alerts[0]}." if len(alerts) else "No alert was raised.", end=" ")
    timed_count = len(X) // 2  # The second half includes no compilation.
    rate = timed_count / (timestamps[-1] - timestamps[-1 - timed_count])
    print(f"Speed: {rate:,.0f} slices per second.")
    write_figure(output, plot_demo, X, tracked, batch, tracker.history)
    print(f"Saved {output}. Try your own data: polyadic track FILE --rank 4")
