"""Training code that was written for the model works on the module that `parallelize` returns."""

import copy
import io
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fxdp
from fxdp import module as module_file
from fxdp import virtual
from tests.support.parity import assert_same, gradients, saved_and_loaded


def network(device="cpu"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).to(device)


def pair(devices, build=network, **options):
    """A net, and its twin on one device."""
    return fxdp.parallelize(build(), devices, **options), build().to(devices[0])


def batch(devices, dtype=None):
    return torch.randn(7, 4).to(devices[0], dtype)


def assert_agree(net, twin, x, devices, tolerance=1e-4):
    virtual.products.clear()
    actual = net(x)
    assert all(virtual.products[device.index] for device in devices)
    assert_same(actual, twin(x), tolerance)


# --- Training ---


@pytest.mark.parametrize("optimizer_first", [True, False])
def test_optimizer_clipping_scaler_and_average(devices, capture, optimizer_first):
    def train(wrap):
        model = network()
        early = torch.optim.AdamW(model.parameters(), lr=0.1)
        net = wrap(model)
        optimizer = early if optimizer_first else torch.optim.AdamW(net.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(devices[0].type, init_scale=8.0)
        average, seen = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.5)), []
        for step in range(3):
            x = batch(devices)
            net.zero_grad()
            # The second step overflows in the last shard alone, and must be skipped.
            weights = torch.tensor([1.0] * 6 + [torch.inf if step == 1 else 1.0]).to(x)
            scaler.scale((net(x).square().sum(1) * weights).mean()).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            average.update_parameters(net)
            seen.append((norm.nan_to_num(0, 0), scaler.get_scale()))
        return seen, dict(net.state_dict()), dict(average.state_dict()), average(x)

    actual = train(lambda model: fxdp.parallelize(model, devices, capture=capture))
    assert_same(actual, train(lambda model: model.to(devices[0])))
    assert [scale for _, scale in actual[0]] == [8, 4, 4]


def test_conversions_after_calls_reach_the_criterion(devices, capture):
    criterion, twin_criterion = (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])) for _ in range(2))
    net, twin = pair(devices, criterion=criterion, capture=capture)
    target = torch.randint(3, (7,)).to(devices[0])
    steps = [
        (torch.float32, lambda module: module.to(devices[0])),
        (torch.float64, lambda module: module.double()),
        (torch.float16, lambda module: module.half()),
        (torch.bfloat16, lambda module: module.to(torch.bfloat16)),
        (torch.float32, lambda module: nn.Sequential(module).float()[0]),
    ]
    for dtype, convert in steps:
        assert convert(net) is net
        x = batch(devices, dtype)
        losses = net(x, target=target), convert(twin_criterion)(convert(twin)(x), target)
        for loss, module in zip(losses, (net, twin), strict=True):
            module.zero_grad()
            loss.backward()
        assert_same((losses[0], gradients(net)), (losses[1], gradients(twin)), max(8 * torch.finfo(dtype).eps, 1e-5))


def test_moving_to_another_gpu_is_refused():
    with fxdp.virtual_devices(3, redirect_cuda=True) as (first, *devices):
        net, twin = pair(devices, capture="eager")
        assert net.cuda() is net.to("cuda") is net.to(devices[0]) is net.to(devices[0].type) is net
        for move in (lambda: net.to(first, torch.float64), lambda: net.cuda(2), lambda: nn.Sequential(net).to(first)):
            with pytest.raises(fxdp.FxdpError, match=r"keeps its weights on vdev:1.*Move net.module"):
                move()
        assert_agree(net, twin, batch(devices), devices)
        net.module.cpu()
        assert_agree(net.cuda(), twin, batch(devices), devices)


