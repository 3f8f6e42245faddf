"""``report.spread`` counts the work on the first device, or else names it and gives no figure."""

import pytest
import torch
import torch.nn.functional as F

import fxdp
from tests.declared.test_per_sample import opening, product
from tests.support.parity import assert_same, model_of
from tests.support.torchscript import script


def report_of(forward, devices, warning):
    model, x = model_of(forward)(devices[0]), torch.randn(6, 4).to(devices[0])
    net = fxdp.parallelize(model, devices)
    with pytest.warns(fxdp.FxdpWarning, match=warning):
        assert_same(net(x), model(x))
    first = fxdp.report(net)
    net(x)
    assert (fxdp.report(net).spread, fxdp.report(net).uncounted) == (first.spread, first.uncounted)
    return first


@torch.compile(backend="eager")
def fused(x, weight):
    return x @ weight


UNKNOWN = {
    "graph": ("fxdp_tests::product", lambda self, x: self.b(product(x, self.a.weight))),
    "islands": ("fxdp_tests::product", lambda self, x: self.b(product(opening(x), self.a.weight))),
    "compiled": ("fused", lambda self, x: self.b(fused(opening(x), self.a.weight))),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_work_that_cannot_be_counted_is_named(devices, kind):
    name, forward = UNKNOWN[kind]
    report = report_of(forward, devices, f"If {name} treats samples apart, declare that with fxdp.per_sample")
    assert (report.spread, report.uncounted) == (None, (name,))
    assert "%" not in str(report) and name in str(report)


def branching_product(x, weight):
    return F.linear(x, weight) if bool(x.sum() < 1e9) else x


def test_torchscript_that_cannot_be_traced_is_counted(devices):
    scripted = script(branching_product)
    report = report_of(lambda self, x: self.b(scripted(x, self.a.weight)), devices, "only 43%")
    assert (report.spread, report.uncounted) == (3 / (3 + 4), ())


def test_declared_code_that_is_not_spread_is_estimated(devices):
    fxdp.per_sample(product, {"x": 0})
    forward = lambda self, x: self.b(product(opening(x)[:1], self.a.weight.repeat(1, 6)).view(6, 4))  # noqa: E731
    report = report_of(forward, devices, "only 43%")
    assert (report.spread, report.uncounted) == (3 / (3 + 4), ())
