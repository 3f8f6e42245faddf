"""A backward that no CUDA graph serves, or that leaves outputs out, still does what one device's does."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.support.parity import assert_trains_like_one_device, model_of


def shared_trunk(self, x):
    hidden = self.a(x).tanh()
    return self.b(hidden).sigmoid(), hidden.sin()


def normalised_trunk(self, x):
    hidden = self.a(self.a(x).tanh() - self.a(x).mean(0)).tanh()
    return self.b(hidden - hidden.mean(0)).sigmoid(), hidden.sin()


def both(outputs):
    return outputs[0].square().sum() + outputs[1].sum()


def one_output(outputs, model):
    return outputs[0]


def second_backward(outputs, model):
    both(outputs).backward(retain_graph=True)
    return outputs


def second_derivative(outputs, model):
    return torch.autograd.grad(both(outputs), model.a.weight, create_graph=True)[0].square()


def edit_through_data(model):
    for weight in model.parameters():
        weight.data.mul_(-1.5)


def overwrite_what_backward_does_not_read(model):
    with torch.no_grad():
        model.a.bias.add_(1)
        model.b.bias.add_(1)


def after_usual_steps(unusual):
    """A ``call`` for four steps, of which only the last is ``unusual``, so that it follows a replayed forward."""
    calls = iter([lambda net, model, x: net(x)] * 2 * 3 + [unusual] * 2)  # each step calls the twin and then the net
    return {"call": lambda *args: next(calls)(*args), "rows": (7,) * 4, "tolerance": 1e-3}


@pytest.mark.parametrize("forward", [shared_trunk, normalised_trunk])
@pytest.mark.parametrize("edit", [edit_through_data, overwrite_what_backward_does_not_read])
@pytest.mark.parametrize("backward", [one_output, second_backward, second_derivative])
def test_a_repeated_forward_does_not_see_later_edits(graph_devices, forward, edit, backward):
    def unusual(net, model, x):
        outputs = net(x)
        edit(model)
        return backward(outputs, model)

    net = assert_trains_like_one_device(model_of(forward), graph_devices, **after_usual_steps(unusual))
    assert fxdp.report(net).graph_replays > 0


def test_outputs_that_share_no_work_may_each_have_a_backward(graph_devices):
    def call(net, model, x):
        first, second = net(x)
        first.square().sum().backward()
        return second

    build = model_of(lambda self, x: (self.a(x).tanh(), self.b(x).tanh()))
    assert fxdp.report(assert_trains_like_one_device(build, graph_devices, call=call, rows=(7,) * 5)).graph_replays > 0


def test_the_hook_of_an_input_off_the_backwards_path_is_not_called(graph_devices):
    def call(net, model, x):
        model.seen = []
        other = x.flip(0).requires_grad_().exp()
        other.register_hook(lambda grad: model.seen.append(grad is None))
        first, second = net(x, other)
        first.square().sum().backward()
        model.seen.append("between")
        return second  # its backward needs the result of exp, which the first must not have freed

    build = model_of(lambda self, x, other: (self.a(x).tanh(), self.b(other).tanh()))
    assert_trains_like_one_device(build, graph_devices, call=call, observe=lambda model: model.seen, rows=(7,) * 4)


@pytest.mark.parametrize("copy", [torch.Tensor.contiguous, lambda x: x.reshape(len(x), -1)])
@pytest.mark.parametrize("kind", ["devices", "graph_devices"])
def test_a_copy_that_one_device_makes_of_a_strided_input_hides_later_edits(request, kind, copy):
    def call(net, model, x):
        strided = x.repeat(1, 2).view(len(x), 2, 4)[:, :, :2]
        output = net(strided)
        strided.data.mul_(-2)
        return output

    build = model_of(lambda self, x: self.a(copy(x).flatten(1)).tanh())
    assert_trains_like_one_device(build, request.getfixturevalue(kind), call=call, rows=(7,) * 3)


def test_the_hook_of_a_weight_that_only_the_first_device_reads_is_not_called_off_the_path(graph_devices):
    def forward(self, x):
        hidden = self.a(x).tanh()
        return hidden.sin(), hidden[:, :3] * self.b(self.a.bias.detach())

    def call(net, model, x):
        with model.b.weight.register_hook(lambda grad: grad + 1):
            net(x)[0].sum().backward()

    net = assert_trains_like_one_device(model_of(forward), graph_devices, call=call, rows=(7,) * 4)
    assert fxdp.report(net).graph_replays > 0


def test_two_towers_with_their_own_work_on_weights_may_each_have_a_backward(graph_devices):
    def forward(self, x):
        return self.a(x).tanh() * self.a(self.a.bias), self.b(x).tanh() * self.b(self.b.weight[0])

    def call(net, model, x):
        first, second = net(x)
        first.square().sum().backward()
        return second

    assert_trains_like_one_device(model_of(forward), graph_devices, call=call, rows=(7,) * 4)


def test_a_checkpoint_updates_its_statistics_again_in_a_backward_that_no_graph_serves(graph_devices):
    def forward(self, x):
        hidden = checkpoint(lambda x: self.norm(self.a(x)).tanh(), x, use_reentrant=False)
        return hidden.sin(), self.b(hidden)

    build = model_of(forward, norm=lambda _: nn.BatchNorm1d(4))
    net = assert_trains_like_one_device(build, graph_devices, call=lambda net, _, x: net(x)[0], rows=(7,) * 4)
    assert fxdp.report(net).graph_replays > 0
