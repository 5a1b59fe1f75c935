import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from polyadic.cli import main

os.environ["MPLBACKEND"] = "Agg"
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory that holds `data/` and `reference/`."""
    default = Path(__file__).parents[2] / "shared"
    directory = Path(os.environ.get("POLYADIC_SHARED", default)).resolve()
    if not (directory / "data").is_dir():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs the public test data: {directory} is missing; set POLYADIC_SHARED")
    return directory


@pytest.fixture
def cli(capsys):
    """Run the command line in this process, and return (status, stdout, stderr)."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture(autouse=True)
def close_figures():
    """Keep one test's pyplot figures from reaching the next."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
