"""What plain ``torch.compile`` gets wrong without a word is right here, or is refused."""

import collections
import copy
import os
import random
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, layers, model_of


def shuffled(model):
    order = [1, 2, 3, 4, 5]
    random.shuffle(order)
    return order[0]


DRAWS = {
    "sample": lambda model: random.sample(range(1, 99), 2)[0],
    "shuffle": shuffled,
    "stored generator": lambda model: model.generator.random(),
    "new generator": lambda model: random.Random().random(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_python_random_numbers_are_drawn_afresh(name):
    draw = DRAWS[name]
    model = model_of(lambda self, x: self.a(x) * draw(self), generator=lambda _: random.Random(0))("cpu")
    net, x = fxdp.parallelize(model, ["cpu"] * 2), torch.randn(6, 4)
    random.seed(0)
    seen = [(net(x)[0, 0].item(), random.random()) for _ in range(8)]
    assert fxdp.report(net).form == "islands"
    outputs, callers_draws = map(set, zip(*seen, strict=True))
    assert len(outputs) > 2 and len(callers_draws) == 8


def test_a_full_deque_drops_its_oldest_item_or_is_refused():
    def forward(self, x):
        self.bank.append(x)
        return self.a(x) @ torch.cat(list(self.bank)).T

    model = model_of(forward, bank=lambda _: collections.deque(torch.randn(2, 6, 4), maxlen=2))("cpu")
    twin, x = copy.deepcopy(model), torch.randn(6, 4)
    net = fxdp.parallelize(model, ["cpu"] * 2, capture="graph")
    if torch.__version__ >= "2.16":
        assert_same(net(x), twin(x))
    else:
        with pytest.raises(fxdp.CaptureError, match="full deque"):
            net(x)
    assert_same(list(model.bank), list(twin.bank))


def test_a_counter_on_the_class_that_self_reads_is_refused():
    def forward(self, x):
        type(self).calls += 1
        return self.a(x) * self.calls

    model = model_of(forward)("cpu")
    type(model).calls = 0
    with pytest.raises(fxdp.CaptureError, match=r"Model\.calls|attribute|setattr"):
        fxdp.parallelize(model, ["cpu"] * 2, capture="graph")(torch.randn(6, 4))
    assert model.calls == 0


def with_a_block(device):
    class Base(nn.Module):
        scale = 1

        def shift(self):
            return 0

    class Block(Base):
        def forward(self, x):
            return x * self.scale + self.shift() + next(iter(self.table.values()))

    model = model_of(lambda self, x: self.block(layers(self, x)), block=lambda _: Block())(device)
    model.block.table = collections.OrderedDict(first=0, second=5)
    return model


EDITS = {
    "forward": lambda block: setattr(type(block), "forward", lambda self, x: -x),
    "inherited method": lambda block: setattr(type(block).__base__, "shift", lambda self: 3),
    "new override": lambda block: setattr(type(block), "shift", lambda self: 3),
    "inherited value": lambda block: setattr(type(block).__base__, "scale", 2),
    "shadowing value": lambda block: setattr(type(block), "scale", 2),
    "order": lambda block: block.table.move_to_end("first"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_to_classes_and_orders_are_seen(devices, capture, edit):
    between = lambda model, step: step == 1 and EDITS[edit](model.block)  # noqa: E731
    assert_trains_like_one_device(with_a_block, devices, capture=capture, between=between)


def test_a_table_that_a_function_keeps_on_itself_is_drawn_once():
    def table():
        if not hasattr(table, "kept"):
            table.kept = torch.rand(4)
        return table.kept

    model = model_of(lambda self, x: self.a(x) * table())("cpu")
    net, x = fxdp.parallelize(model, ["cpu"] * 2), torch.randn(6, 4)
    net(x)
    first = table.kept
    assert_same(net(x), model.a(x) * first)


def test_a_changed_environment_variable_is_seen(devices, monkeypatch):
    build = model_of(lambda self, x: layers(self, x) * int(os.getenv("GAIN", "1")))
    assert_trains_like_one_device(build, devices, between=lambda model, step: monkeypatch.setenv("GAIN", str(step + 2)))


def test_move_to_end_in_forward_is_not_lost():
    def forward(self, x):
        self.table.move_to_end("first")
        return self.a(x)

    model = model_of(forward, table=lambda _: collections.OrderedDict(first=0, second=1))("cpu")
    with warnings.catch_warnings(action="ignore"):
        fxdp.parallelize(model, ["cpu"] * 2)(torch.randn(6, 4))
    assert list(model.table) == ["second", "first"]


def test_copying_the_model_costs_no_trace(devices):
    net = assert_trains_like_one_device(with_a_block, devices, between=lambda m, step: step and copy.deepcopy(m))
    assert fxdp.report(net).traces == 1


def test_a_checkpoint_around_the_net_does_not_see_the_trace(devices):
    def call(net, model, x):
        return checkpoint(net, x, use_reentrant=False)

    assert_trains_like_one_device(model_of(layers), devices, call=call)


def test_causal_and_padding_masks_as_long_as_the_batch(devices):
    layer = lambda _: nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)  # noqa: E731
    build = model_of(lambda self, x, causal, padding: self.layer(x, causal, padding), layer=layer)

    def inputs(rows):
        padding = torch.arange(7) > torch.randint(7, (rows, 1))
        return torch.randn(rows, 7, 4), torch.ones(7, 7).triu(1).bool(), padding

    assert_trains_like_one_device(build, devices, inputs)


def test_a_method_of_tensors_that_the_model_holds_may_change():
    model = model_of(lambda self, x: self.held[0](self.a(x)), held=lambda _: [None])("cpu")
    net, x = fxdp.parallelize(model, ["cpu"] * 2), torch.randn(6, 4)
    for model.held[0] in (torch.Tensor.square, torch.Tensor.mean):
        assert_same(net(x), model(x))
