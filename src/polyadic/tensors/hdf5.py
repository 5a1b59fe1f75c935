"""Memory mapping of HDF5 datasets."""

import os
from pathlib import Path
from typing import Any

import numpy as np


def map_hdf5_dataset(dataset: Any) -> Any:
    """Return a memory map of a contiguous h5py dataset of a standard type, or else ``dataset``.

    HDF5 copies all that it reads, on one thread, which takes longer than a sweep's arithmetic.
    """
    from h5py.h5t import py_create

    file, dataset_id = dataset.file, dataset.id
    if file.driver != "sec2" or dataset.chunks or dataset.external or dataset.is_virtual:
        return dataset
    if not dataset_id.get_storage_size() or dataset_id.get_type() != py_create(dataset.dtype):
        return dataset
    path = Path(file.filename)
    if not path.exists() or not os.path.samestat(path.stat(), os.fstat(file.id.get_vfd_handle())):
        return dataset  # The file was moved or replaced after it was opened.
    file.flush()
    return np.memmap(path, dataset.dtype, "r", dataset_id.get_offset(), dataset.shape)
