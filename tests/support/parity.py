"""Training a model through fxdp beside a twin on one device."""

import copy
import io
from collections.abc import Mapping

import torch
from torch import nn

import fxdp
from fxdp import virtual
from fxdp.runtime.lazy.tensor import LazyTensor


def model_of(forward, **members):
    """A builder of a module with the layers ``a`` (4 to 4) and ``b`` (4 to 3), this forward and these attributes.

    A member is a function of the module, which is on its device by then.
    """

    def build(device):
        module = type("Model", (nn.Module,), {"forward": forward})()
        module.a, module.b = nn.Linear(4, 4), nn.Linear(4, 3)
        module.to(device)
        for name, make in members.items():
            setattr(module, name, make(module))
        return module.to(device)

    return build


def layers(self, x):
    return self.b(self.a(x).tanh())


def asserting(self, x):
    """It lives here since pytest rewrites the ``assert`` statements of test modules."""
    hidden = self.first(self.a(x))
    assert (x >= 0).all(), "negative"
    return self.second(hidden)


def features(rows):
    return (torch.randn(rows, 4),)


def labelled(rows):
    return {"x": torch.randn(rows, 4), "target": torch.randint(3, (rows,))}


def hooked(model):
    store = {}
    model.a.register_forward_hook(lambda layer, args, out: store.update(a=out))
    return store


def saliency(net, model, x):
    out = net(x)
    return out, torch.autograd.grad(out.sum(), model.store["a"], retain_graph=True), model.store["a"]


def parts(value):
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return None if isinstance(value, torch.Tensor) else getattr(value, "__dict__", None)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [] if isinstance(value, type) else [t for part in (parts(value) or {}).values() for t in tensors_in(part)]


def moved(value, device):
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True).requires_grad_(value.requires_grad)
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    if type(value) is dict:
        return {key: moved(item, device) for key, item in value.items()}
    return value.to(device) if hasattr(value, "to") else copy.deepcopy(value)


def saved_and_loaded(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **{"weights_only": False, **options})


def assert_same(actual, expected, tolerance=1e-4, where="result"):
    """Types, structure, devices and values. A lazy tensor counts as a plain one."""
    kinds = [torch.Tensor if type(value) is LazyTensor else type(value) for value in (actual, expected)]
    assert kinds[0] is kinds[1], f"{where}: {kinds[0]} is not {kinds[1]}"
    if isinstance(expected, torch.Tensor):
        facts = [(t.shape, t.dtype, t.device, t.requires_grad) for t in (actual, expected)]
        assert facts[0] == facts[1], where
        actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
        finite = expected[expected.isfinite()]
        scale = max(finite.abs().max().item(), 0.1) if finite.numel() else 1
        message = lambda text: f"{where}: {text}"  # noqa: E731
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True, msg=message)
    elif parts(expected) is None or isinstance(expected, type):
        assert actual == expected, where
    else:
        assert parts(actual).keys() == parts(expected).keys(), where
        for key, part in parts(expected).items():
            assert_same(parts(actual)[key], part, tolerance, f"{where}[{key!r}]")


def backward_from(result):
    """Give every output a gradient that differs from entry to entry."""
    outputs = [t for t in tensors_in(result) if t.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.arange(1, t.numel() + 1).cos().view(t.shape).to(t) for t in outputs])


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_work_is_shared(devices, needed):
    work = [virtual.products[device.index] for device in devices]
    assert min(work) >= max(work) / 5 > 0, f"multiply-adds by device: {work}"
    assert sum(work) <= 1.25 * needed, f"{sum(work)} multiply-adds where one device needs {needed}"


def assert_trains_like_one_device(
    build,
    devices,
    inputs=features,
    *,
    rows=(7, 7, 4),
    criterion=None,
    call=None,
    between=None,
    observe=None,
    spread=True,
    tolerance=1e-4,
    **options,
):
    """Compare outputs, gradients, state and whatever ``observe`` picks, at each step. Returns the parallel module.

    ``inputs(rows)`` gives a tuple of positional or a dict of keyword arguments, on the CPU. ``criterion`` is a builder.
    """
    home = torch.device(devices[0])

    def make():
        torch.manual_seed(0)
        model, loss = build(home), criterion and criterion()
        return model, loss.to(home) if isinstance(loss, nn.Module) else loss

    (model, loss), (twin, twin_loss) = make(), make()
    net = fxdp.parallelize(model, devices, criterion=loss, **{"capture": "graph", **options})

    def one_device(*args, target, **kwargs):
        output = twin(*args, **kwargs)
        result = twin_loss(output, target)
        return (result, output) if options.get("return_outputs") else result

    def step(subject, module, module_loss, number, count):
        torch.manual_seed(number + 1)
        if between:
            between(module, number)
        given = moved(inputs(count), home)
        args, kwargs = (given, {}) if isinstance(given, tuple) else ((), given)
        trained = nn.ModuleList([module, *([module_loss] if isinstance(module_loss, nn.Module) else [])])
        trained.zero_grad()
        virtual.products.clear()
        result = call(subject, module, *args, **kwargs) if call else subject(*args, **kwargs)
        backward_from(result)
        found = {
            "output": result,
            "gradients": gradients(trained),
            "input gradients": [t.grad for t in tensors_in(given) if t.is_leaf],
            "state": {name: t.clone() for name, t in module.state_dict().items() if isinstance(t, torch.Tensor)},
            "observed": observe and observe(module),
        }
        return found, trained

    for number, count in enumerate(rows):
        expected, reference = step(one_device if criterion else twin, twin, twin_loss, number, count)
        needed = sum(virtual.products.values())
        actual, trained = step(net, model, loss, number, count)
        if spread and home.type == "vdev" and count >= 2 * len(devices):
            assert_work_is_shared(devices, needed)
        assert_same(actual, expected, tolerance, f"step {number}")
        with torch.no_grad():
            for parameter in (*trained.parameters(), *reference.parameters()):
                if parameter.grad is not None and not parameter.grad.is_sparse:
                    parameter -= 0.01 * parameter.grad.nan_to_num() / (1 + parameter.grad.nan_to_num().norm())
    return net
