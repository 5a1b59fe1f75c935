"""Array types, and the few calls that differ between NumPy and GPU arrays."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

type HostArray = NDArray[Any]
#: A NumPy, PyTorch or CuPy array. They share operators and methods, but no static type.
type Array = Any
_LIBRARIES = {"cupy", "dask", "h5py", "pyttb", "scipy", "sparse", "torch", "xarray", "zarr"}


def get_library_name(data: object) -> str:
    """Return the name of the package that the type of ``data`` comes from, without importing it.

    A subclass counts as its base, so ``torch.nn.Parameter`` and a user's own are "torch".
    """
    if isinstance(data, np.ndarray):
        return "numpy"
    names = [kind.__module__.partition(".")[0] for kind in type(data).__mro__]
    return next((name for name in names if name in _LIBRARIES), names[0])


def get_compute_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type that data is computed in: single precision if it has that, else double."""
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    return np.dtype(np.float32 if dtype.kind == "f" and dtype.itemsize == 4 else np.float64)


def is_complex(array: Array) -> bool:
    """Return whether an array of any library has a complex type."""
    dtype = array.dtype
    return bool(dtype.kind == "c" if isinstance(dtype, np.dtype) else dtype.is_complex)


def to_double(array: Array) -> Array:
    """Return ``array`` as complex128 if it is complex and otherwise as float64."""
    xp = get_namespace(array)
    return cast_array(array, xp.complex128 if is_complex(array) else xp.float64)


def square_magnitudes(array: Array) -> Array:
    """Return ``|array|^2``. Here and elsewhere, ``conj`` and ``real`` of a real array are free."""
    return (array * array.conj()).real


def get_namespace(array: Array) -> Any:
    """Return the array API module that ``array`` belongs to."""
    if isinstance(array, np.ndarray):
        return np
    from array_api_compat import array_namespace

    return array_namespace(array)


def cast_array(array: Array, dtype: Any) -> Array:
    """Return ``array`` in ``dtype``, copying only if it has another."""
    return array if array.dtype == dtype else get_namespace(array).astype(array, dtype)


def to_host(array: Array) -> HostArray:
    """Return ``array`` as a NumPy array."""
    if isinstance(array, np.ndarray):
        return array
    if get_library_name(array) == "torch":  # NumPy has neither gradients nor bfloat16.
        is_half = array.is_floating_point() and array.itemsize < 4
        return np.asarray((array.float() if is_half else array).numpy(force=True))
    return np.asarray(array.get() if get_library_name(array) == "cupy" else array)


def move_to_device(array: Array, other: Array) -> Array:
    """Return ``array`` in the library and on the device of ``other``."""
    if isinstance(other, np.ndarray):
        return to_host(array)
    if isinstance(array, np.ndarray):
        array = array.copy()  # PyTorch refuses negative strides and read-only memory.
    return get_namespace(other).asarray(array, device=other.device)


def disable_autocast(array: Array) -> AbstractContextManager[Any]:
    """Return a context in which PyTorch multiplies ``array`` in its own precision."""
    if get_library_name(array) != "torch":
        return nullcontext()
    import torch

    return torch.autocast(array.device.type, enabled=False)  # type: ignore[no-any-return]
