import pytest
import torch

import dtorch_core as dt
from same_answer import LAYOUTS, placer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[name for name in LAYOUTS if name != "P"])  # "P,S0" covers it
def place(request):
    return placer(*LAYOUTS[request.param])


@pytest.fixture
def shard():
    return placer(*LAYOUTS["S0"])


@pytest.fixture
def register(monkeypatch):
    """`dt.register`, undone after the test."""
    factory = dt.OperatorFactory.default()
    for name, value in list(vars(factory).items()):
        monkeypatch.setattr(factory, name, value)
    return dt.register
