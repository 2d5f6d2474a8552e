"""Calls that address a storage: offsets, as_strided, resizing, set_, flags, and operands that overlap."""

from dataclasses import dataclass

import pytest
import torch

import dtorch_core as dt
from same_answer import S, agree, ar, placer

VIEWS = [
    lambda x: x[1:],
    lambda x: x[2, 1::2],
    lambda x: x.t()[3].unsqueeze(0),
    lambda x: x.split(2, 1)[1].detach(),
    lambda x: x[1:].diagonal(1),
    lambda x: x[3:].view(torch.int16)[:, 1:],
]
WINDOWS = [
    ((2, 3), (6, 1), 7),
    ((3, 2), (1, 12), None),
    ((2, 4, 2), (0, 6, 2), 1),
    ((9,), (1,), 4),
    ((3, 2), (7, 2), 2),
    ((), (), 11),
    ((0, 2), (1, 1), 99),
]


def test_views_report_their_offsets(place):
    x = ar(4, 6)
    assert [view(place(x)).storage_offset() for view in VIEWS] == [view(x).storage_offset() for view in VIEWS]


def test_slices_at_other_offsets_share_a_spec(shard):
    x = shard(ar(4, 6))
    assert x[:, 1:3]._spec is x[:, 2:4]._spec


@pytest.mark.parametrize("window", WINDOWS)
def test_as_strided_reads_and_writes_the_storage_of_a_view(place, window):
    def program(x):
        view = x[1:, 1:].as_strided(*window)
        before = view.clone()
        x.mul_(2)
        doubled = view.clone()
        view.fill_(-1)
        return before, doubled, view.stride(), view.storage_offset()

    agree(place, program, ar(4, 6))


def test_as_strided_moves_nothing_for_a_slice_or_a_reshape(shard):
    with dt.strict():
        agree(shard, lambda x: (x.as_strided((3, 3), (1, 6), 7), x.as_strided((18,), (1,), 3)), ar(4, 6))


def test_as_strided_of_a_view_with_another_dtype(place):
    agree(place, lambda x: x.imag.as_strided((3, 2), (4, 1), 3).add_(1), ar(4, 3, dtype=torch.complex64))


def test_as_strided_copy_and_scatter(place):
    def program(x, y):
        window = ((2, 2), (6, 2), 7)
        scattered = [torch.as_strided_scatter(base, y, *window) for base in (x, x[1:], x.t())]
        return scattered, torch.as_strided_copy(x[2:], *window)

    agree(place, program, ar(4, 6), -ar(2, 2))


@pytest.mark.parametrize("window", [((5, 6), (6, 1), 0), ((2,), (-1,), 3), ((2, 2), (1,), 0)])
def test_a_bad_window_is_refused(shard, window):
    with pytest.raises(dt.InputError, match=r"out of bounds|as many strides"):
        shard(ar(4, 6)).as_strided(*window)


def test_in_place_views(place):
    def program(x):
        other = x.view(-1)
        x.unsqueeze_(1).transpose_(0, 2).squeeze_().t_().as_strided_((2, 2), (6, 1), 8).add_(100)
        return other

    agree(place, program, ar(4, 6))


@pytest.mark.parametrize("size", [(2, 3), (6, 4), (5, 7), (0,)])
def test_resize_keeps_the_values_and_the_other_views(place, size):
    def program(x):
        row, base = x[1], x.detach()
        x.resize_(size).view(-1)[24:] = -1
        x.add_(100)
        row.mul_(2)
        base.resize_(40)[24:] = 7
        return row, base

    agree(place, program, ar(4, 6))


def test_resize_takes_a_memory_format(shard):
    def program(x):
        return x.resize_(1, 2, 3, 4, memory_format=torch.channels_last).stride()

    agree(shard, program, ar(4, 6))
    with pytest.raises(dt.InputError):
        shard(ar(4)).resize_(-1)


def test_set_shares_a_storage(place):
    def program(x, y, z):
        x.set_(y[1:]).add_(1)
        z.set_(y, 2, (2, 3), (6, 1)).mul_(-1)
        return x.is_set_to(y[1:]), x.is_set_to(y), y.clone().set_().shape

    agree(place, program, ar(2), ar(4, 6), ar(3))


def test_set_refuses_memory_that_it_cannot_share(shard):
    x, plain = shard(ar(4)), ar(4)
    for call in (lambda: x.set_(plain), lambda: plain.set_(x), lambda: x.set_(plain.untyped_storage())):
        with pytest.raises(dt.InputError, match="share memory"):
            call()


