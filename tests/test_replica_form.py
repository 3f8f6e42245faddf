"""Where each replica sees one shard, fxdp does the right thing or says that it cannot."""

import numpy as np
import pytest
import torch
from torch import nn

import fxdp
from tests.parity import assert_same, assert_trains_like_one_device, layers, model_of


def recurrent(self, x):
    if self.state is not None and self.state[0].size(1) != len(x):
        self.state = None
    out, state = self.rnn(x[:, None], self.state)
    self.state = tuple(part.detach() for part in state)
    return self.b(out[:, 0])


def stateful():
    return model_of(recurrent, rnn=lambda _: nn.LSTM(4, 4, batch_first=True), state=lambda _: None)


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_state_carried_between_calls_goes_back_in_shards(devices):
    options = {"capture": "eager", "observe": lambda model: model.state, "out_dims": 0}
    assert_trains_like_one_device(stateful(), devices, rows=(7, 7, 7, 6, 6), **options)


def test_carried_state_is_whole_again_after_an_error(devices):
    net = fxdp.parallelize(stateful()(devices[0]), devices, capture="eager")
    net(torch.randn(7, 4))
    state = net.state
    with pytest.raises(RuntimeError):
        net(torch.randn(7, 5))
    assert net.state is state


def test_stored_auxiliary_loss_covers_every_shard(devices):
    def forward(self, x):
        self.penalty = self.a(x).square().mean()
        return self.b(x)

    with pytest.warns(fxdp.FxdpWarning, match="stores the scalar penalty"):
        assert_trains_like_one_device(
            model_of(forward), devices, capture="eager", call=lambda net, model, x: net(x).sum() + model.penalty
        )


def write_to_bank(self, x):
    self.bank.add_(x.sum(0))
    return layers(self, x)


def write_to_argument(self, batch):
    batch["hidden"] = self.a(batch["x"])
    return batch["hidden"]


@pytest.mark.parametrize(
    ("forward", "given", "message"),
    [
        (write_to_bank, lambda x: x, "Each replica changed bank"),
        (write_to_argument, lambda x: {"x": x}, "changes its argument batch"),
        (lambda self, x: layers(self, x.mul_(2)), lambda x: x, "changes its argument x"),
        (lambda self, x: torch.stack([self.a(x)] * 3), lambda x: x, "has guessed. Pass out_dims"),
        (lambda self, x: torch.cat([self.a(x)] * 2), lambda x: x, "has guessed. Pass out_dims"),
    ],
    ids=["buffer", "dict", "tensor", "two axes fit", "a multiple fits"],
)
def test_what_may_differ_from_one_device_is_warned_of(devices, forward, given, message):
    model = model_of(forward, bank=lambda model: torch.zeros(4, device=model.a.bias.device))(devices[0])
    with pytest.warns(fxdp.FxdpWarning, match=message):
        fxdp.parallelize(model, devices, capture="eager")(given(torch.randn(9, 4)))


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_updates_that_all_replicas_agree_on_are_not_warned_of(devices):
    def build(device):
        model = model_of(layers)(device)
        nn.utils.parametrizations.spectral_norm(model.a)
        return model

    assert_trains_like_one_device(build, devices, capture="eager", rows=(7, 7))


def test_an_argument_that_all_replicas_write_raises(devices):
    net = fxdp.parallelize(model_of(lambda self, x, cache: cache.append(x) or x)(devices[0]), devices, capture="eager")
    with pytest.raises(fxdp.FxdpError, match="argument cache, which all replicas share"):
        net(torch.randn(7, 4), [])


@pytest.mark.parametrize("rows", [7, 6])
def test_shapes_and_arrays_in_outputs(devices, rows):
    model = model_of(lambda self, x: (x.shape, self.a(x).detach().cpu().numpy()))(devices[0])
    x = torch.randn(rows, 4, device=devices[0])
    (shape, array), expected = fxdp.parallelize(model, devices, capture="eager")(x), model(x)
    assert shape == expected[0]
    np.testing.assert_allclose(array, expected[1], atol=1e-6)


def test_sparse_batch():
    model, x = model_of(lambda self, x: x @ self.b.weight.T)("cpu"), torch.randn(7, 4).relu().to_sparse()
    assert_same(fxdp.parallelize(model, ["cpu"] * 3, capture="eager")(x), model(x))
