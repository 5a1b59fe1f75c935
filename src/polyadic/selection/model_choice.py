"""The ``model`` argument of `polyadic.select_rank` and `polyadic.split_half`."""

from typing import Any

from polyadic.checks import validate_choice
from polyadic.tensors.unwrapping import is_ragged

#: The default of each option that only CP takes, where it is not None.
_CP_DEFAULTS = {"absent": "zero", "loss": "gaussian", "mode": 0}


def is_parafac2(model: str | None, X: Any, varying_mode: int | str, **cp_options: Any) -> bool:
    """Return whether to fit PARAFAC2, and refuse the options of the other model."""
    if model is None:
        is_dict = isinstance(X, dict) and all(getattr(x, "ndim", 0) == 2 for x in X.values())
        model = "parafac2" if is_ragged(X) or is_dict else "cp"
    if validate_choice("model", model, ("cp", "parafac2")) == "cp":
        if varying_mode != 1:
            raise ValueError(f"varying_mode={varying_mode!r} needs model='parafac2'")
        return False
    for name, value in cp_options.items():
        if value is not None and (name not in _CP_DEFAULTS or value != _CP_DEFAULTS[name]):
            raise ValueError(f"{name} does not apply to model='parafac2'")
    return True
