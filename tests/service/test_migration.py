"""Checkpoints of format version 1 resume at the same position of their input."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from service.version_1.write_checkpoints import COMMANDS, OPTIONS, SAVED_COUNT, write_inputs

import polyadic as pa


@pytest.mark.parametrize("name", COMMANDS)
def test_a_version_1_checkpoint_resumes(name, tmp_path, monkeypatch, run_track, write_stdin):
    monkeypatch.chdir(tmp_path)
    shutil.copy(Path(__file__).parent / "version_1" / f"{name}.npz", "state.npz")
    arguments, stdin_path = COMMANDS[name]
    indices = []
    for slice_count, checkpoint in ((8, "state"), (12, "state"), (14, "state"), (14, "unbroken")):
        write_inputs(slice_count)
        write_stdin(Path(stdin_path).read_bytes())
        lines, err = run_track(*arguments, *OPTIONS, "--checkpoint", f"{checkpoint}.npz")
        indices += [line["index"] for line in lines]
        assert "skipped" not in err
        assert "dropped" not in err
    assert indices == [*range(SAVED_COUNT, 14), *range(14)]
    models = (pa.load(f"{name}.npz").model.to_array() for name in ("state", "unbroken"))
    np.testing.assert_allclose(*models, rtol=0.02)
