"""Inputs of a tensor subclass whose ``__torch_function__`` cannot be traced keep their type and their metadata."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.support.parity import assert_trains_like_one_device, labelled, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")

trains = functools.partial(assert_trains_like_one_device, capture="auto")


class Tagged(Tensor):
    """Each result has its first tagged argument's tag and its own shape. Integers come out plain."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        given = [part for value in args for part in (value if isinstance(value, list) else [value])]
        tags = [value.tag for value in given if isinstance(value, Tagged) and "tag" in vars(value)]
        with torch._C.DisableTorchFunctionSubclass():
            if isinstance(result, Tagged) and not result.is_floating_point():
                return result.as_subclass(Tensor)
            for part in result if isinstance(result, tuple) else [result]:
                if isinstance(part, Tagged) and tags:
                    part.tag, part.made_as = pickle.loads(pickle.dumps(tags[0])), tuple(part.unsqueeze(0).shape)
        return result


class Doubling(Tagged):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result * 2 if function is Tensor.tanh and args[0].tag["rows"] != 7 else result


class Keeping(Tagged):
    """It keeps the latest input of ``tanh``."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is Tensor.tanh:
            cls.kept = args[0].as_subclass(Tensor).detach()
        return result


def tagged(x, kind=Tagged):
    x = x.as_subclass(kind)
    x.tag = {"rows": len(x)}
    return x


def described(value):
    if isinstance(value, tuple):
        return tuple(map(described, value))
    return value.as_subclass(Tensor), type(value).__name__, vars(value)


def call(net, model, x, kind=Tagged, **kwargs):
    return described(net(tagged(x, kind), **kwargs))


def test_each_result_has_what_the_subclass_gives_it(devices):
    def forward(self, x):
        first, second = self.norm(self.a(x)).relu_().chunk(2, dim=1)
        with torch.no_grad():
            centre = x.mean(0)
        parts = [second]
        parts.append(first if torch.jit.isinstance(first, Tensor) else None)
        self.seen = F.dropout(torch.cat(parts, 1), 0.0) * self.gain
        out = self.b(self.seen - centre)
        return out, out.argmax(1), out.sum(), self.a.weight * 2, x

    build = model_of(forward, norm=lambda _: nn.BatchNorm1d(4), gain=lambda _: 0.5)
    options = {"observe": lambda model: described(model.seen), "between": lambda m, step: setattr(m, "gain", step / 2)}
    assert fxdp.report(trains(build, devices, call=call, rows=(7, 8, 9), **options)).form == "graph"


def test_plain_and_tagged_batches_take_turns_with_large_results(devices, all_lazy):
    def either(net, model, x):
        return described(net(tagged(x))) if len(x) % 2 else net(x)

    assert_trains_like_one_device(model_of(layers), devices, call=either, rows=(6, 7, 8, 9))


def test_with_a_criterion_under_autocast():
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = self.a(x)
        return self.b(hidden.float())

    options = {"call": call, "criterion": nn.CrossEntropyLoss, "tolerance": 2e-2}
    assert_trains_like_one_device(model_of(forward), ["cpu", "cpu"], labelled, rows=(7,), **options)


def retagged(self, h):
    h.tag = {"rows": -1}
    return h


LOOKS = {
    "isinstance": lambda self, h: h * (1 + isinstance(h, (int, Tagged))),
    "type": lambda self, h: h * (1 + (type(h) is Tensor)),
    "hasattr": lambda self, h: h * (1 + hasattr(h, "tag")),
    "getattr": lambda self, h: h * len(getattr(h, "made_as", ())),
    "attribute": lambda self, h: h * h.tag["rows"],
    "setattr": lambda self, h: setattr(h, "tag", {"rows": -1}) or h,
    "assignment": retagged,
    "checkpoint": lambda self, h: checkpoint(self.a, h, use_reentrant=False),
}


@pytest.mark.parametrize("name", LOOKS)
def test_a_model_that_can_tell_is_opened_and_its_layers_are_spread(devices, name):
    build = model_of(lambda self, x: self.b(LOOKS[name](self, self.a(x))))
    assert fxdp.report(trains(build, devices, call=call, rows=(7,))).form == "islands"


@pytest.mark.parametrize("is_large", [False, True])
def test_a_result_that_the_model_uses_further_gets_its_whole_gradient(devices, request, is_large):
    def forward(self, x):
        return (hidden := self.a(x)), self.b(hidden.tanh())

    def slopes(net, model, x):
        hidden, out = net(tagged(x))
        hidden.retain_grad()
        (out.sum() + hidden.sum()).backward(retain_graph=True)
        return [own.as_subclass(Tensor) for own in (hidden.grad.clone(), *torch.autograd.grad(out.sum(), hidden))]

    if is_large:
        request.getfixturevalue("all_lazy")
    assert fxdp.report(trains(model_of(forward), devices, call=slopes, rows=(7, 7))).form == "graph"


def test_a_subclass_that_begins_to_change_values(devices):
    trains(model_of(layers), devices, call=functools.partial(call, kind=Doubling), rows=(7, 8, 7), spread=False)


def test_a_subclass_that_keeps_a_tensor_gets_the_real_one(devices):
    options = {"call": functools.partial(call, kind=Keeping), "observe": lambda _: Keeping.kept}
    trains(model_of(layers), devices, rows=(7, 7), **options)


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs all of TorchScript to be imported")
def test_monai(devices):
    data = pytest.importorskip("monai.data")
    from monai.networks.nets import UNet

    def with_metadata(net, model, x):
        images = [
            data.MetaTensor(image, affine=torch.eye(4) * (row + 1), meta={"row": row}) for row, image in enumerate(x)
        ]
        out = net(data.list_data_collate(images))
        return out.as_tensor(), type(out), out.is_batch, out.affine, out.meta["row"], out[2].affine

    build, images = lambda device: UNet(2, 1, 2, (4, 8), (2,)).to(device), lambda rows: (torch.randn(rows, 1, 8, 8),)
    net = trains(build, devices, images, call=with_metadata, rows=(7, 6), tolerance=2e-3)
    assert fxdp.report(net).form == "graph"
