"""Arguments that lie off the first device: code that works on one device gets the caller's own objects."""

import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from tests.support import torchscript
from tests.support.parity import assert_same, gradients, layers, model_of

pytestmark = [pytest.mark.usefixtures("released"), pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")]


def as_function(model, devices):
    return fxdp.parallelize(lambda *args: model(*args), devices)


def as_method(model, devices):
    model.step = model.forward
    net = fxdp.parallelize(model, devices)
    return lambda *args: net.run("step", *args)


ENTRIES = {"net": fxdp.parallelize, "in place": fxdp.parallelize_, "function": as_function, "run": as_method}
ROWS = {"graph": 7, "islands": 7, "single": 1}


def pair(forward, devices, **members):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(model_of(forward, **members)(devices[0]))
    return models


def is_shared(devices):
    return all(virtual.products[device.index] for device in devices)


def writes_everywhere(self, batch, out, counts, seen, holder):
    x = batch.pop("x")
    if self.is_opened and x.isnan().any():
        return None
    batch["logits"] = logits = layers(self, x.to(self.a.weight.device) if self.moves else x)
    out.copy_(logits.detach())
    counts.add_(1)
    seen.append(seen[0] + 1)
    holder.calls += 1
    return logits.sum()


def containers(rows, device="cpu"):
    torch.manual_seed(rows)
    batch, holder = {"x": torch.randn(rows, 4).to(device)}, types.SimpleNamespace(calls=0, table=torch.ones(2))
    return batch, torch.zeros(rows, 3, device=device), torch.zeros(2, device=device), [torch.ones(2)], holder


@pytest.mark.parametrize(
    ("entry", "form"),
    [("net", "graph"), ("net", "single"), ("in place", "graph"), ("function", "islands"), ("run", "islands")],
)
@pytest.mark.parametrize("moves", [True, False], ids=["moves its batch", "does not"])
def test_writes_reach_the_callers_tensors_and_containers(devices, entry, form, moves):
    model, twin = pair(writes_everywhere, devices, is_opened=lambda _: form == "islands", moves=lambda _: True)
    model.moves, net = moves, ENTRIES[entry](model, devices)
    for _ in range(3):
        given, expected = containers(ROWS[form]), containers(ROWS[form])
        virtual.products.clear()
        loss = net(*given)
        assert is_shared(devices) == (form != "single")
        assert_same(loss, twin(*expected))
        if not moves:  # what is computed from a moved tensor lies on the first device
            given[3][1] = given[3][1].cpu()
        assert_same(given, expected)
    if entry != "run":
        assert fxdp.report(net).form == form


@pytest.mark.parametrize("is_opened", [False, True])
def test_arguments_on_another_gpu_are_the_callers_own_too(devices, is_opened):
    model, twin = pair(writes_everywhere, devices, is_opened=lambda _: is_opened, moves=lambda _: True)
    given, expected = containers(7, devices[2]), containers(7, devices[2])
    assert_same((fxdp.parallelize(model, devices)(*given), given), (twin(*expected), expected))


@pytest.mark.parametrize("form", ROWS)
def test_the_code_sees_the_very_objects_and_their_device(devices, form):
    def forward(self, x, y):
        self.kept = y
        if form == "islands" and x.isnan().any():
            return None
        return layers(self, (x / 2).to(self.a.weight.device)).to(x.device), x.is_cpu

    model, twin = pair(forward, devices)
    net = fxdp.parallelize(model, devices)
    for _ in range(2):
        x, y = torch.randn(ROWS[form], 4), torch.randn(ROWS[form])
        assert_same(net(x, y), twin(x, y))
        assert model.kept is y and fxdp.report(net).form == form


@pytest.mark.parametrize("moves", [True, False], ids=["moves its batch", "does not"])
def test_a_step_reads_its_inputs_gradient_and_gives_its_labels_to_numpy(devices, moves):
    def make(model, moves):
        def step(x, y, confusion):
            logits = model(x.requires_grad_().to(devices[0]) if moves else x.requires_grad_())
            F.cross_entropy(logits, y.to(devices[0]) if moves else y).backward()
            np.add.at(confusion.numpy(), (np.asarray(y), logits.argmax(1).cpu().numpy()), 1)
            return x.grad.abs()

        return step

    model, twin = pair(layers, devices)
    step, plain = fxdp.parallelize(make(model, moves), devices), make(twin, True)
    for _ in range(3):
        values, y, found = torch.randn(7, 4), torch.randint(3, (7,)), []
        for function in (plain, step):
            virtual.products.clear()
            x, confusion = values.clone(), torch.zeros(3, 3)
            found.append((function(x, y, confusion).cpu(), x.grad, confusion))
        assert is_shared(devices)
        assert_same((found[1], gradients(model)), (found[0], gradients(twin)))


FIRST_LAYERS = {
    "convolution": (lambda: nn.Conv1d(4, 4, 1), lambda: torch.randn(7, 4, 2)),
    "embedding": (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4)), lambda: torch.randint(9, (7, 2))),
    "recurrent": (lambda: nn.GRU(4, 4, batch_first=True), lambda: torch.randn(7, 2, 4)),
}


