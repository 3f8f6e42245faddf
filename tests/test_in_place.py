"""`parallelize_` and `release`: the model stays itself, and its calls are spread."""

import copy
import gc
import inspect
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fxdp
from fxdp import virtual
from tests.support import torchscript
from tests.support.parity import assert_same, assert_work_is_shared, gradients, saved_and_loaded

pytestmark = pytest.mark.usefixtures("released")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())
        self.head = nn.Linear(6, 3)

    def forward(self, x, scale: float = 1.0):
        return self.head(self.encoder(x)) * scale

    def encode(self, x):
        return self.encoder(x).softmax(0)

    def training_step(self, x):
        return self(x).square().mean() + self.encode(x).std()


def pair(devices, build=Model, **options):
    return fxdp.parallelize_(build(), devices, **options), build().to(devices[0])


def batch(device, rows=7):
    return torch.randn(rows, 4).to(device)


def assert_agree(model, twin, call, devices, is_spread=True):
    """Results, gradients and buffers."""
    x, found = batch(devices[0]), []
    for module in (twin, model):
        module.zero_grad()
        needed = sum(virtual.products.values())
        virtual.products.clear()
        (result := call(module, x)).square().sum().backward()
        found.append((result, gradients(module), dict(module.named_buffers())))
    if is_spread:
        assert_work_is_shared(devices, needed)
    else:
        assert not any(virtual.products[device.index] for device in devices[1:])
    assert_same(found[1], found[0])


def call(module, x):
    return module(x)


CALLS = {
    "call": call,
    "forward": lambda module, x: module.forward(x, scale=2.0),
    "method": lambda module, x: module.encode(x),
    "method that calls the model": lambda module, x: module.training_step(x),
    "part": lambda module, x: module.encoder(x),
    "checkpointed model": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "checkpointed method": lambda module, x: checkpoint(module.training_step, x, use_reentrant=False),
    "reentrant model": lambda module, x: checkpoint(module, x.detach().requires_grad_(), use_reentrant=True),
    "reentrant method": lambda module, x: checkpoint(module.encode, x.detach().requires_grad_(), use_reentrant=True),
}


@pytest.mark.parametrize("how", CALLS)
def test_calls_of_the_model_and_of_its_parts_are_spread(devices, how):
    model, twin = pair(devices)
    for _ in range(2):
        assert_agree(model, twin, CALLS[how], devices)


def test_the_model_stays_itself(devices):
    plain = Model()
    model = Model()
    assert fxdp.parallelize_(model, devices) is model
    assert type(model) is Model and repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert list(model.state_dict()) == list(plain.state_dict())


def test_hooks_and_a_call_method_run_once(devices):
    class Counting(Model):
        def __call__(self, x):
            return super().__call__(x + 1) * 2

    for build in (Model, Counting):
        model, twin = pair(devices, build)
        for module in (model, twin):
            module.register_forward_hook(lambda _, args, output: output + 1)
        assert_agree(model, twin, call, devices)


def test_parts_that_are_put_in_later_are_spread(devices):
    model, twin = pair(devices)
    assert_agree(model, twin, CALLS["method"], devices)
    model.encoder = nn.Linear(4, 6).to(devices[0])
    twin.encoder = copy.deepcopy(model.encoder)
    assert_agree(model, twin, CALLS["method"], devices)


def test_a_part_that_is_inserted_in_a_list_is_spread(devices):
    model, twin = pair(devices)
    assert_agree(model, twin, Model.encode, devices)
    for module in (model, twin):
        torch.manual_seed(1)
        module.encoder.insert(0, nn.Linear(4, 4).to(devices[0]))
    assert_agree(model, twin, lambda module, x: module.encoder[0](x), devices)


def test_a_call_that_ran_on_one_device_is_recomputed_there(devices):
    class Checkpointed(Model):
        def __init__(self):
            super().__init__()
            self.first = nn.LazyLinear(4)  # so that the first call is not spread

        def forward(self, x):
            torch.manual_seed(1)
            return checkpoint(self.encoder, self.first(x), use_reentrant=False)

    model, twin = pair(devices, Checkpointed)
    assert_agree(model, twin, call, devices, is_spread=False)