@pytest.mark.parametrize("move", [lambda net: net.cpu(), lambda net: nn.Sequential(net).to("cpu")[0]])
def test_it_moves_to_the_cpu_and_back(devices, capture, move):
    weight = torch.tensor([1.0, 2, 3])
    net, twin = pair(devices, criterion=nn.CrossEntropyLoss(weight), capture=capture)
    assert_agree(net, twin, batch(devices), devices)
    assert move(net) is net
    x, target = torch.randn(7, 4), torch.randint(3, (7,))
    assert_same(net(x), twin.cpu()(x))
    assert_same(net(x, target=target), nn.functional.cross_entropy(twin(x), target, weight))
    assert_same(net.run("0", x), twin[0](x))
    assert net.double()[0].weight.is_cpu
    assert_agree(net.to(devices[0], torch.float32), twin.to(devices[0]), batch(devices), devices)


def test_timms_average_on_the_cpu(devices):
    utils, found = pytest.importorskip("timm.utils"), []
    x = torch.randn(7, 4)
    for module in pair(devices):
        average = utils.ModelEmaV3(module, decay=0.5, device="cpu")
        module(x.to(devices[0])).square().sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
        average.update(module)
        found.append(average(x))
    assert_same(*found)


def test_a_net_loaded_onto_the_cpu_still_gives_the_result(devices, capture):
    net, twin = pair(devices, capture=capture)
    loaded, x = saved_and_loaded(net, map_location="cpu"), batch(devices)
    assert_same(loaded(x), twin(x))
    assert_agree(loaded.to(devices[0]), twin, x, devices)


def test_freezing_and_hooks(devices, capture):
    net, twin = pair(devices, capture=capture)
    x, found = batch(devices).requires_grad_(), []
    net(x)
    for module in (net, twin):
        assert module.requires_grad_(False) is module
        module[2].requires_grad_()
        module.register_forward_pre_hook(lambda _, args: (args[0].cumsum(0),))
        module.register_forward_hook(lambda _, args, output: output.softmax(0))
        module.register_full_backward_hook(lambda _, inputs, outputs: found.append((inputs, outputs)))
        module(x).square().sum().backward()
    assert_same(gradients(net), gradients(twin))
    assert len(found) == 2
    assert_same(*found)


def test_the_users_own_compilation_goes_around_the_net():
    model, x = network(), torch.randn(7, 4)
    net = fxdp.parallelize(model, ["cpu", "cpu"], capture="graph")
    step = torch.compile(lambda x: net(2 * x).sum() + net.run("0", x) + next(net.parameters()).sum(), backend="eager")
    assert_same(step(x), model(2 * x).sum() + model[0](x) + model[0].weight.sum())
    assert_same(torch.compile(net, backend="eager")(x), model(x))
    assert fxdp.report(net).traces == 2


# --- Attributes and methods ---


class Particular(nn.Sequential):
    """Overrides what ``nn.Module`` provides."""

    scale, type = torch.ones(3), "tiny"

    def double(self):
        self.scale = self.scale.double()
        return super().double()

    def eval(self):
        self.calibrated = True
        return super().eval()

    def parameters(self):
        return self[0].parameters()


def test_the_models_overrides_are_used():
    net = fxdp.parallelize(Particular(*network()), ["cpu", "cpu"])
    assert net.double().eval() is net
    assert (net.scale.dtype, net.calibrated, len(list(net.parameters()))) == (torch.float64, True, 2)
    assert net.type == "tiny"


def test_it_is_the_container_that_the_model_is():
    model = network()
    net = fxdp.parallelize(model, ["cpu", "cpu"])
    assert (len(net), list(net), list(reversed(net))) == (3, list(model), list(model)[::-1])
    assert list(net.named_modules()) == list(model.named_modules())
    net[2] = head = nn.Linear(5, 2)
    del net[1]
    assert head in net
    assert list(model)[1:] == [head]
    assert net.share_memory() is net
    assert head.weight.is_shared()
    plain = fxdp.parallelize(head, ["cpu", "cpu"])
    assert plain
    with pytest.raises(TypeError, match="'Linear' has no len"):
        len(plain)


