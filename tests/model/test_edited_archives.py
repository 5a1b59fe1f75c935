"""Saved models with an edited value and valid checksums are usable, or are refused."""

import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import polyadic as pa

X = np.arange(24.0).reshape(2, 3, 4)
JSON_VALUES = [
    None,
    True,
    -1,
    0,
    7,
    10**12,
    1.5,
    "",
    "x",
    [],
    {},
    [None],
    [[9, 9]],
    [0, 0],
    {"a": 1},
]


def iterate_nodes(node):
    """Yield the container and the key of each value in a JSON tree."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from iterate_nodes(node[key])


def create_saved_arrays(path):
    constraints = {0: pa.L1(), 1: pa.Fixed(np.ones((4, 1)))}
    model = pa.cp(X, 1, merge_modes=(0, 1), center=0, constraints=constraints, method="als")
    model.save(path)
    return dict(np.load(path))


def check_loader(path, saved_arrays, position, choice):
    """Change one value of the metadata or one array, and keep the checksums valid."""
    arrays = dict(saved_arrays)
    metadata = json.loads(str(arrays.pop("polyadic")))
    nodes = [*iterate_nodes(metadata), *((arrays, name) for name in arrays)]
    container, key = nodes[position % len(nodes)]
    if container is arrays:
        old = arrays[key]
        changed = [old[1:], old[None], old.astype("U3"), old * np.nan, old.flat[0], old + 1j]
        arrays[key] = changed[choice % len(changed)]
    else:
        container[key] = JSON_VALUES[choice]
    np.savez(path, **arrays, polyadic=np.array(json.dumps(metadata)))
    try:
        model = pa.load(path)
    except ValueError as error:
        message = str(error)
        assert path.name in message, message
    else:
        assert repr(model).startswith("CP model")
        assert model.to_array().size == X.size


@pytest.fixture(scope="module")
def saved_arrays(tmp_path_factory):
    return create_saved_arrays(tmp_path_factory.mktemp("saved") / "model.npz")


@settings(max_examples=150)
@given(st.integers(0, 999), st.integers(0, len(JSON_VALUES) - 1))
def test_an_edited_model_is_usable_or_refused(tmp_path, saved_arrays, position, choice):
    check_loader(tmp_path / "model.npz", saved_arrays, position, choice)


def test_an_array_that_declares_more_than_it_holds_is_refused(tmp_path):
    create_saved_arrays(path := tmp_path / "model.npz")
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**4,) * 3}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("extra.npy", buffer.getvalue())
    with pytest.raises(ValueError, match=r"model\.npz is not a readable model"):
        pa.load(path)