def test_an_encoder_that_a_method_calls_keeps_its_fast_path():
    """On it, padded positions are zero."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.ModuleList([nn.TransformerEncoder(layer, 1)]).eval()
    x, padding = torch.randn(4, 3, 4), torch.arange(3) >= torch.tensor([[3], [1], [2], [3]])
    with torch.no_grad():
        expected = model[0](x, src_key_padding_mask=padding)
        assert_same(fxdp.parallelize_(model, ["cpu", "cpu"])[0](x, src_key_padding_mask=padding), expected)


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("target", ["model", "part"])
def test_a_methods_checkpoint_draws_the_same_in_backward(devices, target, is_reentrant):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Dropout())

        def forward(self, x):
            return self.part(x)

        def step(self, x):
            return checkpoint(self if target == "model" else self.part, x, use_reentrant=is_reentrant)

    model, x = fxdp.parallelize_(Noisy(), devices), batch(devices[0]).requires_grad_()
    (output := model.step(x)).sum().backward()
    assert_same(x.grad, (2.0 * (output != 0)) @ model.part[0].weight.detach())


def test_it_moves_to_the_cpu_and_back(devices):
    model, twin = pair(devices)
    assert_agree(model, twin, call, devices)
    x = batch("cpu")
    assert_same(model.cpu().training_step(x), twin.cpu().training_step(x))
    assert_agree(model.to(devices[0]), twin.to(devices[0]), call, devices)


def test_on_another_gpu_it_runs_alone_and_says_so(devices):
    model, twin = (module.to(devices[1]) for module in pair(devices))
    x = batch(devices[1])
    with pytest.warns(fxdp.FxdpWarning, match="moved to vdev:1"):
        assert_same(model(x), twin(x))


@pytest.mark.parametrize("build", [Model, lambda: nn.GRU(4, 3)], ids=["model", "own getstate"])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_copies_and_pickles_are_plain(devices, build, duplicate):
    model, x = fxdp.parallelize_(build(), devices), batch(devices[0])
    other, expected = duplicate(model), model(x)
    assert b"fxdp." not in pickle.dumps(model.cpu()) and model.to(devices[0])
    with pytest.raises(fxdp.FxdpError, match="report needs"):
        fxdp.report(other)
    assert_same(other(x), expected)
    fxdp.release(model)
    virtual.products.clear()
    assert_same(other(x), expected)
    assert set(virtual.products) == {0}


def test_release_leaves_nothing(devices):
    model, twin = pair(devices)
    assert_agree(model, twin, call, devices)
    assert fxdp.release(model) is model is fxdp.release(model)
    assert vars(model).keys() == vars(twin).keys()
    assert nn.Module._compiled_call_impl is None
    for how in CALLS.values():
        assert_agree(model, twin, how, devices, is_spread=False)


def test_a_second_call_replaces_the_first(devices):
    model, twin = pair(devices)
    fxdp.parallelize_(model, devices[:2])
    assert_agree(model, twin, CALLS["method"], devices[:2])
    assert not virtual.products[2]


def test_a_model_that_is_dropped_is_collected(devices):
    model = fxdp.parallelize_(Model(), devices)
    model.training_step(batch(devices[0])), model(batch(devices[0]))
    gone = weakref.ref(model.head.weight)
    del model
    gc.collect(), gc.collect()
    assert gone() is None
    nn.ReLU()(torch.ones(1))
    assert nn.Module._compiled_call_impl is None


def test_another_thread_is_served_too(devices):
    model, twin = pair(devices)
    x, found = batch(devices[0]), []
    (thread := threading.Thread(target=lambda: found.append(model(x)))).start()
    thread.join()
    assert_same(found, [twin(x)])
    assert fxdp.report(model).form == "graph"


@pytest.mark.filterwarnings("error::fxdp.FxdpWarning")
@pytest.mark.parametrize("work", ["part", "method"])
def test_branches_in_a_thread_pool_are_spread(devices, work):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.branches = nn.ModuleList([Model(), Model()])

        def forward(self, x):
            calls = [branch if work == "part" else branch.encode for branch in self.branches]
            futures = [pool.submit(branch, x * scale) for scale, branch in enumerate(calls, 1)]
            return sum(future.result(timeout=120) for future in futures)  # a deadlock must not hang the tests

    with ThreadPoolExecutor(2) as pool:
        model, twin = pair(devices, Branching)
        for _ in range(2):
            assert_agree(model, twin, call, devices)
            assert (fxdp.report(model).form, fxdp.report(model).spread) == ("islands", 1)


def test_stock_data_parallel_is_refused(devices):
    model, _ = pair(devices)
    with pytest.raises(fxdp.FxdpError, match=r"nn.DataParallel is replicating a Model.*parallel_trainer"):
        nn.DataParallel(model)(batch(devices[0]))


@pytest.mark.parametrize("capture", ["auto", "eager"])
def test_a_net_around_it_gives_the_result(devices, capture):
    model, twin = (module.eval() for module in pair(devices))
    net = fxdp.parallelize(model, devices, capture=capture)
    assert_agree(model, twin, lambda module, x: (net if module is model else twin)(x), devices)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "export",
    [
        lambda model, x: torchscript.script(model),
        lambda model, x: torchscript.trace(model, x, check_trace=False),
        lambda model, x: fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_tracers_see_the_plain_model(export):
    model, twin = Model().eval(), Model().eval()
    fxdp.parallelize_(model, ["cpu", "cpu"])
    x = batch("cpu")
    exported = export(model, x)
    assert fxdp.report(model).traces == 0
    assert_same(exported(x), twin(x))


def test_report_and_check_take_it(devices):
    model, _ = pair(devices)
    x = batch(devices[0])
    model(x)
    assert (fxdp.report(model).form, fxdp.report(model).spread) == ("graph", 1)
    model.encode(x)
    assert fxdp.report(model).form == "islands" and fxdp.report(model).rows[0].location == "encoder"
    assert fxdp.check(model, x).ok
    assert not fxdp.check(fxdp.parallelize_(model, devices, sync_batchnorm=False), x).ok


@pytest.mark.parametrize(
    ("wrap", "options", "message"),
    [
        (nn.DataParallel, {}, "Pass the model inside it"),
        (lambda model: model.forward, {}, "needs a torch.nn.Module"),
        (lambda model: model, {"criterion": nn.MSELoss()}, "takes no criterion"),
        (lambda model: model, {"shares": [1]}, "shares is"),
    ],
)
def test_bad_input_changes_nothing(devices, wrap, options, message):
    model = Model()
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize_(wrap(model), devices, **options)
    assert model.head.weight.is_cpu and vars(model).keys() == vars(Model()).keys()
