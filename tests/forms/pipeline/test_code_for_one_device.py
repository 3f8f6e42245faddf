"""A model that fxdp has placed behaves as on one device, although a moved tensor is a copy."""

import pytest
import torch
from torch import nn

from tests.forms.pipeline.support import WIDTH, assert_pipelines_like_one_device, chain_of, in_order


def writing_through_a_view(self, x):
    result = self.c(self.b((first := self.a(x)).tanh()))
    first.view_as(result).mul_(2)
    first[result.argmax() * 0].add_(1)
    return result + first


def writing_to_a_moved_value(self, x):
    result = self.c(self.b((first := self.a(x)).tanh()))
    first.to(result.device).mul_(result)
    return result + first


def writing_to_its_original(self, x):
    result = self.c(self.b((first := self.a(x)).tanh()))
    moved = first.type_as(result)
    first[:, :2] = 0
    first.unsqueeze_(0)
    return result + moved


def updating_a_moved_weight(self, x):
    result = in_order(self, x)
    self.a.bias.to(result.device).data.add_(result.detach().mean(0))
    return result


def following_another_layer(self, x):
    self.a.bias.data = 0.5 * self.a.bias.data + 0.5 * self.c.bias.data
    with torch.no_grad():
        torch._foreach_lerp_([self.b.bias, self.c.bias], [self.a.bias, self.a.bias], 0.5)
    return in_order(self, x)


def with_a_gradient_penalty(self, x):
    result = in_order(self, x.requires_grad_())
    return torch.autograd.grad(result, x, torch.ones_like(x), create_graph=True)


def as_plain_python(forward):
    def uncapturable(self, x):
        print(end="")
        return forward(self, x)

    return uncapturable


@pytest.mark.parametrize("form", [lambda forward: forward, as_plain_python], ids=["traced", "plain"])
@pytest.mark.parametrize(
    "forward",
    [
        writing_through_a_view,
        writing_to_a_moved_value,
        writing_to_its_original,
        updating_a_moved_weight,
        following_another_layer,
        with_a_gradient_penalty,
    ],
)
def test_no_write_is_lost_between_devices(devices, forward, form):
    assert_pipelines_like_one_device(chain_of(form(forward)), devices, rows=(5, 5), longest=None)


def test_a_write_to_a_moved_value_is_pipelined_if_its_original_is_not_used_again(devices):
    def forward(self, x):
        result = self.c(self.b((first := self.a(x)).tanh()))
        return first.to(result.device).add_(result)

    assert_pipelines_like_one_device(chain_of(forward), devices, rows=(12,))


class ReturnsItsInput(nn.Linear):
    def forward(self, x):
        return super().forward(x.transpose_(0, 1).T.sin()), x


def test_a_layer_may_change_or_return_the_input_that_was_brought_to_it(devices):
    def forward(self, x):
        result, given = self.c(hidden := self.b(self.a(x)))
        given.data.mul_(2)
        return result + hidden.T

    build = chain_of(as_plain_python(forward), c=lambda: ReturnsItsInput(WIDTH, WIDTH))
    assert_pipelines_like_one_device(build, devices, rows=(5,), longest=None)
