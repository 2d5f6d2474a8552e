"""Every operator of every installed pack, quickly and seeded. `make test-deep` runs more cases."""

import pytest

import dtorch_core as dt
import dtorch_testing

FACTORY = dt.OperatorFactory.default()
SHIPPED = [cls for cls in FACTORY.operators() if FACTORY.plugin_of(cls) != "dt.register"]


@pytest.mark.parametrize("check", dtorch_testing.checks(*SHIPPED, examples=6), ids=str)
def test_conformance(check):
    check()
