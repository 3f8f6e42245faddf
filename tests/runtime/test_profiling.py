"""``torch.profiler`` shows the parts of a call by name."""

import torch

import fxdp
from tests.support.parity import layers, model_of


def test_a_profile_names_scatter_each_replica_the_transfers_and_gather():
    net = fxdp.parallelize(model_of(layers)("cpu"), ["cpu"] * 2)
    net(torch.randn(6, 4)).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        net(torch.randn(6, 4)).sum().backward()
    names = {event.name.removeprefix("fxdp::") for event in profile.events() if event.name.startswith("fxdp::")}
    assert names == {"scatter", "send_weights", "replica_0", "replica_1", "gather", "sum_gradients"}
