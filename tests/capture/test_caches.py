"""Functions under ``functools.lru_cache``: a pure one stays in the graph, and any other gives one device's result."""

import dataclasses
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxdp
from tests.support.parity import assert_trains_like_one_device, layers, model_of

pytestmark = pytest.mark.filterwarnings("ignore::fxdp.FxdpWarning")

trains = functools.partial(assert_trains_like_one_device, capture="auto")


def sequences(rows):
    return (torch.randn(rows, 6, 4),)


def with_cache(body, use):
    """A model whose forward is ``use(self, x, cached)``, where ``cached(*args)`` is ``body(model, *args)``."""

    def cache(model):
        return [functools.lru_cache(lambda *args, **kwargs: body(model, *args, **kwargs))]

    members = {"cached": cache, "base": lambda _: 3, "log": lambda _: []}
    return model_of(lambda self, x: use(self, x, self.cached[0]), **members)


def test_einops_functions_and_layers(devices):
    einops = pytest.importorskip("einops")
    from einops.layers.torch import Rearrange

    def forward(self, x):
        pairs = einops.rearrange(self.a(x), "b (n m) c -> b n m c", m=2)
        merged = einops.rearrange(pairs, "b n m c -> (b n) m c").tanh()
        pairs = einops.rearrange(merged, "(b n) m c -> b n m c", b=len(x))
        token = einops.repeat(self.a.bias, "c -> b c", b=len(x))
        packed, _ = einops.pack([token, self.flat(pairs)], "b * c")
        scores = einops.einsum(packed, packed, "b i c, b j c -> b i c")
        return self.b(einops.reduce(scores, "b n c -> b c", "mean"))

    build = model_of(forward, flat=lambda _: Rearrange("b n m c -> b (m n) c"))
    net = assert_trains_like_one_device(build, devices, sequences, rows=(7, 8, 9), capture="auto")
    assert (fxdp.report(net).form, fxdp.report(net).spread) == ("graph", pytest.approx(1, abs=0.01))


@dataclasses.dataclass
class Recipe:
    sizes: list
    gains: dict


def test_an_object_that_is_made_from_constants_and_one_from_sizes(devices):
    @functools.lru_cache
    def parse(pattern, gain=1):
        return Recipe([int(size) for size in pattern.split()], {"out": gain})

    @functools.cache
    def shape_for(shape):
        return [shape[0], shape[1] // 2, 2], {"rows": shape[0]}

    def block(self, x):
        shape, facts = shape_for(x.shape)
        return self.a(x).view(shape).flip(1).flatten(1) * parse("2 5", gain=3).gains["out"] / facts["rows"]

    def forward(self, x):
        return self.b(checkpoint(block, self, block(self, x), use_reentrant=False)) * parse("2 5").sizes[1]

    assert fxdp.report(assert_trains_like_one_device(model_of(forward), devices, rows=(7, 8, 9))).traces == 1


def test_a_cached_method(devices):
    class Model(nn.Linear):
        @functools.lru_cache  # noqa: B019
        def gains(self, count):
            return [self.in_features] * count

        def forward(self, x):
            return super().forward(x) * sum(self.gains(2))

    assert_trains_like_one_device(lambda device: Model(4, 3).to(device), devices)


def test_an_entry_stays_stale_until_the_cache_is_cleared(devices):
    def between(model, step):
        model.base = 3 + step
        if step == 2:
            model.cached[0].cache_clear()

    build = with_cache(lambda model, n: n * model.base, lambda self, x, cached: layers(self, x) * cached(2))
    assert_trains_like_one_device(build, devices, between=between, rows=(7,) * 4)


def test_an_entry_for_an_earlier_batch_size_is_stale(devices):
    build = with_cache(lambda model, n: n * model.base, lambda self, x, cached: layers(self, x) * cached(len(x)))
    trains(build, devices, between=lambda model, step: setattr(model, "base", 3 + (step > 1)), rows=(6, 7, 8, 7, 6))


@pytest.mark.parametrize("size", [lambda x: 2, len], ids=["constant", "batch size"])
def test_the_script_edits_an_entry(devices, size):
    build = with_cache(lambda model, n: [1], lambda self, x, cached: layers(self, x) * sum(cached(size(x))))
    trains(build, devices, between=lambda model, step: step and model.cached[0](size(range(7))).append(step))


def appends(self, x, entry):
    entry.append(1)
    return layers(self, x) * len(entry)


def logs_first(self, x, cached):
    self.log.append("call")
    return layers(self, x) * cached(2)


def starts_a_log(self, x, cached):
    self.log = []
    return layers(self, x) * cached(2)


def sets_base_first(self, x, cached):
    self.base += 1
    return layers(self, x) * cached(2)


def scales(self, x, cached):
    return layers(self, x) * cached(len(x))


IMPURE = {
    "appends": (lambda model, n: model.log.append(n) or 2, scales),
    "appends to a changed list": (lambda model, n: model.log.append(n) or 2, logs_first),
    "appends to a new list": (lambda model, n: model.log.append(n) or 2, starts_a_log),
    "assigns": (lambda model, n: setattr(model, "base", model.base + 1) or 2, scales),
    "draws": (lambda model, n: random.uniform(1, 2), scales),
    "reads what forward sets": (lambda model, n: model.base, sets_base_first),
    "returns a tensor": (lambda model, n: model.b.bias.detach() * n, scales),
    "result is changed": (lambda model, n: [], lambda self, x, cached: appends(self, x, cached(2))),
    "result by size is changed": (lambda model, n: [], lambda self, x, cached: appends(self, x, cached(len(x)))),
}


@pytest.mark.parametrize("name", IMPURE)
def test_a_function_that_needs_its_cache(devices, name):
    options = {"between": lambda _, step: random.seed(step), "observe": lambda model: (list(model.log), model.base)}
    trains(with_cache(*IMPURE[name]), devices, rows=(7, 6, 7), **options)
