import pytest
import torch

import dtorch_core as dt


class Watched:
    """A mesh of GPUs whose workers are probed."""

    def __init__(self, executor, **dims):
        if torch.cuda.device_count() < torch.Size(dims.values()).numel():
            pytest.skip(f"needs GPUs for {dims}")
        self._probes = pytest.importorskip("gpu_probes")
        if executor == "processes":
            pytest.importorskip("zmq")
        dt.init(executor, **{"keep_warm": True} if executor == "processes" else {})
        self.mesh = dt.init_device_mesh("cuda", tuple(dims.values()), mesh_dim_names=tuple(dims))
        self.on_workers(self._probes.install)

    def on_workers(self, function):
        return pytest.importorskip("workers").on_workers(self.mesh, function)

    def reports(self):
        return self.on_workers(self._probes.report)

    def calls(self):
        """What each device has launched since the last time. None may have raced."""
        calls, races, _ = zip(*self.reports(), strict=True)
        assert not any(races), races
        return list(calls)


@pytest.fixture
def watched():
    return Watched
