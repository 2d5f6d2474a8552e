"""Dtypes and unusual values."""

import math
from itertools import product

import pytest
import torch

import dtorch_core as dt
from same_answer import S, agree, ar, placer

DTYPES = [
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
]
SPECIAL = torch.tensor([[math.nan, 1, -math.inf], [2, math.inf, 0], [-0.0, math.nan, 3], [4, 5, math.inf]])


@pytest.mark.parametrize("first", DTYPES)
def test_type_promotion(shard, first):
    def program(x, y):
        scalar = y[0, 1]
        return x + y, x * scalar, x / (y + 1), x == y, torch.cat([x, y])

    for second in DTYPES:
        agree(shard, program, ar(2, 2, dtype=first), ar(2, 2, dtype=second))
        x, y = ar(2, 2, dtype=first), ar(2, 2, dtype=second)
        assert torch.result_type(shard(x), shard(y[0, 0])) == torch.result_type(x, y[0, 0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_numbers_that_compare_equal_are_kept_apart(place, dtype):
    def program(x):
        numbers = (1, 1.0, True, 1 + 0j, 0.0, -0.0)
        return [x * n for n in numbers], [(x * n).real.signbit() for n in numbers[-2:]], x.sum(), x.any(0)

    agree(place, program, ar(3, 2, dtype=dtype))


def test_zero_dim_tensors(place):
    def program(x, y):
        x.mul_(3)
        results = x + y, x.sum(0), x.max(), x.cumsum(-1), x.softmax(0), x[None], x.expand(3), x.argmax()
        return results, torch.stack([x, x]), y[x.long() - 5], float(x), int(x), bool(x), x.tolist()

    agree(place, program, torch.tensor(2.0), ar(4, 2))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_tensors(place, shape):
    def program(x):
        x.add_(1)
        reductions = x.sum(), x.sum(0), x.mean(), x.prod(1), x.all(), x.logsumexp(0)
        return (
            reductions,
            x.t() @ x,
            x.view(-1, 2, 1),
            torch.cat([x, x], 1),
            x.softmax(0),
            x.sort(0),
            x.nonzero(),
        )

    agree(place, program, torch.zeros(shape))
    with pytest.raises(RuntimeError):
        place(torch.zeros(shape)).max()


def test_nan_and_infinities(place):
    def program(x):
        along = [
            (x.amax(dim), x.min(dim), x.argmax(dim), x.sum(dim), x.nansum(dim), x.cumsum(dim), x.softmax(dim))
            for dim in (0, 1)
        ]
        ordered = x.sort(dim=0, stable=True), x.topk(2, 0).values, x.median(), x.max(), x.logsumexp(0)
        return along, ordered, x.isnan(), x.nan_to_num(), x.clamp(0, 1), x == x, torch.equal(x, x), x.relu()

    agree(place, program, SPECIAL, exact=False)


def test_integers_are_exact_and_wrap_around(place):
    def program(x):
        small = x.to(torch.uint8)
        return (
            x.sum(),
            x.prod(0),
            x // -3,
            x % 7,
            small * small,
            small.sum(0, dtype=torch.uint8),
            x.max(),
            x >> 3,
        )

    agree(place, program, ar(4, 3, dtype=torch.int64) * 37 + 2**60)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_accumulate_in_float32(dtype):
    x = torch.tensor([2048.0, 1, 1, -2048, 1, 1, 1, 1], dtype=dtype)
    agree(placer((4,), [S(0)]), lambda x: (x.sum(), x.mean(), x.cumsum(0)[-1]), x)


def test_complex_numbers(place):
    def program(x):
        return x.abs(), x.mean(0), x.var(), x @ x.mH, x.real + x.imag, torch.fft.fft(x), x.norm(), x.sgn()

    agree(place, program, torch.randn(4, 3, dtype=torch.complex64), exact=False)


def test_the_default_dtype_is_that_of_the_call(executor, shard):
    def program(x):
        results = []
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            torch.set_default_dtype(dtype)
            try:
                results += [
                    x / 3,
                    x.sin(),
                    x * 0.1,
                    x < 2**24 + 0.5,
                    x.logsumexp(0),
                    torch.where(x > 2, 0.1, x),
                ]
                results += [x.clamp(0.1), 2.5**x, torch.polygamma(1, x + 1), x.erf()]
            finally:
                torch.set_default_dtype(torch.float32)
        return results

    agree(shard, program, torch.tensor([[0, 1], [2, 3], [5, 7], [2**24, 2**24 + 1]]), exact=False)


def test_shapes_that_depend_on_values(place):
    def program(x):
        mask = x % 3 == 0
        found = x.nonzero(), x[mask], x.masked_select(mask), torch.where(mask), x[mask[:, 0]], x[x < 0]
        counted = (x % 4).unique(return_inverse=True, return_counts=True), x.flatten().long().bincount()
        x[mask] = -x[mask]
        return found, counted, x[0].repeat_interleave(x[0].abs().long()), x.unique_consecutive()

    agree(place, program, ar(4, 3))


@pytest.mark.parametrize(
    ("convert", "value"), list(product([int, float, complex, bool, range], [ar(2), ar(0), ar(1) * 1j]))
)
def test_conversions_to_python_numbers_refuse_what_torch_refuses(shard, convert, value):
    def outcome(x):
        try:
            return convert(x)
        except (RuntimeError, TypeError, ValueError) as error:
            return type(error), str(error)

    assert outcome(shard(value)) == outcome(value)


@pytest.mark.parametrize(
    "scale",
    [lambda y: y / 0, lambda y: y * torch.inf, lambda y: y.div_(0.0), lambda y: y.add(y, alpha=torch.inf)],
)
def test_a_number_never_turns_the_zero_parts_of_a_lookup_into_nan(scale):
    whole = torch.tensor([[1.0, 2, 3], [4, 5, 6]])
    x = dt.distribute_tensor(whole, dt.init_device_mesh("cpu", (3,)), [dt.Shard(1)])
    assert scale(x[:, [0, 2]]).tolist() == scale(whole[:, [0, 2]]).tolist()
