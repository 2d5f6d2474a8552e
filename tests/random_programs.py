"""Random programs, run line by line on distributed tensors and on plain ones.

All values are small integers, so the two must agree exactly. `make test-programs` runs this file.
"""

import argparse
import copy
import math
import random
import warnings
from collections import Counter
from typing import ClassVar

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import dtorch_core as dt

MESHES = [(2,), (3,), (4,), (2, 2), (2, 3), (1, 2)]
DTYPES = ["torch.float64"] * 4 + ["torch.int64", "torch.complex128", "torch.bool"]
STEPS = {
    "create": 1,
    "compute": 2,
    "view": 3,
    "write": 3,
    "rebind": 1,
    "redistribute": 1,
    "read": 1,
    "drop": 1,
}
LARGEST = 200
MOST_TENSORS = 7
# The calls that torch runs and DTorch refuses, as docs/running/semantics.md lists them.
REFUSALS = ("whose elements share memory", "so one write would be lost", "has yet to read")

rngs = st.randoms(use_true_random=True)


def values(shape, dtype, salt):
    generator = torch.Generator().manual_seed(salt)
    real, imag = torch.randint(-4, 5, (2, *shape), generator=generator)
    return (
        real > 0
        if dtype == torch.bool
        else (real + 1j * imag if dtype.is_complex else real.clone()).to(dtype)
    )


def spread(x, mesh, placements):
    """Distribute `x`, so that no part of a pending sum is the sum itself."""
    y = dt.distribute_tensor(x, mesh, placements)
    if dt.Partial() not in placements or x.dtype == torch.bool or not x.is_contiguous():
        return y
    along = placements.index(dt.Partial())
    shares = [1 - mesh.shape[along] if at[along] == 0 else 1 for at in mesh.coordinates]
    parts = [part + share for part, share in zip(y.local_tensors(), shares, strict=True)]
    return dt.from_local_tensors(parts, mesh, y.placements)


def may_overlap(x):
    reach = 0
    for step, length in sorted((step, n) for step, n in zip(x.stride(), x.shape, strict=True) if n > 1):
        if step <= reach:
            return True
        reach += step * (length - 1)
    return False


