import warnings

import pytest


@pytest.fixture(scope="session")
def get_error_message():
    """Return a function that calls a reader and returns its ValueError's message, or "".

    An unexpected exception inside a reader appears in the message as "reading failed with".
    """

    def call_reader(read, *arguments, **options):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                read(*arguments, **options)
        except ValueError as error:
            return str(error)
        return ""

    return call_reader


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")
