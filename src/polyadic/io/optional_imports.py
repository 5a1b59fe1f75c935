"""Imports of optional dependencies."""

import sys
from importlib import import_module
from typing import Any

_TABLE_PACKAGES = "pyarrow beautifulsoup4 xopen python-calamine openpyxl"
#: The packages to install for a module, including the others that the same task imports. They are
#: listed instead of an extra, so that the command works wherever polyadic was installed from.
_PACKAGES = {
    **dict.fromkeys(("pyarrow", "bs4", "xopen", "python_calamine", "openpyxl"), _TABLE_PACKAGES),
    **dict.fromkeys(("h5py", "h5netcdf"), "h5py h5netcdf"),
    "distributed": "'dask[array,distributed]'",
    "sklearn": "scikit-learn",
    "tifffile": "tifffile imagecodecs",
}


def import_extra(module: str, purpose: str) -> Any:
    """Import ``module``, or raise an ImportError that names ``purpose`` and the remedy."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        name = module.partition(".")[0]
        if name in ("h5py", "h5netcdf") and sys.version_info >= (3, 15):
            raise ImportError(
                f"{purpose} needs h5py, which has no build for Python 3.15 or later; use Python "
                "3.14, or a format that is not based on HDF5: NetCDF-3, Zarr or MATLAB -v7"
            ) from error
        command = f"pip install {_PACKAGES.get(name, name)}"
        raise ImportError(f"{purpose} needs {name}, which is not installed: {command}") from error
