import math

import pytest
import torch
import torch.nn.functional as F

import dtorch_core as dt
from dtorch_ops_standard._elementwise.counter_rng import splitmix
from same_answer import LAYOUTS, S, agree, ar, placer, whole

# None of these needs the values of x.
DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": lambda x: torch.randn_like(x, dtype=torch.float64),
    "randn_like complex": lambda x: torch.randn_like(x, dtype=torch.complex64),
    "rand_like contiguous": lambda x: torch.rand_like(x, memory_format=torch.contiguous_format),
    "randint_like": lambda x: (torch.randint_like(x, 9), torch.randint_like(x, -5, 5, dtype=torch.int8)),
    "uniform_": lambda x: x.uniform_(-1, 2),
    "normal_": lambda x: x.normal_(1, 2),
    "log_normal_": lambda x: x.log_normal_(),
    "exponential_": lambda x: x.exponential_(2),
    "cauchy_": lambda x: x.cauchy_(),
    "geometric_": lambda x: x.geometric_(0.3),
    "bernoulli_": lambda x: (x.bernoulli_(0.3), torch.bernoulli(x, 0.6)),
    "random_": lambda x: (x.random_().clone(), x.random_(7).clone(), x.random_(2, 5)),
    "kaiming": torch.nn.init.kaiming_uniform_,
}
LOCAL_DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "dropout1d": lambda x: F.dropout1d(x, 0.5),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "native_dropout": lambda x: [
        torch.native_dropout(x, p, train) for p, train in [(0.3, True), (1, True), (0.3, False)]
    ],
    "normal": lambda x: (
        torch.normal(x, 2.0),
        torch.normal(1.0, x),
        torch.normal(x, x),
        torch.normal(ar(6), x),
    ),
}
OTHER_DRAWS = {
    "bernoulli": lambda x: (torch.bernoulli(x / 48), x.clone().bernoulli_(x[0] / 48)),
    "multinomial": lambda x: torch.multinomial(x + 1, 3),
    "poisson": torch.poisson,
    "rrelu": lambda x: F.rrelu(x - 20, training=True),
    "gumbel": lambda x: F.gumbel_softmax(x, hard=True).argmax(1),
    "out": lambda x: torch.rand(6, 8, out=x.t()),
}
ALL_DRAWS = DRAWS | LOCAL_DRAWS | OTHER_DRAWS


@pytest.mark.parametrize("name", ALL_DRAWS)
def test_draws_match_one_device_between_plain_ones(place, name):
    agree(place, lambda x: (torch.rand(3), ALL_DRAWS[name](x), torch.randn(3)), ar(8, 6))


@pytest.mark.parametrize("name", [*DRAWS, "dropout", "native_dropout"])
def test_strides_decide_the_order_of_draws_as_in_torch(shard, name):
    for view in (torch.t, lambda x: x[:, ::2], lambda x: x[1:, 1:].t()):
        agree(shard, lambda x, view=view: ALL_DRAWS[name](view(x)), ar(8, 6))


@pytest.mark.parametrize("name", DRAWS | LOCAL_DRAWS)
def test_draws_gather_nothing(shard, name):
    x = shard(ar(8, 6))
    with dt.strict(), dt.trace() as trace:
        ALL_DRAWS[name](x)
    assert not [each for each in trace.collectives if each.kind != "scatter" and each.bytes > 8]
    assert trace.fallbacks


def test_explicit_generators(place):
    def program(x):
        generator = torch.Generator().manual_seed(5)
        drawn = [x.normal_(generator=generator).clone(), torch.rand(2, generator=generator)]
        drawn += [
            x.normal_(generator=generator).clone(),
            x.normal_(generator=torch.Generator().manual_seed(6)),
        ]
        drawn += [torch.multinomial(x.abs(), 2, generator=generator), torch.normal(x, generator=generator)]
        return drawn, generator.get_state()

    agree(place, program, ar(8, 6))


def test_factories_match_torch(mesh):
    where = {"device_mesh": mesh, "placements": [S(1)]}
    got = [dt.rand(3, 5, **where), dt.randn((4, 5), **where), dt.randint(2, 9, (3, 5), **where)]
    torch.manual_seed(0)
    for x, expected in zip(
        got, [torch.rand(3, 5), torch.randn(4, 5), torch.randint(2, 9, (3, 5))], strict=True
    ):
        assert torch.equal(x.full_tensor(), expected)


def test_attention_drops_the_weights_that_torch_drops(place):
    def program(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.4)

    agree(place, program, torch.randn(2, 2, 5, 4), exact=False)


def test_dropout_has_torchs_gradient(place):
    agree(place, lambda x: F.dropout(x, 0.5).sum().backward(), ar(8, 6).requires_grad_())


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_bad_arguments_raise_at_the_call_and_draw_nothing(rng):
    dt.init(rng=rng)
    x, state = placer((2,), [S(0)])(ar(4)), torch.get_rng_state()
    for call in (lambda: x.uniform_(2, 1), lambda: x.normal_(0, -1), lambda: x.long().normal_()):
        with pytest.raises(dt.InputError):
            call()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rng", ["torch", "sharded"])
def test_draws_are_inferred_under_the_meta_executor(rng):
    dt.init("meta", rng=rng)
    x = dt.randn(4, 6, device_mesh=dt.init_device_mesh("cpu", (2,)), placements=[S(1)])
    assert F.dropout(torch.rand_like(x)).placements == (S(1),)


