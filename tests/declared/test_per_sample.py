"""Code that fxdp cannot look into is spread once it is declared, and gives one device's result."""

import collections
import gc
import inspect
import weakref

import pytest
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from fxdp.declared import registry
from tests.support.parity import assert_same, assert_trains_like_one_device, model_of

calls = []  # the device and the number of rows of each call of declared code


@pytest.fixture(autouse=True)
def no_calls_yet():
    calls.clear()


def opaque_product(x, weight):
    """A product that no trace can follow."""
    calls.append((x.device.index, len(x)))
    return torch.stack([row @ weight if row.sum().item() < 1e9 else row for row in x.split(1)]).squeeze(1)


def with_gradient(operator):
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad

    operator.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
    return operator


@with_gradient
@torch.library.custom_op("fxdp_tests::product", mutates_args=())
def product(x: Tensor, weight: Tensor) -> Tensor:
    return opaque_product(x, weight)


product.register_kernel("vdev" if hasattr(torch, "vdev") else "privateuseone")(lambda x, w: opaque_product(x, w))
product.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[1]))


@with_gradient
@torch.library.custom_op("fxdp_tests::product_without_fake", mutates_args=())
def product_without_fake(x: Tensor, weight: Tensor) -> Tensor:
    return opaque_product(x, weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return opaque_product(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.tables, self.gain = nn.Linear(4, 4), {"shift": nn.Buffer(torch.ones(()))}, 2.0
        self.register_buffer("scale", torch.rand(4))

    def forward(self, x):
        return opaque_product(self.inner(x), self.inner.weight) * self.scale * self.gain + self.tables["shift"]


KINDS = {
    "operator": (torch.ops.fxdp_tests.product, lambda self, x: torch.ops.fxdp_tests.product(x, self.a.weight)),
    "custom_op": (product_without_fake, lambda self, x: product_without_fake(x, weight=self.a.weight)),
    "autograd function": (Product, lambda self, x: Product.apply(x, self.a.weight)),
    "function": (opaque_product, lambda self, x: opaque_product(x, self.a.weight)),
    "module": (Layer, lambda self, x: self.layer(x)),
}


def opening(x):
    """Ends the capture of its caller."""
    return x if x.sum().item() < 1e9 else -x


def train(forward, devices, form="graph", **options):
    """Train beside one device, and check that in the last step each device ran the declared code on its two rows."""
    build = model_of(forward, layer=lambda model: Layer())
    net = assert_trains_like_one_device(build, devices, rows=(7, 6), capture="auto", **options)
    assert (fxdp.report(net).form, calls[-3:]) == (form, [(0, 2), (1, 2), (2, 2)]), fxdp.report(net)
    return net


@pytest.mark.parametrize("form", ["graph", "islands"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_target_is_spread(devices, kind, form):
    target, use = KINDS[kind]
    code = opaque_product.__code__
    assert fxdp.per_sample(target, {"x": 0}) is target

    def forward(self, x):
        return self.b(use(self, self.a(x if form == "graph" else opening(x))))

    assert fxdp.report(train(forward, devices, form)).spread == 1
    assert opaque_product.__code__ is code and "apply" not in vars(Product)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_in_a_checkpoint_with_random_numbers(devices, is_reentrant):
    def noisy(x, weight):
        return opaque_product(x, weight) * torch.rand_like(x)

    fxdp.per_sample(noisy, (0, None))
    forward = lambda self, x: checkpoint(lambda h: noisy(h, self.a.weight).exp(), x, use_reentrant=is_reentrant)  # noqa: E731
    model = model_of(forward)(devices[0])
    x = torch.randn(6, 4).to(devices[0]).requires_grad_()
    output = fxdp.parallelize(model, devices, capture="graph")(x)
    output.sum().backward()
    noise = output.detach().log() / (x @ model.a.weight).detach()
    assert_same(x.grad, ((output * noise) @ model.a.weight.T).detach(), 1e-2)


Pair = collections.namedtuple("Pair", "rows columns")


def test_other_axes_and_several_results(devices):
    def several(columns, extras, *, scale):
        rows = opaque_product(columns.T, extras["weight"]) * scale
        return Pair(rows, rows.T.argsort(0)), None, {"twice": rows.repeat_interleave(2, 0)}

    fxdp.per_sample(several, {"columns": -1}, out_dims=((0, 1), None, 0))

    def forward(self, x):
        pair, nothing, more = several(x.T, {"weight": self.a.weight}, scale=3)
        return self.b(pair.rows), pair.columns, nothing, more["twice"].sum(1)

    train(forward, devices)


def test_a_declared_function_keeps_its_signature_in_an_opened_model(devices):
    def mixed(x, /, weight, *more, scale=2, **others):
        return opaque_product(x, weight) * scale * more[0] * others["gain"]

    def forward(self, x):
        assert opening(x) is x and inspect.signature(mixed) == signature
        return mixed(x, self.a.weight, 3, gain=5)

    signature = inspect.signature(fxdp.per_sample(mixed, {"x": 0}))
    train(forward, devices, "islands")


def test_a_kernel_that_fills_an_argument(devices):
    def fill(x, weight, out):
        out.data.copy_(opaque_product(x, weight))

    fxdp.per_sample(fill, {"x": 0, "out": 0})

    def forward(self, x):
        fill(x, self.a.weight.detach(), out := torch.empty_like(x))
        return self.b(out)

    train(forward, devices)


def test_rows_that_a_mask_selects(devices):
    fxdp.per_sample(opaque_product, {"x": 0})
    build = model_of(lambda self, x, keep: opaque_product(x[keep], self.a.weight).sum(0))
    inputs = lambda rows: (torch.randn(rows, 4), torch.arange(rows) < 3)  # noqa: E731
    assert_trains_like_one_device(build, devices, inputs, rows=(6,), spread=False)
    assert calls[-2:] == [(0, 2), (1, 1)]


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
@pytest.mark.parametrize("step", [1, 2])
def test_a_length_that_varies(devices, step):
    def strided(x, weight):
        return opaque_product(x[:, ::step], weight)

    fxdp.per_sample(strided, {"x": 0})
    lengths = iter(length for length in (4, 6, 8, 8) for _ in range(2))
    inputs = lambda rows: (torch.randn(rows, next(lengths), 4),)  # noqa: E731
    build = model_of(lambda self, x: strided(x, self.a.weight).mean(1))
    net = assert_trains_like_one_device(build, devices, inputs, rows=(6,) * 4, capture="auto", spread=False)
    assert calls[-3:] == [(0, 2), (1, 2), (2, 2)]
    assert step > 1 or fxdp.report(net).traces == 2


def test_code_that_needs_real_values_is_spread_as_an_island(devices):
    def choosy(x, weight):
        assert x.min().item() < 0
        return opaque_product(x, weight)

    fxdp.per_sample(choosy, {"x": 0})
    train(lambda self, x: self.b(choosy(x - 9, self.a.weight)), devices, "islands")


class Counting(nn.Linear):
    count = 0

    def forward(self, x):
        self.count += 1
        return opaque_product(x, self.weight) * self.count


def accumulating(x, total):
    total += x.detach().sum(0)
    return x * total.clone()


def padded(x, _):
    return x[:, : 1 + int(x.sum().item()) % 4] * 2


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
@pytest.mark.parametrize(
    ("target", "use", "reason"),
    [
        (Counting, lambda self, x: self.counting(x), "it sets count"),
        (accumulating, lambda self, x: accumulating(x, self.total), "it changes total"),
        (padded, lambda self, x: padded(x, None), "depend on the values"),
        (opaque_product, lambda self, x: opaque_product(x, x.T), "weight depends on the batch size"),
    ],
)
def test_what_cannot_run_per_shard_runs_once_and_is_reported(devices, target, use, reason):
    fxdp.per_sample(target, {"x": 0})
    members = {"counting": lambda _: Counting(4, 4), "total": lambda _: nn.Buffer(torch.zeros(4))}
    build = model_of(lambda self, x: use(self, self.a(x)), **members)
    net = assert_trains_like_one_device(
        build, devices, rows=(6,) * (6 if target is padded else 2), capture="auto", spread=False
    )
    assert any(reason in row.found for row in fxdp.report(net).rows), fxdp.report(net)


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_a_declaration_after_the_first_call_takes_effect(devices):
    net = fxdp.parallelize(model_of(lambda self, x: opaque_product(x, self.a.weight))(devices[0]), devices)
    net(torch.randn(6, 4))
    fxdp.per_sample(opaque_product, {"x": 0})
    net(torch.randn(6, 4))
    assert (fxdp.report(net).form, calls[-3:]) == ("graph", [(0, 2), (1, 2), (2, 2)])


def test_a_declared_module_is_read_as_it_is_now_and_is_not_kept_alive(devices):
    fxdp.per_sample(Layer, {"x": 0})

    def between(model, step):
        model.layer.gain += 1
        if step == 2:
            model.layer = Layer().to(devices[0])

    build = model_of(lambda self, x: self.layer(x), layer=lambda _: Layer())
    net = assert_trains_like_one_device(build, devices, between=between)
    layer = weakref.ref(net.module.layer)
    del net
    gc.collect()
    assert layer() is None


def test_whole_weights_are_sent_once(devices):
    fxdp.per_sample(opaque_product, {"x": 0})
    weight = lambda _: nn.Parameter(torch.randn(4, 1000), requires_grad=False)  # noqa: E731
    model = model_of(lambda self, x: opaque_product(opening(x), self.large), large=weight)(devices[0])
    net = fxdp.parallelize(model, devices)
    for _ in range(2):
        virtual.traffic.clear()
        net(torch.randn(6, 4))
    assert 0 < virtual.traffic[1] < 1000


def test_check_exposes_a_false_declaration(devices):
    def centred(x):
        return opening(x) - x.mean(0)

    model, x = model_of(lambda self, x: self.b(centred(self.a(x))))(devices[0]), torch.randn(6, 4).to(devices[0])
    fxdp.per_sample(centred, 0)
    result = fxdp.check(fxdp.parallelize(model, devices), x)
    assert not result.ok
    assert "centred" in str(result) and "per_sample" in str(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("scan", {"x": 0}), "its target is of type str"),
        ((Layer(), {"x": 0}), "Pass the class, Layer"),
        ((Product.apply, {"x": 0}), "Pass the class, Product"),
        ((torch.cumsum, {"x": 0}), "in a Python function of your own"),
        ((nn.Module, {"x": 0}), "has no forward"),
        ((Product, {"ctx": 0}), "names 'ctx', but its arguments are x, weight"),
        ((product, {"y": 0}), "names 'y', but its arguments are x, weight"),
        ((Layer, (0, 0)), "has 2 entries, but its arguments are x"),
        ((opaque_product, {"x": "0"}), "gives '0' for x"),
        ((opaque_product, {"x": None}), "gives no argument a batch axis"),
        ((opaque_product, "x"), "must be a dict"),
        ((opaque_product, {"x": 0}, None), "out_dims of opaque_product must be"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    before = registry.declarations()
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.per_sample(*arguments)
    assert registry.declarations() == before


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (({"x": 2},), "has the batch on axis 2, but that tensor has only 2 axes"),
        (({"x": 0}, 1), r"gives a result of shape \[3, 4\]"),
        (({"x": 0}, (0, 0)), r"returns 1 value\(s\)"),
    ],
)
def test_axes_that_do_not_fit_a_call_are_refused(devices, axes, message):
    fxdp.per_sample(opaque_product, *axes)
    net = fxdp.parallelize(model_of(lambda self, x: opaque_product(x, self.a.weight))(devices[0]), devices)
    with pytest.raises(fxdp.FxdpError, match=message):
        net(torch.randn(6, 4))
