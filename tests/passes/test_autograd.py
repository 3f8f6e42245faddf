"""Autograd, random numbers and BatchNorm behave as on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.support.parity import (
    assert_same,
    assert_trains_like_one_device,
    gradients,
    hooked,
    layers,
    model_of,
    saliency,
)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return 2 * grad * x * weight, (grad * x * x).sum(0)


class NormalisedGradient(torch.autograd.Function):
    """Per sample in forward, but not in backward."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def penalty(net, model, x):
    (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().sum()


def accumulate(net, model, x):
    net(x * 2).square().sum().backward()
    return net(x)


def without_gradients(net, model, x):
    with torch.no_grad():
        first = net(x)
    with torch.inference_mode():
        second = net(x)
    assert second.is_inference()
    return first, second.clone(), net(x)


def tied(model):
    layer = nn.Linear(4, 4)
    layer.weight = model.a.weight
    return layer


def partly_without_gradients(self, x):
    with torch.no_grad():
        gate = self.a(x).sigmoid()
    return self.b(gate * x)


CASES = {
    "unused parameter": (lambda s, x: s.a(x), None),
    "output outside the loss": (lambda s, x: (s.a(x), s.b(x)), lambda net, model, x: net(x)[0]),
    "accumulation": (layers, accumulate),
    "several forwards": (layers, lambda net, model, x: net(x) * net(x.flip(0))),
    "second derivative": (layers, penalty),
    "second derivative through a function": (lambda s, x: s.b(Square.apply(s.a(x), s.a.bias)), penalty),
    "tied weights": (lambda s, x: s.b(s.twin(s.a(x).tanh())), None),
    "no_grad and inference mode": (layers, without_gradients),
    "no_grad block": (partly_without_gradients, None),
    "checkpoint": (lambda s, x: checkpoint(layers, s, x, use_reentrant=False), None),
    "reentrant checkpoint": (lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True), None),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients(devices, capture, name):
    forward, call = CASES[name]
    assert_trains_like_one_device(model_of(forward, twin=tied), devices, call=call, capture=capture)


def test_function_whose_backward_mixes_samples(devices):
    assert_trains_like_one_device(model_of(lambda s, x: s.b(NormalisedGradient.apply(s.a(x)))), devices)


def stores_a_penalty(self, x):
    def block(hidden):
        self.penalty = hidden.square()
        return self.b(hidden)

    return checkpoint(block, self.a(x), use_reentrant=True) + self.penalty[:, :3]


def with_a_dummy(self, x):
    return checkpoint(lambda x, _: self.a(x), x, self.b.bias, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "forward", [lambda s, x: s.b(checkpoint(s.a, x, use_reentrant=True)), with_a_dummy, stores_a_penalty]
)
def test_reentrant_checkpoint_cuts_off_the_gradients_that_it_does_on_one_device(devices, forward):
    net = assert_trains_like_one_device(model_of(forward), devices, capture="auto")
    assert "(test_autograd.py:" in fxdp.report(net).reason


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpoint_is_captured_where_it_cuts_nothing_off(devices):
    def forward(self, x):
        with torch.no_grad():
            x = checkpoint(self.a, x, use_reentrant=True)
        return checkpoint(lambda h: (self.b(h), h.tanh()), self.a(x), use_reentrant=True)

    assert_trains_like_one_device(model_of(forward), devices)


@pytest.mark.parametrize("reentrant", [False, True])
def test_update_at_the_end_of_a_checkpointed_block_is_repeated_as_on_one_device(devices, reentrant):
    def block(self, hidden):
        output = self.b(hidden)
        self.norm.num_batches_tracked.add_(1)
        return output

    build = normalised(lambda s, x: checkpoint(block, s, s.a(x), use_reentrant=reentrant))
    assert_trains_like_one_device(build, devices, rows=(7, 7))


def test_distribution_without_gradients(devices):
    def forward(self, x):
        policy = torch.distributions.Categorical(logits=self.a(x))
        return policy.probs.std(0) * policy.entropy()[:, None]

    assert_trains_like_one_device(model_of(forward), devices, rows=(7,), call=without_gradients, spread=False)


def test_gradients_turned_on_for_a_weight_are_not_captured(devices):
    def forward(self, x):
        with torch.enable_grad():
            return self.a(x)

    net = fxdp.parallelize(model_of(forward)(devices[0]), devices, capture="graph")
    with torch.no_grad(), pytest.raises(fxdp.FxdpError, match=r"turns gradients on .*test_autograd.py:"):
        net(torch.randn(7, 4))


def test_mixing_inside_a_checkpointed_block(devices):
    def block(self, x):
        hidden = self.a(x)
        return self.b((hidden - hidden.mean(0)).softmax(0) * len(x))

    assert_trains_like_one_device(model_of(lambda s, x: checkpoint(block, s, x, use_reentrant=False)), devices)


def test_checkpointing_still_saves_no_activations(devices):
    def block(self, x):
        return self.a(self.a(x).tanh()).tanh()

    net = fxdp.parallelize(model_of(lambda s, x: checkpoint(block, s, x, use_reentrant=False))(devices[0]), devices)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        net(torch.randn(15, 4))
    assert saved.count((5, 4)) == 3  # each shard of the input, and nothing else of that shape


@pytest.mark.parametrize("in_place", [False, True])
def test_slope_at_a_hooked_layer(devices, in_place):
    build = model_of(lambda self, x: self.b(F.relu(self.a(x), inplace=in_place)), store=hooked)
    assert_trains_like_one_device(build, devices, call=saliency)


def test_parameter_hook_sees_the_summed_gradient_once(devices, capture):
    model, seen = model_of(layers)(devices[0]), []
    model.a.weight.register_hook(seen.append)
    fxdp.parallelize(model, devices, capture=capture)(torch.randn(7, 4)).sum().backward()
    assert_same(seen, [model.a.weight.grad])


@pytest.mark.parametrize("inside", [False, True], ids=["caller's", "model's"])
def test_bf16_autocast(capture, inside):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=inside):
            hidden = self.a(x)
        return hidden, self.b(hidden.float())

    def call(net, model, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
            return net(x)

    assert_trains_like_one_device(model_of(forward), ["cpu"] * 2, call=call, capture=capture, tolerance=3e-2)


def test_dropout_differs_between_replicas_and_follows_the_seed(devices, capture):
    net = fxdp.parallelize(model_of(lambda self, x: F.dropout(x))(devices[0]), devices, capture=capture)

    def run(seed):
        torch.manual_seed(seed)
        return torch.stack([net(torch.ones(3, 200)).cpu() for _ in range(2)]).flatten(0, 1)

    assert torch.equal(run(1), run(1))
    assert len(torch.cat([run(1), run(2)]).unique(dim=0)) == 12


def test_a_draw_without_a_batch_axis_happens_once(devices):
    assert_trains_like_one_device(model_of(lambda s, x: layers(s, x + torch.randn(4, device=x.device))), devices)


def test_checkpointed_dropout_recomputes_the_same_mask(devices, capture):
    build = model_of(lambda self, x: checkpoint(lambda x: F.dropout(x * 1), x, use_reentrant=False))
    x = torch.ones(6, 50, device=devices[0], requires_grad=True)
    out = fxdp.parallelize(build(devices[0]), devices, capture=capture)(x)
    out.sum().backward()
    assert torch.equal(out, x.grad)


def normalised(forward=lambda self, x: self.b(self.norm(self.a(x)).relu_()), **options):
    return model_of(forward, norm=lambda _: nn.BatchNorm1d(4, **options))


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": 0.3}, {"track_running_stats": False}])
def test_sync_batchnorm(devices, capture, options):
    inputs = lambda rows: (torch.randn(rows, 4) + 30,)  # noqa: E731
    net = assert_trains_like_one_device(
        normalised(**options), devices, inputs, rows=(7, 3, 4), capture=capture, sync_batchnorm=True, tolerance=2e-3
    )
    assert type(net.norm) is nn.BatchNorm1d


@pytest.mark.filterwarnings("ignore:fxdp could not capture")
def test_sync_batchnorm_of_values_far_from_zero(capture):
    norm, x = nn.BatchNorm2d(3), 1e4 + torch.randn(7, 3, 2, 2)
    x[:, 0] = 1e4
    net = fxdp.parallelize(norm, ["cpu"] * 3, sync_batchnorm=True, capture=capture)
    assert_same(net(x), nn.BatchNorm2d(3).double()(x.double()).float(), tolerance=2e-3)


def test_sync_batchnorm_with_a_cumulative_average(devices):
    assert_trains_like_one_device(
        normalised(momentum=None), devices, capture="auto", sync_batchnorm=True, tolerance=1e-3
    )


def in_checkpoint(self, x):
    return checkpoint(lambda x: self.b(self.norm(self.a(x))), x, use_reentrant=False)


def test_sync_batchnorm_in_a_checkpointed_block(devices):
    assert_trains_like_one_device(normalised(in_checkpoint), devices, sync_batchnorm=True, tolerance=1e-3, spread=False)


def test_sync_batchnorm_where_a_shard_selects_no_row(devices):
    def forward(self, x):
        hidden, keep = self.a(x), (x[:, 0] > 0).nonzero()[:, 0]
        return hidden.index_copy(0, keep, self.norm(hidden[keep]))

    def inputs(rows):
        return (torch.rand(rows, 4) * torch.tensor([1.0] * 4 + [-1] * (rows - 4))[:, None],)

    options = {"capture": "eager", "sync_batchnorm": True, "tolerance": 2e-3}
    assert_trains_like_one_device(normalised(forward), devices, inputs, rows=(7, 7), **options)


def with_a_slope(self, x):
    return torch.autograd.grad(self.norm(x.requires_grad_()).cos().sum(), x)[0]


@pytest.mark.parametrize("forward", [in_checkpoint, with_a_slope, lambda self, x: self.norm(x) if x.sum() > 0 else x])
def test_sync_batchnorm_raises_where_replicas_cannot_meet(devices, forward):
    net = fxdp.parallelize(normalised(forward)(devices[0]), devices, capture="eager", sync_batchnorm=True)
    with pytest.raises(fxdp.FxdpError, match="sync_batchnorm=False"):
        net(torch.tensor([1.0, 2, -1, -2, 1, 2])[:, None].repeat(1, 4))


@pytest.mark.parametrize(("rows", "sizes"), [(7, [3, 2, 2]), (5, [3, 2]), (3, [3])])
def test_unsynchronized_batchnorm_uses_each_shards_statistics_and_keeps_the_first(devices, capture, rows, sizes):
    model = normalised()(devices[0])
    twin, x = copy.deepcopy(model), torch.randn(rows, 4, device=devices[0])
    out = fxdp.parallelize(model, devices, capture=capture, sync_batchnorm=False)(x)
    first, *others = x.split(sizes)
    expected = [twin(first)]
    state = copy.deepcopy(twin.state_dict())
    expected = torch.cat(expected + [twin(shard) for shard in others])
    for result in (out, expected):
        result.square().sum().backward()
    assert_same((out, gradients(model), model.state_dict()), (expected, gradients(twin), state), tolerance=1e-3)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
def test_a_transform_around_the_net_runs_on_one_device(capture, name):
    transform = {
        "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
        "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
        "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, -x])),
    }[name]
    model, x = model_of(layers)("cpu"), torch.randn(6, 4)
    with pytest.warns(fxdp.FxdpWarning, match="torch.func transform"):
        assert_same(transform(fxdp.parallelize(model, ["cpu"] * 2, capture=capture), x), transform(model, x))


def test_a_reshape_under_no_grad_that_copies_the_batch_needs_no_gradient_on_a_shard_of_one_row(devices):
    def forward(self, x):
        hidden = self.a(x).tanh()
        with torch.no_grad():
            flat = hidden.transpose(0, 1).flatten(0, 1)
        return self.b(hidden), flat

    assert_trains_like_one_device(model_of(forward), devices, rows=(4,))