def test_conjugate_and_negative_views(place):
    def program(x):
        conj, imag = x.conj(), x.conj().imag
        flags = [(y.is_conj(), y.is_neg()) for y in (conj, imag, conj[1], conj.conj(), conj.resolve_conj())]
        before = conj.clone(), imag + 0, x.mH @ x, torch.cat([conj, x]), torch.vdot(x[0], conj[1])
        conj[1:].mul_(1j)
        imag[:, 0] = 5
        conj.t_()[2].copy_(x[:, 0] * 2)
        conj.resolve_conj().zero_()
        return flags, before, conj, imag, conj[0, 1].item()

    agree(place, program, ar(4, 3) * (1 + 2j))


def test_a_conjugate_view_is_read_with_its_flag(shard):
    x = ar(4) * 1j
    conj = shard(x).conj()
    assert conj.redistribute().tolist() == torch.cat(conj.local_tensors()).tolist() == (-x).tolist()
    with pytest.raises(RuntimeError, match="resolve_conj"):
        torch.view_as_real(conj)


def test_an_expanded_tensor_takes_only_the_writes_that_torch_allows(place):
    agree(place, lambda x: (x[1:].expand(2, 3, 5).fill_(7), x[0].expand(3).zero_()), ar(4, 1))
    for write in (lambda x: x.add_(1), lambda x: x.copy_(ar(4, 5)), lambda x: x.uniform_()):
        with pytest.raises(dt.InputError, match="single memory location"):
            write(place(ar(4, 1)).expand(4, 5))


def test_a_write_that_a_copy_of_an_unfolded_tensor_would_lose_is_refused():
    windows = placer((2,), [S(0)])(ar(4, 6)).unfold(1, 2, 1)
    with pytest.raises(dt.PlacementError, match="share memory"):
        windows[::3, 0].add_(1)


def test_operands_that_partly_overlap_are_refused_at_once_as_in_torch(place):
    for x in (ar(4, 4), place(ar(4, 4))):
        for write in (
            lambda x: x[1:].add_(x[:-1]),
            lambda x: x.copy_(x.t()),
            lambda x: x.mul_(x[0]),
            lambda x: x.div_(x[1, 1]),
            lambda x: torch.add(x[:-1], 1, out=x[1:]),
        ):
            with pytest.raises(RuntimeError, match="single memory location"):
                write(x)


def test_a_write_whose_result_depends_on_the_order_of_elements_is_refused(place):
    x = place(ar(4, 4))
    for write in (lambda: x[:, 1:].copy_(x[:, :-1]), lambda: x.sub_(x[:, :1])):
        with pytest.raises(dt.InputError, match="yet to read"):
            write()
    assert x.tolist() == ar(4, 4).tolist()


def test_operands_that_share_a_storage_harmlessly(place):
    def program(x):
        x.add_(x).mul_(x.detach())
        x[:, ::2].sub_(x[:, 1::2])
        x[0].copy_(x[3])
        x[1].fill_(x[1, 2])
        x[:, :-1] = x[:, 1:]
        x[:, :3] = x[:, 2:3]
        x.masked_fill_(x < -100, x[0, 1])

    agree(place, program, ar(4, 6))


@dataclass(frozen=True)
class BumpBothParam(dt.OpParam):
    pass


class BumpBoth(dt.Operator):
    op_type = "tests::bump_both"
    param_type = BumpBothParam
    mutates = (0, 1)

    def infer_output_meta(self):
        return [dt.TensorMeta.contiguous((), torch.int64)]

    def placement_signature(self):
        return dt.PlacementSignature.builder().add([dt.Replicate(), S(0)], [dt.Replicate()]).finish()

    def compute(self, inputs, shard):
        inputs[0].add_(100)
        inputs[1].add_(1000)
        return [torch.tensor(0)]


@pytest.fixture
def bump_both(register):
    register(BumpBoth)
    return lambda a, b: dt.call(BumpBothParam(), a, b)


def test_one_call_writes_two_parts_of_a_storage(place, bump_both):
    agree(place, lambda x: bump_both(x[::2, :2], x[:, 2:]), ar(4, 6))
    agree(place, lambda x: bump_both(x[1:], x[:1]), ar(4, 6))


def test_two_writes_to_shared_elements_both_land_or_are_refused(shard, bump_both):
    agree(placer((2,), [dt.Replicate()]), lambda x: bump_both(x[1:], x), ar(4, 6))
    x = shard(ar(4, 6))
    with pytest.raises(dt.InputError, match="would be lost"):
        bump_both(x[::2], x)
    assert torch.equal(x.full_tensor(), ar(4, 6))
