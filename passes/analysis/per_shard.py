"""Placing the nodes of a graph that was traced on one shard, and that each replica runs as if it were alone."""

from torch import fx

from fxdp.errors import CaptureError
from fxdp.passes.analysis.facts import Layout
from fxdp.passes.analysis.placement import Placement, Placer, Where
from fxdp.passes.analysis.tracing import is_projection, size
from fxdp.passes.program import location, operator_name
from fxdp.runtime.ops.batchnorm import training_arguments

_AS_GIVEN = Layout(0)  # the arguments arrive in shards, so their axis does not matter


class ShardPlacer(Placer):
    """Places every node on every replica, apart from updates of BatchNorm's buffers and work on the host."""

    def run(self) -> None:
        self.gathered = set()
        for node in self._nodes:
            self.placements[node] = self._place(node)
        inputs = [node for node in self._program.examples if node not in self.owned]
        for node in inputs:
            if any(value.storage in self.written for value in self._traces[node].results):
                argument = self._program.arguments.get(node)
                raise CaptureError(f"forward changes {argument.name if argument else self._program.state[node]}")
        for node in self._program.results:
            if not self.is_split(node):
                raise CaptureError(f"forward returns a number or a tensor on the host ({location(node)})")

    def _place(self, node: fx.Node) -> Placement:
        trace, arguments = self._traces[node], self._program.arguments
        if (training_arguments(node.target, node.args, node.kwargs) or {}).get("group") is not None:
            raise CaptureError(f"a SyncBatchNorm sends messages to other processes ({location(node)})")
        if node in arguments:
            return Placement(Where.ONCE, (_AS_GIVEN,))
        if node.op in ("placeholder", "output"):
            return Placement(Where.ONCE)
        if node.op == "get_attr" or node.target is size or self._updates_owned(node):
            return super()._place(node)
        if is_projection(node, self._traces):
            return Placement(self.placements[node.all_input_nodes[0]].where)
        tensors = trace.results or [value for value in trace.inputs.values() if value.storage in trace.written]
        if tensors and not any(map(self.is_on_host, tensors)):
            return Placement(Where.SPREAD, split_inputs={n: _AS_GIVEN for n in trace.inputs if n in arguments})
        is_assertion = trace.result is None and not trace.inputs
        differs = trace.draws or any(source in arguments or self.is_split(source) for source in node.all_input_nodes)
        if differs or (self._involves_batch(node) and not is_assertion):
            raise CaptureError(f"{operator_name(node)} brings a replica's values to the host ({location(node)})")
        return Placement(Where.ONCE)
