import io
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.text import Text
from planted import create_planted

import polyadic as pa
from polyadic.model.labels import Labels
from polyadic.plot.components import plot_components
from polyadic.plot.cycles import find_cycle
from polyadic.plot.modes import select_extreme_indices
from polyadic.plot.timeline import plot_timeline

HOURS = np.datetime64("2024-03-01T00", "ns") + np.arange(120) * np.timedelta64(1, "h")
SPECIAL_LABELS = ["$x", "_a", r"$\nope{$", "a$b$", "line\nbreak\x1b"]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def render_text(figure):
    """Render the figure, and return all of its text."""
    figure.savefig(io.BytesIO(), dpi=30)
    return [text.get_text() for text in figure.findobj(Text) if text.get_visible()]


def create_model(name, coords, column):
    labels = Labels((name, None), (None if coords is None else np.array(coords), None))
    return pa.CPModel(None, [np.reshape(column, (-1, 1)), [[1.0]]], labels=labels)


ROUGH, SMOOTH = np.random.default_rng(0).random(30), np.sin(np.arange(30) / 5)


@pytest.mark.parametrize(
    ("name", "coords", "column", "curve"),
    [
        ("nm", np.linspace(400.5, 700, 30), ROUGH, True),
        ("when", HOURS[:30], ROUGH, True),
        ("lag", HOURS[:30] - HOURS[0], SMOOTH, True),
        ("time_bin", None, ROUGH, True),
        (None, None, SMOOTH, True),
        (None, None, ROUGH, False),
        ("station", np.arange(100, 130), ROUGH, False),
        ("dose", ROUGH, SMOOTH, False),
        ("city", [f"c{k}" for k in range(30)], SMOOTH, False),
    ],
)
def test_a_mode_is_drawn_as_a_curve_or_as_bars(name, coords, column, curve):
    figure = create_model(name, coords, column).plot()
    axes = figure.axes[0]
    values = axes.lines[-1].get_ydata() if curve else get_bar_heights(axes)
    np.testing.assert_allclose(values, column)
    assert (name or "mode 0") in render_text(figure)


def test_curves_use_their_coordinates():
    nm = np.linspace(700, 400.5, 30)
    axes = create_model("nm", nm, SMOOTH).plot().axes[0]
    np.testing.assert_array_equal(axes.lines[-1].get_xdata(), nm)


def test_zoned_times_are_shown_in_their_zone_and_bytes_as_text():
    times = pd.date_range("2024-03-01 09:00", periods=5, freq="h", tz="Asia/Tokyo")
    factors = [pd.DataFrame(SMOOTH[:5], times), pd.DataFrame([1.0], ["Köln".encode()])]
    texts = render_text(pa.CPModel(None, factors).plot())
    assert {"12:00", "peak at 2024-03-01 13:00:00…", "Köln"} <= set(texts)


def test_labels_are_plain_text():
    model = create_model(r"$\bad{$", SPECIAL_LABELS, ROUGH[:5])
    assert {*SPECIAL_LABELS[:4], "line break ", r"$\bad{$"} <= set(render_text(model.plot()))
    assert set(SPECIAL_LABELS[:4]) <= set(
        render_text(pa.outliers(model.to_array() + np.arange(5)[:, None], model).plot())
    )


def test_the_largest_of_many_categories_are_named():
    column = np.random.default_rng(0).random(50_000)
    column[[7, 40_000, 123]] = 5, -9, 3
    figure = create_model("id", [f"n{k}" for k in range(50_000)], column).plot()
    assert "largest: n40000, n7, n123" in render_text(figure)
    assert len(select_extreme_indices(column)) <= 4000
    assert {7, 40_000, 123} <= set(select_extreme_indices(column))


def test_a_high_rank_is_truncated_with_a_title():
    model = pa.CPModel(None, create_planted((4, 3), 40)[1])
    assert model.plot().get_suptitle() == "12 of 40 components"
    assert len(plot_components(model, [39, 2]).axes) == 4
    with pytest.raises(ValueError, match="from 0 to 39"):
        plot_components(model, [40])


