import pytest
import torch.nn.functional as F

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.placement import Where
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
