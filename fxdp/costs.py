"""The cost model: the tuned numbers from which fxdp decides what is worth doing.

They change only speed and memory, never a result. Decisions follow from counts and not from a clock, so that a run can
be repeated. Code that needs a number is given a `CostModel`, and does not ask what kind of device it runs on.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

_MIB = 2**20


@dataclass(frozen=True)
class CostModel:
    """The thresholds for one kind of device. The defaults are those for GPUs."""

    # Spreading one island costs the host about 0.6 ms. In that time a mid-range GPU does this many multiply-adds,
    island_multiply_adds: int = 2**32
    # or this many times more in half precision,
    half_precision_gain: int = 8
    # the host launches this many operators, which a CUDA graph would save,
    island_operations: int = 60
    # and PCIe carries this many bytes.
    island_bytes: int = 16 * _MIB
    # An island without CUDA graphs needs this many times more work, since the host launches it for each replica.
    ungraphed_penalty: int = 8
    # A grouped or depthwise convolution hardly uses tensor cores, so a multiply-add takes this many times longer.
    grouped_penalty: int = 8
    # A module that one call runs more often than this is in a loop, and each run would need its own memory pool.
    graphed_runs_per_module: int = 8
    # In inference, this many neighbouring islands share a memory pool.
    islands_per_pool: int = 8

    # Suppressing this many boxes takes longer than handing that to another thread, of which there are this many.
    background_boxes: int = 1024
    background_threads: int = 3

    # A result up to this size is gathered at once. A larger one becomes a lazy tensor.
    plain_bytes: int = 4 * _MIB
    # From this size on, running a function of a lazy tensor as an island is faster than gathering the tensor.
    lazy_function_bytes: int = 32 * _MIB
    # The copies of this many large plain operands, such as dense targets, stay on the devices for further functions.
    kept_operands: int = 2

    # Below this size, sending tensors again is faster than checking whether they have changed, as the host must wait
    # for the answer.
    compared_bytes: int = 32 * _MIB
    # A bucket that keeps changing is compared in only so many calls of each period, and is otherwise just sent.
    compared_calls: int = 4
    comparison_period: int = 32
    # A stage's weights travel in about this many buckets. More would overlap better with the computation, but each
    # costs the host a few calls per replica, and is packed in memory of its own size.
    buckets_per_stage: int = 4
    smallest_bucket_bytes: int = 16 * _MIB
    largest_bucket_bytes: int = 256 * _MIB
    # From this size on, a stage gets further buckets for its vectors and for the matrices that autocast casts.
    large_stage_bytes: int = 32 * _MIB
    # Without CUDA graphs, gradients are summed in buckets of this size.
    gradient_bucket_bytes: int = 64 * _MIB
    # A backward CUDA graph moves gradients into their buckets this many bytes at a time, which frees their memory.
    unpacked_gradient_bytes: int = 16 * _MIB

    # From this many stages on, one CUDA graph across the devices costs the host less than one per stage and replica.
    stages_per_region: int = 3
    # The most shapes with CUDA graphs. Each also holds memory in the driver, which ``max_graph_bytes`` cannot count.
    graphed_shapes: int = 256
    # After this many shapes of one program, fxdp estimates whether a new shape will come again.
    varying_shapes: int = 4
    # The most replayed forwards that may await their backward at once. Each holds a memory pool.
    pending_calls: int = 4
    # After this many calls in a row that found a pool in use, it is left to the backward that holds it.
    blocked_calls: int = 16
    # After this many calls without a use, a further pool is freed, and a shape's CUDA graphs may be replaced.
    idle_calls: int = 256
    # How many backwards may have to run their forward again before fxdp stops replaying or compiling that forward.
    tolerated_reruns: int = 3
    # Whether Inductor can generate kernels for this kind of device.
    has_inductor: bool = True
    # How often Inductor may compile one chunk, for sizes or numbers that its earlier code does not serve.
    compilations_per_chunk: int = 8
    # After this many calls on all replicas a chunk is compiled, even if a changing number makes each step a new one.
    uncompiled_calls: int = 128

    # A pipeline cuts the batch into at most this many shards for each device. More would gain less than a fifth.
    shards_per_device: int = 4
    # A CUDA graph starts an operator this many times faster than the host launches it.
    replay_gain: int = 5

    # Fetching a weight matrix takes about as long as multiplying this many rows with it.
    rows_per_matrix: int = 64
    # A cross entropy is taken over this many bytes of logits at a time, but in no more pieces than given here.
    loss_piece_bytes: int = 64 * _MIB
    loss_pieces: int = 8

    # ``generate`` takes this many steps before it captures one. A capture costs about as much as they do.
    plain_decoding_steps: int = 2
    # Attention reads all of a static cache. With more than this in a layer, that takes longer than its launches.
    static_cache_layer_bytes: int = 32 * _MIB

    @property
    def spreads_all_work(self) -> bool:
        """Whether any multiply-add is worth spreading, so that work need not be counted first."""
        return not self.island_multiply_adds

    def island_pays(
        self, multiply_adds: int, operations: int, is_half: bool, is_graphed: bool, sent_bytes: float = 0
    ) -> bool:
        """Whether spreading an island gains more time than its call costs, and the bytes that are sent only for it."""
        least = self.island_multiply_adds * (self.half_precision_gain if is_half else 1)
        multiply_adds -= int(least * sent_bytes / self.island_bytes) * (operations < self.island_operations)
        if is_graphed:
            return multiply_adds > 0 and (multiply_adds >= least or operations >= self.island_operations)
        return multiply_adds > 0 and multiply_adds >= least * self.ungraphed_penalty

    def dense_multiply_adds(self, multiply_adds: int, grouped: int) -> int:
        """How many multiply-adds of a matrix product take as long as these, of which ``grouped`` are slower."""
        return multiply_adds + grouped * (self.grouped_penalty - 1)

    def launch_multiply_adds(self, is_half: bool) -> int:
        """How many multiply-adds a device does while the host launches one operator."""
        return self.island_multiply_adds * (self.half_precision_gain if is_half else 1) // self.island_operations

    def fewest_decoded_tokens(self, matrices: Sequence[int], devices: int) -> int:
        """How many tokens a decoding step must have for spreading to pay, given the sizes of the weight matrices.

        No CUDA graph replays such a step. For each matrix, each device's launches cost half as much as an island.
        """
        launches = self.island_multiply_adds * self.half_precision_gain // 2 * devices * len(matrices)
        return launches // max(sum(matrices), 1)


GPU = CostModel()
# Replicas on the CPU and on virtual devices serve to test small models, so everything is spread there.
CPU = replace(GPU, island_multiply_adds=0, lazy_function_bytes=0, rows_per_matrix=0)
BY_DEVICE_TYPE = {
    "cpu": CPU,
    "vdev": replace(CPU, compared_bytes=0, compared_calls=CPU.comparison_period, has_inductor=False),
}


def cost_model(home: torch.device) -> CostModel:
    """The cost model for a net whose first device is ``home``."""
    return BY_DEVICE_TYPE.get(home.type, GPU)
