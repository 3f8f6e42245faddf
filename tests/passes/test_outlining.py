import torch
from torch import fx

from fxdp.passes.outlining import outline
from tests.support.programs import calls


def test_outlined_nodes_become_one_call_with_the_same_result():
    def function(x, y):
        sine = x.sin()
        return sine.cos() + sine + y

    module = fx.symbolic_trace(function)
    _, y, sine, cosine, *_ = module.graph.nodes
    call = outline(module, "part", [sine, cosine], [y], lambda body, outputs: body)
    module.recompile()
    assert [node.name for node in call.args] == ["y", "x"]
    assert calls(module.part.graph.nodes) == ["sin", "cos"]
    assert calls(module.graph.nodes) == ["part", "getitem", "getitem", "add", "add"]
    inputs = torch.randn(2, 3)
    assert torch.equal(module(*inputs), function(*inputs))
