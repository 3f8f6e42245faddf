import pytest
import torch

import fxdp
from tests.simulated_lane import simulate_graphs

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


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
def lanes(request):
    """Two devices that capture graphs: two cards where there are two."""
    if torch.cuda.is_available():
        return [torch.device("cuda", 0), torch.device("cuda", min(1, torch.cuda.device_count() - 1))]
    request.getfixturevalue("simulated_graphs")
    return [torch.device("cpu")] * 2


@pytest.fixture(params=["graph", "eager"])
def capture(request):
    """Runs a test in both forms."""
    return request.param
