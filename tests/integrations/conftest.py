import pytest
import torch

from tests.support.costs import SPREAD_ALL, change_costs


@pytest.fixture(autouse=True)
def release_after_each(released):
    """Frameworks keep their models in reference cycles."""


@pytest.fixture
def visible(request, monkeypatch):
    """Two devices that accelerate takes for the machine's: GPUs where there are two, else virtual ones."""
    state = pytest.importorskip("accelerate.state")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)  # TRL reports each trainer
    if torch.cuda.device_count() > 1:
        # The models are too small for islands to pay.
        change_costs(monkeypatch.setattr, **SPREAD_ALL)
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        found = [torch.device("cuda", index) for index in range(2)]
    else:
        found = request.getfixturevalue("devices")[:2]
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(found[0]))
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield found
    state.AcceleratorState._reset_state(reset_partial_state=True)
