import torch

from fxdp.passes.codegen.pin_devices import pin_devices
from tests.support.parity import assert_trains_like_one_device, model_of
from tests.support.programs import after


def test_the_replicas_make_an_empty_tensor_themselves():
    def forward(self, x):
        return torch.cat([torch.tensor([], dtype=x.dtype, device=x.device), self.a(x)], dim=-1)

    (stage,) = after(pin_devices, forward)[0].schedule.stages
    assert [feed.how for feed in stage.feeds] == ["scatter"]


def test_group_norm_with_one_value_in_a_group_takes_a_shard_of_one_row(devices):
    build = model_of(lambda self, x: self.b(self.norm(self.a(x)) + x), norm=lambda _: torch.nn.GroupNorm(4, 4))
    assert_trains_like_one_device(build, devices, rows=(3,), tolerance=1e-2)
