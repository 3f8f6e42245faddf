import types

from fxdp.passes.normalize.lower_bound_methods import lower_bound_methods
from tests.support.parity import layers
from tests.support.programs import after, calls


def test_a_bound_method_is_inlined_and_reported():
    members = {"run": lambda module: types.MethodType(layers, module)}
    program, rows = after(lower_bound_methods, lambda s, x: s.run(x), members=members)
    assert calls(program.graph.nodes) == ["linear", "tanh", "linear"]
    assert [(row.location, row.found) for row in rows] == [("run", "method bound to the instance")]
