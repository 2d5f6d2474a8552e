import pytest

import dtorch_core as dt


@pytest.fixture
def register():
    """dt.register, undone after the test."""
    factory = dt.OperatorFactory.default()
    saved = dict(vars(factory))
    yield dt.register
    vars(factory).update(saved)
