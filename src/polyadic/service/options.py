"""The options of a run as names and values, and their comparison with those of a checkpoint."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from polyadic.stream.tracker import Tracker

#: A tracker, and the other settings of its run.
type RunOptions = tuple[Tracker, Mapping[str, Any]]


def get_tracker_options(tracker: Tracker) -> dict[str, Any]:
    """Return the constructor arguments of ``tracker``."""
    return {name: getattr(tracker, name) for name in inspect.signature(type(tracker)).parameters}


def format_flag(name: str) -> str:
    """Return the command-line form of a parameter's name."""
    return "--" + name.replace("_", "-")


def remove_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are neither None nor False."""
    return {name: v for name, v in options.items() if v is not None and v is not False}


def validate_option_names(options: Mapping[str, Any], names: tuple[str, ...], kind: str) -> None:
    """Raise ValueError for any option outside ``names``, which apply to an input of ``kind``."""
    for name in sorted(options.keys() - names):
        raise ValueError(f"{format_flag(name)} does not apply to {kind}")


def validate_same_options(
    checkpoint: Path | None, saved: RunOptions, current: RunOptions, ignored: list[str]
) -> None:
    """Raise ValueError if two runs differ, except in the ``ignored`` options of their trackers."""
    old, new = (
        {"method": type(tracker).__name__}
        | get_tracker_options(tracker)
        | dict.fromkeys(ignored)
        | remove_unset(settings)
        for tracker, settings in (saved, current)
    )
    for name in old | new:
        values = [old.get(name), new.get(name)]
        if values[0] != values[1] and (name, values[1]) != ("rank", "auto"):
            if name == "keep_history":
                name, values = "no_history", [not value for value in values]
            was, now = ("unset" if value is None else value for value in values)
            raise ValueError(
                f"{checkpoint} was made with {format_flag(name)} {was}, not {now}; "
                "give the same options, or name a new checkpoint"
            )
