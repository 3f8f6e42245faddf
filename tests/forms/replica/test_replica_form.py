"""Where each replica sees one shard, fxdp does the right thing or says that it cannot."""

import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of, saved_and_loaded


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


class Running(nn.Module):
    """It would not notice a state with too many rows."""

    def __init__(self):
        super().__init__()
        self.state, self.by_layer = None, [None]

    def forward(self, x):
        self.state = x = x + (0 if self.state is None else self.state[: len(x)])
        self.by_layer[0] = x = x * (1 if self.by_layer[0] is None else self.by_layer[0][: len(x)])
        return x


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize(
    "successor",
    [
        lambda net, devices: net,
        lambda net, devices: fxdp.parallelize(nn.Sequential(net.module), devices, capture="eager"),
        lambda net, devices: fxdp.DataParallel(net.module, devices),
        lambda net, devices: copy.deepcopy(net),
        lambda net, devices: saved_and_loaded(net),
    ],
    ids=["the same", "another net", "drop-in", "deepcopy", "pickle"],
)
def test_carried_state_is_known_to_other_nets(devices, successor):
    net, twin, x = fxdp.parallelize(Running(), devices, capture="eager"), Running(), torch.randn(7, 4).to(devices[0])
    net(x), twin(x)
    net = successor(net, devices)
    for _ in range(2):
        assert_same(net(x), twin(x))


def test_state_that_the_model_stored_alone_is_warned_of(devices):
    model, x = Running(), torch.randn(7, 4).to(devices[0])
    net = fxdp.parallelize(model, devices, capture="eager")
    model(x)
    with pytest.warns(fxdp.FxdpWarning, match="state, by_layer held the whole batch"):
        net(x)
    twin = copy.deepcopy(model)
    assert_same(net(x), twin(x))


def test_stored_auxiliary_loss_covers_every_shard(devices):
    def forward(self, x):
        self.penalty = self.a(x).square().mean()
        return self.b(x)

    with pytest.warns(fxdp.FxdpWarning, match="stores the scalar penalty"):
        assert_trains_like_one_device(
            model_of(forward), devices, capture="eager", call=lambda net, model, x: net(x).sum() + model.penalty
        )


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize("length", [9_998, 4_998], ids=["long", "nested"])
def test_a_history_that_grows_large_keeps_one_item_per_call(devices, length):
    def forward(self, x):
        self.history["steps"].append(1)
        self.last = out = layers(self, x) * (len(self.history["steps"]) - length)
        return out

    build = model_of(forward, history=lambda _: {"steps": [0] * length, "other": [0] * (9_998 - length)})
    assert_trains_like_one_device(build, devices, capture="eager", rows=(7,) * 5)


def test_a_write_to_a_container_that_was_always_large_is_warned_of(devices):
    model = model_of(lambda self, x: self.history.append(1) or x, history=lambda _: [0] * 20_000)(devices[0])
    with pytest.warns(fxdp.FxdpWarning, match="history is too large to be copied"):
        fxdp.parallelize(model, devices, capture="eager")(torch.randn(7, 4))


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_an_array_that_forward_writes_advances_once(devices):
    def forward(self, x):
        self.step += 1
        return layers(self, x) * float(self.step[0])

    def replace(model, step):
        if step == 2:
            model.step = np.full(2, 5.0)

    options = {"capture": "eager", "between": replace, "observe": lambda model: model.step.tolist()}
    assert_trains_like_one_device(model_of(forward, step=lambda _: np.zeros(1)), devices, rows=(7, 2, 7, 7), **options)


def test_an_array_that_replicas_write_differently_is_warned_of(devices):
    def forward(self, x):
        self.total += x.sum().item()
        return x

    model = model_of(forward, total=lambda _: np.zeros(1))(devices[0])
    with pytest.warns(fxdp.FxdpWarning, match="Each replica changed total"):
        fxdp.parallelize(model, devices, capture="eager")(torch.randn(7, 4))


def test_thread_local_values_are_the_callers(devices):
    def forward(self, x):
        local = self.local
        local.calls = getattr(local, "calls", 0) + 1
        local.stack.append(local.scale)
        local.out = layers(self, x) * sum(local.stack)
        return local.out

    def between(model, step):
        vars(model.local).update(scale=step + 2.0, stack=[1.0])

    options = {"capture": "eager", "between": between, "observe": lambda model: vars(model.local)}
    assert_trains_like_one_device(model_of(forward, local=lambda _: threading.local()), devices, **options)


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
def test_a_backward_hook_records_every_shard(devices):
    model, x, records = model_of(layers)(devices[0]), torch.randn(7, 4, device=devices[0]), {"b": []}
    model.b.register_full_backward_hook(lambda layer, into, out: records["b"].append(out[0]))
    net, totals = fxdp.parallelize(model, devices, capture="eager"), []
    for subject in (model, net, net):
        records["b"].clear()
        subject(x).square().sum().backward()
        totals.append(torch.cat([grad.cpu() for grad in records["b"]]).sum(0))
    assert_same(totals[1:], totals[:1] * 2)


def test_a_backward_hook_that_writes_to_the_model_is_warned_of(devices):
    model = model_of(layers, rows=lambda _: [])(devices[0])
    model.b.register_full_backward_hook(lambda layer, into, out: model.rows.append(len(out[0])))
    net = fxdp.parallelize(model, devices, capture="eager")
    loss = net(torch.randn(7, 4)).sum()
    with pytest.warns(fxdp.FxdpWarning, match=r"backward hook on b writes .* only the first replica's write is kept"):
        loss.backward()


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


@pytest.mark.filterwarnings("ignore:fxdp could not capture the model")
@pytest.mark.parametrize("capture", ["auto", "eager"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_batch(layout, capture):
    model, x = model_of(lambda self, x: x @ self.b.weight.T)("cpu"), torch.randn(7, 4).relu().to_sparse(layout=layout)
    assert_same(fxdp.parallelize(model, ["cpu"] * 3, capture=capture)(x), model(x))


def test_a_batch_in_sparse_blocks_is_refused():
    with pytest.raises(fxdp.FxdpError, match="sparse_bsr tensor with 2 axes"):
        fxdp.parallelize(nn.Linear(4, 3), ["cpu"] * 3, capture="eager")(torch.randn(8, 4).to_sparse_bsr((2, 2)))