def test_an_unknown_rng_is_refused():
    with pytest.raises(dt.InputError, match="'torch' or 'sharded'"):
        dt.init(rng="philox")


def test_the_counter_gives_splitmix64():
    def reference(state):
        while True:
            z = state = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    got = splitmix(torch.tensor(1234567), torch.arange(50)).tolist()
    assert all(a % 2**64 == b for a, b in zip(got, reference(1234567), strict=False))


@pytest.mark.parametrize("name", [*DRAWS, "dropout", "native_dropout", "normal", "bernoulli"])
def test_sharded_draws_are_the_same_on_every_layout(name):
    dt.init(rng="sharded")
    results = []
    for layout in [*LAYOUTS.values(), ((1,), [S(0)]), ((2,), [S(1, groups=3)])]:
        x = placer(*layout)(ar(8, 6))
        torch.manual_seed(3)
        with dt.trace() as trace:
            drawn = ALL_DRAWS[name](x)
        assert not trace.fallbacks
        assert "scatter" not in [each.kind for each in trace.collectives]
        results.append(whole(drawn))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_sharded_draws_follow_the_generator_and_hold_nothing_whole():
    dt.init(rng="sharded")
    where = {"device_mesh": dt.init_device_mesh("cpu", (2,)), "placements": [S(1)]}

    def draw(**options):
        with dt.strict(fallbacks=False), dt.trace() as trace:
            made = dt.rand(3, 8, **where, **options), dt.randn((3, 8), **where, **options)
            made += (dt.randint(5, 1000, (3, 8), **where, **options),)
        assert not trace.collectives
        assert all(x.local_shapes == [(3, 4)] * 2 for x in made)
        return [x.tolist() for x in made]

    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first == draw(generator=torch.Generator().manual_seed(0))
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert dt.randn(2, 2, requires_grad=True, **where).is_leaf


COUNT = 150_000  # more than one chunk on each device
CDFS = {
    "uniform_": (lambda x: x.uniform_(-1, 3), lambda x: (x + 1) / 4),
    "normal_": (lambda x: x.normal_(1, 2), lambda x: torch.special.ndtr((x - 1) / 2)),
    "complex": (
        lambda x: torch.randn_like(x, dtype=torch.complex64).imag,
        lambda x: torch.special.ndtr(x * 2**0.5),
    ),
    "log_normal_": (lambda x: x.log_normal_(0.5, 2), lambda x: torch.special.ndtr((x.log() - 0.5) / 2)),
    "exponential_": (lambda x: x.exponential_(3), lambda x: 1 - (-3 * x).exp()),
    "cauchy_": (lambda x: x.cauchy_(1, 2), lambda x: 0.5 + ((x - 1) / 2).atan() / math.pi),
    "geometric_": (lambda x: x.geometric_(0.2), lambda x: 1 - 0.8**x),
    "bernoulli_": (lambda x: x.bernoulli_(0.3), lambda x: 0.7 + 0.3 * x),
    "bernoulli": (lambda x: torch.bernoulli(x.fill_(0.3)), lambda x: 0.7 + 0.3 * x),
    "dropout": (lambda x: F.dropout(x.fill_(0.75), 0.25), lambda x: 0.25 + 0.75 * x),
    "random_": (lambda x: x.random_(-3, 7), lambda x: (x + 4) / 10),
    "random_ int64": (lambda x: x.long().random_(), lambda x: x / 2**63),
}


@pytest.mark.parametrize("name", CDFS)
def test_sharded_draws_have_the_right_distribution(name):
    dt.init(rng="sharded")
    draw, cdf = CDFS[name]
    x = draw(placer((2,), [S(0)])(torch.zeros(COUNT))).full_tensor().double()
    seen, counts = x.unique(return_counts=True)
    # Kolmogorov and Smirnov's bound for a chance of one in a thousand.
    assert (counts.cumsum(0) / COUNT - cdf(seen)).abs().max() < 1.95 / math.sqrt(COUNT)
    for lag in (1, 2, 65536, COUNT // 2):
        pairs = torch.stack([cdf(x[:-lag]), cdf(x[lag:])])
        assert torch.corrcoef(pairs)[0, 1].abs() < 4 / math.sqrt(COUNT - lag)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_uniform_draws_leave_out_the_upper_end(dtype):
    dt.init(rng="sharded")
    x = placer((2,), [S(0)])(torch.zeros(20_000, dtype=dtype)).uniform_(1, 2)
    assert x.min() == 1
    assert x.max() < 2


def test_sharded_bernoulli_refuses_a_bad_probability():
    dt.init(rng="sharded")
    with pytest.raises(dt.WorkerError, match="between 0 and 1"):
        torch.bernoulli(placer((2,), [S(0)])(ar(4))).tolist()


@pytest.mark.parametrize(
    ("args", "dtype", "local"),
    [
        ((7,), None, True),
        ((9, -4, -3), torch.int8, True),
        ((3, 200, 7), torch.bfloat16, True),
        ((2**24 - 20, 2**24), torch.float32, True),
        ((2**24, 2**24 + 40), torch.float32, False),
        ((0, 1, 0.1), None, False),
        ((0,), None, False),
    ],
)
def test_arange_is_counted_on_the_devices_where_that_is_exact(mesh, args, dtype, local):
    with dt.trace() as trace:
        x = dt.arange(*args, dtype=dtype, device_mesh=mesh, placements=[S(0)])
    assert (not trace.collectives) == local
    torch.testing.assert_close(x.full_tensor(), torch.arange(*args, dtype=dtype), rtol=0, atol=0)
