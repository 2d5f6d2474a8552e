"""Interrupt loops of calls at random moments, and check the tensors after each. Usage: EXECUTOR COUNT"""

import faulthandler
import random
import signal
import subprocess
import sys

import torch

import dtorch_core as dt

# The signal comes from another process, since a thread could send it only when it has the GIL.
SENDER = """
import os, signal, sys, time
for line in sys.stdin:
    time.sleep(float(line))
    os.kill(os.getppid(), signal.SIGINT)
"""


def loops(mesh):
    """Pairs of a step, and a check that holds between any two of its calls."""

    def zeros(*shape):
        return dt.zeros(*shape, device_mesh=mesh, placements=[dt.Shard(0)])

    x, pair, state = zeros(6, 2), [zeros(4), zeros(4)], zeros(4)
    copied, deep = x[::4], x[1:][:, :1][1:]
    pending = dt.from_local_tensors([torch.ones(2)] * 2, mesh, [dt.Partial()])
    weight, plain = zeros(4, 4).requires_grad_(), torch.zeros(6, 2)
    replay = dt.capture(lambda: state.add_(1).sum())

    def is_even(tensor):
        return len(set(tensor.flatten().tolist())) == 1

    def views_agree():
        rows = x.tolist()
        return is_even(x) and copied.tolist() == rows[::4] and deep.tolist() == [row[:1] for row in rows[2:]]

    def parts_agree():
        return torch.equal(pending.full_tensor(), sum(pending.local_tensors()))

    return [
        (x.tolist, views_agree),
        (lambda: (x.add_(1), copied.mul_(1), deep.mul_(1)), views_agree),
        (lambda: (x.add_(1), (x.sum(0) + 1).relu(), x.sum().item()), views_agree),
        (lambda: (x.add_(plain), x.copy_(x + torch.rand(())), dt.synchronize()), views_agree),
        (lambda: [x.add_(1).full_tensor_async() for _ in range(20)], views_agree),
        (lambda: (pending.mul_(-1), pending.relu()), parts_agree),
        (lambda: torch._foreach_add_(pair, 1), lambda: is_even(torch.cat(pair))),
        (lambda: (plain.copy_(x * 0), x.nonzero()), lambda: not plain.any()),
        (lambda: (weight @ weight).sum().backward(), lambda: weight.grad is None or not weight.grad.any()),
        (replay, lambda: is_even(state)),
    ]


def main(executor, count):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    dt.init(executor)
    pairs, draw = loops(dt.init_device_mesh("cpu", (2,))), random.Random(0)
    for step, _ in pairs * 3:  # torch imports more of itself at first, which an interrupt would break
        step()
    with subprocess.Popen([sys.executable, "-c", SENDER], stdin=subprocess.PIPE, bufsize=0) as sender:
        for turn in range(count):
            step, holds = pairs[turn % len(pairs)]
            faulthandler.dump_traceback_later(60, exit=True)
            try:
                sender.stdin.write(b"%f\n" % draw.uniform(0, 0.002))
                while True:
                    step()
            except KeyboardInterrupt as error:
                interrupt = error  # a notebook keeps it too, and with it all the frames
            if not (holds() and torch.is_grad_enabled()):
                raise AssertionError(f"interrupt {turn} did harm") from interrupt
    dt.synchronize()
    faulthandler.cancel_dump_traceback_later()
    print(f"{executor}: {count} interrupts did no harm")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