class Programs(RuleBasedStateMachine):
    executor = "inline"
    counts: ClassVar = Counter()
    devices = 6

    @initialize(shape=st.sampled_from(MESHES), rng=rngs)
    def start(self, shape, rng):
        shape = shape if math.prod(shape) <= self.devices else (2,)
        dt.init(self.executor)
        self.mesh = mesh = dt.init_device_mesh("cpu", shape)
        shared = {"torch": torch, "values": values, "copy": copy}
        shared |= {kind.__name__: kind for kind in (dt.Shard, dt.Replicate, dt.Partial)}
        self.plain = shared | {"place": lambda x, _: x, "move": lambda x, _: x}
        self.dist = shared | {
            "place": lambda x, placements: spread(x, mesh, placements),
            "move": lambda x, placements: x.redistribute(placements=placements),
            "source": lambda x: x if isinstance(x, dt.Tensor) else x.clone(),
        }
        self.names, self.lines = [], [f"# {self.executor}, mesh {shape}"]
        self.salt = rng.getrandbits(64)
        self.create(rng)

    def teardown(self):
        for name in getattr(self, "names", ()):
            self.compare(name)
        dt.synchronize()

    def fail(self, reason):
        self.names = []
        raise AssertionError("\n".join([reason, *self.lines]))

    def attempt(self, line, scope):
        torch.default_generator.manual_seed(len(self.lines))
        try:
            with warnings.catch_warnings(action="ignore"):
                exec(line, scope)
        except (RuntimeError, IndexError, ValueError, TypeError) as error:
            return error

    def run(self, line):
        """Run a line on both sides. `source` marks what a write reads, which is read before the write."""
        self.lines.append(line)
        self.counts["steps"] += 1
        ours = self.attempt(line, self.dist)
        if ours and any(reason in str(ours) for reason in REFUSALS):
            self.counts["refused by DTorch alone"] += 1
            return False
        self.plain["source"] = (lambda x: x) if ours else torch.clone
        theirs = self.attempt(line, self.plain)
        if bool(ours) != bool(theirs):
            self.fail(f"DTorch raised {ours!r}, torch raised {theirs!r}")
        self.counts["refused by both"] += bool(ours)
        return not ours

    def define(self, *expressions, together=None):
        names = [f"t{len(self.lines)}{suffix}" for suffix in ("", "b")[: 2 if together else 1]]
        if self.run(f"{', '.join(names)} = {together or expressions[0]}"):
            self.names += names
            for name in names:
                self.compare_meta(name)
        self.prune()

    def prune(self):
        """Drop what has grown too large to stay exact, or to stay quick."""
        for name in list(self.names):
            x = self.plain[name]
            large = x.numel() and x.dtype != torch.bool and x.abs().max() > LARGEST
            if large or x.numel() > 300 or x.ndim > 4 or len(self.names) > MOST_TENSORS:
                self.compare(name)
                self.forget(name)
        if not self.names:
            self.create(random.Random(len(self.lines)))

    def forget(self, name):
        self.lines.append(f"del {name}")
        self.names.remove(name)
        del self.plain[name], self.dist[name]

    def compare_meta(self, name):
        def meta(x):
            steps = [step for step, n in zip(x.stride(), x.shape, strict=True) if n > 1 and x.numel()]
            return x.shape, x.dtype, steps, x.numel() and x.storage_offset(), x.is_conj(), x.is_neg()

        if meta(self.dist[name]) != meta(self.plain[name]):
            self.fail(f"{name} has {meta(self.dist[name])}, not {meta(self.plain[name])}")

    def compare(self, name):
        self.compare_meta(name)
        x, expected = self.dist[name], self.plain[name]
        try:
            got = x.full_tensor() if isinstance(x, dt.Tensor) else x
        except dt.DTorchError as error:
            self.fail(f"reading {name} raised {error!r}")
        if not torch.equal(got, expected):
            self.fail(f"{name} is\n{got}, not\n{expected}")

    def pick(self, rng, wanted=lambda name: True):
        """A tensor, more often a recent one. If none is wanted, any."""
        names = [name for name in self.names if wanted(name)] or self.names
        name = rng.choices(names, range(1, len(names) + 1))[0]
        return name, self.plain[name]

    def distributed(self, name):
        return isinstance(self.dist[name], dt.Tensor)

    def placements(self, rng, shape, dtype):
        pending = dt.Partial("sum" if dtype.is_complex else rng.choice(["sum", "sum", "max", "min"]))
        found = []
        for count in self.mesh.shape:
            dim = rng.randrange(len(shape)) if shape else None
            choices = [dt.Replicate(), pending] + [dt.Shard(dim or 0)] * 3 * bool(shape)
            if shape and not any(p.is_shard(dim) for p in found):
                cuts = [0, *sorted(rng.randint(0, shape[dim]) for _ in range(count - 1)), shape[dim]]
                choices.append(dt.Shard(dim, sizes=[cuts[k + 1] - cuts[k] for k in range(count)]))
                choices.append(dt.Shard(dim, groups=[cuts[1], shape[dim] - cuts[1]]))
            found.append(rng.choice(choices))
        return found

    def fresh(self, rng, shape, dtype):
        made = f"values({tuple(shape)}, {dtype}, {rng.randrange(100)})"
        if len(shape) > 1 and rng.random() < 0.3:
            made += ".mT.contiguous().mT"
        if rng.random() < 0.15:
            return made
        return f"place({made}, {self.placements(rng, shape, eval(str(dtype)))})"

    def partner(self, rng, x):
        """Something that broadcasts to `x`: a tensor that may share its storage, or a new one."""

        def fits(name):
            y = self.plain[name]
            pairs = zip(reversed(y.shape), reversed(x.shape), strict=False)
            return y.ndim <= x.ndim and all(a in (1, b) for a, b in pairs)

        if any(map(fits, self.names)) and rng.random() < 0.7:
            return self.pick(rng, fits)[0]
        shape = [rng.choice([n, n, n, 1]) for n in x.shape[rng.choice([0, 0, 1]) :]]
        return self.fresh(rng, shape, x.dtype)

    def view_of(self, rng, name, x):
        a, b = (rng.randrange(max(x.ndim, 1)) for _ in range(2))
        length = x.shape[a] if x.ndim else 1
        start, stop = sorted(rng.randint(0, length) for _ in range(2))
        stop += start == stop
        skip, at = ":, " * a, rng.randrange(max(length, 1))
        factors = [rng.choice([n for n in range(1, 7) if x.numel() % n == 0]), -1]
        rng.shuffle(factors)
        choices = [
            f"[{skip}{start}:{stop}]",
            f"[{skip}{start}:]",
            f"[{skip}:{stop}]",
            f"[{skip}{rng.randint(0, 1)}::2]",
            f"[{skip}{at}]",
            f".unbind({a})[{at}]",
            f".split({rng.randint(1, 3)}, {a})[-1]",
            f".chunk(2, {a})[0]",
            f".transpose({a}, {b})",
            f".permute({rng.sample(range(x.ndim), x.ndim)})",
            f".view({factors})",
            f".reshape({factors})",
            f".flatten({min(a, b)}, {max(a, b)})",
            f".unsqueeze({a})",
            ".squeeze()",
            f".expand({[2] * rng.randint(0, 1) + [3 if n == 1 else n for n in x.shape]})",
            f".diagonal({rng.randint(-1, 1)}, 0, -1)",
            f".unfold({a}, {rng.randint(1, 2)}, {rng.randint(1, 3)})",
            rng.choice([".detach()", ".data", ".contiguous()", "[...]"]),
            f".as_strided{self.window(rng, x)}",
        ]
        if x.is_complex():
            choices += [".conj()", ".conj()", ".real", ".imag", ".imag", ".mH", ".resolve_conj()"]
            if rng.random() < 0.1:
                return f"torch.view_as_real({name})"
        return name + rng.choice(choices)

    def window(self, rng, x):
        """A size, strides and an offset that stay between the first and last element of `x`."""
        room = x.numel() and sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        offset, size, stride = rng.randint(0, room // 2), [], []
        room -= offset
        for _ in range(rng.randint(1, 3)):
            stride.append(rng.choice([*x.stride(), *x.stride(), 1, 2, 3]))
            size.append(x.numel() and rng.randint(1, min(4, room // max(stride[-1], 1) + 1)))
            room -= max(size[-1] - 1, 0) * stride[-1]
        return size, stride, x.numel() and x.storage_offset() + offset

    @rule(rng=rngs)
    def step(self, rng):
        """One rule for all steps: with one each, hypothesis leaves views or writes out of many programs."""
        rng.seed(rng.getrandbits(64) ^ self.salt)  # hypothesis often repeats a seed in another program
        getattr(self, rng.choices(list(STEPS), list(STEPS.values()))[0])(rng)

    def create(self, rng):
        lengths = [1, 2, 2, 3, 3, 4, 4, 4, 5, 6, 6]
        shape = [
            rng.choice(lengths) if rng.random() < 0.98 else 0
            for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3]))
        ]
        self.define(self.fresh(rng, shape, rng.choice(DTYPES)))

    def compute(self, rng):
        name, x = self.pick(rng)
        other, dim = self.partner(rng, x), rng.randrange(max(x.ndim, 1))
        order = f"torch.arange({x.shape[dim] if x.ndim else 1})"
        choices = [
            f"{name} {rng.choice('++-*')} {other}",
            f"{other} {rng.choice('+*')} {name}",
            f"torch.eq({other}, {name})",
            f"{name} {rng.choice('+*')} {rng.randint(-2, 3)}",
            f"-{name}",
            f"{name}.clone()",
            f"{name}.sum({dim}, keepdim={rng.random() < 0.5})",
            f"{name}.sum()",
            f"{name}.{rng.choice(['amax', 'amin', 'argmax', 'cumsum', 'flip', 'any'])}({dim})",
            f"{name}.sort(dim={dim}, stable=True).{rng.choice(['values', 'indices'])}",
            f"torch.maximum({name}, {other})",
            f"torch.where({other} != 0, {name}, 1)",
            f"torch.{rng.choice(['cat', 'stack'])}([{name}, {name} * 2], {dim})",
            f"{name}.roll(1, {dim})",
            f"{name}.index_select({dim}, {order}.flip(0))",
            f"{name}[{name} != 0]",
            f"({name} != 0).to({rng.choice(DTYPES)})",
            f"torch.randint_like({name}, 5, dtype=torch.int64)",
        ]
        if x.ndim > 1 and x.dtype != torch.bool:
            choices += [f"{name} @ {name}.mT", f"{name}.mT @ {name}", f"{name}.tril()"]
        self.define(rng.choice(choices))

    def view(self, rng):
        name, x = self.pick(rng)
        self.define(self.view_of(rng, name, x))

    def write(self, rng):
        name, x = self.pick(rng)
        if rng.random() < 0.3:  # through a view that nothing else holds
            name = self.view_of(rng, name, x)
            try:
                x = eval(name, self.plain)
            except (RuntimeError, IndexError, ValueError):
                return
        other, dim = f"source({self.partner(rng, x)})", rng.randrange(max(x.ndim, 1))
        choices = [f"{name}.zero_()", f"{name}.fill_({rng.randint(-3, 3)})"]
        if not may_overlap(x):  # otherwise torch's own result depends on the order of the elements
            first = "torch.tensor([0])"
            choices += [
                f"{name}.{rng.choice(['add_', 'add_', 'sub_', 'mul_'])}({other})",
                f"{name}.{rng.choice(['add_', 'mul_'])}({rng.randint(-2, 2)})",
                f"{name}.copy_({other}.to({x.dtype}, copy=False))",
                f"{name}[...] = {other}" if x.dtype.is_complex else f"{name}.clamp_(-2, 2)",
                f"{name}.neg_()",
                f"{name}.masked_fill_({other} != 0, 3)",
                f"{name}[{name} != 0] = 2",
                f"{name}.cumsum_({dim})",
                f"{name}.random_(0, 2)",
                f"torch.add({other}, {name}.clone(), out={name})",
            ]
            if x.numel():
                choices.append(f"{name}.index_fill_({dim}, {first}, 4)")
            if x.ndim > 1:
                choices += [f"{name}.triu_()", f"torch._foreach_add_(list({name}.unbind({dim})), 1)"]
        self.run(rng.choice(choices))
        self.prune()

    def rebind(self, rng):
        name, x = self.pick(rng, self.distributed)
        other, y = self.pick(rng, self.distributed)
        dim = rng.randrange(max(x.ndim, 1))
        choices = [
            f"{name}.transpose_({dim}, -1)",
            f"{name}.unsqueeze_({dim})",
            f"{name}.squeeze_()",
            f"{name}.as_strided_{self.window(rng, x)}",
        ]
        if self.distributed(name) and self.distributed(other) and x.dtype == y.dtype:
            choices += [f"{name}.data = {other}", f"{name}.set_({other})"]
        if x.numel() and x.is_contiguous() and not x.is_conj() and not x.is_neg():
            choices += [
                f"{name}.resize_({rng.randint(1, x.numel())})",
                f"{name}.resize_({x.numel() + rng.randint(1, 5)})[{x.numel()}:].fill_(1)",
                f"torch.cat([{other}.flatten() != 0] * 2, out={name}.resize_(0))",
            ]
        self.run(rng.choice(choices))
        self.compare_meta(name)
        self.prune()

    def redistribute(self, rng):
        name, x = self.pick(rng, self.distributed)
        if self.distributed(name):
            placements = self.placements(rng, x.shape, x.dtype)
            self.define(f"move({name}, {placements}).clone(memory_format=torch.contiguous_format)")

    def read(self, rng):
        name, x = self.pick(rng)
        other, y = self.pick(rng)
        alike = x.dtype == y.dtype and not any(t.is_conj() or t.is_neg() for t in (x, y))
        if rng.random() < 0.2 and alike:
            self.define(together=f"copy.deepcopy(({name}, {other}))")
        else:
            self.lines.append(f"# read {name}")
            self.counts["steps"] += 1
            self.compare(name)

    def drop(self, rng):
        self.counts["steps"] += 1
        self.forget(rng.choice(self.names))
        self.prune()


def run_programs(executor, programs, start=0, shrink=True, devices=6):
    """Run this many programs of up to 50 steps, and return what was counted."""
    machine = type("Programs", (Programs,), {"executor": executor, "counts": Counter(), "devices": devices})
    options = settings(
        max_examples=programs,
        stateful_step_count=50,
        deadline=None,
        database=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
    )
    try:
        run_state_machine_as_test(seed(start)(machine), settings=options)
    finally:
        dt.shutdown()
    return machine.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-shrink", action="store_true", help="show a failing program at once")
    arguments = parser.parse_args()
    total, turn = Counter(), 0
    while total["steps"] < arguments.steps:
        executor = ("threads", "inline")[turn % 2]
        # Later programs of a long search are mostly variations of earlier ones, so searches are short.
        total += run_programs(executor, 20, arguments.seed * 10_000 + turn, not arguments.no_shrink)
        turn += 1
        print(", ".join(f"{count} {what}" for what, count in total.items()), flush=True)
    print("no difference found")
