import base64
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import to_rgb
from planted import create_planted, hide_cells

import polyadic as pa
from polyadic.plot.style import COLORS

MARKUP = "<script>alert(1)</script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "|"

    def get_image_texts(self):
        """Return the text in each picture, which must be embedded and well-formed."""
        encoded = [link.removeprefix("data:image/svg+xml;base64,") for link in self.links]
        roots = [ElementTree.fromstring(base64.b64decode(one, validate=True)) for one in encoded]
        return ["|".join(root.itertext()) for root in roots]


@pytest.fixture(scope="module")
def labelled():
    X = hide_cells(create_planted((5, 11, 10), 2, noise=0.1)[0], 0.1)
    X[4] = np.nan
    rows = ['"><b onclick=x>', "$a$ & _b", "北京\x00\x07", "ok", MARKUP]
    X = xr.DataArray(X, dims=[MARKUP, "b", "c"], coords={MARKUP: rows})
    return X, pa.cp(X, 2)


def test_the_report_is_self_contained_and_labels_stay_text(labelled, tmp_path, recwarn):
    X, model = labelled
    pa.write_report(tmp_path / "r.html", model, X, title="</title>" + MARKUP)
    page = Page((tmp_path / "r.html").read_text("utf-8"))
    assert not page.tags & {"script", "b", "link"}
    assert "</title>" + MARKUP in page.text
    assert f"row {MARKUP} has no observed cell" in page.text
    assert f"{pa.corcondia(X, model):.1f}" in page.text
    assert f"{1 - model.relative_error(X) ** 2:.2%}" in page.text
    assert all(
        label in page.get_image_texts()[0] for label in ("$a$ & _b", "北京", '"><b onclick=x>')
    )
    assert "leverage" in page.get_image_texts()[1]
    assert not pyplot.get_fignums()
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_draws_the_figures_and_shows_labels_as_text(labelled, tmp_path):
    X, model = labelled
    page, screenshot_path = tmp_path / "r.html", tmp_path / "r.png"
    pa.write_report(page, model, X, title="<i>slanted</i>")
    browser_options = [
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={tmp_path}/user",
    ]
    output_options = [
        "--dump-dom",
        f"--screenshot={screenshot_path}",
        "--window-size=1200,1000",
        page.as_uri(),
    ]
    command = ["chromium", "--headless", *browser_options, *output_options]
    displayed = Page(
        subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.decode()
    )
    assert "<i>slanted</i>" in displayed.text
    assert not displayed.tags & {"script", "i", "b"}
    pixels = pyplot.imread(screenshot_path)[..., :3]
    for color in COLORS[:2]:
        assert (abs(pixels - to_rgb(color)).max(axis=-1) < 0.02).sum() > 1000


def test_notebook_tables_escape_labels(labelled):
    X, model = labelled
    for displayed in (model, pa.select_rank(X, [6], n_starts=1)):
        page = Page(displayed._repr_html_())
        assert "script" not in page.tags
        assert MARKUP in page.text


def test_the_report_warns_if_the_data_differs_from_the_training_data(labelled, tmp_path):
    X, model = labelled
    for data, differs in ((X, False), (X.fillna(0), True)):
        pa.write_report(tmp_path / "r.html", model, data)
        assert ("caution" in Page((tmp_path / "r.html").read_text("utf-8")).text) == differs


def test_command(cli, tmp_path):
    data, saved, page = (tmp_path / name for name in ("x.npy", "m.npz", "m.html"))
    X = create_planted((6, 5, 4), 1, noise=0.1)[0] + 9
    np.save(data, X)
    model = pa.cp(X, 1, center=0)
    model.save(saved)
    assert cli("report", saved)[0] == 0
    assert "CORCONDIA" not in page.read_text("utf-8")
    assert cli("report", saved, "--data", data, "--samples", 1)[0] == 0
    written = page.read_text("utf-8")
    assert f"relative error {model.report.relative_error:.4g})" in written
    assert "of 5 stand out" in Page(written).get_image_texts()[1]

    np.save(tmp_path / "other.npy", X[1:])
    for invalid, cause in [
        (["-o", saved], "also the input"),
        (["--data", data, "-o", data], "also the input"),
        (["--data", tmp_path / "other.npy"], "shape"),
        (["--variable", "X"], "--data"),
    ]:
        status, _, err = cli("report", saved, *invalid)
        assert (status, len(err.splitlines())) == (1, 1)
        assert cause in err
    assert page.read_text("utf-8") == written


def test_a_checkpoint_gets_a_timeline(cli, tmp_path):
    pa.OnlineCP(1).fit(create_planted((30, 4, 3), 1, noise=0.1)[0]).save(tmp_path / "state.npz")
    assert cli("report", tmp_path / "state.npz")[0] == 0
    assert (
        "anomaly score" in Page((tmp_path / "state.html").read_text("utf-8")).get_image_texts()[0]
    )
