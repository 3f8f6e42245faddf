import pytest
import torch
import torch.nn.functional as F

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.placement import Where
from tests.support.parity import assert_trains_like_one_device, layers, model_of
from tests.support.programs import after, node_named

# For each kind of rule, an operator along another axis and along the batch's.
CASES = {
    "cumsum": (lambda s, x: x.cumsum(1), lambda s, x: x.cumsum(0)),
    "pad": (lambda s, x: F.pad(x, (1, 0)), lambda s, x: F.pad(x, (0, 0, 1, -1))),
    "tril": (lambda s, x: x.view(-1, 2, 2).tril(), lambda s, x: x.tril()),
    "getitem": (lambda s, x: s.a(x)[:, 1:], lambda s, x: s.a(x)[1:]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_spread_only_along_an_independent_axis(name):
    programs = [after(analyse_batch, forward)[0] for forward in CASES[name]]
    assert [program.analysis.where(node_named(program.graph, name)) for program in programs] == [
        Where.SPREAD,
        Where.ONCE,
    ]


@pytest.mark.parametrize(
    "operator",
    [
        lambda h: h.index_add(1, torch.arange(3, device=h.device), torch.ones(7, 3, device=h.device).cumsum(0)),
        lambda h: h.repeat(0, 1),
    ],
    ids=["a source that is not split", "no repetition"],
)
def test_an_operator_that_only_looks_independent(devices, operator):
    build = model_of(lambda self, x: operator(self.a(x)).sum() + layers(self, x))
    assert_trains_like_one_device(build, devices, rows=(7, 7), capture="graph")
