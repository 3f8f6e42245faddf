"""The passes in their order: from the graph of one device to the data-parallel program.

A pass is a function that edits a `Program` in place and returns its rows for the report. A new rewrite belongs just
before `analyse_batch`: earlier passes read Dynamo's ``example_value``, which a node from `add_call` does not have.
"""

from fxdp.passes.analysis.batch_analysis import analyse_batch
from fxdp.passes.analysis.moved_values import refuse_writes_to_moved_values
from fxdp.passes.codegen.emit import emit
from fxdp.passes.codegen.hidden_copies import keep_hidden_copies
from fxdp.passes.codegen.parts import build_parts, cut_into_parts
from fxdp.passes.codegen.pin_devices import pin_devices
from fxdp.passes.codegen.stages import schedule_stages
from fxdp.passes.normalize.dead_numbers import drop_dead_numbers
from fxdp.passes.normalize.lower_attributes import lower_attributes
from fxdp.passes.normalize.lower_bound_methods import lower_bound_methods
from fxdp.passes.normalize.move_indices import move_indices
from fxdp.passes.normalize.open_blocks import open_blocks
from fxdp.passes.normalize.portable_calls import make_calls_portable
from fxdp.passes.normalize.record_modes import record_modes
from fxdp.passes.program import Pass, Program
from fxdp.passes.rewrite.assertions import find_assertions, raise_on_the_host
from fxdp.passes.rewrite.attention import choose_attention
from fxdp.passes.rewrite.channels_last import choose_channels_last
from fxdp.passes.rewrite.criterion import split_criterion
from fxdp.passes.rewrite.flex_attention import declare_flex_attention
from fxdp.passes.rewrite.grouped_products import split_grouped_products
from fxdp.passes.rewrite.large_losses import cut_large_losses
from fxdp.passes.rewrite.sync_batchnorm import sync_batchnorm
from fxdp.reporting import Row

LOWERING: list[Pass] = [lower_attributes, lower_bound_methods, open_blocks, drop_dead_numbers, record_modes]
# For a model of which each device has a replica.
AS_REPLICAS: list[Pass] = [
    declare_flex_attention,
    *LOWERING,
    make_calls_portable,
    find_assertions,
    choose_attention,
    split_criterion,
    sync_batchnorm,
    split_grouped_products,
    analyse_batch,
    keep_hidden_copies,
    choose_channels_last,
    schedule_stages,
    raise_on_the_host,
    cut_large_losses,
    pin_devices,
    emit,
]
# For `fxdp.DataParallel`, where a loss or a statistic is each shard's own.
PER_SHARD: list[Pass] = [
    run
    for run in AS_REPLICAS
    if run not in (declare_flex_attention, split_criterion, sync_batchnorm, split_grouped_products)
]

_ANALYSIS = AS_REPLICAS.index(analyse_batch)
# For a model whose layers lie on several devices. Its program is emitted once the number of shards is known.
AS_PIPELINE: list[Pass] = [
    *(run for run in AS_REPLICAS[:_ANALYSIS] if run not in (sync_batchnorm, split_grouped_products)),
    move_indices,
    *(run for run in AS_REPLICAS[_ANALYSIS:] if run not in (choose_channels_last, pin_devices, emit)),
    refuse_writes_to_moved_values,
    cut_into_parts,
    build_parts,
]


def run_passes(program: Program, passes: list[Pass]) -> list[Row]:
    """Run ``passes`` in order. A row that repeats, as for each layer of a stack, is given once with its count."""
    counts: dict[Row, int] = {}
    for run in passes:
        for row in run(program):
            counts[row] = counts.get(row, 0) + 1
    return [row if count == 1 else row._replace(found=f"{count} x {row.found}") for row, count in counts.items()]
