"""On a machine whose copies between devices are corrupt, fxdp goes through the host."""

import pytest
import torch
from torch import nn

import fxdp
from fxdp.devices import links, transport
from fxdp.virtual import counters
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of


@pytest.fixture
def tested(monkeypatch):
    """Virtual devices are tested as real ones are."""
    monkeypatch.setattr(links, "TESTED_TYPES", ("vdev",))
    links.is_sound.cache_clear()
    yield
    links.is_sound.cache_clear()


@pytest.fixture
def corrupt(tested, monkeypatch):
    monkeypatch.setattr(links, "copy_fault", lambda source, target: f"words from {source} to {target} arrived changed")
    counters.traffic.clear()
    with pytest.warns(fxdp.FxdpWarning, match="arrived changed, so fxdp copies between them through the host"):
        yield
    assert not any(counters.traffic.values()), "some bytes went straight from one device to another"


def normalised(self, x):
    self.hidden = self.norm(self.a(x))
    return self.b(self.hidden)


@pytest.mark.parametrize("criterion", [None, nn.MSELoss])
def test_no_byte_takes_a_corrupt_link(devices, simulated_graphs, corrupt, capture, criterion):
    def inputs(rows):
        return {"x": torch.randn(rows, 4, requires_grad=rows < 7)} | (
            {"target": torch.randn(rows, 3)} if criterion else {}
        )

    build = model_of(normalised, norm=lambda _: nn.BatchNorm1d(4))
    options = {"criterion": criterion, "capture": capture, "sync_batchnorm": True, "tolerance": 1e-3}
    assert_trains_like_one_device(build, devices, inputs, rows=(7, 7, 7, 6), spread=False, **options)
    assert all(counters.products[device.index] for device in devices)


def test_nor_under_the_drop_ins_or_to_the_output_device(devices, corrupt):
    model, x = model_of(layers)(devices[0]), torch.randn(6, 4, device=devices[0])
    for net in (fxdp.DataParallel(model, output_device=1), fxdp.parallelize(model, devices, output_device=1)):
        net(x).sum().backward()
        assert_same(net(x).cpu(), model(x).cpu())
    fxdp.DataParallelCriterion(nn.MSELoss())(fxdp.DataParallelModel(model)(x), model(x).detach()).backward()


def test_a_sound_link_is_tested_once_and_then_used(devices, tested):
    net, x = fxdp.parallelize(model_of(layers)(devices[0]), devices), torch.randn(6, 4, device=devices[0])
    net(x)
    assert counters.traffic[1] > 2**20
    counters.traffic.clear()
    net(x)
    assert 0 < counters.traffic[1] < 2**12


def test_nccl_is_not_tried_over_a_corrupt_link(devices, corrupt, monkeypatch):
    monkeypatch.setattr(transport, "_choices", {})
    monkeypatch.setattr(transport, "_declared", set())
    monkeypatch.setenv("FXDP_NCCL", "1")
    links.is_sound(*devices[:2])
    assert not transport.choose(tuple(devices), 2**24).uses_nccl
