import operator

from torch import fx, nn

from fxdp.passes.codegen.join_rounds import join_rounds
from fxdp.passes.meta import Block, Meta
from fxdp.runtime.modes import Checkpointed
from tests.support.programs import calls


def joined(**marks):
    """The parts that remain of ``(x * state[0]).sin().cos()``, with these marks on all but the last operation."""
    root, graph = nn.Module(), fx.Graph()
    *leading, x = map(graph.placeholder, ("step", "split", "state", "x"))
    scale = graph.call_function(operator.getitem, (leading[2], 0))
    product = graph.call_method("mul", (x, scale))
    sine = graph.call_method("sin", (product,))
    graph.output(graph.call_method("cos", (sine,)))
    for node in (scale, product, sine):
        vars(Meta(node)).update(marks)
    join_rounds(root, graph, leading, written=set())
    return root, calls(graph.nodes)


def test_a_joint_block_becomes_one_checkpointed_call():
    root, names = joined(joint_block=Block(3, is_reentrant=False), draws=False)
    assert names == ["checkpointed_3", "getitem", "cos"]
    assert isinstance(root.checkpointed_3, Checkpointed) and not root.checkpointed_3.draws


def test_a_region_holds_its_blocks_and_knows_the_state_that_they_read():
    root, names = joined(joint_block=Block(3, is_reentrant=False), region=0, draws=True)
    assert names == ["region_0", "getitem", "cos"]
    assert calls(root.region_0.body.graph.nodes) == ["checkpointed_3", "getitem"]
    assert root.region_0.stage.local == (0,) and root.region_0.stage.draws
