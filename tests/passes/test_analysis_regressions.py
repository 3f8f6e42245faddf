"""The smallest programs that once differed from one device."""

import math

import pytest
import torch
from torch.nn import functional as F

import fxdp
from tests.support.parity import assert_trains_like_one_device, model_of


def assert_exact(forward, devices, rows=(7,), **options):
    assert_trains_like_one_device(model_of(forward), devices, rows=rows, spread=False, **options)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_slice_whose_end_covers_the_batch_but_not_a_shard(devices, copies):
    assert_exact(lambda self, x: self.a(x).repeat(copies, 1)[: (copies + 1) * len(x) - 6], devices)


def test_the_deviation_of_a_constant_is_exactly_zero(devices):
    def forward(self, x):
        constants = torch.arange(1, 65, device=x.device).sqrt()
        return (self.a(x)[:, :1] * 0 + constants).std(0) == 0

    assert_exact(forward, devices, rows=(7, 11))


def test_a_combined_result_is_not_a_view(devices):
    assert_exact(lambda self, x: self.a(x).mean(0).detach_() * self.a(x), devices)


def test_grouped_query_attention_with_the_batch_among_the_heads():
    def forward(self, x):
        keys = self.a.weight.view(1, 2, 2, 4)
        return F.scaled_dot_product_attention(self.a(x).repeat(1, 2).view(1, -1, 1, 4), keys, keys, enable_gqa=True)

    assert_exact(forward, ["cpu"] * 3)


def test_a_backward_that_divides_by_a_sum_over_the_batch(devices):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            return grad, torch.div(2, grad.sum(0))

    assert_exact(lambda self, x: Scale.apply(self.a(x), self.a.bias), devices)


def test_cross_without_a_dim_on_a_shard_of_three_rows(devices):
    assert_exact(lambda self, x: torch.cross(self.b(x), x[:, :3]), devices)


@pytest.mark.parametrize("method", ["view", "reshape"])
def test_a_write_through_a_view_that_depends_on_scattered_strides(devices, method):
    def forward(self, x):
        both = torch.cat([x, self.a(x)])
        product = both.flip(0).T * both.T
        getattr(product.T, method)(-1).add_(1)
        return product

    assert_exact(forward, devices)


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(lambda n: n**0.5, id="power"),
        pytest.param(lambda n: n / 8, id="quotient"),
        pytest.param(lambda n: math.sqrt(n) + math.log2(n), id="functions"),
        pytest.param(lambda n: int(n * 0.7) + math.ceil(n / 3) + round(n / 3), id="rounding"),
        pytest.param(lambda n: min(n, 5) + max(n, 6), id="bounds"),
    ],
)
def test_arithmetic_on_the_batch_size(devices, number):
    assert_exact(lambda self, x: self.a(x) * number(len(x)), devices, rows=(7, 4))


def overwrite_leading_columns(hidden):
    hidden[:, : len(hidden)] = hidden[:, :1].exp()
    return hidden


@pytest.mark.parametrize(
    "cut",
    [lambda h: h[..., : len(h) // 2], lambda h: torch.cat([h, h.exp()])[: len(h), : len(h)], overwrite_leading_columns],
)
def test_a_slice_that_the_batch_size_carries_past_the_end_of_another_axis(devices, cut):
    assert_trains_like_one_device(model_of(lambda self, x: cut(self.a(x))), devices, rows=(9,))


def test_a_constant_made_from_a_batch_is_shared(devices):
    """In torch 2.16 the margin losses call ``new_zeros(())`` inside, and so ran on the gathered batch."""

    class Floor(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.maximum(x, x.new_zeros(()))

        @staticmethod
        def backward(ctx, grad):
            return grad * grad.new_full((4,), 0.5)

    net = assert_trains_like_one_device(model_of(lambda self, x: self.b(Floor.apply(self.a(x)))), devices)
    assert not [row for row in fxdp.report(net).rows if "mix" in row.found]


REDUCTIONS = {
    "norm": lambda h: h.norm(),
    "norm by column": lambda h: h.norm(dim=0),
    "other norms": lambda h: h.norm(1) * h.norm(3) * h.norm(4),
    "moments": lambda h: h.std(0) * h.var() * h.mean(),
    "extremes": lambda h: h.amax(0) * h.min() * h.max(0).values,
    "logsumexp": lambda h: h.masked_fill(h == 0, -math.inf).logsumexp(0),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_second_derivative_of_a_reduction_where_a_shard_is_all_zero(devices, name):
    def inputs(rows):
        return torch.randn(rows, 4), (torch.arange(rows) < 4).float()[:, None]

    def call(net, model, x, keep):
        return torch.autograd.grad(net(x, keep).sum(), model.a.weight, create_graph=True)

    build = model_of(lambda self, x, keep: REDUCTIONS[name](self.a(x) * keep))
    assert_trains_like_one_device(build, devices, inputs, rows=(7,), call=call, spread=False)


def test_second_derivative_of_a_norm_at_entries_that_are_zero(devices):
    def call(net, model, x):
        x = (x * (torch.arange(len(x)) < 4).to(x)[:, None]).requires_grad_()
        (slope,) = torch.autograd.grad(net(x), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    assert_exact(lambda self, x: x.norm(), devices, call=call)


def test_a_norm_of_zeros_has_gradient_zero(devices):
    assert_exact(lambda self, x: (self.a(x) * 0).norm(), devices)


def test_a_loss_that_ties_the_batch_size_is_exact_as_a_criterion(devices):
    def contrast(output, target):
        similarity = (output @ target.T).fill_diagonal_(-9)
        return similarity.logsumexp(1).mean() - similarity.diag(len(output) // 2).mean() - math.log(len(output))

    def inputs(rows):
        return {"x": torch.randn(rows, 4), "target": torch.randn(rows, 4)}

    assert_exact(lambda self, x: self.a(x), devices, rows=(7, 4), inputs=inputs, criterion=lambda: contrast)
