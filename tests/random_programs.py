"""Random programs, run line by line on distributed tensors and on plain ones.

All values are small integers, so the two must agree exactly. `make test-programs` runs this file.
"""

import argparse
import copy
import warnings
from collections import Counter
from typing import ClassVar

import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import dtorch_core as dt
from dtorch_testing import strategies

DTYPES = [torch.float64] * 4 + [torch.int64, torch.complex128, torch.bool]
LENGTHS = [2, 3, 4, 1, 2, 3, 4, 4, 5, 6, 6] * 4 + [0]
LARGEST = 200
MOST_TENSORS = 7
# The calls that torch runs and DTorch refuses, as docs/running/semantics.md lists them.
REFUSALS = ("whose elements share memory", "so one write would be lost", "has yet to read")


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


class Lines:
    """Draws lines of code that suit the tensors which a program has so far."""

    def __init__(self, draw, program):
        self.draw, self.program = draw, program

    def choice(self, options):
        """One of the options. A function stands for what it returns, so that only its choices are drawn."""
        chosen = self.draw(st.sampled_from(options))
        return chosen() if callable(chosen) else chosen

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def dim(self, x):
        return self.between(0, max(x.ndim, 1) - 1)

    def tensor(self, wanted=lambda name: True):
        """A tensor's name and plain value, more often a recent one's. If none is wanted, any."""
        names = [name for name in self.program.names if wanted(name)] or self.program.names
        name = self.choice([name for age, name in enumerate(names[::-1]) for _ in range(len(names) - age)])
        return name, self.program.plain[name]

    def placements(self, shape, dtype):
        return self.draw(strategies.placements(self.program.mesh, shape, dtype))

    def fresh(self, shape, dtype):
        made = f"values({tuple(shape)}, {dtype}, {self.between(0, 99)})"
        made += self.choice(["", "", ".mT.contiguous().mT"]) if len(shape) > 1 else ""
        return self.choice([lambda: f"place({made}, {self.placements(shape, dtype)})"] * 6 + [made])

    def partner(self, x):
        """Something that broadcasts to `x`: a tensor that may share its storage, or a new one."""

        def fits(name):
            y = self.program.plain[name]
            pairs = zip(reversed(y.shape), reversed(x.shape), strict=False)
            return y.ndim <= x.ndim and all(a in (1, b) for a, b in pairs)

        if any(map(fits, self.program.names)) and self.choice([True, True, False]):
            return self.tensor(fits)[0]
        return self.fresh([self.choice([n, n, n, 1]) for n in x.shape[self.choice([0, 0, 1]) :]], x.dtype)

    def window(self, x):
        """A size, strides and an offset that stay between the first and last element of `x`."""
        room = x.numel() and sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
        offset, size, stride = self.between(0, room // 2), [], []
        room -= offset
        for _ in range(self.between(1, 3)):
            stride.append(self.choice([*x.stride(), *x.stride(), 1, 2, 3]))
            size.append(x.numel() and self.between(1, min(4, room // max(stride[-1], 1) + 1)))
            room -= max(size[-1] - 1, 0) * stride[-1]
        return size, stride, x.numel() and x.storage_offset() + offset

    def creation(self):
        shape = [self.choice(LENGTHS) for _ in range(self.choice([1, 2, 2, 2, 3, 3, 0]))]
        return self.fresh(shape, self.choice(DTYPES))

    def slice(self, tensor=None):
        name, x = tensor or self.tensor()
        dim = self.dim(x)
        length, skip = x.shape[dim] if x.ndim else 1, ":, " * dim
        start, stop = sorted(self.between(0, length) for _ in range(2))
        at = min(start, max(length - 1, 0))
        return name + self.choice(
            [
                f"[{skip}{start}:{stop + (start == stop)}]",
                f"[{skip}{start}:]",
                f"[{skip}:{stop + (start == stop)}]",
                f"[{skip}{start % 2}::2]",
                f"[{skip}{at}]",
                f".unbind({dim})[{at}]",
                f".split({1 + stop % 3}, {dim})[-1]",
                f".chunk(2, {dim})[0]",
            ]
        )

    def rearrangement(self, tensor=None):
        name, x = tensor or self.tensor()
        a, b = self.dim(x), self.dim(x)

        def factors():
            return [self.choice([n for n in range(1, 7) if x.numel() % n == 0]), -1][:: self.choice([1, -1])]

        return name + self.choice(
            [
                f".transpose({a}, {b})",
                lambda: f".permute({self.draw(st.permutations(range(x.ndim)))})",
                lambda: f".view({factors()})",
                lambda: f".reshape({factors()})",
                f".flatten({min(a, b)}, {max(a, b)})",
                f".unsqueeze({a})",
                ".squeeze()",
                lambda: self.choice([".detach()", ".data", ".contiguous()", "[...]"]),
            ]
        )

    def restriding(self, tensor=None):
        name, x = tensor or self.tensor()
        options = [
            lambda: f"{name}.expand({[2] * self.between(0, 1) + [3 if n == 1 else n for n in x.shape]})",
            lambda: f"{name}.unfold({self.dim(x)}, {self.between(1, 2)}, {self.between(1, 3)})",
            lambda: f"{name}.as_strided{self.window(x)}",
            *[lambda: f"{name}.diagonal({self.between(-1, 1)}, 0, -1)"] * (x.ndim > 1),
        ]
        if x.is_complex():
            options += [
                f"{name}.{part}"
                for part in ["conj()", "conj()", "real", "imag", "imag", "mH", "resolve_conj()"]
            ]
            options.append(f"torch.view_as_real({name})")
        return self.choice(options)

    def arithmetic(self):
        name, x = self.tensor()
        other = self.partner(x)
        options = [
            *(f"{name} {sign} {other}" for sign in "+-*"),
            *(f"{other} {sign} {name}" for sign in "+*"),
            f"torch.eq({other}, {name})",
            lambda: f"{name} {self.choice('+*')} {self.between(-2, 3)}",
            f"-{name}",
            f"{name}.clone()",
            f"torch.maximum({name}, {other})",
            f"torch.where({other} != 0, {name}, 1)",
            lambda: f"({name} != 0).to({self.choice(DTYPES)})",
            f"torch.randint_like({name}, 5, dtype=torch.int64)",
        ]
        if x.ndim > 1 and x.dtype != torch.bool:
            options += [f"{name} @ {name}.mT", f"{name}.mT @ {name}", f"{name}.tril()"]
        return self.choice(options)

    def along_a_dim(self):
        name, x = self.tensor()
        dim = self.dim(x)
        return self.choice(
            [
                lambda: f"{name}.sum({dim}, keepdim={self.choice([False, True])})",
                f"{name}.sum()",
                lambda: f"{name}.{self.choice(['amax', 'amin', 'argmax', 'cumsum', 'flip', 'any'])}({dim})",
                lambda: f"{name}.sort(dim={dim}, stable=True).{self.choice(['values', 'indices'])}",
                lambda: f"torch.{self.choice(['cat', 'stack'])}([{name}, {name} * 2], {dim})",
                f"{name}.roll(1, {dim})",
                f"{name}.index_select({dim}, torch.arange({x.shape[dim] if x.ndim else 1}).flip(0))",
                f"{name}[{name} != 0]",
            ]
        )

    def write(self, tensor=None):
        name, x = tensor or self.tensor()
        options = [f"{name}.zero_()", lambda: f"{name}.fill_({self.between(-3, 3)})"]
        if may_overlap(x):  # any other write would depend on the order of the elements
            return self.choice(options)
        other, dim = f"source({self.partner(x)})", self.dim(x)
        options += [
            lambda: f"{name}.{self.choice(['add_', 'add_', 'sub_', 'mul_'])}({other})",
            lambda: f"{name}.{self.choice(['add_', 'mul_'])}({self.between(-2, 2)})",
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
            options.append(f"{name}.index_fill_({dim}, torch.tensor([0]), 4)")
        if x.ndim > 1:
            options += [f"{name}.triu_()", f"torch._foreach_add_(list({name}.unbind({dim})), 1)"]
        return self.choice(options)

    def write_through_a_view(self):
        """Nothing else holds the view."""
        tensor = self.tensor()
        view = self.choice([lambda f=f: f(tensor) for f in (self.slice, self.rearrangement, self.restriding)])
        try:
            return self.write((view, eval(view, self.program.plain)))
        except (RuntimeError, IndexError, ValueError):
            return self.write(tensor)

    def rebinding(self):
        (name, x), (other, y) = self.tensor(self.program.distributed), self.tensor(self.program.distributed)
        options = [
            lambda: f"{name}.transpose_({self.dim(x)}, -1)",
            lambda: f"{name}.unsqueeze_({self.dim(x)})",
            f"{name}.squeeze_()",
            lambda: f"{name}.as_strided_{self.window(x)}",
        ]
        if self.program.distributed(name) and self.program.distributed(other) and x.dtype == y.dtype:
            options += [f"{name}.data = {other}", f"{name}.set_({other})"]
        if x.numel() and x.is_contiguous() and not x.is_conj() and not x.is_neg():
            options += [
                lambda: f"{name}.resize_({self.between(1, x.numel())})",
                lambda: f"{name}.resize_({x.numel() + self.between(1, 5)})[{x.numel()}:].fill_(1)",
                f"torch.cat([{other}.flatten() != 0] * 2, out={name}.resize_(0))",
            ]
        return self.choice(options)

    def redistribution(self):
        name, x = self.tensor(self.program.distributed)
        moved = (
            f"move({name}, {self.placements(x.shape, x.dtype)})" if self.program.distributed(name) else name
        )
        return f"{moved}.clone(memory_format=torch.contiguous_format)"

    def deep_copy(self):
        """Of two tensors, which must share memory afterwards if they did before."""
        name, x = self.tensor()
        other, y = self.tensor()
        alike = x.dtype == y.dtype and not any(t.is_conj() or t.is_neg() for t in (x, y))
        return f"copy.deepcopy(({name}, {other}))" if alike else f"{name}.clone(), {other}.clone()"

    def name(self):
        return self.tensor()[0]


@st.composite
def lines(draw, *kinds):
    """What one of these methods of Lines draws, for the program that is running."""
    return draw(st.sampled_from(kinds))(Lines(draw, draw(st.runner())))


class Programs(RuleBasedStateMachine):
    """Each rule runs one line on both sides. A failure shows the whole program."""

    executor = "inline"
    counts: ClassVar = Counter()
    devices = 6

    @initialize(mesh=st.runner().flatmap(lambda program: strategies.meshes(max_devices=program.devices)))
    def start(self, mesh):
        dt.init(self.executor)
        self.mesh = mesh
        shared = {"torch": torch, "values": values, "copy": copy}
        shared |= {kind.__name__: kind for kind in (dt.Shard, dt.Replicate, dt.Partial)}
        self.plain = shared | {"place": lambda x, _: x, "move": lambda x, _: x}
        self.dist = shared | {
            "place": lambda x, placements: spread(x, mesh, placements),
            "move": lambda x, placements: x.redistribute(placements=placements),
            "source": lambda x: x if isinstance(x, dt.Tensor) else x.clone(),
        }
        self.names, self.lines = [], [f"# {self.executor}, mesh {mesh.shape}"]
        self.prune()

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

    def define(self, expression, count=1):
        names = [f"t{len(self.lines)}{suffix}" for suffix in ("", "b")[:count]]
        if self.run(f"{', '.join(names)} = {expression}"):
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
            self.define(f"place(values((3, 4), torch.float64, 0), {[dt.Shard(0)] * self.mesh.ndim})")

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

    def distributed(self, name):
        return isinstance(self.dist[name], dt.Tensor)

    @rule(expression=lines(Lines.creation))
    def create(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.arithmetic))
    def compute(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.along_a_dim))
    def compute_along_a_dim(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.slice))
    def slice(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.rearrangement))
    def rearrange(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.restriding, Lines.slice))
    def restride(self, expression):
        self.define(expression)

    @rule(expression=lines(Lines.redistribution))
    def redistribute(self, expression):
        self.define(expression)

    @rule(line=lines(Lines.write))
    def write(self, line):
        self.run(line)
        self.prune()

    @rule(line=lines(Lines.write_through_a_view))
    def write_through_a_view(self, line):
        self.write(line)

    @rule(line=lines(Lines.rebinding, Lines.write))
    def rebind(self, line):
        self.run(line)
        for name in self.names:
            self.compare_meta(name)
        self.prune()

    @rule(name=lines(Lines.name), pair=st.none() | st.none() | lines(Lines.deep_copy))
    def read(self, name, pair):
        self.lines.append(f"# read {name}")
        self.counts["steps"] += 1
        self.compare(name)
        if pair:
            self.define(pair, count=2)

    @rule(name=lines(Lines.name))
    def drop(self, name):
        self.counts["steps"] += 1
        self.forget(name)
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
        # After its tenth program a search mostly varies earlier ones, so searches are short.
        total += run_programs(executor, 10, arguments.seed * 10_000 + turn, not arguments.no_shrink)
        turn += 1
        print(", ".join(f"{count} {what}" for what, count in total.items()), flush=True)
    print("no difference found")
