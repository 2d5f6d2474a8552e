"""Captures that are cut into pieces: with no compiler, with the fused pack's, and as CUDA graphs."""

import gc
import shutil
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dtorch_core as dt
from capture_programs import PROGRAMS, replays
from same_answer import LAYOUTS, S, ar, placer

pytestmark = pytest.mark.filterwarnings("error:dt.capture", "error:DTorch runs a piece")


@pytest.fixture
def pieces(monkeypatch):
    """The functions that a compiler would get. They run as they are."""
    found = []
    monkeypatch.setattr("dtorch_ops_fused._replay.compile_piece", found.append)
    return found


@pytest.mark.parametrize("layout", ["R", "S0", "S-1 of 3", "S0,S-1"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_pieces_keep_views_and_writes(pieces, program, layout):
    replays(placer(*LAYOUTS[layout]), PROGRAMS[program], compile=True)


def test_a_long_graph_is_cut_into_equal_pieces(pieces):
    def chain(x):
        for _ in range(100):
            x = (x * 0.5).sin().T + 1
        return x

    replays(placer((1,), [S(0)]), lambda place: (chain, []), compile=True)
    assert 4 <= len(pieces) <= 16


def test_results_do_not_keep_the_compiled_code_alive(pieces, mesh):
    step, x = dt.capture(lambda x: x.sin() + 1, compile=True), dt.ones(4, device_mesh=mesh)
    results = [step(x) * 2 for _ in range(3)] + [step(x)]
    dt.synchronize()
    functions = list(map(weakref.ref, pieces))
    del step, pieces[:]
    dt.synchronize()
    gc.collect()
    assert [function() for function in functions] == [None, None]
    assert_close(results[-1].full_tensor(), torch.ones(4).sin() + 1)


def attend(x, ids, table, cache):
    row = nn.functional.linear(nn.functional.embedding(ids, table) + x, table, table[0])
    cache.index_copy_(1, ids, row.unsqueeze(0))
    seen = (torch.arange(8) < ids).unsqueeze(0)  # at the first place, nothing
    return nn.functional.scaled_dot_product_attention(row.unsqueeze(0), cache, cache, seen)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_compiled_step_is_right_and_refuses_bad_indices(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("DTORCH_CACHE_DIR", str(tmp_path))
    mesh = dt.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    state = torch.randn(8, 8), torch.zeros(1, 8, 8)
    ours = [dt.distribute_tensor(x, mesh) for x in state]
    for _ in range(2):  # the second finds the library on disk
        step = dt.capture(lambda x, ids: attend(x, ids, *ours), compile=True)
        for place in (1, 2, 3, 0, 5):
            x, ids = torch.randn(1, 8), torch.tensor([place])
            assert_close(step(x, ids).full_tensor(), attend(x, ids, *state))
    assert_close(ours[1].full_tensor(), state[1])
    assert capfd.readouterr().err.count("DTorch is compiling 1 piece") == 1
    for place in (-1, 8):
        with pytest.raises(RuntimeError, match="calls of captured"):
            step(x, torch.tensor([place])).full_tensor()


def test_a_piece_that_reads_values_is_not_compiled():
    from dtorch_ops_fused._replay_listing import write_down

    for read in (torch.Tensor.item, torch.Tensor.tolist, torch.nonzero):
        assert write_down(lambda xs, read=read: [xs[0] + 1, read(xs[0][0])][:1], [ar(4)])[1] is None
    assert write_down(lambda xs: [xs[0] + 1], [ar(4)])[1] is not None


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_replay_with_new_inputs(monkeypatch):
    launches = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: launches.append(replay(graph)))
    dt.init(fold=True)
    mesh = dt.init_device_mesh("cuda", (2,))
    weight, total = ar(4, 4), torch.zeros(4, 4)
    ours = dt.distribute_tensor(weight, mesh, [S(1)]), dt.distribute_tensor(total, mesh)

    def step(x, weight, total):
        y = nn.functional.linear(x.sin(), weight)
        return total.add_(y.tanh()) * 2

    captured = dt.capture(lambda x: step(x, *ours))
    results = [captured(dt.distribute_tensor(ar(4, 4) * k, mesh, [S(1)])) for k in range(6)]
    expected = [step(ar(4, 4) * k, weight, total) for k in range(6)]
    assert_close([y.full_tensor().cpu() for y in results], expected, rtol=1e-3, atol=1e-3)
    assert launches