def test_children_with_reserved_names_can_be_looked_up():
    model = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in ("module", "graph", "run")))
    net = fxdp.parallelize(model, ["cpu", "cpu"])
    assert all(net.get_submodule(name) is child for name, child in model.named_children())
    assert all(net.get_parameter(name) is parameter for name, parameter in model.named_parameters())
    with pytest.raises(fxdp.FxdpError, match=r"net\.module\.run = "):
        net.run = 3


# --- Copies and checkpoints ---


def negate(module, args, output):
    return -output


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, saved_and_loaded])
def test_copies_keep_the_options_and_the_nets_own_hooks(devices, duplicate):
    net, twin = pair(devices, capture="eager", methods={"0": {"capture": "eager"}})
    for module in (net, twin):
        module.register_forward_hook(negate)
    net(x := batch(devices))
    other = duplicate(net)
    assert_agree(other, twin, x, devices)
    assert_same(other.run("0", x), twin[0](x))


def test_a_pickle_of_the_first_format_loads():
    cpu = torch.device("cpu")
    options = {"devices": (cpu, cpu), "criterion": None, "target_key": "target", "return_outputs": False}
    options |= {"output_device": cpu, "dim": 0, "in_dims": {}, "out_dims": "auto", "shares": [1, 1]}
    options |= {"sync_batchnorm": False, "capture": "eager", "cuda_graphs": True, "compile": False}
    options |= {"max_graph_bytes": None, "moved_from_cpu": False}

    class Saved:
        def __reduce__(self):
            return module_file._restore, (1, network(), options)

    net, x = pickle.loads(pickle.dumps(Saved())), torch.randn(7, 4)
    assert_same((net(x), net.run("0", x)), (network()(x), network()[0](x)))


def test_a_net_loaded_without_its_devices_gives_its_model_and_explains_a_call():
    with fxdp.virtual_devices(3) as devices:
        torch.save(fxdp.parallelize(network(), devices[1:]), file := io.BytesIO())
    with fxdp.virtual_devices(1):
        net, x = torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=False), torch.randn(6, 4)
        assert_same((net.module(x), net(x)), (network()(x),) * 2)
        with pytest.raises(fxdp.FxdpError, match=r"vdev:1.*fxdp.parallelize\(net.module"):
            net(x.to(devices[0]))


class Versioned(nn.Linear):
    _version = 7

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *args)


def plain_names():
    return nn.Sequential(OrderedDict(first=Versioned(4, 4), norm=nn.BatchNorm1d(4)))


def with_a_child_called_module():
    return nn.Sequential(OrderedDict(module=Versioned(4, 4), norm=nn.BatchNorm1d(4)))


def with_no_other_child():
    return nn.Sequential(OrderedDict(module=Versioned(4, 4)))


WRAPPERS = {
    "bare": lambda model: model,
    "stock": nn.DataParallel,
    "compiled stock": lambda model: torch.compile(nn.DataParallel(model), backend="eager"),
    "fxdp": lambda model: fxdp.parallelize(model, ["cpu", "cpu"]),
}


@pytest.mark.parametrize("build", [plain_names, with_a_child_called_module, with_no_other_child])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_checkpoints_load_whatever_wrapped_the_model(devices, build, wrap):
    source, net = build(), fxdp.parallelize(build(), devices)
    checkpoint = saved_and_loaded(wrap(source).state_dict(), weights_only=True)
    keys, expected = list(checkpoint), dict(copy.deepcopy(source).to(devices[0]).state_dict())
    assert net.load_state_dict(checkpoint) == ([], [])
    assert_same(dict(net.state_dict()), expected)
    assert (net[0].loaded_version, list(checkpoint)) == (7, keys)

    bare = build().to(devices[0])
    bare.load_state_dict(saved_and_loaded(net.state_dict(), weights_only=True))
    assert_same(dict(bare.state_dict()), expected)

    holder = nn.ModuleDict({"module": fxdp.parallelize(build(), devices), "head": nn.Linear(4, 1)})
    holder.load_state_dict(nn.ModuleDict({"module": wrap(source), "head": nn.Linear(4, 1)}).state_dict())
    assert_same(dict(holder["module"].state_dict()), expected)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_partial_checkpoint_reports_the_models_own_keys(prefix):
    net = fxdp.parallelize(with_a_child_called_module(), ["cpu", "cpu"])
    part = {f"{prefix}module.weight": torch.ones(4, 4), f"{prefix}module.other": torch.ones(1)}
    missing, unexpected = net.load_state_dict(part, strict=False)
    assert (missing[0], unexpected) == ("module.bias", ["module.other"])
    assert net[0].weight.eq(1).all()
    with pytest.raises(RuntimeError, match="Missing key"):
        net.load_state_dict(part)


