import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """These tensors are tiny, and idle intra-op threads would spin on the devices' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
