import pytest
import torch

import fxdp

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


@pytest.fixture(params=["graph", "eager"])
def capture(request):
    """Runs a test in both forms."""
    return request.param
