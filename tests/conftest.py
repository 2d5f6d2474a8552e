from contextlib import suppress

import pytest
from hypothesis import HealthCheck, settings

import dtorch_core as dt
from dtorch_core._plugins import plugins

settings.register_profile(
    "dtorch", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dtorch")


@pytest.fixture(autouse=True)
def fresh_runtime():
    """No test sees another's tensors, caches or choice of executor."""
    yield
    with suppress(dt.WorkerError):  # some tests leave a failed kernel unread on purpose
        dt.shutdown()


@pytest.fixture(params=["threads", "inline"])
def executor(request):
    dt.init(request.param)
    return request.param


@pytest.fixture
def mesh():
    return dt.init_device_mesh("cpu", (2,))


@pytest.fixture
def python_runner(monkeypatch):
    """Devices in this process run their Programs in the core's own loop."""
    monkeypatch.setattr(plugins().manager.hook, "dtorch_runner", lambda program, device: None)
