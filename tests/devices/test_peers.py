"""The probe that tells whether copies between two devices can be trusted."""

import pytest
import torch

from fxdp import virtual
from fxdp.devices import peers


def test_a_sound_copy_passes_and_really_travels(devices):
    virtual.traffic.clear()
    state = torch.get_rng_state()
    assert peers.copy_fault(devices[2], devices[1], 4096) is None
    assert dict(virtual.traffic) == {1: 4096}
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("send", "wrong"),
    [
        (lambda sent, received: None, "1,024"),
        (lambda sent, received: received.zero_(), "1,024"),
        (lambda sent, received: received.copy_(sent.roll(1)), "1,024"),
        (lambda sent, received: received[:-1].copy_(sent[:-1]), "1"),
    ],
    ids=["lost", "zeros", "shifted", "cut short"],
)
def test_a_corrupt_copy_is_described(devices, monkeypatch, send, wrong):
    monkeypatch.setattr(peers, "_send", send)
    fault = peers.copy_fault(devices[0], devices[1], 4096)
    assert fault == f"{wrong} of 1,024 words copied from vdev:0 to vdev:1 arrived changed"
