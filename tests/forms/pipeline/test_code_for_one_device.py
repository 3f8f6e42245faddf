"""A model that fxdp has placed behaves as on one device, although a moved tensor is a copy."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.forms.pipeline.support import WIDTH, assert_pipelines_like_one_device, chain_of, in_order
from tests.support.parity import assert_same
from tests.support.torchscript import script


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


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


def with_custom_functions(self, x):
    return checkpoint(Product.apply, Product.apply(self.a(x), self.b.weight), self.c.weight, use_reentrant=False)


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
        with_custom_functions,
    ],
)
def test_writes_and_gradients_reach_the_original(devices, forward, form):
    assert_pipelines_like_one_device(chain_of(form(forward)), devices, rows=(5, 5), longest=None)


def test_a_write_to_a_moved_value_is_pipelined_if_its_original_is_not_used_again(devices):
    def forward(self, x):
        result = self.c(self.b((first := self.a(x)).tanh()))
        return first.to(result.device).add_(result)

    assert_pipelines_like_one_device(chain_of(forward), devices, rows=(12,))


def test_a_loss_module_that_forward_makes_gets_its_labels_and_weights(devices):
    def forward(self, x):
        criterion = nn.CrossEntropyLoss(torch.linspace(1, 2, WIDTH, device=x.device), ignore_index=3)
        return criterion(in_order(self, x), x.argmax(1))

    assert_pipelines_like_one_device(chain_of(forward), devices, rows=(12,))


def test_an_assignment_whose_indices_lie_on_an_earlier_device(devices):
    def forward(self, x):
        result = in_order(self, x)
        result[x > 1] = 0
        result[torch.arange(len(x), device=x.device), x.argmax(1)] += x[:, 0]
        return result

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


class Declared(nn.Linear):
    def forward(self, x):
        return super().forward(x)


def test_recurrent_and_declared_layers_are_brought_their_inputs(devices):
    def forward(self, x):
        return self.c(self.b(self.a(x)[:, None], x.new_zeros(1, len(x), WIDTH))[0])

    fxdp.per_sample(Declared, in_dims={"x": 0})
    build = chain_of(forward, b=lambda: nn.RNN(WIDTH, WIDTH, batch_first=True), c=lambda: Declared(WIDTH, WIDTH))
    assert_pipelines_like_one_device(build, devices, rows=(12,))


def mixing(first: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    return first.mul_(2) * others[0]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_gets_its_operands_on_one_device(devices):
    def forward(self, x):
        mixed = mix(first := self.a(x), others=[self.b(x).sin()])
        return self.d.forward(mixed), self.c(first)

    mix, layers, x = script(mixing), [nn.Linear(WIDTH, WIDTH) for _ in range(2)], torch.randn(1, WIDTH)
    model = chain_of(as_plain_python(forward), d=lambda: script(nn.Sequential(*layers)))()
    expected = tuple(result.to(devices[0]) for result in model(x))
    assert_same(fxdp.parallelize_(model, devices, pipeline=True, shares=[1, 2, 2])(x.to(devices[0])), expected)
    assert [next(part.parameters()).device for part in (model.a, model.b, model.d)] == list(devices)


def keeping_things(self, x):
    hidden = self.b(self.a(x).tanh())
    self.b.penalty, self.b.seen = hidden.square().mean(), [(hidden.detach().sin(), "hidden")]
    return self.c(hidden.tanh()), self.c.bias


@pytest.mark.parametrize("form", [lambda forward: forward, as_plain_python], ids=["traced", "plain"])
def test_what_a_call_stores_and_the_weights_that_it_returns_reach_the_first_device(devices, form):
    def call(model, x):
        outputs = {}
        with model.b.register_forward_hook(lambda layer, _, output: outputs.update(b=output)):
            result, bias = model(x)
        return result * bias + model.b.penalty + outputs["b"] * model.b.seen[0][0]

    longest = None if form is as_plain_python else 0.65
    assert_pipelines_like_one_device(chain_of(form(keeping_things)), devices, call=call, rows=(12,), longest=longest)


class Saliency:
    def keep_output(self, layer, inputs, output):
        self.output = output
        output.retain_grad()

    def keep_gradient(self, layer, of_inputs, of_outputs):
        self.gradients = of_outputs


def test_the_gradients_that_hooks_store_lie_beside_their_outputs(devices):
    def call(model, x):
        found = Saliency()
        with model.b.register_forward_hook(found.keep_output), model.c.register_full_backward_hook(found.keep_gradient):
            model(x).square().sum().backward()
        return found.output.detach() * found.output.grad * found.gradients[0] * x

    assert_pipelines_like_one_device(chain_of(in_order), devices, call=call, rows=(5,), longest=None)


def test_a_tensor_that_the_script_has_put_beside_a_layer_stays_its_own(devices):
    def forward(self, x):
        self.c.total += (result := in_order(self, x)).detach().sum()
        return result

    model = fxdp.parallelize_(chain_of(forward)(), devices, pipeline=True)
    total = model.c.total = torch.zeros((), device=devices[2])
    result = model(torch.ones(6, WIDTH).to(devices[0]))
    assert model.c.total is total and total.item() == pytest.approx(result.sum().item(), rel=1e-4)


def test_a_model_that_was_built_on_the_cpu_and_stores_that_device(devices):
    def forward(self, x):
        return in_order(self, x.to(self.device)).to(self.device).sin()

    model, x = chain_of(forward, device=lambda: torch.device("cpu"))(), torch.randn(6, WIDTH)
    expected, net = model(x).to(devices[0]), fxdp.parallelize(model, devices, pipeline=True)
    assert_same(net(x), expected)
    assert fxdp.report(net).form == "pipeline"


def test_a_transform_of_a_model_that_is_parallel_in_place(devices):
    model, x = chain_of(in_order)(), torch.randn(2, WIDTH)
    expected = torch.func.jacrev(model)(x).to(devices[0])
    assert_same(torch.func.jacrev(fxdp.parallelize_(model, devices, pipeline=True))(x.to(devices[0])), expected)


def test_moving_the_net_to_its_first_device_keeps_the_layers_in_their_places(devices):
    model, x = chain_of(in_order)(), torch.randn(6, WIDTH)
    expected, net = model(x), fxdp.parallelize(model, devices, pipeline=True)
    assert_same(net.cpu()(x), expected)
    for change in (lambda: net.to(devices[0]), lambda: net.to(devices[0], torch.float64)):
        assert [layer.weight.device for layer in change().children()] == list(devices)
    assert_same(net(x.double()), expected.to(devices[0], torch.float64))
    assert fxdp.report(net).form == "pipeline"


def test_a_placed_model_is_still_known_as_one_when_it_is_parallelized_again(devices):
    model, x = chain_of(as_plain_python(in_order))(), torch.randn(6, WIDTH)
    expected = model(x).to(devices[0])
    fxdp.parallelize(model, devices, pipeline=True)
    assert_same(fxdp.parallelize(model, devices)(x), expected)
    penalty = fxdp.parallelize(lambda x: model(x) + sum(weight.norm() for weight in model.parameters()), devices)
    assert_same(penalty(x), expected + sum(weight.cpu().norm() for weight in model.parameters()).to(devices[0]))


def test_a_model_that_is_moved_to_its_first_device_is_placed_again_with_its_optimizers_state(devices):
    model, x = chain_of(as_plain_python(in_order))(), torch.randn(6, WIDTH).to(devices[0])
    twin = copy.deepcopy(model).to(devices[0])
    for own in (twin, fxdp.parallelize_(model, devices, pipeline=True)):
        optimizer = torch.optim.SGD(own.parameters(), 0.1, momentum=0.9)
        for _ in range(3):
            own.to(devices[0])
            optimizer.load_state_dict(optimizer.state_dict())
            own(x).square().mean().backward()
            optimizer.step()
    assert [layer.weight.device for layer in model.children()] == list(devices)
    assert_same(model(x), twin(x))


@pytest.mark.parametrize("pipeline", [False, True])
def test_a_model_that_is_parallel_in_place_keeps_the_trace_of_its_example(devices, pipeline):
    x = torch.randn(6, WIDTH).to(devices[0])
    model = fxdp.parallelize_(chain_of(in_order)(), devices, pipeline=pipeline, example_inputs=(x,))
    assert fxdp.report(model).traces == 1
    model(x)
    assert fxdp.report(model).traces == 1
