import io
import json
import sys

import numpy as np
import pytest
from planted import create_planted


@pytest.fixture(autouse=True)
def shorten_directory_intervals(monkeypatch):
    monkeypatch.setattr("polyadic.service.directory_source.SETTLE_INTERVAL", 0.02)
    monkeypatch.setattr("polyadic.service.directory_source.POLL_INTERVAL", 0.01)


@pytest.fixture
def stream(tmp_path, monkeypatch):
    """Sixty noisy slices, also saved as stream.npy in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    X = create_planted((60, 8, 7), 2, noise=0.05)[0]
    np.save("stream.npy", X)
    return X


@pytest.fixture
def write_stdin(tmp_path, monkeypatch):
    """Return a function that puts bytes, or slices in .npy format, on standard input."""
    path = tmp_path / "stdin"
    path.touch()

    def write_content(content):
        if not isinstance(content, bytes):
            buffer = io.BytesIO()
            for array in content:
                np.save(buffer, array)
            content = buffer.getvalue()
        path.write_bytes(content)
        file.seek(0)
        return content

    with path.open("rb", buffering=0) as file:
        monkeypatch.setattr(sys, "stdin", file)
        yield write_content


@pytest.fixture
def run_track(cli):
    """Run `polyadic track ... --json` at rank 2, and return its lines and its standard error."""

    def run_command(*arguments):
        status, out, err = cli("track", "--rank", 2, "--json", *arguments)
        assert status == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return run_command
