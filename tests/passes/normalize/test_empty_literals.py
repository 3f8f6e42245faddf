import torch

from fxdp.passes.codegen.pin_devices import pin_devices
from tests.support.programs import after


def test_the_replicas_make_an_empty_tensor_themselves():
    def forward(self, x):
        return torch.cat([torch.tensor([], dtype=x.dtype, device=x.device), self.a(x)], dim=-1)

    (stage,) = after(pin_devices, forward)[0].schedule.stages
    assert [feed.how for feed in stage.feeds] == ["scatter"]
