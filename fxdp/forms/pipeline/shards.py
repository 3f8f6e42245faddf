"""Choosing how many shards a pipeline cuts the batch into, from the work that each device has."""

import math
from collections import Counter, defaultdict

import torch

from fxdp.passes.codegen.parts import parts_of
from fxdp.passes.program import Program


class Balance:
    """How a program's multiply-adds lie on the devices, as shares of their total at the traced sizes.

    Attributes:
        by_device: Each device's share.
        overlap: The share that can run while another device is at work on another shard.
    """

    def __init__(self, program: Program) -> None:
        self._costs, self._count = program.costs, len(program.devices)
        traces = {node: own for node, own in program.analysis.traces.items() if own.multiply_adds and own.results}
        total = sum(trace.multiply_adds for trace in traces.values()) or 1
        self.by_device = defaultdict[torch.device, float](float)
        for trace in traces.values():
            self.by_device[trace.results[0].device] += trace.multiply_adds / total
        halves = sum(trace.multiply_adds for trace in traces.values() if trace.results[0].dtype.itemsize < 4)
        self._is_half = 2 * halves > total
        weights = {program.analysis.traces[node].result for part in parts_of(program) for node in part.weights}
        self._weights = sum(math.prod(weight.example_shape) for weight in weights)
        stages = defaultdict[int, Counter](Counter)
        for part in parts_of(program):
            stages[part.stage][part.device] += sum(traces[node].multiply_adds for node in part.nodes if node in traces)
        self.overlap = sum(loads.total() - max(loads.values()) for loads in stages.values()) / total

    def best_shards(self, rows: int, multiply_adds: int, operations: int, is_replayed: bool) -> int:
        """The number of shards with the shortest step.

        The devices wait for ``overlap`` of the largest shard's time. Each shard costs its launches, and a pass over
        the weights. The host launches for all devices in turn, whereas each replays its own operators.
        """
        costs, most = self._costs, self._costs.shards_per_device * self._count if self.overlap else 1
        launches = operations * costs.launch_multiply_adds(self._is_half)
        launches //= costs.replay_gain * self._count if is_replayed else 1
        per_shard = launches + self._weights * costs.rows_per_matrix // self._count
        per_row = self.overlap * multiply_adds / max(rows, 1)
        return min(range(1, most + 1), key=lambda count: per_row * math.ceil(rows / count) + count * per_shard)

    def idle_share(self, shards: int) -> float:
        """The share of the time for which the average device waits, if the host keeps up."""
        return 1 - 1 / (self._count * (1 - self.overlap + self.overlap / shards))
