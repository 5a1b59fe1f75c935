"""Every example in the manual runs, in the order of its page."""

import os
import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
CODE_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if CODE_BLOCK.search(page.read_text())],
    ids=lambda page: page.stem,
)
def test_examples_run(page, shared, tmp_path, monkeypatch):
    for file in (shared / "data").iterdir():
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace = {"__name__": "__main__"}
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            process = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert process.returncode == 0, f"{code}\n{process.stderr}"
    plt.close("all")
