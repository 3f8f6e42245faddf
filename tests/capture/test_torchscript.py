"""TorchScript models and parts are spread like the Python that they were made from."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.jit._freeze import freeze
from torch.jit._serialization import load, save

import fxdp
from tests.support.parity import assert_same, assert_trains_like_one_device, model_of
from tests.support.torchscript import script, trace

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


def traced(module, *shape):
    return trace(module.cpu(), torch.randn(5, *shape), check_trace=False)


def loaded(module):
    save(module, file := io.BytesIO())
    return load(io.BytesIO(file.getvalue()))


MAKERS = {
    "scripted": lambda module, *shape: script(module),
    "traced": traced,
    "loaded": lambda module, *shape: loaded(script(module.cpu())),
}


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = F.adaptive_avg_pool2d(F.interpolate(self.body(x), scale_factor=2.0), (2, 2))
        rows, channels = x.size(0), x.size(1)
        return self.head(x.view(rows * 2, channels // 2 * 4)).view(rows, -1)


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))


def assert_all_is_spread(net):
    assert (fxdp.report(net).form, fxdp.report(net).spread) == ("graph", pytest.approx(1, abs=0.02))


@pytest.mark.parametrize("how", MAKERS)
def test_a_whole_model_in_both_modes(devices, how):
    def build(device):
        return MAKERS[how](Convolutions().to(device), 2, 4, 4).to(device)

    def images(rows):
        return (torch.randn(rows, 2, 4, 4),)

    between = lambda model, step: model.train(step != 2)  # noqa: E731
    net = assert_trains_like_one_device(build, devices, images, between=between, rows=(7, 8, 6), capture="auto")
    assert_all_is_spread(net)


@pytest.mark.parametrize("how", ["scripted", "traced"])
def test_a_part_whose_weight_is_replaced(devices, how):
    def replace(model, step):
        last = list(model.body.children())[-1]
        last.bias = nn.Parameter(torch.randn(4, device=devices[0]))

    body = lambda _: MAKERS[how](mlp().to(devices[0]), 4)  # noqa: E731
    build = model_of(lambda self, x: self.b(self.body(x) + self.body.forward(x * 2)), body=body)
    assert_all_is_spread(assert_trains_like_one_device(build, devices, between=replace, capture="auto"))


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_a_part_of_a_model_that_is_opened(devices):
    build = model_of(lambda self, x: self.body(x * len(x.tolist())), body=lambda _: script(mlp()))
    report = fxdp.report(assert_trains_like_one_device(build, devices, capture="auto"))
    assert (report.form, report.spread) == ("islands", pytest.approx(1, abs=0.02))


class Language(nn.Module):
    """It has loops, branches, containers, defaults and a further method."""

    def __init__(self):
        super().__init__()
        self.layers, self.rnn = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.GRU(4, 4, batch_first=True)
        self.depth, self.gains = 2, [1.0, 0.5]

    @torch.jit.export
    def encode(self, x: Tensor, mask: Tensor | None = None, scale: float = 2.0) -> dict[str, Tensor]:
        assert x.dim() == 2, "it takes rows"
        parts: list[Tensor] = []
        for step in range(1, self.depth + 1):
            for position, layer in enumerate(self.layers):
                x = layer(x).tanh() * self.gains[position] * scale / step
            if step == 3:
                break
            parts.append(x if mask is None else x.masked_fill(mask, float("-inf")).exp())
        out, _ = self.rnn(torch.stack(parts, dim=1).to(x.dtype))
        with torch.no_grad():
            centre = x.mean(0)
        return {"last": out[:, -1], "centred": x - centre + torch.ones(x.shape[1:], device=x.device)}

    def forward(self, x: Tensor) -> tuple[Tensor, int]:
        return self.encode(x, None, 2.0)["last"], x.size(1)


def test_a_batch_on_the_cpu_also_where_it_runs_on_one_device(devices):
    model, x = script(mlp()).to(devices[0]), torch.randn(6, 4)
    net = fxdp.parallelize(model, devices)
    for batch in (x, x[:1]):
        assert_same(net(batch), model(batch.to(devices[0])))


def test_lower_names_the_script():
    with pytest.raises(fxdp.CaptureError, match="cannot lower 1, which is TorchScript"):
        fxdp.lower(nn.Sequential(nn.Tanh(), script(mlp())), torch.randn(6, 4))


def test_a_frozen_model():
    net = assert_trains_like_one_device(lambda _: freeze(script(mlp().eval())), ["cpu", "cpu"], rows=(7,))
    assert_all_is_spread(net)


def test_the_statements_of_the_language(devices):
    def forward(self, x):
        return self.part(x), self.part.encode(x, x > 1, scale=self.part.depth)

    build = model_of(forward, part=lambda _: script(Language()))
    between = lambda model, step: setattr(model.part, "depth", (2, 4, 4)[step])  # noqa: E731
    assert_trains_like_one_device(build, devices, between=between)


def appending(x: Tensor, parts: list[Tensor], scale: float):
    if scale > 0:
        parts.append(x * scale)
    return torch.stack(parts).sum(0), scale, x.size()[1:]


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_a_scripted_function_gets_copies_of_lists_and_converts_numbers(devices):
    def forward(self, x):
        total, scale, sizes = function(hidden := self.a(x), parts := [hidden], 2)
        return self.b(total), len(parts), scale, sizes

    function = script(appending)
    assert_trains_like_one_device(model_of(forward), devices, capture="auto")


def test_a_traced_function_keeps_the_path_that_it_recorded(devices):
    def scale(x):
        return x * (2 if len(x) == 5 else 3)

    function = trace(scale, torch.ones(5, 4))
    assert_trains_like_one_device(model_of(lambda self, x: self.b(function(self.a(x)))), devices)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Appending(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = [1]

    def forward(self, x):
        self.sizes.append(2)
        return x * len(self.sizes)


class Branching(nn.Module):
    def forward(self, x):
        return x if bool(x.sum() > 0) else -x


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
@pytest.mark.parametrize("kind", [Counting, Appending, Branching])
def test_what_cannot_be_traced_runs_once(devices, kind):
    build = model_of(lambda self, x: self.b(self.part(self.a(x))), part=lambda _: script(kind()))
    assert_trains_like_one_device(build, devices, capture="auto")


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_a_hook_that_is_added_later(devices):
    def between(model, step):
        if step == 1:
            model.part.register_forward_hook(lambda module, args, out: out * 2)

    build = model_of(lambda self, x: self.b(self.part(self.a(x))), part=lambda m: traced(nn.Linear(4, 4), 4))
    assert_trains_like_one_device(build, devices, between=between, capture="auto", spread=False)


@pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")
def test_an_assertion_raises_torchscripts_error(devices):
    net = fxdp.parallelize(script(Language()).to(devices[0]), devices)
    with pytest.raises(torch.jit.Error, match="it takes rows"):
        net(torch.randn(6, 2, 4, device=devices[0]))
