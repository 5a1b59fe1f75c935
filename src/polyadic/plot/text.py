"""Labels as text that is safe in a figure, a page or a terminal."""

import numpy as np


def sanitize_label(label: object) -> str:
    """Return a label as one line without control characters."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto")).replace("T", " ")
    if isinstance(label, float):
        return f"{label:.10g}"
    if isinstance(label, bytes):
        label = label.decode("utf-8", "backslashreplace")
    return "".join(char if char.isprintable() else " " for char in str(label))


def sanitize_lines(text: object) -> str:
    """Return lines that may quote labels, without any other control characters."""
    return "\n".join(map(sanitize_label, str(text).split("\n")))


def format_number(value: float) -> str:
    """Return a number to about three digits, without an exponent unless it is huge or tiny."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e7 else f"{value:.3g}"
