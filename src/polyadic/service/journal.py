"""One JSON line per slice, neither lost on a write error nor repeated in a file after a kill."""

import json
import math
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from polyadic.stream.explanation import Contribution
from polyadic.stream.incidents import Incident
from polyadic.stream.step import Step

#: Receives the record of a slice, and the step that contains the slice.
type SliceCallback = Callable[[dict[str, Any], Step], None]


class Journal:
    """Converts steps to records, and writes them to ``output``.

    ``state`` is part of the checkpoint. It holds the ``pending`` lines that are not written yet,
    the ``next_index`` that has no line, and the ``position`` (inode, size) of an output file.
    """

    def __init__(
        self,
        output: TextIO | None,
        threshold: float,
        on_slice: SliceCallback | None,
        state: dict[str, Any],
    ) -> None:
        self.output, self.threshold, self.on_slice, self.state = output, threshold, on_slice, state
        self.pending: list[str] = state.setdefault("pending", [])
        self._written_lines: set[str] = set()
        self._partial_line = ""
        position, saved = self._get_position(), state.get("position") or [None, 0]
        #: Whether the checkpoint lacks the position after which to look for written lines.
        self.needs_position = bool(position and (position[0] != saved[0] or position[1] < saved[1]))
        if output and position and not self.needs_position:
            # The descriptor is write-only, so the file is opened again.
            with suppress(OSError), Path(f"/dev/fd/{output.fileno()}").open("rb") as file:
                file.seek(saved[1])
                *lines, self._partial_line = file.read().decode(errors="replace").split("\n")
                self._written_lines = {line for line in lines if line.startswith('{"index"')}

    def add_step(self, step: Step, file: str | None, replaced_count: int | None = None) -> None:
        """Create the record of each slice of ``step``, which was read from ``file``.

        A correction has replaced ``replaced_count`` slices, and inserted any others.
        """
        is_ready, next_index = step.ready, self.state.get("next_index", 0)
        scores = step.scores.tolist() if self.output and is_ready else None
        statistics = zip(step.relative_error.tolist(), step.anomaly.tolist(), strict=True)
        incidents = step.incidents if self.output else []
        for offset, (error, anomaly) in enumerate(statistics):
            record: dict[str, Any] = {"index": step.index + offset}
            if step.times is not None and (time := _to_json_value(step.times[offset])) != file:
                record["time"] = time
            if file:
                record["file"] = file
            if replaced_count is not None and offset >= replaced_count:
                record["inserted"] = True
            elif record["index"] < next_index:
                record["revised"] = True
            record["ready"] = is_ready
            record["relative_error"] = error if math.isfinite(error) else None
            record["anomaly"] = anomaly if math.isfinite(anomaly) else None
            record["alert"] = anomaly > self.threshold
            if self.output:
                record["scores"] = scores and list(map(_to_json_value, scores[offset]))
                if record["alert"]:
                    record["top_rows"] = _format_rows(step.top_rows(3, offset))
                # An incident goes on the line of its last slice, or of a revised slice within it.
                ends = [min(i.end_index - step.index, len(step.anomaly) - 1) for i in incidents]
                if offset in ends:
                    pairs = zip(incidents, ends, strict=True)
                    record["incidents"] = [_format_incident(i) for i, end in pairs if end == offset]
                self.pending.append(json.dumps(record))
            if self.on_slice:
                self.on_slice(record, step)
        if replaced_count is not None:
            next_index += offset + 1 - replaced_count
        self.state["next_index"] = max(next_index, record["index"] + 1)

    def write_pending(self) -> None:
        """Write the pending lines, except those that a killed run wrote after its last save."""
        written_count = 0
        try:
            for line in self.pending if self.output else ():
                if line in self._written_lines:
                    self._written_lines.remove(line)
                else:
                    prefix, self._partial_line = self._partial_line, ""
                    text = line[len(prefix) :] if line.startswith(prefix) else "\n" + line
                    print(text + "\n", end="", file=self.output, flush=True)
                    self._written_lines.clear()
                written_count += 1
        finally:
            del self.pending[:written_count]

    def save_position(self) -> None:
        """Store the size of the output file, unless its tail is still to be matched."""
        if self.needs_position or not (self.pending or self._written_lines or self._partial_line):
            self.state["position"] = self._get_position()
        self.needs_position = False

    def _get_position(self) -> list[int] | None:
        """Return the inode and size of the output, if it is a regular file."""
        with suppress(OSError):
            if self.output and stat.S_ISREG((status := os.fstat(self.output.fileno())).st_mode):
                return [status.st_ino, status.st_size]
        return None


def _format_rows(rows: list[Contribution]) -> list[dict[str, Any]]:
    return [row._asdict() | {"row": _to_json_value(row.row)} for row in rows]


def _format_incident(incident: Incident) -> dict[str, Any]:
    record = {key: _to_json_value(value) for key, value in vars(incident).items()}
    return record | {"top_rows": {k: _format_rows(rows) for k, rows in incident.top_rows.items()}}


def _to_json_value(value: Any) -> Any:
    """Convert a label or a number: dates to ISO 8601, NaN to None, and a complex to a pair."""
    if isinstance(value, complex):
        return [_to_json_value(value.real), _to_json_value(value.imag)]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, np.generic) and value.dtype.kind not in "mM":
        return _to_json_value(value.item())
    return value if isinstance(value, int | str) else str(value)
