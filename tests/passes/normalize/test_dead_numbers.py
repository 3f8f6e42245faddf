import operator
import types

from torch import fx, nn

from fxdp.passes.meta import Meta
from fxdp.passes.normalize.dead_numbers import drop_dead_numbers
from tests.support.programs import after, calls, normed


def test_only_replaced_numbers_without_a_user_are_dropped():
    graph = fx.Graph()
    counter = graph.placeholder("counter")
    dead, used = graph.call_method("item", (counter,)), graph.call_method("item", (counter,))
    inverse, unmarked = graph.call_function(operator.truediv, (1, dead)), graph.call_method("neg", (counter,))
    output = graph.output(used)
    for node in (dead, used, inverse):
        Meta(node).replaced = True
    drop_dead_numbers(types.SimpleNamespace(graph=graph))
    assert list(graph.nodes) == [counter, used, unmarked, output]


def test_a_cumulative_average_does_not_read_its_counter():
    program, _ = after(drop_dead_numbers, normed, members={"norm": lambda _: nn.BatchNorm1d(4, momentum=None)})
    assert calls(program.graph.nodes) == ["linear", "add_", "clone", "batch_norm", "linear"]
