import pytest
import torch

from same_answer import LAYOUTS, placer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=LAYOUTS)
def place(request):
    return placer(*LAYOUTS[request.param])


@pytest.fixture
def shard():
    return placer(*LAYOUTS["S0"])
