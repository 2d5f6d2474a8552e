"""A captured training step on GPUs, against the same loop in plain torch on one GPU."""

import pytest
import torch
from torch import nn

import dtorch_core as dt
import dtorch_models as dm
from on_cuda import NEEDS_GPU

pytestmark = NEEDS_GPU


def step(model, optimizer, x):
    optimizer.zero_grad()
    (loss := model(x).square().mean()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    return loss.detach()


@pytest.mark.timeout(900)
def test_twenty_steps_follow_plain_torchs_losses(watched):
    gpus, runs = watched("processes", tp=2), []
    for function in (step, captured := dt.capture(step)):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout(0.25), nn.Linear(8, 2, bias=False))
        model = dm.parallelize(model, gpus.mesh) if function is captured else model.cuda()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
        runs.append([])
        for x in torch.randn(20, 3, 4):
            runs[-1].append(function(model, optimizer, x.cuda()).item())
            scheduler.step()
    assert runs[1] == pytest.approx(runs[0], rel=1e-3)
    assert captured.replays == 17
    launched = gpus.calls()
    assert all(calls["graph"] >= 14 for calls in launched), launched
