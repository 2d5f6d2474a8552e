"""The stand-in itself: calls that it once gave wrong values for. They hold on a GPU too."""

import torch

from on_cuda import NEEDS_GPU

pytestmark = NEEDS_GPU


def test_a_copy_to_the_host_from_a_tensor_with_gaps():
    x = torch.arange(30.0)
    assert torch.equal(x.cuda().as_strided((3, 4), (1, 6), 7).cpu(), x.as_strided((3, 4), (1, 6), 7))


def test_a_number_to_the_power_of_a_tensor():
    assert (2.0 ** torch.arange(3, device="cuda")).tolist() == [1, 2, 4]


def test_a_kernel_that_torch_compiles_when_it_is_first_called():
    x = torch.tensor([0.25, 0.5])
    torch.testing.assert_close(torch.special.ndtri(x.cuda()).cpu(), torch.special.ndtri(x))


def test_an_overload_for_tensors_that_is_given_a_number():
    x = torch.tensor([5, 14], device="cuda")
    assert (x % 4).tolist() == [1, 2] and x.bitwise_and_(6).tolist() == [4, 6]


def test_a_write_through_a_mask():
    x = torch.arange(4.0, device="cuda")
    x[x > 1] = torch.tensor([7.0, 8.0], device="cuda")
    x[x < 1] = 5
    assert x.tolist() == [5, 1, 7, 8]
