"""A device that the user's code names keeps its meaning, unless the code can only have meant "the GPU"."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import fxdp
from fxdp import virtual
from tests.support.parity import assert_same, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")


@pytest.mark.parametrize(("used", "place"), [((0, 1, 2), 1), ((0, 1), 2), ((1, 2), 0)])
def test_a_step_updates_and_calls_an_average_on_another_device(devices, used, place):
    used, place, found = [devices[index] for index in used], devices[place], []
    for wrap in (lambda step: step, fxdp.parallelize(devices=used)):
        torch.manual_seed(0)
        model = nn.Linear(4, 3).to(used[0])
        average = swa_utils.AveragedModel(model, place, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        @wrap
        def step(x, model=model, average=average, optimizer=optimizer):
            model(x).square().mean().backward()
            optimizer.step()
            average.update_parameters(model)
            return average(x.to(place))

        virtual.products.clear()
        found.append(([step(torch.randn(7, 4).to(used[0])) for _ in range(3)], dict(average.state_dict())))
    assert all(virtual.products[device.index] for device in used)
    assert_same(found[1], found[0])


def test_a_captured_function_keeps_work_and_results_on_the_device_that_it_names(devices):
    def make(model, teacher):
        def step(x):
            with torch.no_grad():
                teacher.weight.lerp_(model.weight.to(devices[1]), 0.5)
            out = model(x)
            return out.to(devices[2]), teacher(x.to(devices[1])), torch.ones(len(x), device=devices[1])

        return step

    models = nn.Linear(4, 3).to(devices[0]), nn.Linear(4, 3).to(devices[1])
    step, plain = fxdp.parallelize(make(*models), devices), make(*copy.deepcopy(models))
    for _ in range(2):
        x = torch.randn(7, 4).to(devices[0])
        virtual.products.clear()
        result = step(x)
        assert virtual.products[2] and fxdp.report(step).form == "graph"
        assert_same(result, plain(x))


@pytest.mark.parametrize(("is_opened", "rows"), [(False, 7), (True, 7), (True, 1)])
@pytest.mark.parametrize("used", [(1, 2), (1, 0)])
def test_hard_coded_names_work_where_the_first_device_is_another(is_opened, rows, used):
    def forward(self, x):
        if is_opened and x.isnan().any():
            return None
        return layers(self, x.to("cuda:0") + torch.ones(4).cuda() + torch.ones(4, device="cuda:0")).cuda()

    if torch.cuda.is_available():
        pytest.skip("it needs virtual devices")
    with fxdp.virtual_devices(3, redirect_cuda=True) as devices:
        model, x, home = model_of(forward)(devices[0]), torch.randn(rows, 4), devices[used[0]]
        expected = model(x).to(home)
        virtual.products.clear()
        assert_same(fxdp.parallelize(model, [devices[index] for index in used])(x), expected)
        assert set(virtual.products) == set(used[:rows])


def test_an_operator_writes_to_the_tensor_that_was_given_as_out(devices):
    model, out, x = nn.Linear(4, 3).to(devices[0]), torch.zeros(1, 3), torch.randn(1, 4).to(devices[0])
    with torch.no_grad():
        fxdp.parallelize(lambda x: torch.tanh(model(x), out=out), devices)(x)
        assert_same(out, model(x).tanh().cpu())