def test_figures_belong_to_pyplot_unless_one_is_given():
    model, target, before = create_model(None, None, ROUGH[:3]), Figure(), dict(pyplot.rcParams)
    assert plot_components(model, figure=target) is target
    assert not pyplot.get_fignums()
    assert [model.plot().number] == pyplot.get_fignums()
    assert dict(pyplot.rcParams) == before


@pytest.mark.parametrize(
    "X", [create_planted(noise=0.1)[0], create_planted()[0], np.zeros((3, 4, 5))]
)
def test_convergence_and_scan(X):
    report = pa.cp(X, 3, method="als").report
    figure = report.plot()
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), report.history)
    assert not any("$" in text for text in render_text(figure))
    scan = pa.select_rank(X, n_starts=1)
    figure = scan.plot()
    assert list(figure.axes[0].lines[0].get_ydata()) == [row.error for row in scan.table]
    assert scan.reason in [text.replace("\n", " ") for text in render_text(figure)]


def test_timeline_marks_and_names_alerts():
    X = create_planted((120, 8, 7), 2, noise=0.05)[0]
    X[90] += np.random.default_rng(0).standard_normal((8, 7))
    X = xr.DataArray(X, dims=["when", "a", "b"], coords={"when": HOURS})
    tracker = pa.OnlineCP(2).fit(X[:40])
    tracker.update(X[40:])
    figure = tracker.plot()
    assert {"2024-03-04 18:00", "when", "component 1"} <= set(render_text(figure))
    np.testing.assert_array_equal(figure.axes[-1].lines[0].get_ydata(), tracker.history.anomaly)
    assert "2024-03-04 18:00" in tracker._repr_html_()
    assert "0 above" in plot_timeline(tracker, 1e9).get_suptitle()


@pytest.mark.parametrize("period", [7, 24, 500])
def test_the_period_is_found_past_noise_and_harmonics(period):
    angle = 2 * np.pi * np.arange(40 * period)[:, None] / period
    noise = np.random.default_rng(0).standard_normal((len(angle), 2))
    assert find_cycle(5 + np.cos(2 * angle) + 0.7 * np.sin(angle) + 0.4 * noise) == period
    for aperiodic in (noise, noise.cumsum(axis=0), angle, np.ones((50, 1)), noise[:1]):
        assert find_cycle(aperiodic) is None


def test_timeline_shows_the_typical_day():
    hours = HOURS[0] + np.arange(240) * np.timedelta64(1, "h")
    day = 1 + np.exp(-((np.arange(24) - 8.0) ** 2) / 8)
    X = np.einsum("t,i,j->tij", np.tile(day, 10), [0.6, 0.8], [1.0, 0.0])
    tracker = pa.OnlineCP(1).fit(xr.DataArray(X, dims=["when", "a", "b"], coords={"when": hours}))
    figure = tracker.plot()
    assert {"typical cycle", "24 slices", "12:00"} <= set(render_text(figure))
    np.testing.assert_allclose(figure.axes[-1].lines[0].get_ydata(), day)


@pytest.mark.parametrize(("slices", "options"), [(5, {}), (30, {"keep_history": False})])
def test_timeline_of_a_short_history(slices, options):
    tracker = pa.OnlineCP(1, **options)
    assert "OnlineCP" in tracker._repr_html_()
    for x in create_planted((slices, 4, 3), 1, noise=0.1)[0]:
        tracker.update(x)
    assert "anomaly score" in render_text(tracker.plot())


def test_a_notebook_table_does_not_load_matplotlib():
    code = (
        "import sys, polyadic as pa; pa.CPModel(None, [[[1.0]], [[2.0]]])._repr_html_();"
        "sys.exit('matplotlib' in sys.modules or 'numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def get_bar_heights(axes):
    return [bar.vertices[1, 1] for bar in axes.collections[0].get_paths()]