def test_checkpoint_hooks_work_on_the_net_and_under_a_parent():
    model, calls = Versioned(4, 4), []
    net = fxdp.parallelize(model, ["cpu", "cpu"])
    net.register_state_dict_pre_hook(lambda *_: calls.append("save"))
    net.register_load_state_dict_pre_hook(lambda *_: calls.append("load"))
    model.register_load_state_dict_post_hook(lambda *_: calls.append("loaded"))
    for subject in (net, nn.Sequential(net)):
        model.loaded_version = None
        subject.load_state_dict(subject.state_dict())
        assert model.loaded_version == 7
    assert calls == ["save", "load", "loaded"] * 2


# --- Models that are wrapped already ---


class Forwarding(nn.DataParallel):
    def describe(self):
        return "adds no step of its own"


def test_wrappers_come_off_and_still_work(devices, capture):
    model, twin, x = network(devices[0]), network(devices[0]), batch(devices)
    stock = Forwarding(model, devices)
    wrapped = torch.compile(stock, backend="eager")
    net = fxdp.parallelize(wrapped, devices, capture=capture)
    assert net.module is model
    assert_agree(net, twin, x, devices)
    assert wrapped._orig_mod is stock
    assert_agree(stock, twin, x, devices)


def test_the_wrappers_settings_are_the_defaults(devices):
    stock = nn.DataParallel(network(devices[1]), devices[1:], output_device=devices[0], dim=1)
    net, x = fxdp.parallelize(stock, capture="eager"), torch.randn(1, 7, 4)
    virtual.products.clear()
    output = net(x)
    assert [index for index, work in sorted(virtual.products.items()) if work] == [1, 2]
    assert_same(output, network(devices[0])(x.to(devices[0])))


@pytest.mark.parametrize("part", ["", "0"])
def test_a_model_compiled_in_place(devices, capture, part):
    model, twin, compiled = network(devices[0]), network(devices[0]), []
    for module in (model, twin):
        module.get_submodule(part).register_forward_hook(negate)
    model.get_submodule(part).compile(backend=lambda graph, inputs: compiled.append(graph) or graph.forward)
    net, x = fxdp.parallelize(model, devices, capture=capture), batch(devices)
    assert_agree(net, twin, x, devices)
    assert part or not compiled
    assert_same(model(x), twin(x))
    assert compiled


class Averaging(nn.DataParallel):
    def forward(self, x):
        return super().forward(x).mean()


class Ungathered(nn.DataParallel):
    def gather(self, outputs, device):
        return outputs


def hooked(model):
    wrapper = torch.compile(model, backend="eager")
    wrapper.register_forward_hook(negate)
    return wrapper


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (Averaging, "Averaging with its own forward, which unwrapping would drop"),
        (Ungathered, "its own gather"),
        (hooked, "its own hooks"),
        (lambda model: nn.Sequential(nn.DataParallel(model)), "model's 0 is a DataParallel"),
    ],
)
def test_a_wrapper_that_means_something_is_refused(devices, wrap, message):
    model = network()
    with pytest.raises(fxdp.FxdpError, match=message):
        fxdp.parallelize(wrap(model), devices)
    assert model[0].weight.is_cpu
