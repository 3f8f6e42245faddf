"""A net beside threads, other nets, forked processes and the user's own ``torch.compile``."""

import copy
import gc
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import fxdp
from tests.support.parity import assert_same, gradients, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore:The shapes of output")


def outputs_and_gradients(net, model, x):
    output = net(x)
    return output, torch.autograd.grad(output.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("count", [1, 2], ids=["one net", "two nets of one model"])
def test_two_threads(graph_devices, capture, count):
    model = model_of(layers)(graph_devices[0])
    nets = [fxdp.parallelize(model, graph_devices, capture=capture) for _ in range(count)]
    batches = [torch.randn(rows, 4, device=graph_devices[0]) for rows in (6, 6, 8) * 8]
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(outputs_and_gradients, nets[i % count], model, x) for i, x in enumerate(batches)]
    assert_same([job.result() for job in jobs], [outputs_and_gradients(model, model, x) for x in batches])

    graphs = []
    torch.compile(lambda x: x + 1 if x.sum() > 0 else x, backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(2)
    )
    torch.compiler.reset()
    assert len(graphs) == 2, "the user's own compilation no longer resumes after a graph break"


def test_two_nets_share_one_model(graph_devices):
    model, x = model_of(layers)(graph_devices[0]), torch.randn(8, 4, device=graph_devices[0])
    twin = copy.deepcopy(model)
    first, second = fxdp.parallelize(model, graph_devices), fxdp.parallelize(model, graph_devices, shares=[1, 3])
    for _ in range(4):
        for module, a, b in ((model, first, second), (twin, twin, twin)):
            module.zero_grad()
            (a(x) * b(-x)).sum().backward()
            torch.optim.SGD(module.parameters(), 0.1).step()
        assert_same(gradients(model), gradients(twin))
    assert fxdp.report(first).graph_replays and fxdp.report(second).graph_replays


def test_a_gan_alternates_two_nets(graph_devices, capture):
    def train(wrap):
        torch.manual_seed(0)
        generator, critic = (wrap(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, n))) for n in (4, 1))
        optimizers, losses = [torch.optim.SGD(net.parameters(), 0.1) for net in (critic, generator)], []

        def update(optimizer, loss):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())

        for real, noise in torch.randn(6, 2, 8, 4).to(graph_devices[0]):
            fake, real = generator(noise), real.clone().requires_grad_()
            score = critic.requires_grad_(True)(real)
            penalty = torch.autograd.grad(score.sum(), real, create_graph=True)[0].square().mean()
            update(optimizers[0], (F.softplus(-score) + F.softplus(critic(fake.detach()))).mean() + penalty)
            update(optimizers[1], F.softplus(-critic.requires_grad_(False)(fake)).mean())
        return losses, generator.state_dict(), critic.state_dict()

    parallel = train(lambda model: fxdp.parallelize(model, graph_devices, capture=capture))
    assert_same(parallel, train(lambda model: model.to(graph_devices[0])))


forks = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_fork_between_steps(graph_devices, capture):
    model = model_of(layers)(graph_devices[0])
    net, options = (
        fxdp.parallelize(model, graph_devices, capture=capture),
        {"num_workers": 2, "multiprocessing_context": "fork"},
    )
    for _ in range(2):
        for x in DataLoader(torch.randn(24, 4), 8, pin_memory=torch.cuda.is_available(), timeout=60, **options):
            assert_same(
                outputs_and_gradients(net, model, x), outputs_and_gradients(model, model, x.to(graph_devices[0]))
            )


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_may_call_the_net(capture):
    model, data = model_of(layers)("cpu").requires_grad_(False), torch.randn(8, 4)
    net = fxdp.parallelize(model, ["cpu", "cpu"], capture=capture)
    net(data)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    assert_same(list(DataLoader(data, 8, collate_fn=lambda rows: net(torch.stack(rows)), **options)), [model(data)])


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_forks_while_another_thread_is_inside_the_net(capture):
    def pause_once(*_):
        if not inside.is_set():
            inside.set()
            leave.wait()

    inside, leave, data = threading.Event(), threading.Event(), torch.randn(8, 4)
    model = model_of(layers)("cpu").requires_grad_(False)
    net = fxdp.parallelize(model, ["cpu", "cpu"], capture=capture)
    net(data)
    net.replica_1.register_forward_hook(pause_once)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(net, data)
        try:
            assert inside.wait(30)
            found = list(DataLoader(data, 8, collate_fn=lambda rows: net(torch.stack(rows)), **options))
        finally:
            leave.set()
    assert_same(found, [model(data)])


def test_the_users_own_compilation_is_untouched(graph_devices):
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    def settings():
        return [config.get_config_copy() for config in (dynamo, functorch, inductor)]

    def backend(module, inputs):
        traced.append([type(value) for value in inputs])
        return module.forward

    traced, x = [], torch.randn(8, 4, device=graph_devices[0])
    model, other = model_of(layers)(graph_devices[0]), model_of(layers)(graph_devices[0])
    compiled = torch.compile(other, backend=backend)
    compiled(x)
    before = settings()
    net = fxdp.parallelize(model, graph_devices)
    for rows in (8, 8, 8, 6, 5):
        assert_same(net(x[:rows]), model(x[:rows]))
        assert_same(net(x), model(x))
        assert_same(compiled(x), other(x))
    del net
    gc.collect()
    compiled(x)
    assert len(traced) == 1 and torch.SymInt not in traced[0]
    assert settings() == before


def test_a_net_outlives_a_reset_of_the_compiler(graph_devices):
    model, x = model_of(layers)(graph_devices[0]), torch.randn(8, 4, device=graph_devices[0])
    net = fxdp.parallelize(model, graph_devices, capture="graph")
    for step in range(6):
        if step == 3:
            torch.compiler.reset()
        assert_same(outputs_and_gradients(net, model, x), outputs_and_gradients(model, model, x))


def test_deleting_a_net_frees_its_threads_and_its_model(graph_devices, capture):
    earlier = set(threading.enumerate())
    net = fxdp.parallelize(model_of(layers)(graph_devices[0]), graph_devices, capture=capture)
    for _ in range(3):
        net(torch.randn(8, 4)).sum().backward()
    weight = weakref.ref(net.a.weight)
    del net
    gc.collect()
    gc.collect()  # the first one has Dynamo forget its traces
    assert weight() is None
    assert not [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("fxdp")]
