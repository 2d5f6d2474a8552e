"""Pieces, error reports and votes over gloo."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

import dtorch_core as dt
from dtorch_cluster import _compat
from dtorch_cluster._transport.base import Exchange
from dtorch_cluster._transport.process_groups import GlooTransport, ProcessGroups
from dtorch_cluster._workers.communicator import ProcessCommunicator

MEMBERS = [dt.Device("cpu", number) for number in range(4)]
WIDE, NARROW = dt.TensorMeta((3, 2), (1, 3), torch.float64), dt.TensorMeta((1, 2), (2, 1), torch.float64)
PARTS = [
    ([(WIDE, MEMBERS[1:3])], [(NARROW, MEMBERS[2])]),
    ([], [(WIDE, MEMBERS[0])]),
    ([(NARROW, MEMBERS[:1])], [(WIDE, MEMBERS[0])]),
    ([], []),
]


def test_pieces_and_reports_reach_their_receivers():
    store, wide, narrow = dist.HashStore(), torch.randn(3, 2).double(), torch.randn(1, 2).double()
    gloo = partial(_compat.gloo_group, timeout=timedelta(seconds=60), host="127.0.0.1")

    def member(rank):
        transport = GlooTransport(ProcessGroups(MEMBERS[rank], lambda: store, gloo))
        send_receive = transport.prepare(Exchange("compute", MEMBERS, *PARTS[rank]))
        good = [[wide], [], [narrow], []][rank]

        def use(arrived):
            return arrived if isinstance(arrived, bytes) else [each.tolist() for each in arrived]

        vote = ProcessCommunicator(MEMBERS[rank], transport, None, None, None, None).prepare_vote(MEMBERS)
        assert [vote(None), vote(b"no" if rank == 2 else None), vote(None)] == [None, b"no", None]
        return [send_receive(pieces, use) for pieces in (good, b"it failed" if rank == 0 else good, good)]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(member, range(4)))
    told = [[wide.tolist()], b"it failed", [wide.tolist()]]
    assert found == [[[narrow.tolist()]] * 3, told, told, [[]] * 3]
