import os
import tempfile

import pytest
import torch

import fxdp
from fxdp import in_place
from fxdp.capture.known_failures import FAILURES
from fxdp.capture.traces import CACHE
from tests.support.costs import change_costs
from tests.support.simulated_graphs import simulate_graphs

pytest_plugins = ["tests.support.foreign_memory", "tests.support.upkeep"]

# Threads spin while they wait, and the tests run side by side. The processes that tests start inherit the variable.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# On GPUs the tests save the passes of trials, and the doctor deletes them. The user's own are left alone.
_CACHE_FOLDER = tempfile.TemporaryDirectory(prefix="fxdp-tests-")
os.environ["FXDP_CACHE_DIR"] = _CACHE_FOLDER.name


@pytest.hookimpl(tryfirst=True)  # before ``-m`` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "graph_devices" in item.fixturenames or item.path.parent.name == "gpu":
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_earlier_traces():
    """A test may patch the passes, or count traces."""
    CACHE.clear()
    FAILURES.clear()


@pytest.fixture
def devices():
    """Three virtual devices."""
    if torch.cuda.is_available():
        pytest.skip("virtual devices need a process that sees no GPU: set CUDA_VISIBLE_DEVICES=''")
    with fxdp.virtual_devices(3) as found:
        yield found


@pytest.fixture
def simulated_graphs(monkeypatch):
    simulate_graphs(monkeypatch.setattr)


@pytest.fixture
def graph_devices(request):
    """Two devices that capture graphs: two cards where there are two."""
    if torch.cuda.is_available():
        return [torch.device("cuda", 0), torch.device("cuda", min(1, torch.cuda.device_count() - 1))]
    request.getfixturevalue("simulated_graphs")
    return [torch.device("cpu")] * 2


@pytest.fixture(params=["graph", "eager"])
def capture(request):
    """Runs a test in both forms."""
    return request.param


@pytest.fixture
def released():
    """Releases the models that a test leaves parallel in place, so that they do not wait for a collection."""
    yield
    for own in in_place._MODELS.living():
        in_place.remove(own.net.module)


@pytest.fixture
def all_lazy(monkeypatch):
    """Makes a lazy tensor of every result with more than 32 bytes, so that small models serve to test them."""
    change_costs(monkeypatch.setattr, plain_bytes=32)