@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_a_batch_that_is_not_moved_goes_straight_to_the_replicas(devices, name):
    """Fake tensors do not raise for these layers."""
    model, x = (make() for make in FIRST_LAYERS[name])
    net = fxdp.parallelize(model, devices)
    virtual.products.clear()
    result = net(x)
    assert is_shared(devices) and (fxdp.report(net).form, fxdp.report(net).traces) == ("graph", 1)
    assert_same(result, model(x.to(devices[0])))


@pytest.mark.parametrize("rows", [7, 1])
def test_plain_code_that_does_not_move_its_batch_gives_the_same_in_each_call(devices, rows):
    def forward(self, x):
        self.seen = x.device
        out = torch.zeros(len(x), 3, device=x.device)
        if not x.isnan().any():
            out[:] = checkpoint(layers, self, x * 2, use_reentrant=False)
        return out

    model, twin = pair(forward, devices)
    net, seen = fxdp.parallelize(model, devices), []
    for _ in range(2):
        x = torch.randn(rows, 4)
        results = net(x), twin(x.to(devices[0]))
        torch.autograd.backward([result.square().sum() for result in results])
        assert_same((results[0], gradients(model)), (results[1], gradients(twin)))
        seen.append(model.seen)
    assert seen == [torch.device("cpu"), devices[0]]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("is_part", [False, True])
def test_scripted_code_gets_a_batch_that_was_not_moved(devices, is_part):
    script, x = torchscript.script(nn.Linear(4, 3)), torch.randn(7, 4)
    net = fxdp.parallelize(nn.Sequential(script) if is_part else script, devices)
    assert_same(net(x), script(x.to(devices[0])))


def test_an_error_in_another_thread_names_the_argument_to_move(devices):
    with ThreadPoolExecutor(1) as pool:
        net = fxdp.parallelize(model_of(lambda self, x: pool.submit(self.a, x).result())(devices[0]), devices)
        with pytest.raises(RuntimeError, match=r"The argument x is on cpu.*\.to\('vdev:0'\)"):
            net(torch.randn(7, 4))


def test_a_checkpoint_around_the_first_call_repeats_it(devices):
    model, twin = pair(lambda self, x: None if x.isnan().any() else layers(self, x * self.a.bias), devices)
    x = torch.randn(7, 4)
    checkpoint(fxdp.parallelize(model, devices), x, use_reentrant=False).sum().backward()
    twin(x.to(devices[0])).sum().backward()
    assert_same(gradients(model), gradients(twin))


def test_a_write_to_a_moved_batch_is_written_back_in_inference_mode(devices):
    model, twin = pair(lambda self, x: layers(self, x.mul_(2)), devices)
    with torch.inference_mode():
        x = torch.randn(7, 4)
        moved = x.to(devices[0])
        assert_same((fxdp.parallelize(model, devices)(x), x), (twin(moved), moved.cpu()))


def test_a_model_that_moves_its_batch_replays_its_graphs(devices, simulated_graphs):
    model, twin = pair(lambda self, x: layers(self, x.to(self.a.weight.device)), devices)
    net = fxdp.parallelize(model, devices)
    for _ in range(4):
        x = torch.randn(6, 4)
        results = net(x), twin(x)
        x.zero_()  # as a loader refills its buffer
        torch.autograd.backward([result.square().sum() for result in results])
        assert_same((results[0], gradients(model)), (results[1], gradients(twin)))
    assert fxdp.report(net).graph_replays > 0


@pytest.mark.parametrize("moves", [True, False], ids=["moves its batch", "does not"])
def test_on_gpus_a_replayed_model_writes_to_the_cpu_and_names_the_second_device(graph_devices, moves):
    home, second = graph_devices

    def forward(self, x, counts):
        counts.add_(1)
        return layers(self, x.to(home) if self.moves else x).to(second)

    model, twin = pair(forward, graph_devices, moves=lambda _: True)
    model.moves, net = moves, fxdp.parallelize(model, graph_devices)
    counts = torch.zeros(2), torch.zeros(2)
    for _ in range(4):
        x = torch.randn(6, 4)
        results = net(x, counts[0]), twin(x, counts[1])
        torch.autograd.backward([result.square().sum() for result in results])
        assert_same((results[0], gradients(model), counts[0]), (results[1], gradients(twin), counts[1]), 1e-3)
    assert fxdp.report(net).form == "graph" and fxdp.report(net).graph_replays > 0
